"""Whether a component's layers fit together: declared, with their activation scales, and fusable."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError
from narrowcast.findings import Finding
from narrowcast.layouts.layout import Layout
from narrowcast.models import roles
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import KEY_PROJECTIONS, is_matrix
from narrowcast.runtimes.fusing import described, tensor_scale, unequal_scales, unlike
from narrowcast.verify.check.values import stored_name
from narrowcast.weights.weight import Weight

_NUMBER = re.compile(r"\d+")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale")


def check_declared(component: Component) -> Iterator[Finding]:
    """Codes that only their shapes give away, in a model whose loaders go by its config."""
    layout, files = component.layout, component.files
    if layout is None or not any(weight.scheme for weight in component.weights.values()) or layout.is_declared(files):
        return
    is_language = any(name.endswith(f"{roles.TOKEN_TABLE}.weight") for name in component.weights)
    if "model_type" in files.config or files.is_consolidated or (is_language and not files.is_lone):
        lacks = f"its {files.config_name} has no quantization_config" if files.config else "it has no config.json"
        yield Finding.of("missing-config", files.label, f"Its weights are quantized, but {lacks}.")
    elif "_class_name" in files.config and not _has_own_naming(component, layout):
        cause = "Its weights are quantized, but its config.json has no quantization_config."
        yield Finding.of("missing-config", files.label, cause)


def _has_own_naming(component: Component, layout: Layout) -> bool:
    """Whether it has the names under which this layout's runtime, which reads no config, looks for it."""
    return not layout.methods and component.model.naming in (None, layout.naming_for(component.model.family))


def check_activations(component: Component) -> Iterator[Finding]:
    if component.layout is None:
        return
    modules: set[str] = set()
    if any(name.endswith(_INPUT_SCALES) for name in component.weights):
        modules = {
            module for name in component.weights if not name.endswith(_INPUT_SCALES) for module in _modules(name)
        }
    scaled = {
        entry.name.rpartition(".")[0] for entry in component.contents.extras if entry.name.endswith(_INPUT_SCALES)
    }
    for name, weight in component.weights.items():
        has_scale = "input_scale" in weight.parts or weight.layer in scaled
        if weight.scheme and weight.scheme.activations.startswith("static") and not has_scale:
            cause = "The config declares static activations, but the layer has no input scale."
            yield Finding.of("missing-activation-scale", name, cause)
        elif name.endswith(_INPUT_SCALES) and name.rpartition(".")[0] not in modules:
            yield Finding.of("orphan-scale", name, "It is the input scale of a layer that has no weight.")


def check_kv_scales(component: Component) -> Iterator[Finding]:
    if component.layout is None:
        return
    config, scales = component.layout.config_of(component.files), component.contents.kv_scales
    scheme = config.get("kv_cache_scheme")
    is_static = isinstance(scheme, dict) and not scheme.get("dynamic") and not component.layout.may_cast_cache
    if is_static and not _has_kv_scales(component):
        cause = "The config declares a static KV-cache scheme, but no layer has KV-cache scales."
        yield Finding.of("missing-kv-scale", component.files.label, cause)

    kinds = {_NUMBER.sub("*", name.rpartition(".")[0]) for name in scales}
    for weight in component.weights.values() if scales else ():
        module, _, projection = weight.layer.rpartition(".")
        is_attention = projection in KEY_PROJECTIONS and _NUMBER.sub("*", module) in kinds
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
    names = (*component.weights, *(entry.name for entry in component.contents.extras))
    return bool(component.contents.kv_scales) or any(name.endswith(("k_scale", "kv_scale")) for name in names)


def check_fusing(component: Component) -> Iterator[Finding]:
    if component.layout is None or not component.layout.fuses:
        return
    matrices = [weight for weight in component.weights.values() if is_matrix(weight)]
    fused_group, module_group = component.model.fused_group, component.model.module_group
    found: dict[str, Finding] = {}  # one for each group
    for first, odd in unlike(matrices, fused_group, _kind):
        cause = f"It is {_kind(odd)}, but runtimes merge it with {first.name}, which is {_kind(first)}."
        found.setdefault(fused_group(odd.layer), Finding.of("fused-formats", odd.name, cause))
    yield from _unequal_scales(
        [weight for weight in matrices if fused_group(weight.layer) not in found], component.model
    )
    for first, odd in () if component.layout.mixes_within_experts else unlike(matrices, module_group, _kind):
        if fused_group(odd.layer) != fused_group(first.layer):
            cause = f"It is {_kind(odd)} and {first.name} is {_kind(first)}, but servers give a block's experts one."
            found.setdefault(module_group(odd.layer), Finding.of("mixed-experts", odd.name, cause))
    yield from found.values()


def _unequal_scales(weights: list[Weight], model: ModelMap) -> Iterator[Finding]:
    with suppress(CheckpointError):  # the scan reports it, and a scale that is not finite
        for first, other in unequal_scales(weights, model, tolerance=1e-6):
            wanted, scale = tensor_scale(first), tensor_scale(other)
            cause = (
                f"It is {scale:.6g}, and that of {first.name} is {wanted:.6g}. "
                "Runtimes merge these layers and apply one of the scales to all."
            )
            if math.isfinite(scale) and math.isfinite(wanted):
                yield Finding.of("fused-scales", stored_name(other, "outer_scale"), cause)


def _kind(weight: Weight) -> str:
    return weight.stored_as or described(weight.scheme)
