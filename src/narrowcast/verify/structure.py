"""Whether a component's layers fit together: that all are there, with their activation scales, and fusable."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError
from narrowcast.formats.arrays import Array
from narrowcast.formats.table import TENSOR
from narrowcast.layouts.weights import Weight
from narrowcast.recipes.model import fused_group, module_group
from narrowcast.verify.findings import Finding
from narrowcast.verify.scan import stored_name

_DECODER_LAYER = re.compile(r"((?:model\.)?(?:language_model\.)?(?:model\.)?layers)\.(\d+)\.")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale")


def check_completeness(component: Component) -> Iterator[Finding]:
    """Blocks and the output head, which a language model's config promises. Loaders may fill them with noise."""
    names, model = component.weights.keys(), component.model
    if any(fault.fatal for fault in component.faults) or not any(n.endswith("embed_tokens.weight") for n in names):
        return
    blocks = [match for name in names if (match := _DECODER_LAYER.match(name))]
    depth, present = model.setting("num_hidden_layers"), {int(match[2]) for match in blocks}
    if blocks and type(depth) is int and (lacking := depth - sum(number < depth for number in present)) > 0:
        first = next(number for number in range(depth) if number not in present)
        cause = f"The config has {depth:,} layers, and the checkpoint lacks {lacking:,} of them, such as this one."
        yield Finding.of("missing-weight", f"{blocks[0][1]}.{first}", cause)
    is_untied = model.setting("tie_word_embeddings") is False
    has_head = any("head" in name or name.startswith("output") for name in names)
    if is_untied and not has_head and "ForCausalLM" in str(model.config.get("architectures")):
        yield Finding.of("missing-weight", "lm_head.weight", "It is absent, and the config does not tie it.")


def check_activations(component: Component) -> Iterator[Finding]:
    if component.layout is None:
        return
    modules = {module for name in component.weights if not name.endswith(_INPUT_SCALES) for module in _modules(name)}
    for name, weight in component.weights.items():
        if weight.scheme and weight.scheme.activations.startswith("static") and "input_scale" not in weight.parts:
            cause = "The config declares static activations, but the layer has no input scale."
            yield Finding.of("missing-activation-scale", name, cause)
        elif name.endswith(_INPUT_SCALES) and name.rpartition(".")[0] not in modules:
            yield Finding.of("orphan-scale", name, "It is the input scale of a layer that has no weight.")
    kv_cache = component.layout.config_of(component.bundle).get("kv_cache_scheme")
    if isinstance(kv_cache, dict) and not kv_cache.get("dynamic") and not _has_kv_scales(component):
        cause = "The config declares a static KV-cache scheme, but no layer has KV-cache scales."
        yield Finding.of("missing-kv-scale", component.bundle.label, cause)


def _modules(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _has_kv_scales(component: Component) -> bool:
    return bool(component.contents.kv_scales) or any(n.endswith(("k_scale", "kv_scale")) for n in component.weights)


def check_fusing(component: Component) -> Iterator[Finding]:
    if component.layout is None or not component.layout.fuses:
        return
    for first, *others in _groups(component, fused_group):
        if odd := next((other for other in others if _kind(other) != _kind(first)), None):
            cause = f"It is {_kind(odd)}, but runtimes merge it with {first.name}, which is {_kind(first)}."
            yield Finding.of("fused-formats", odd.name, cause)
        elif first.scheme and first.scheme.format.outer == TENSOR:
            yield from _unequal_scales(first, others)
    if not component.layout.mixes_within_experts:
        for first, *others in _groups(component, module_group):
            unlike = (other for other in others if _kind(other) != _kind(first))
            if odd := next((w for w in unlike if fused_group(w.layer) != fused_group(first.layer)), None):
                cause = (
                    f"It is {_kind(odd)} and {first.name} is {_kind(first)}, but servers give a block's experts one."
                )
                yield Finding.of("mixed-experts", odd.name, cause)


def _groups(component: Component, key: Callable[[str], str]) -> list[list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in component.weights.values():
        if len(weight.shape) > 1 and not weight.name.endswith("bias"):
            groups.setdefault(key(weight.layer), []).append(weight)
    return [group for group in groups.values() if len(group) > 1]


def _kind(weight: Weight) -> str:
    if weight.scheme is None:
        return weight.stored_as or "dense"
    return f"{weight.scheme.format.label} (activations {weight.scheme.activations})"


def _unequal_scales(first: Weight, others: list[Weight]) -> Iterator[Finding]:
    try:
        wanted, *scales = map(_tensor_scale, (first, *others))
    except CheckpointError:  # the scan reports it
        return
    for other, scale in zip(others, scales, strict=True):
        if np.isfinite([scale, wanted]).all() and not np.allclose(scale, wanted, rtol=1e-6, atol=0):
            cause = (
                f"It is {scale.item():.6g}, and that of {first.name} is {wanted.item():.6g}. "
                "Runtimes merge these layers and apply one of the scales to all."
            )
            yield Finding.of("fused-scales", stored_name(other, "outer_scale"), cause)


def _tensor_scale(weight: Weight) -> Array:
    return next(weight.scan({"outer_scale"}))["outer_scale"]
