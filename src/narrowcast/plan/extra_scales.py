"""Scales that are no part of a weight: static input scales from measured maxima, and those of the KV cache."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from narrowcast.checkpoint.source import Component
from narrowcast.containers import safetensors
from narrowcast.errors import InvalidValueError
from narrowcast.io.file import SourceFile
from narrowcast.layouts.layout import Layout
from narrowcast.plan.steps import Step, dense_step, some_layers
from narrowcast.weights.placed import origin
from narrowcast.weights.weight import DenseWeight, Weight

MAXIMUM_SUFFIX = ".input_absmax"
KV_SCALE = "KV-cache scale"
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
    weights: Iterable[Weight], maxima: Mapping[str, float], component: Component, fused: bool
) -> dict[str, float]:
    """The maximum of each layer that has one under any of its names. Fused layers have one input, so share theirs."""
    if not maxima:
        return {}
    found: dict[str, float] = {}
    shared: dict[str, float] = {}
    for weight in weights:
        if names := [name for name in component.names_of(origin(weight).layer) if name in maxima]:
            found[weight.layer], group = maxima[names[0]], component.model.fused_group(weight.layer)
            shared[group] = max(maxima[names[0]], shared.get(group, 0))
    return {layer: shared[component.model.fused_group(layer)] for layer in found} if fused else found


def missing_maxima(given: Mapping[str, float], found: Mapping[str, float], steps: Sequence[Step]) -> list[str]:
    """A warning, where a file of maxima leaves out quantized layers. `found` comes from `maxima_for`."""
    if not given or PENDING in given.values():
        return []
    unscaled = (step.weight.layer for step in steps if step.scheme and step.scheme.activations != "static")
    missing = [layer for layer in unscaled if layer not in found]
    if not missing:
        return []
    return [
        f"{some_layers(missing)} have no activation maximum, and so no static input scale. "
        f"The maxima have names such as {next(iter(given))}."
    ]


def kv_scale_steps(component: Component, layout: Layout | None) -> tuple[list[Step], list[str]]:
    """Steps for the source's KV-cache scales, and the names of the scales for which the layout has no place."""
    suffixes = layout.kv_scales if layout else {}
    steps, lost = [], [entry.name for entry in component.contents.extras if not component.contents.is_unused(entry)]
    for name, entry in component.contents.kv_scales.items():
        ours = next((suffix for suffix in suffixes if name.endswith(suffix)), None)
        is_by_head = entry.shape[1:] == (1, 1) and layout is not None and layout.has_kv_scales_by_head
        if layout is None or ours is None or not (is_by_head or DenseWeight.of(entry).size == 1):
            lost.append(entry.name)
            continue
        weight = DenseWeight.of(entry, name.removesuffix(ours) + suffixes[ours])
        steps.append(
            dense_step(weight if is_by_head else replace(weight, shape=layout.kv_scale_shape), KV_SCALE, entry.dtype)
        )
    return steps, lost
