"""Quantize each tiny denoiser in every case, have ComfyUI or ComfyUI-GGUF run it, and record or check the verdicts."""

import argparse
import contextlib
import gc
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from diffusers.models.transformers import transformer_z_image as z_image
from safetensors.torch import save_file

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.formats.bits import round_up
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models.diffusion.renaming import NATIVE, translated
from narrowcast.runtimes.diffusion.evidence import family_verdicts, layer_kind, module_of
from narrowcast.runtimes.verdicts import Verdicts, case_of, with_activations

from judges import family_tables
from judges.comfyui import runtime
from judges.comfyui.denoisers import DENOISERS
from judges.comfyui.other_denoisers import OTHERS
from judges.comparing import distance, failing_on_warnings
from support import to_torch
from tiny_denoisers import MAPPED, save_denoiser

RUNTIMES = {"comfyui": "ComfyUI", "gguf": "ComfyUI-GGUF"}
GGUF_VERSION = "795e451"  # it has no releases
TOLERANCE = 1e-4
# By default ComfyUI-GGUF multiplies codes and scales in float16.
WEIGHT_TOLERANCE = {"comfyui": TOLERANCE, "gguf": 3e-3}
EVERY_OPTIONAL_LAYER = "re:mod|norm1|norm\\.linear"


def cases(layout):
    """Each one's name, format and activations."""
    for format in FORMATS.values():
        rows = [row for row in rows_for(LAYOUTS[layout], format) if RUNTIMES[layout] in row.runtimes]
        for number, mode in enumerate(by_activations(rows)):
            yield case_of(layout, with_activations(format.name, mode) if number else format.name), format.name, mode


def save_source(model, path, tiny):
    """Random weights, of a size at which each layer shows in the output."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, held in model.state_dict().items():
        values = torch.randn(held.shape, generator=generator)
        if held.ndim > 1:
            values /= held[0].numel() ** 0.5
        else:
            values = values / 10 + (not name.endswith("bias"))
        for ours, published in tiny.spelling.items():
            name = name.replace(ours, published)
        tensors[tiny.prefix + name] = values.bfloat16() if held.is_floating_point() else held.clone()
    tensors |= tiny.extras
    save_file(tensors, path, {"config": json.dumps(tiny.header)} if tiny.header else None)
    return tensors


def save_translated(family, path):
    """diffusers' own model, under the native names that narrowcast gives it."""
    # The two derive these sizes of Z-Image differently, which shows only in a small one.
    feed_forward, embedder = z_image.FeedForward, z_image.TimestepEmbedder
    with (
        mock.patch.object(z_image, "FeedForward", lambda dim, hidden_dim: feed_forward(dim, round_up(hidden_dim, 256))),
        mock.patch.object(z_image, "TimestepEmbedder", lambda size, mid_size: embedder(size)),
    ):
        save_denoiser(family, path.with_name("diffusers"))
    component = open_source(path.with_name("diffusers")).components[0]
    weights = [own.weight for own in translated(component.weights, component.model.family, NATIVE)]
    tensors = {weight.name: to_torch(weight.load()) for weight in weights}
    save_file(tensors, path)
    return tensors


def result(path, tiny):
    """The model's output, if it has inputs; its weights; and what it was detected to be."""
    gc.collect()  # ComfyUI's models hold cycles
    with failing_on_warnings("root"), torch.no_grad():
        model, detected = runtime.load(path, tiny)
        output = None
        if tiny.inputs:
            arguments, options = tiny.arguments()
            with runtime.decoding_in_float32(path):
                output = model(*arguments, **options)
            output = torch.cat([part.flatten() for part in (output if isinstance(output, list) else [output])])
        detected.pop("dtype", None)
        return output, runtime.weights_of(model), detected


def judge(source, tiny, original, layout, format, mode):
    """Returns the kinds of layer that were quantized, and raises if the runtime gets the model wrong."""
    out, dense = source.with_name(f"out{LAYOUTS[layout].container.suffix}"), source.with_name("dense.safetensors")
    scheme = {"method": format, "activations": mode}
    recipe = scheme | {"preset": False, "rules": [{"match": EVERY_OPTIONAL_LAYER, **scheme}]}
    stats = source.with_name("maxima.json") if mode == "static" else None
    nc.quantize_checkpoint(source, out, recipe=recipe, layout=layout, activation_stats=stats, overwrite=True, threads=1)
    nc.dequantize_checkpoint(out, dense, dtype="float32", overwrite=True, threads=1)
    expected, weights, _ = result(dense, tiny)
    with runtime.as_on_a_gpu() if mode != "none" else contextlib.nullcontext():
        output, found, detected = result(out, tiny)

    for key, value in original[2].items():
        is_forced = key in tiny.forced and tiny.header  # by the header, which GGUF files have no place for
        assert is_forced or detected.get(key) == value, f"it takes {key} to be {detected.get(key)}, not {value}"
    for name, weight in weights.items():
        assert found[name].shape == weight.shape, f"{name} has another shape"
        assert distance(found[name], weight) < WEIGHT_TOLERANCE[layout], f"{name} differs"
    if expected is not None:
        # Rounding the inputs costs about what rounding the weights does, and more where one scale serves them all.
        rounds = mode != "none" or format.startswith("int8")  # its INT8 product does so whatever the file says
        bound = 3 * distance(expected, original[0]) if rounds else TOLERANCE
        assert distance(output, expected) < bound, f"its output is off by {distance(output, expected):.2g}"
        assert not rounds or distance(output, expected) > 1e-5, "it does not round the inputs"
    stored = open_source(out).components[0].weights.values()
    return {(layer_kind(weight.layer), weight.scheme.format.name) for weight in stored if weight.scheme}


def sweep(variants, layout, folder, only=None):
    source, name = folder / "source.safetensors", RUNTIMES[layout]
    version = runtime.VERSION if layout == "comfyui" else GGUF_VERSION
    row, layers, modules, passed = Verdicts("", name, version, [], {}), set(), set(), set()
    # The last variant is judged again as it comes from diffusers.
    for number, tiny in enumerate(variants + variants[-1:] * (variants[0].family in MAPPED)):
        if number < len(variants):
            tensors = save_source(runtime.build(tiny), source, tiny)
        else:
            tensors = save_translated(tiny.family, source)
        family = open_source(source).components[0].model.family
        assert family.name == tiny.family, f"narrowcast takes {tiny.family} {tiny.variant} for {family.name}"
        row.kind = family.key
        if layout == "gguf" and not family.comfy_gguf:
            return None
        modules |= {
            module_of(name) for name, values in tensors.items() if values.ndim == 2 and name.endswith(".weight")
        }
        maxima = {name.removesuffix(".weight"): 200 for name in tensors if name.endswith(".weight")}
        (folder / "maxima.json").write_text(json.dumps(maxima))
        original = result(source, tiny)
        for case, format, mode in cases(layout):
            if only and format not in only:
                continue
            try:
                quantized = judge(source, tiny, original, layout, format, mode)
            except Exception as error:
                row.failed.setdefault(case, f"{error}".partition("\n")[0][:200] or type(error).__name__)
            else:
                layers |= {layer for layer, _ in quantized}
                passed |= {case} if format in {own for _, own in quantized} else set()
    row.passed = [case for case, *_ in cases(layout) if case in passed and case not in row.failed]
    row.layers, row.modules = sorted(layers), sorted(modules)
    return row


def with_other_cases(row):
    """A run of some formats keeps what the table has of the rest."""
    before = next(own for own in family_verdicts(row.runtime) if own.kind == row.kind)
    tried = {*row.passed, *row.failed}
    row.passed = [case for case in before.passed if case not in tried] + row.passed
    row.failed = {case: cause for case, cause in before.failed.items() if case not in tried} | row.failed
    row.layers = sorted({*before.layers, *row.layers})
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all")
    parser.add_argument("--formats", nargs="+", help="by default, all")
    parser.add_argument("--record", action="store_true", help="rewrite the tables, in place of checking them")
    options = parser.parse_args()
    gc.freeze()
    broken = []
    for family in options.families or dict.fromkeys(tiny.family for tiny in DENOISERS + OTHERS):
        for layout in RUNTIMES if "NARROWCAST_COMFYUI_GGUF" in os.environ else ["comfyui"]:
            with tempfile.TemporaryDirectory() as folder:
                variants = [tiny for tiny in DENOISERS + OTHERS if tiny.family == family]
                try:
                    row = sweep(variants, layout, Path(folder), options.formats)
                except Exception as error:  # the dense model fails, so the fault is the judge's
                    broken.append(f"{family} cannot be judged: {error!r:.300}")
                    break
            if row is None:
                continue
            print(f"{family} in {row.runtime}: {len(row.passed)} cases pass", *row.failed.items(), flush=True)
            if options.record:
                family_tables.record(row.runtime, [with_other_cases(row) if options.formats else row])
            broken += family_tables.broken_promises(row.runtime, [row])
    return "\n".join(broken) or 0


if __name__ == "__main__":
    sys.exit(main())
