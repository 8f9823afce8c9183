"""Deciding how a component's codes and scales move to another layout, and refusing where a value would change."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from narrowcast.checkpoint.source import Component
from narrowcast.codec.tensor import recast_scales
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.formats.elements import SCALE_TYPES, ScaleType
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.parts import BLOCK_PARTS, EXTRA_PARTS, PARTS
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import StoredConfig
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.layouts.row import MODEL, LayoutRow, by_activations
from narrowcast.models import roles
from narrowcast.models.experts import split_experts
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import looks_like_experts, stacked_experts
from narrowcast.plan.extra_scales import maxima_for, missing_maxima
from narrowcast.plan.lossless.widening import widened
from narrowcast.plan.placed import kept_step
from narrowcast.plan.planner import LossyError, plan_component, weights_for
from narrowcast.plan.steps import ComponentPlan, LayerTarget, dense_step, quantized_step, some_layers
from narrowcast.plan.targets import activation_mode
from narrowcast.runtimes.judge import demands_on, needs_codes
from narrowcast.weights.placed import Placed
from narrowcast.weights.weight import Weight

# Loaders build these as something other than a linear layer, whatever a config says.
_NOT_LINEAR = (roles.EMBEDDING, roles.NORM, roles.ROUTER, roles.CONVOLUTION)
_BY_WIDTH = {**dict.fromkeys((1, 2, 3, 4), "int4"), 5: "affine5", 6: "affine6"}  # else the widest


def plan_converting(
    component: Component, layout: Layout, input_maxima: Mapping[str, float], wider: Format | None = None
) -> ComponentPlan:
    placement = layout.place(component.weights, component.files, component.model)
    given = component.weights.values() if placement else _as_the_layout_stacks(component, layout)
    weights, warnings = widened([_without_neutral_parts(weight) for weight in given], wider, layout, component.model)
    if placement and any(weight is not component.weights[weight.name] for weight in weights):
        placement = layout.place({weight.name: weight for weight in weights}, component.files, component.model)
    if placement:
        weights, warnings = list(placement.weights), [*placement.warnings, *warnings]
    # One config describes all layers, so where any has zero points, all store them.
    asymmetric = {weight.scheme.format.block for weight in weights if weight.scheme and "zero_points" in weight.parts}
    maxima = maxima_for(weights, input_maxima, component, layout.fuses)
    steps, decoded = [], []
    for weight in weights:
        if weight.decoded and (unchanged := kept_step(weight)):
            steps.append(unchanged)
        elif _loads_only_dense(weight, component.model, layout):
            decoded.append(weight.name)
            steps.append(dense_step(weight, "same values, since loaders would not decode it", "F32"))
        elif weight.decoded:
            codes = f"{weight.stored_as} codes" if weight.stored_as else "codes"
            cause = f"{weight.name}: {layout.name} cannot hold its {codes} with the scales that they have."
            raise LossyError(cause, _like_its_codes(weight))
        elif weight.scheme is None:
            steps.append(dense_step(weight, "dense in the source", component.dtype))
        else:
            format = replace(weight.scheme.format, zero_point=weight.scheme.format.block in asymmetric)
            scheme, maximum = weight.scheme._replace(format=format), maxima.get(weight.layer)
            with naming_errors(weight.name):
                target = _lossless_target(weight, scheme, component, layout, maximum is not None, warnings)
            own = "input_scale" in weight.parts
            steps.append(quantized_step(weight, target, "same codes and scales", None if own else maximum))

    if decoded:
        cause = f"loaders of {layout.name} would not decode"
        if not any(step.scheme for step in steps):
            raise LossyError(f"{decoded[0]}: Only weights like this are quantized, which {cause}.", None)
        warnings.append(
            f"{some_layers(decoded, f'weights that {cause}')} are written as float32, with the same values."
        )
    warnings += missing_maxima(input_maxima, maxima, steps)
    return replace(plan_component(component, layout, steps, warnings, is_lossless=True), placement=placement)


def _loads_only_dense(weight: Weight, model: ModelMap, layout: Layout) -> bool:
    """Whether a quantized weight has to be written as the float32 values that it decodes to."""
    if isinstance(weight, Placed) and weight.was_quantized and weight.dense_type:
        return True
    if isinstance(weight, Placed) and weight.decoded and not weight.keeps_rows:
        return True
    demands = demands_on(weight.layer, model, layout, weight.scheme.format.name) if weight.scheme else ()
    if any(not demand.is_quantized for demand in demands):
        return True
    if layout.quantizes_any_tensor or not weight.was_quantized:
        return False
    if layout.why_dense(weight):
        return True
    if weight.scheme and layout.quantizes_tables and model.role(weight) in (*layout.tables, roles.ROUTER):
        return False
    if weight.scheme is None or weight.scheme.format.is_fitted:  # such as the K-quantized head of a Q4_0 file
        return model.role(weight) is not roles.LINEAR
    if model.role(weight).is_optional or needs_codes(weight, model, layout):
        return False
    if model.family.blocks and not model.is_in_blocks(f"{weight.layer}."):
        return True
    return any(role.fits(weight.layer) for role in _NOT_LINEAR)


def _as_the_layout_stacks(component: Component, layout: Layout) -> list[Weight]:
    weights = []
    for weight in weights_for(component, layout):
        if weight.scheme and layout.stacks_of and not (stacked_experts(weight) and weight.transposed):
            cause = f"{weight.name}: The {layout.name} layout holds only the experts of {layout.stacks_of} models."
            raise LossyError(cause, weight.scheme.format)
        if weight.scheme and not layout.stacks_of and looks_like_experts(weight):
            weights += split_experts(weight, component.weights, component.model)
        else:
            weights.append(weight)
    return weights


def _without_neutral_parts(weight: Weight) -> Weight:
    """The weight, claiming only those extra parts that change a value."""
    claimed = weight.parts & EXTRA_PARTS
    if not claimed:
        return weight
    real: set[str] = set()
    with naming_errors(weight.name):
        for parts in weight.scan(claimed):
            real.update(name for name, part in parts.items() if name != "zero_points" or part.any())
    return replace(weight, parts=weight.parts - (claimed - real))


def _lossless_target(
    weight: Weight, scheme: Scheme, component: Component, layout: Layout, has_maximum: bool, warnings: list[str]
) -> LayerTarget:
    format = scheme.format
    offered = by_activations(_rows_that_hold(weight, format, layout))
    activations = _activations(weight, scheme, list(offered), layout, has_maximum, warnings)
    row = offered[activations]
    if misfit := row.misfit(format, *weight.matrix_shape):
        raise LossyError(f"The {layout.name} layout cannot hold it: {misfit}.", format)
    format = _with_exact_scales(weight, format, row, component.stored_config)
    for field in row.fields:
        if field.part == "zero_points" and field.part in weight.parts:
            for parts in weight.scan({field.part}):
                if field.part in parts and not field.holds_values(parts[field.part], format):
                    raise LossyError(f"One of its zero points is 0, which {layout.name} cannot store.", format)
    return LayerTarget(Scheme(format, activations), row)


def _rows_that_hold(weight: Weight, format: Format, layout: Layout) -> list[LayoutRow]:
    """Those that take its scale type come first."""
    rows = [row for row in layout.rows if row.writes and row.holds(replace(format, zero_point=False))]
    if format.scale_type.dtype.itemsize == 1 and format.fixed:
        rows = [row for row in rows if row.scale_types == (format.scale_type.name,)]
    if not rows:
        raise LossyError(f"The {layout.name} layout cannot hold {format.label}.", format)
    parts = weight.parts & EXTRA_PARTS
    if format.zero_point:
        parts |= {"zero_points"}
    rows = [row for row in rows if row.writes_parts(parts)]
    if not rows:
        needs = " and ".join(str(PARTS[part].extra) for part in sorted(parts))
        raise LossyError(f"The {layout.name} layout cannot hold its {needs}.", format)
    return sorted(rows, key=lambda row: not row.takes_scale_type(format.scale_type.name))


def _activations(
    weight: Weight, scheme: Scheme, offered: list[str], layout: Layout, has_maximum: bool, warnings: list[str]
) -> str:
    format, given = scheme
    if "input_scale" in weight.parts:
        if "static" not in offered or given not in ("static", "none"):
            raise LossyError(f"The {layout.name} layout has no place for its static input scale.", format)
        return "static"
    if has_maximum and "static" in offered:
        return "static"
    unmeasured = [mode for mode in offered if mode != "static"]
    if not unmeasured:
        raise InvalidValueError(
            f"The {layout.name} layout needs the activation maximum of each {format.name} layer, and the source "
            "has none. Give them with --activation-stats FILE."
        )
    wanted = activation_mode(given, format) if given in FORMATS else given
    if wanted in unmeasured:
        return wanted
    warnings.append(f"Activations change from '{given}' to '{unmeasured[0]}', which is what {layout.name} has.")
    return unmeasured[0]


def _with_exact_scales(weight: Weight, format: Format, row: LayoutRow, config: StoredConfig | None) -> Format:
    """The format with the first scale type of the row that holds every scale."""
    own = format.scale_type
    if own.integer:
        return format
    names = [own.name if name == MODEL else name for name in row.scale_types]
    wants_float32 = names[0] == "float32" and own.mantissa_bits
    if row.takes_scale_type(own.name) and not wants_float32:
        names.insert(0, own.name)
    if config and config.power_of_two_scales and "ue8m0" in names:
        names.insert(0, "ue8m0")
    for name in dict.fromkeys(names):
        if name in (own.name, "float32") or _scales_fit(weight, own, SCALE_TYPES[name]):
            return replace(format, scale_type=SCALE_TYPES[name])
    raise LossyError(f"Its {own.name} scales would be rounded to {names[0]}.", format)


def _scales_fit(weight: Weight, old: ScaleType, new: ScaleType) -> bool:
    names = weight.parts & set(BLOCK_PARTS)
    return all(recast_scales(parts[name], old, new) is not None for parts in weight.scan(names) for name in names)


def _like_its_codes(weight: Weight) -> Format | None:
    """For a weight in no format of ours, whose name gives its width: nf4, int8, IQ3_S."""
    width = re.search(r"\d+", weight.stored_as or "")
    return FORMATS.get(_BY_WIDTH.get(int(width[0]), "")) if width else None


def nearest_format(format: Format | None, layout: Layout, shapes: Collection[tuple[int, int]] = ()) -> str:
    """The flags that ask `quantize` for the closest thing to a format that a layout holds, in some of these shapes."""
    held = [other for other in FORMATS.values() if rows_for(layout, other)]
    if shapes:
        held = [other for other in held if _fits_any(other, layout, shapes)] or held
    if format is None:
        return f"--format {max(held, key=lambda other: other.element.bits).name}"
    is_offset = format.zero_point or bool(format.minima)

    def distance(other: Format) -> tuple[object, ...]:
        # Scales that are powers of two, or lack their tensor scale, lose more than another kind of code does.
        is_coarser = _has_coarse_scales(other) and not _has_coarse_scales(format)
        width = abs(other.element.bits - format.element.bits)
        is_other_kind = _is_integer(other) != _is_integer(format)
        return other.name != format.name, width, is_coarser, is_other_kind, other.element != format.element

    best = min(held, key=distance)
    flags = f"--format {best.name}"
    if best.name == format.name and best.block != format.block and rows_for(layout, replace(best, block=format.block)):
        flags += f" --block-size {format.block[0]}x{format.block[1]}"
    if is_offset and _is_integer(best) and not best.minima and rows_for(layout, replace(best, zero_point=True)):
        flags += " --zero-point"
    return flags


def _fits_any(format: Format, layout: Layout, shapes: Collection[tuple[int, int]]) -> bool:
    """`quantize` chooses a block that divides the widths, where a format leaves that open."""
    if not format.fixed:
        return True
    return any(not row.misfit(format, *shape) for row in rows_for(layout, format) for shape in shapes)


def _has_coarse_scales(format: Format) -> bool:
    return format.scale_type.dtype.itemsize == 1 and not format.scale_type.integer and not format.outer


def _is_integer(format: Format) -> bool:
    return "int" in format.element.name
