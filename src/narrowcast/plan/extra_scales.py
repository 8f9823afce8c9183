"""Measured input maxima, from a file, as static activation scales."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from narrowcast.checkpoint.source import Component
from narrowcast.containers import safetensors
from narrowcast.errors import InvalidValueError
from narrowcast.io.file import SourceFile
from narrowcast.models.model_map import fused_group
from narrowcast.models.names import rename
from narrowcast.plan.steps import ComponentPlan, Step, dense_step
from narrowcast.weights.weight import DenseWeight

MAXIMUM_SUFFIX = ".input_absmax"
PENDING = math.inf  # stands in a plan for a maximum that calibration is going to measure


def read_input_maxima(path: str | os.PathLike[str]) -> dict[str, float]:
    """By layer, from JSON (`{layer: maximum}`, also under "absmax") or from safetensors (`layer.input_absmax`)."""
    file = SourceFile.local(Path(path).expanduser())
    found: Mapping[str, object]
    if file.location.lower().endswith(".json"):
        document = file.read_json()
        found = nested if isinstance(nested := document.get("absmax"), dict) else document
    else:
        entries = [entry for entry in safetensors.read_header(file)[0] if entry.name.endswith(MAXIMUM_SUFFIX)]
        found = {entry.name: float(entry.read().astype("f8").max(initial=0)) for entry in entries}
    maxima = {}
    for name, value in found.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise InvalidValueError(
                f"{file}: The maximum of {name} is {value!r}, not a positive number. Measure it again."
            )
        maxima[name.removesuffix(MAXIMUM_SUFFIX).removesuffix(".weight")] = float(value)
    if not maxima:
        raise InvalidValueError(f"{file} holds no input maximum. Give tensors named LAYER{MAXIMUM_SUFFIX}, or JSON.")
    return maxima


def maxima_for(
    layers: Sequence[str], maxima: Mapping[str, float], component: Component, fused: bool
) -> dict[str, float]:
    """The maximum of each layer that has one under any of its names. Fused layers have one input, so share theirs."""
    found = {}
    for layer in layers if maxima else ():
        renamed = (rename(layer, component.model.family, naming) for naming in ("native", "diffusers"))
        if name := next((name for name in (component.prefix + layer, layer, *renamed) if name in maxima), None):
            found[layer] = maxima[name]
    shared: dict[str, float] = {}
    for layer, maximum in found.items() if fused else ():
        shared[fused_group(layer)] = max(maximum, shared.get(fused_group(layer), 0))
    return {layer: shared.get(fused_group(layer), maximum) for layer, maximum in found.items()}


def missing_maxima(given: Mapping[str, float], found: Mapping[str, float], steps: Sequence[Step]) -> list[str]:
    """A warning, where a file of maxima leaves out quantized layers. `found` comes from `maxima_for`."""
    unscaled = (step.weight.layer for step in steps if step.scheme and step.scheme.activations != "static")
    missing = [layer for layer in unscaled if layer not in found]
    if not given or not missing or PENDING in given.values():
        return []
    return [
        f"{len(missing)} layers, such as {missing[0]}, have no activation maximum, and so no static input scale. "
        f"The maxima have names such as {next(iter(given))}."
    ]


KV_SCALE = "KV-cache scale"


def kv_scale_steps(planned: ComponentPlan, required: bool) -> list[Step]:
    """Steps for the KV-cache scales. What the target cannot hold is refused if `required`, else a warning."""
    contents, layout = planned.component.contents, planned.layout
    names = layout.kv_scales if layout else {}
    steps, lost = [], [entry.name for entry in contents.extras]
    for name, entry in contents.kv_scales.items():
        ours = next((suffix for suffix in names if name.endswith(suffix)), None)
        if layout is None or ours is None or DenseWeight.of(entry).size != 1:
            lost.append(entry.name)
            continue
        weight = replace(DenseWeight.of(entry, name.removesuffix(ours) + names[ours]), shape=layout.kv_scale_shape)
        steps.append(dense_step(weight, KV_SCALE, entry.dtype))
    if lost and required and layout:
        raise InvalidValueError(
            f"{lost[0]}: The {layout.name} layout has no place for this scale, and converting drops nothing. "
            "Choose another layout, or use 'narrowcast quantize', which leaves it out."
        )
    if lost:
        planned.warnings.append(f"{len(lost)} activation or KV-cache tensors, such as {lost[0]}, are dropped.")
    return steps
