"""Deciding how a component's codes and scales move to another layout, and refusing where a value would change."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.codec.tensor import recast_scales
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.formats.bits import Array
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.format import TENSOR, Format, Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.layouts.row import MODEL, LayoutRow
from narrowcast.models import families
from narrowcast.models.experts import split_experts, stack_experts
from narrowcast.models.model_map import ModelMap, fused_group, looks_like_experts, stacked_experts
from narrowcast.plan.extra_scales import kv_scale_steps, maxima_for, missing_maxima
from narrowcast.plan.fusing import require_family, require_loadable_mix
from narrowcast.plan.steps import ComponentPlan, Step, dense_step, quantized_step
from narrowcast.plan.targets import activation_mode
from narrowcast.weights.weight import Weight

_OPTIONAL_PARTS = {"zero_points": "zero points", "group_index": "reordered groups", "smoothing": "smoothing scales"}
_NOT_LINEAR = re.compile("|".join(families.DENSE[kind] for kind in families.NOT_LINEAR))
_WIDENED = "same values, since loaders would not decode it"


class LossyError(InvalidValueError):
    """Converting would change a value. `format` is what quantizing to the layout would have to be asked for."""

    def __init__(self, cause: str, format: Format | None) -> None:
        super().__init__(cause)
        self.format = format


def plan_converting(component: Component, layout: Layout, input_maxima: Mapping[str, float]) -> ComponentPlan:
    planned = ComponentPlan(component, layout, [])
    weights = [_without_neutral_parts(weight) for weight in _as_the_layout_stacks(component, layout)]
    # One config describes all layers, so where any has zero points, all store them.
    asymmetric = {weight.scheme.format.block for weight in weights if weight.scheme and "zero_points" in weight.parts}
    maxima = maxima_for([weight.layer for weight in weights], input_maxima, component, layout.fuses)
    for weight in weights:
        if _loads_only_dense(weight, component.model, layout):
            planned.steps.append(dense_step(weight, _WIDENED, "F32"))
        elif weight.decoded:
            raise LossyError(
                f"{weight.name}: {layout.name} cannot hold its {weight.stored_as or 'codes'} as they are.", None
            )
        elif weight.scheme is None:
            planned.steps.append(dense_step(weight, "dense in the source", component.dtype))
        else:
            with naming_errors(weight.name):
                format = replace(weight.scheme.format, zero_point=weight.scheme.format.block in asymmetric)
                planned.steps.append(_repack(weight, format, planned, maxima.get(weight.layer)))
    planned.warnings += _widening_warnings(planned) + missing_maxima(input_maxima, maxima, planned.steps)
    try:
        require_loadable_mix(planned.steps, layout, "Converting cannot change that.", layout.fuses)
    except InvalidValueError as error:
        raise LossyError(str(error), next(step.scheme.format for step in planned.steps if step.scheme)) from None
    if layout.fuses:
        _require_shared_scales(planned.steps, layout)
    planned.steps += kv_scale_steps(planned, required=True)
    planned.warnings[:] = dict.fromkeys(planned.warnings)
    return planned


def _loads_only_dense(weight: Weight, model: ModelMap, layout: Layout) -> bool:
    """Whether a quantized weight has to be written as the float32 values that it decodes to."""
    if weight.decoded:  # such as the K-quantized head of a Q4_0 file
        return not layout.quantizes_any_tensor and model.why_dense(weight) is not None
    if weight.scheme is None or layout.quantizes_any_tensor:
        return False
    name, blocks = f".{weight.layer}.", model.family.blocks
    return bool(_NOT_LINEAR.search(name) or (blocks and not re.search(rf"\.({blocks})\.\d+\.", name)))


def _widening_warnings(planned: ComponentPlan) -> list[str]:
    assert planned.layout is not None
    widened = [step.weight.name for step in planned.steps if step.reason == _WIDENED]
    if not widened:
        return []
    cause = f"loaders of {planned.layout.name} would not decode"
    if not any(step.scheme for step in planned.steps):
        raise LossyError(f"{widened[0]}: Only weights like this are quantized, which {cause}.", None)
    return [f"{len(widened)} weights that {cause}, such as {widened[0]}, are written as float32, with the same values."]


def _as_the_layout_stacks(component: Component, layout: Layout) -> list[Weight]:
    weights, model = list(component.weights.values()), component.model
    if layout.stacks_of is None:
        pieces = (
            split_experts(w, component.weights, model) if w.scheme and looks_like_experts(w) else [w] for w in weights
        )
        return [piece for group in pieces for piece in group]
    require_family(component, layout)
    weights = stack_experts(weights, model)
    for weight in weights:
        if weight.scheme and not (stacked_experts(weight) and weight.transposed):
            cause = f"{weight.name}: The {layout.name} layout holds only the experts of {layout.stacks_of} models."
            raise LossyError(cause, weight.scheme.format)
    return weights


def _without_neutral_parts(weight: Weight) -> Weight:
    """The weight, claiming only those optional parts that change a value."""
    claimed = weight.parts & _OPTIONAL_PARTS.keys()
    if not claimed:
        return weight
    with naming_errors(weight.name):
        slabs = (parts.items() for parts in weight.scan(claimed))
        real = {name for parts in slabs for name, part in parts if name != "zero_points" or part.any()}
    return replace(weight, parts=weight.parts - (claimed - real))


def _repack(weight: Weight, format: Format, planned: ComponentPlan, maximum: float | None) -> Step:
    layout = planned.layout
    assert layout is not None and weight.scheme is not None
    parts = (weight.parts & _OPTIONAL_PARTS.keys()) | ({"zero_points"} if format.zero_point else set())
    rows = [row for row in layout.rows if row.writes and row.holds(replace(format, zero_point=False))]
    if format.scale_type.dtype.itemsize == 1 and format.fixed:
        rows = [row for row in rows if row.scale_types == (format.scale_type.name,)]
    if not rows:
        raise LossyError(f"The {layout.name} layout cannot hold {format.label}.", format)
    if not (rows := [row for row in rows if row.writes_parts(parts)]):
        needs = " and ".join(_OPTIONAL_PARTS[part] for part in sorted(parts))
        raise LossyError(f"The {layout.name} layout cannot hold its {needs}.", format)
    rows.sort(key=lambda row: not row.takes_scale_type(format.scale_type.name))

    activations, row = _activations(weight, rows, planned, maximum is not None)
    if misfit := row.misfit(format, *weight.matrix_shape):
        raise LossyError(f"The {layout.name} layout cannot hold it: {misfit}.", format)
    format = _with_exact_scales(weight, format, row, planned)
    for known in (field for field in row.fields if field.part == "zero_points" and format.zero_point):
        slabs = weight.scan({known.part}) if known.part in weight.parts else ()
        if not all(known.holds_values(slab[known.part], format) for slab in slabs if known.part in slab):
            raise LossyError(f"One of its zero points is 0, which {layout.name} cannot store.", format)
    step = quantized_step(weight, Scheme(format, activations), row, "same codes and scales")
    return step if "input_scale" in weight.parts or activations != "static" else replace(step, input_maximum=maximum)


def _activations(
    weight: Weight, rows: list[LayoutRow], planned: ComponentPlan, has_maximum: bool
) -> tuple[str, LayoutRow]:
    assert weight.scheme is not None and planned.layout is not None
    name, given = planned.layout.name, weight.scheme.activations
    offered = {mode: row for row in reversed(rows) for mode in reversed(row.activations)}
    if "input_scale" in weight.parts:
        if "static" not in offered or given not in ("static", "none"):
            raise LossyError(f"The {name} layout has no place for its static input scale.", weight.scheme.format)
        return "static", offered["static"]
    if has_maximum and "static" in offered:
        return "static", offered["static"]

    unmeasured = [mode for mode in reversed(offered) if mode != "static"]
    if not unmeasured:
        raise InvalidValueError(
            f"The {name} layout needs the activation maximum of each {weight.scheme.format.name} layer, and the source "
            "has none. Give them with --activation-stats FILE."
        )
    wanted = activation_mode(given, weight.scheme.format) if given in FORMATS else given
    if wanted not in unmeasured:
        wanted = unmeasured[0]
        planned.warnings.append(f"Activations change from '{given}' to '{wanted}', which is what {name} has.")
    return wanted, offered[wanted]


def _with_exact_scales(weight: Weight, format: Format, row: LayoutRow, planned: ComponentPlan) -> Format:
    """The format with the first scale type of the storage that holds every scale."""
    own, stored_config = format.scale_type.name, planned.component.stored_config
    names = [own if name == MODEL else name for name in row.scale_types]
    if row.takes_scale_type(own) and not (names[0] == "float32" and format.scale_type.mantissa_bits):
        names.insert(0, own)
    if stored_config and stored_config.power_of_two_scales and "ue8m0" in names:
        names.insert(0, "ue8m0")
    for name in dict.fromkeys(names):
        slabs = () if name in (own, "float32") else weight.scan({"scales"})
        if all(recast_scales(parts["scales"], format.scale_type, SCALE_TYPES[name]) is not None for parts in slabs):
            return replace(format, scale_type=SCALE_TYPES[name])
    raise LossyError(f"Its {own} scales would be rounded to {names[0]}.", format)


def _require_shared_scales(steps: list[Step], layout: Layout) -> None:
    """Runtimes apply one NVFP4 tensor scale to a whole fused layer, with at most a warning."""
    seen: dict[str, tuple[str, Array]] = {}
    for step in steps:
        group = fused_group(step.weight.layer)
        if step.scheme and step.scheme.format.outer == TENSOR and group != step.weight.layer:
            scale = next(step.weight.scan({"outer_scale"}))["outer_scale"].copy()
            name, first = seen.setdefault(group, (step.weight.layer, scale))
            if not np.array_equal(first, scale):
                raise LossyError(
                    f"{step.weight.layer}: Its tensor scale is unequal to that of {name}, and runtimes of "
                    f"{layout.name} would fuse the two and misread one.",
                    step.scheme.format,
                )


def nearest_format(format: Format | None, layout: Layout) -> str:
    """The flags that ask `quantize` for the closest thing to a format that a layout holds."""
    held = [known for known in FORMATS.values() if rows_for(layout, known)]
    if format is None:
        return f"--format {max(held, key=lambda known: known.element.bits).name}"
    best = min(
        held,
        key=lambda known: (
            known.name != format.name,
            abs(known.element.bits - format.element.bits),
            known.element != format.element,
        ),
    )
    resized = (
        best.name == format.name and best.block != format.block and rows_for(layout, replace(best, block=format.block))
    )
    return f"--format {best.name}" + (f" --block-size {format.block[0]}x{format.block[1]}" if resized else "")
