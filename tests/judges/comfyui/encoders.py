"""Quantize each tiny text encoder in every case, have ComfyUI or ComfyUI-GGUF run it, and record or check that."""

import argparse
import gc
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tiny_encoders import PROMPT, TOKENIZERS, shrunk

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.diffusion.encoders import bundled_as, recognize
from narrowcast.runtimes.diffusion.evidence import bundle_case, layer_kind
from narrowcast.runtimes.verdicts import Verdicts

from judges import family_tables
from judges.comfyui import encoder_models as models
from judges.comfyui import runtime
from judges.comfyui.sweep import GGUF_VERSION, RUNTIMES, WEIGHT_TOLERANCE, cases, save_source
from judges.comparing import distance, failing_on_warnings

TOKENS = list(range(3, 311, 4))  # as many as CLIP needs
SETTINGS = ("num_attention_heads", "num_key_value_heads", "head_dim", "rope_theta", "rms_norm_eps")
CLOSEST = {"comfyui": "int8-channel", "gguf": "q8_0"}
USUAL = {"comfyui": "fp8-tensor", "gguf": "Q4_K_M"}  # the preset quantizes the embedding too


class Result(NamedTuple):
    outputs: dict  # of each model that was loaded
    weights: dict
    tokens: object  # of the prompt


def random_like(tensors):
    """Of a size at which each layer shows in the output, and attention is not all on one token."""
    generator, made = torch.Generator().manual_seed(0), {}
    for name, held in tensors.items():
        values = torch.randn(held.shape, generator=generator)
        if held.ndim > 1:
            values /= held[0].numel() ** 0.5 * (8 if name.endswith("SelfAttention.q.weight") else 1)
        else:
            values = (values * 3).round() / 32  # so that Gemma adds 1 to it exactly, in bfloat16
            values += not name.endswith("bias") if held.is_meta else held  # Gemma's norms start at 0
        made[name] = values.bfloat16()
    return made


def result(load, *arguments):
    gc.collect()  # ComfyUI's models hold cycles
    with failing_on_warnings("root"), torch.no_grad():
        clip, outputs = load(*arguments), {}
        for name, model in clip.cond_stage_model.named_modules():
            if isinstance(model, models.sd1_clip.SDClipModel):
                outputs[name] = torch.Tensor(model([TOKENS])[0])
        weights = runtime.weights_of(clip.cond_stage_model)
        for name, parameter in clip.cond_stage_model.named_parameters():
            if hasattr(parameter, "layout_cls"):  # an encoder decodes to float32, whatever the file's type
                weights[name] = parameter.to(dtype=torch.float32).dequantize()
        return Result(outputs, weights, clip.tokenize(PROMPT))


def compare(found, expected, original, layout, rounds_inputs=False):
    assert found.tokens == original.tokens, "it splits the prompt differently"
    for name, weight in expected.weights.items():
        assert distance(found.weights[name], weight) < WEIGHT_TOLERANCE[layout], f"{name} differs"
        # Reading could undo a mistake made in writing. Two bits lose a third.
        assert distance(found.weights[name], original.weights[name]) < 0.5, f"{name} is not the source's"
    for name, output in expected.outputs.items():
        error = distance(found.outputs[name], output)
        # Rounding the inputs costs about what rounding the weights does.
        rounding = 3 * distance(output, original.outputs[name]) if rounds_inputs else 0
        assert error < max(rounding, WEIGHT_TOLERANCE[layout]), f"its output is off by {error:.2g}"


class Trial:
    """One encoder in one layout."""

    def __init__(self, tiny, layout, folder):
        self.tiny, self.layout, self.folder = tiny, layout, folder
        self.source, self.dense, self.clip = (folder / f"{name}.safetensors" for name in ("source", "dense", "clip"))
        self.out = folder / f"encoder-Q4_K_M{LAYOUTS[layout].container.suffix}"
        self.built = models.build(tiny.model, **tiny.options)
        self.own = random_like(self.built.state_dict())
        if layout == "gguf":  # a small embedding would let the blocks amplify the node's float16 products
            self.own[tiny.known.prefixes[0] + tiny.known.build.embedding] *= 16
        self.tokenizer, self.originals = {}, {}
        if tensor := tiny.known.tokenizer:
            self.tokenizer[tensor] = torch.tensor(list(TOKENIZERS[tensor][1]()), dtype=torch.uint8)
        self.tensors = models.as_published(tiny, self.own) | self.tokenizer
        save_file(self.tensors, self.source)
        save_file(random_like(models.build(models.CLIP_L).state_dict()), self.clip)
        maxima = {name.removesuffix(".weight"): 30 for name in self.tensors if name.endswith(".weight")}
        (folder / "maxima.json").write_text(json.dumps(maxima))

    def run(self, path, kind):
        return result(models.load, [path, self.clip] if kind.endswith("+") else [path], kind.rstrip("+"), self.tiny)

    def dequantized(self, tensors):
        """Saves the source with the output's values, and returns the layers that were quantized, with their formats."""
        nc.dequantize_checkpoint(self.out, self.dense, dtype="float32", overwrite=True, threads=1)
        values = {name: own.clone() for name, own in load_file(self.dense).items()}
        save_file({name: values.get(name, own) for name, own in tensors.items()}, self.dense)
        stored = open_source(self.out).components[0].weights.values()
        return {(weight.layer, weight.scheme.format.name) for weight in stored if weight.scheme}

    def lone_file(self, kind, format, mode=None):
        """Raises if the runtime gets the model wrong."""
        recipe = {"method": format} | ({"activations": mode, "preset": False} if mode else {})
        stats = self.folder / "maxima.json" if mode == "static" else None
        # No layout is named, so this judges the default too.
        nc.quantize_checkpoint(self.source, self.out, recipe=recipe, activation_stats=stats, overwrite=True, threads=1)
        quantized = self.dequantized(self.tensors)
        if kind not in self.originals:
            self.originals[kind] = self.run(self.source, kind)
        found, expected = self.run(self.out, kind), self.run(self.dense, kind)
        compare(found, expected, self.originals[kind], self.layout, rounds_inputs=format.startswith("int8"))
        return quantized

    def pipeline_component(self, kind):
        """From transformers' folder, and against transformers' output."""
        folder = self.folder / "pipeline" / "text_encoder"
        model = models.in_transformers(self.tiny, self.built).eval()
        model.load_state_dict(random_like(model.state_dict()))
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[-1]
        model.bfloat16().save_pretrained(folder)
        folder.with_name("model_index.json").write_text("{}")
        for tensor, values in self.tokenizer.items():
            folder.with_name("tokenizer").mkdir()
            (folder.with_name("tokenizer") / TOKENIZERS[tensor][0]).write_bytes(values.numpy().tobytes())
        nc.quantize_checkpoint(folder, self.out, CLOSEST[self.layout], overwrite=True, threads=1)
        found = self.run(self.out, kind)
        error = min(distance(output, expected) for output in found.outputs.values() if output.shape == expected.shape)
        assert error < 0.05, f"from a folder, its output is off from transformers' by {error:.2g}"
        assert found.tokens == self.originals[kind].tokens, "from a folder, it splits the prompt differently"

    def all_in_one(self, bundle):
        """Returns the key of the denoiser's family."""
        whole, format = self.folder / "whole.safetensors", USUAL[self.layout]
        tensors = save_source(runtime.build(bundle.denoiser), whole, bundle.denoiser)
        parts = {name: random_like(models.build(path).state_dict()) for name, path in bundle.clips.items()}
        for holder, own in (parts | {bundle.holder: self.own}).items():
            tensors |= {f"text_encoders.{holder}.transformer.{name}": values for name, values in own.items()}
        tensors |= {f"text_encoders.{name}": values for name, values in self.tokenizer.items()}
        save_file(tensors, whole)
        recipe = {"method": format, "rules": [{"match": "re:text_encoders", "method": format}]}
        nc.quantize_checkpoint(whole, self.out, recipe=recipe, overwrite=True, threads=1)
        holders = {place[0] for layer, _ in self.dequantized(tensors) if (place := bundled_as(layer))}
        assert holders == {bundle.holder}, f"the encoders that are quantized are {holders}"
        compare(*(result(models.load_bundle, path, bundle) for path in (self.out, self.dense, whole)), self.layout)
        return open_source(whole).components[0].model.family.key


def sweep(tiny, layout, folder, only=None):
    """A failure in anything but a format raises, since the table has no place for it."""
    built = models.build(tiny.model, **tiny.options)
    for key in set(SETTINGS) & set(tiny.known.settings):
        assert tiny.known.settings[key] == getattr(built.model.config, key), f"ComfyUI has another {key}"
    real = models.as_published(tiny, built.state_dict())
    found = recognize(real)
    assert found and found.encoder is tiny.known, "narrowcast does not know it by the sizes that ComfyUI builds"
    version = runtime.VERSION if layout == "comfyui" else GGUF_VERSION
    row, layers = Verdicts(tiny.known.key, RUNTIMES[layout], version, [], {}), set()
    first, *others = tiny.types.split()
    with shrunk(tiny.name, **tiny.heads), models.tiny_models(tiny), models.detected_as_if(real):
        trial = Trial(tiny, layout, folder)
        for kind in (first, *others):
            layers |= trial.lone_file(kind, USUAL[layout])
        if tiny.hub and (tiny.hub_in_gguf or layout != "gguf"):
            trial.pipeline_component(first)
        for case, format, mode in cases(layout):
            if only and format not in only:
                continue
            try:
                quantized = trial.lone_file(first, format, mode)
            except Exception as error:
                row.failed[case] = f"{error}".partition("\n")[0][:200] or type(error).__name__
            else:
                layers |= quantized
                row.passed += [case] if format in {own for _, own in quantized} else []
        for bundle in tiny.bundles if layout == "comfyui" else ():
            row.passed.append(bundle_case(layout, bundle.holder, trial.all_in_one(bundle)))
    row.layers = sorted({layer_kind(layer) for layer, _ in layers})
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoders", nargs="*", help="by default, all")
    parser.add_argument("--formats", nargs="+", help="by default, all")
    parser.add_argument("--record", action="store_true", help="rewrite the tables, in place of checking them")
    options, by_name = parser.parse_args(), {tiny.name: tiny for tiny in models.ENCODERS}
    if options.record and options.formats:
        parser.error("--record needs all formats")
    if unknown := set(options.encoders) - set(by_name):
        parser.error(f"{min(unknown)} is none of {', '.join(by_name)}")
    gc.freeze()
    broken = []
    for tiny in map(by_name.get, options.encoders or by_name):
        for layout in RUNTIMES if "NARROWCAST_COMFYUI_GGUF" in os.environ and tiny.known.comfy_gguf else ["comfyui"]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    row = sweep(tiny, layout, Path(folder), options.formats)
                except Exception as error:
                    traceback.print_exc(limit=-2)
                    broken.append(f"{tiny.name} in {RUNTIMES[layout]}: {error!r:.300}")
                    continue
            print(f"{tiny.name} in {row.runtime}: {len(row.passed)} cases pass", *row.failed.items(), flush=True)
            if options.record:
                family_tables.record(row.runtime, [row])
            broken += family_tables.broken_promises(row.runtime, [row])
    return "\n".join(broken) or 0


if __name__ == "__main__":
    sys.exit(main())
