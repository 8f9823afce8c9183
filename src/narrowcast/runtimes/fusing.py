"""What layers must share where runtimes merge them into one matrix, or load them as one module."""

import math
from collections.abc import Callable, Iterable, Iterator

from narrowcast.formats.format import TENSOR, Scheme
from narrowcast.layouts.layout import Layout
from narrowcast.models.model_map import ModelMap
from narrowcast.weights.weight import Weight


def unlike(
    weights: Iterable[Weight], group_of: Callable[[str], str], kind_of: Callable[[Weight], object]
) -> Iterator[tuple[Weight, Weight]]:
    """Each weight that is of another kind than the first of its group, after that first one."""
    firsts: dict[str, Weight] = {}
    for weight in weights:
        first = firsts.setdefault(group_of(weight.layer), weight)
        if first is not weight and kind_of(first) != kind_of(weight):
            yield first, weight


def scheme_group(layout: Layout, model: ModelMap, layer: str) -> str:
    """A name that is the same for the layers that must have one scheme."""
    module = model.module_group(layer)
    fused = model.fused_group(layer) if layout.mixes_within_experts else module
    return module if fused == module else module + fused.rpartition(".")[2]


def unequal_scales(weights: Iterable[Weight], model: ModelMap, tolerance: float = 0) -> Iterator[tuple[Weight, Weight]]:
    """Likewise for tensor scales on top of block scales. Runtimes apply one to all, with at most a warning."""
    scales = {}
    for weight in weights:
        if weight.scheme and weight.scheme.format.outer == TENSOR and model.fused_group(weight.layer) != weight.layer:
            scales[weight] = tensor_scale(weight)
    for first, other in unlike(scales, model.fused_group, scales.get):
        if not math.isclose(scales[first], scales[other], rel_tol=tolerance):
            yield first, other


def tensor_scale(weight: Weight) -> float:
    return float(next(weight.scan({"outer_scale"}))["outer_scale"].item())


def described(scheme: Scheme | None) -> str:
    return "dense" if scheme is None else f"{scheme.format.label} (activations {scheme.activations})"
