"""Scales that belong to no weight: they travel, or their loss is said aloud."""

from dataclasses import replace

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.weights import DenseWeight
from narrowcast.pipeline.steps import Outcome, Step, dense_step

KV_SCALE = "KV-cache scale"


def kv_scale_steps(outcome: Outcome, required: bool) -> list[Step]:
    """Steps for the KV-cache scales. What the target cannot hold is refused if `required`, else a warning."""
    contents, layout = outcome.component.contents, outcome.layout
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
        outcome.warnings.append(f"{len(lost)} activation or KV-cache tensors, such as {lost[0]}, are dropped.")
    return steps
