"""Merge adapters of every kind, and under every key that ComfyUI knows for a model, and compare with its weights."""

import argparse
import importlib
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tiny_adapters
import torch
from safetensors.torch import save_file
from tiny_adapters import adapter_layer

from narrowcast.checkpoint.lora import merge_adapters
from narrowcast.checkpoint.source import open_source
from narrowcast.models.diffusion.renaming import NATIVE, translated

from judges.comfyui import runtime
from judges.comfyui.denoisers import DENOISERS
from judges.comfyui.other_denoisers import OTHERS
from judges.comparing import failing_on_warnings
from support import to_numpy, to_torch
from tiny_denoisers import MAPPED, save_denoiser

STRENGTH, PREFIX = 0.7, "diffusion_model."
their_lora, their_patcher = (importlib.import_module(f"comfy.{name}") for name in ("lora", "model_patcher"))


class Pair:
    """One model, as ComfyUI holds it and as a source of ours."""

    def __init__(self, patcher, source, names, clip=None):
        self.patcher, self.source, self.clip = patcher, source, clip
        self.names = names  # ours, by ComfyUI's
        self.weights = patcher.model.state_dict()

    def theirs(self, tensors):
        # torch cannot take the Kronecker product of the strided factor that a LoKr with a core gives ComfyUI.
        kron = mock.patch.object(torch, "kron", lambda outer, inner, own=torch.kron: own(outer, inner.contiguous()))
        with failing_on_warnings("root"), kron:
            model, clip = runtime.sd.load_lora_for_models(
                None if self.clip else self.patcher, self.clip, tensors, STRENGTH, STRENGTH
            )
            patcher = clip.patcher if self.clip else model
            return {name: patcher.patch_weight_to_device(name, return_weight=True) for name in patcher.patches}

    def ours(self, path):
        """The changed weights, and the warnings."""
        source = open_source(self.source)
        (component,) = merge_adapters(source, (path, STRENGTH))
        weights = component.weights
        if self.source.is_dir():
            weights = {own.weight.name: own.weight for own in translated(weights, component.model.family, NATIVE)}
        changed = {n: w for n, w in weights.items() if any(own.unedited is not own for own in w.lineage())}
        return {name: weight.load() for name, weight in changed.items()}, source.faults

    def differences(self, tensors):
        tensors, path = {key: to_torch(values) for key, values in tensors.items()}, self.source.with_name("adapter")
        save_file(tensors, path)
        theirs, (ours, faults) = self.theirs(tensors), self.ours(path)
        found = [fault.cause for fault in faults]
        for name, expected in theirs.items():
            own, expected = ours.pop(self.names[name], None), to_numpy(expected.float())
            if own is None or own.size != expected.size or not np.allclose(own.ravel(), expected.ravel(), 1e-4, 1e-5):
                found.append(f"{name} differs")
        return found + [f"{name} is changed only by narrowcast" for name in ours]


def _patcher(tiny):
    config = runtime.detection.model_config_from_unet_config(tiny.config | tiny.as_if)
    config.unet_config.update(tiny.config | tiny.forced)
    config.set_inference_dtype(torch.float32, None)
    return their_patcher.ModelPatcher(config.get_model(dict(tiny.extras), ""), torch.device("cpu"), torch.device("cpu"))


def _randomized(model, prefix=""):
    torch.manual_seed(0)
    held = {name: values for name, values in model.state_dict().items() if name.startswith(prefix)}
    return {name: values.normal_(0, 0.1) if values.is_floating_point() else values for name, values in held.items()}


def native_pair(tiny, folder):
    patcher, names = _patcher(tiny), {}
    tensors = _randomized(patcher.model, PREFIX)
    for name in tensors:
        names[name] = tiny.prefix + name.removeprefix(PREFIX)
        for theirs, published in tiny.spelling.items():
            names[name] = names[name].replace(theirs, published)
    save_file({names[name]: values.clone() for name, values in tensors.items()}, folder / "native.safetensors")
    return Pair(patcher, folder / "native.safetensors", names)


def diffusers_pair(tiny, folder):
    """ComfyUI gets the dense model under its native names, and narrowcast the diffusers folder."""
    save_denoiser(tiny.family, folder / "diffusers")
    component = open_source(folder / "diffusers").components[0]
    weights = [own.weight for own in translated(component.weights, component.model.family, NATIVE)]
    tensors = {weight.name: to_torch(weight.load()).float() for weight in weights}
    patcher = _patcher(tiny)
    names = {id(values): name for name, values in tensors.items()}
    renamed = patcher.model.model_config.process_unet_state_dict(dict(tensors))
    for name, values in renamed.items():  # its own config has other sizes
        owner, _, last = name.rpartition(".")
        try:
            setattr(patcher.model.diffusion_model.get_submodule(owner), last, torch.nn.Parameter(values, False))
        except AttributeError:  # or fewer blocks
            continue
    return Pair(patcher, folder / "diffusers", {PREFIX + name: names[id(values)] for name, values in renamed.items()})


def known_keys(pair):
    """Each key that ComfyUI takes, the weight that it goes to, and the shape that it changes."""
    if pair.clip:
        keys = their_lora.model_lora_keys_clip(pair.clip.cond_stage_model, {})
    else:
        keys = their_lora.model_lora_keys_unet(pair.patcher.model, {})
    for key, target in keys.items():
        name, part, *_ = (target, None) if isinstance(target, str) else target
        if name in pair.names and name in pair.weights and (held := pair.weights[name]).is_floating_point():
            rows = len(held[part[1] :][: part[2]]) if part else len(held) if held.ndim else 0
            # It assumes as many keys as queries, and Flux 1's feed-forward. No adapter has those shapes elsewhere.
            is_miscut = part and part[1] and len(held) < 3 * part[2] and name.endswith(".qkv.weight")
            is_miscut = is_miscut or (part and key.endswith("proj_mlp") and part[1] + part[2] != len(held))
            if rows and held.numel() and not is_miscut:
                yield key, name, (rows, *held.shape[1:])


def every_key(pair):
    """As many adapters as there are keys for one weight."""
    adapters, counts = {}, {}
    for seed, (key, name, shape) in enumerate(known_keys(pair)):
        counts[name] = counts.get(name, 0) + 1
        kind = "lora" if len(shape) > 1 and name.endswith(".weight") else "diff"
        tensors = adapters.setdefault(counts[name], {})
        tensors |= adapter_layer(kind, key, shape, seed)[0]
        bias = pair.weights.get(name.removesuffix("weight") + "bias")
        if bias is not None and counts[name] == 1:
            adapters.setdefault("biases", {})[f"{key}.diff_b"] = np.linspace(1, 2, len(bias), dtype=np.float32)
    return adapters.values()


def every_kind(pair, key, shape):
    for kind in tiny_adapters.LINEAR if len(shape) == 2 else tiny_adapters.CONVOLUTION:
        yield adapter_layer(kind, key, shape)[0]


def _judged(label, pair, adapters):
    failures, keys = [], 0
    for tensors in adapters:
        keys += len(tensors)
        try:
            failures += [f"{label}, with {next(iter(tensors))}: {text}" for text in pair.differences(tensors)[:3]]
        except (ValueError, AssertionError) as error:
            failures.append(f"{label}, with {next(iter(tensors))}: {error}")
    print(f"{label}: {keys} tensors, {len(failures)} failures", *failures[:4], sep="\n    ", flush=True)
    return failures if keys else [f"{label}: nothing was judged"]


def judge_family(family, folder):
    variants, failures = [tiny for tiny in DENOISERS + OTHERS if tiny.family == family], []
    for tiny in variants[1:3] if family == "Wan" else variants:  # its other variants only add layers
        pair = native_pair(tiny, folder)
        failures += _judged(f"{family} {tiny.variant}".strip(), pair, every_key(pair))
    if family in MAPPED:
        pair = diffusers_pair(variants[-1], folder)
        failures += _judged(f"{family} from diffusers", pair, every_key(pair))
    return failures


def _last(family):
    return [tiny for tiny in DENOISERS if tiny.family == family][-1]


def judge_kinds(folder):
    pair = native_pair(_last("Flux"), folder)
    adapters = [
        *every_kind(pair, "lora_unet_double_blocks_0_img_mlp_2", (256, 1024)),
        *every_kind(pair, "lycoris_single_transformer_blocks_0_proj_mlp", (1024, 256)),
    ]
    failures = _judged("Kinds on linear layers", pair, adapters)
    failures += _judged("Converted files", pair, converted(pair))
    pair = native_pair(_last("SD 1 and 2"), folder)
    adapters = every_kind(pair, "lora_unet_up_blocks_0_resnets_0_conv1", (64, 128, 3, 3))
    return failures + _judged("Kinds on a convolution", pair, adapters)


def converted(pair):
    """Black Forest Labs' control adapter, which widens a layer; and one that says that it does."""
    rows, cols = pair.weights[f"{PREFIX}img_in.weight"].shape
    up, down = (
        np.linspace(-1, 1, math.prod(shape), dtype=np.float32).reshape(shape) for shape in ((rows, 2), (2, 2 * cols))
    )
    control = {"img_in.lora_A.weight": down, "img_in.lora_B.weight": up, "img_in.lora_B.bias": up[:, 0]}
    yield control | {"single_blocks.0.norm.key_norm.scale": down[0, :128]}
    halves = {"lora_A.weight": down, "lora_B.weight": up, "reshape_weight": np.array([rows, 2 * cols])}
    yield {f"{PREFIX}img_in.{ending}": values for ending, values in halves.items()}


def judge_encoders(folder):
    """Those of an all-in-one SD3 file: two CLIPs and a T5."""
    clip_model, t5 = (importlib.import_module(f"comfy.{name}") for name in ("clip_model", "text_encoders.t5"))
    operations = importlib.import_module("comfy.ops").manual_cast
    clip = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    clip |= {"hidden_act": "gelu", "max_position_embeddings": 8, "eos_token_id": 1}
    sizes = {"num_layers": 1, "d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 64, "vocab_size": 16}
    sizes |= {"dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True, "model_type": "t5"}
    encoders = torch.nn.Module()
    for name in ("clip_l", "clip_g", "t5xxl"):
        kind, config = (t5.T5, sizes) if name == "t5xxl" else (clip_model.CLIPTextModel, clip)
        encoders.add_module(name, torch.nn.ModuleDict({"transformer": kind(config, torch.float32, "cpu", operations)}))
    tensors = {f"text_encoders.{name}": values.clone() for name, values in _randomized(encoders).items()}
    tensors["model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight"] = torch.zeros(3, 1)
    save_file(tensors, folder / "bundle.safetensors")

    holder = runtime.sd.CLIP(no_init=True)
    holder.cond_stage_model = encoders
    holder.patcher = their_patcher.ModelPatcher(encoders, torch.device("cpu"), torch.device("cpu"))
    holder.tokenizer = holder.layer_idx = holder.use_clip_schedule = holder.apply_hooks_to_conds = None
    holder.tokenizer_options = {}
    names = {name: f"text_encoders.{name}" for name in encoders.state_dict()}
    pair = Pair(holder.patcher, folder / "bundle.safetensors", names, holder)
    return _judged("Text encoders", pair, every_key(pair))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help="families, kinds or encoders; by default, all")
    others, failures = {"kinds": judge_kinds, "encoders": judge_encoders}, []
    for subject in parser.parse_args().subjects or [*others, *dict.fromkeys(t.family for t in DENOISERS + OTHERS)]:
        with tempfile.TemporaryDirectory() as name, torch.no_grad():
            failures += others[subject](Path(name)) if subject in others else judge_family(subject, Path(name))
    return f"{len(failures)} failures" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
