"""Whether a component's layers fit together: declared, with their activation scales, and fusable."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError
from narrowcast.formats.bits import Array
from narrowcast.formats.format import TENSOR
from narrowcast.layouts.layout import Layout
from narrowcast.models.model_map import fused_group, module_group
from narrowcast.models.names import naming_of
from narrowcast.verify.check.findings import Finding
from narrowcast.verify.check.values import stored_name
from narrowcast.weights.weight import Weight

_NUMBER = re.compile(r"\d+")
_KEY_PROJECTIONS = ("k_proj", "qkv_proj", "query_key_value", "kv_b_proj")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale")


def check_declared(component: Component) -> Iterator[Finding]:
    """Codes that only their shapes give away, in a model whose loaders go by its config."""
    layout, files = component.layout, component.files
    if layout is None or not any(weight.scheme for weight in component.weights.values()) or layout.is_declared(files):
        return
    is_language = any(name.endswith("embed_tokens.weight") for name in component.weights)
    if "model_type" in files.config or (is_language and not files.is_lone):
        lacks = "its config.json has no quantization_config" if files.config else "it has no config.json"
        yield Finding.of("missing-config", files.label, f"Its weights are quantized, but {lacks}.")
    elif "_class_name" in files.config and not _has_own_naming(component, layout):
        cause = "Its weights are quantized, but its config.json has no quantization_config."
        yield Finding.of("missing-config", files.label, cause)


def _has_own_naming(component: Component, layout: Layout) -> bool:
    """Whether it has the names under which this layout's runtime, which reads no config, looks for it."""
    family = component.model.family
    wanted = layout.naming_by_family.get(family.name, layout.naming)
    return not layout.methods and naming_of(component.weights, family) in (None, wanted)


def check_activations(component: Component) -> Iterator[Finding]:
    if component.layout is None:
        return
    modules: set[str] = set()
    if any(name.endswith(_INPUT_SCALES) for name in component.weights):
        modules = {
            module for name in component.weights if not name.endswith(_INPUT_SCALES) for module in _modules(name)
        }
    for name, weight in component.weights.items():
        if weight.scheme and weight.scheme.activations.startswith("static") and "input_scale" not in weight.parts:
            cause = "The config declares static activations, but the layer has no input scale."
            yield Finding.of("missing-activation-scale", name, cause)
        elif name.endswith(_INPUT_SCALES) and name.rpartition(".")[0] not in modules:
            yield Finding.of("orphan-scale", name, "It is the input scale of a layer that has no weight.")


def check_kv_scales(component: Component) -> Iterator[Finding]:
    if component.layout is None:
        return
    config, scales = component.layout.config_of(component.files), component.contents.kv_scales
    scheme, nested = config.get("kv_cache_scheme"), config.get("quantization")
    is_static = isinstance(scheme, dict) and not scheme.get("dynamic")
    is_static |= isinstance(nested, dict) and str(nested.get("kv_cache_quant_algo")).upper() == "FP8"
    if is_static and not _has_kv_scales(component):
        cause = "The config declares a static KV-cache scheme, but no layer has KV-cache scales."
        yield Finding.of("missing-kv-scale", component.files.label, cause)

    kinds = {_NUMBER.sub("*", name.rpartition(".")[0]) for name in scales}
    for weight in component.weights.values() if scales else ():
        module, _, projection = weight.layer.rpartition(".")
        is_attention = projection in _KEY_PROJECTIONS and _NUMBER.sub("*", module) in kinds
        if is_attention and not component.model.is_draft(weight.name):
            for name in (f"{module}.k_scale", f"{module}.v_scale"):
                if name not in scales:
                    yield Finding.of(
                        "missing-kv-scale", name, "It is absent, although other KV-cache scales are stored."
                    )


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
