"""Reading every scale, code and dense value of a component, in search of ones that cannot be right."""

import math
import re
from collections.abc import Iterator

import numpy as np

from narrowcast import kernels
from narrowcast.checkpoint.source import Component
from narrowcast.checkpoint.zeros import ZeroFinder, looks_blank
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import BadCodesError, FaultError
from narrowcast.execute.glance import (
    PLAUSIBLE,
    PLAUSIBLE_ACTIVATIONS,
    PLAUSIBLE_UNSCALED,
    has_odd_input_scale,
    largest_input,
)
from narrowcast.findings import ERROR, WARNING, Finding
from narrowcast.formats.bits import DENSE_TYPES, Array
from narrowcast.formats.parts import BLOCK_PARTS, PARTS, part_block
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.packed import packed_source
from narrowcast.models import roles
from narrowcast.verify.diff.pairs import in_rows
from narrowcast.weights.weight import WHOLE, Weight

_MEASURE = "No model has such activations. Measure the scale again, with --calibrate."


@np.errstate(all="ignore")
def scan_weight(weight: Weight, powers_of_two: bool, finder: ZeroFinder, scratch: Scratch) -> list[Finding]:
    """The first finding of each kind in each of the weight's tensors."""
    if not weight.size or (weight.dtype and DTYPES[weight.dtype].kind in "biu"):
        return []
    found: dict[tuple[str, str], Finding] = {}
    view = in_rows(weight) or weight
    has_blanks = weight.row_step == WHOLE  # stored in another order, in which zeros do not fall in rows
    try:
        for index, rows in view.slabs():
            slab = view.read(index, rows, scratch)
            has_blanks = has_blanks or looks_blank(slab)
            if isinstance(slab, QuantizedTensor):
                has_blanks = has_blanks or looks_blank(slab.scales)
                findings = list(_scales(weight, slab, index, rows.start, powers_of_two))
                findings += _codes(weight, slab, index, rows.start, scratch, scales_sound=not findings)
                findings += _input_scale(weight, slab)
            else:
                findings = list(_dense(weight, view, slab, index, rows.start))
            for finding in findings:
                found.setdefault((finding.code, finding.tensor), finding)
    except FaultError as error:
        return [*found.values(), Finding.of_fault(error.fault)]
    except BadCodesError as error:
        return [*found.values(), Finding("bad-code", ERROR, weight.name, error.cause, error.remedy)]
    if has_blanks and not any(code == "zero-filled" for code, _ in found) and (zeros := finder.examine(weight)):
        return [
            *found.values(),
            Finding.of("zero-filled", weight.name, zeros.cause, ERROR if zeros.is_certain else None),
        ]
    return list(found.values())


def _input_scale(weight: Weight, slab: QuantizedTensor) -> Iterator[Finding]:
    if has_odd_input_scale(slab) and 0 < (largest := largest_input(slab)) < math.inf:
        cause = f"It stands for inputs that reach {largest:.3g}."
        yield Finding.of("scale-implausible", stored_name(weight, "input_scale"), cause)._replace(remedy=_MEASURE)


def scan_other_scales(component: Component) -> Iterator[Finding]:
    """KV-cache scales, and activation scales that no scheme asked for."""
    for entry in (*component.contents.kv_scales.values(), *component.contents.extras):
        if entry.name.endswith(("scale", "scale_input")):
            values = entry.read().astype(np.float32)
            for code, bad in (("scale-not-finite", ~np.isfinite(values)), ("scale-impossible", values <= 0)):
                if bad.any():
                    yield Finding.of(code, entry.name, f"It holds {_spelled(float(values[bad].flat[0]))}.")
                    break
            else:
                yield from _kv_scale(entry.name, values) if entry in component.contents.kv_scales.values() else ()


def _kv_scale(name: str, values: Array) -> Iterator[Finding]:
    lowest, highest = PLAUSIBLE_ACTIVATIONS
    reaches = values.astype(np.float64).ravel() * FORMATS["fp8-tensor"].element.highest
    for reach in reaches[(reaches < lowest) | (reaches > highest)][:1]:
        cause = f"It stands for keys or values that reach {reach:.3g}."
        yield Finding.of("scale-implausible", name, cause)._replace(remedy=_MEASURE)


def stored_name(weight: Weight, part: str) -> str:
    """The tensor that holds a part of the weight."""
    packed = packed_source(weight)
    entry = packed and packed.entry_of(part)
    return entry.name if entry else (packed or weight).name


def _spelled(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:g}"


def _first(weight: Weight, values: Array, bad: Array, index: int, top: int) -> str:
    row, column = map(int, np.unravel_index(bad.argmax(), bad.shape))
    stack = np.unravel_index(index, weight.shape[:-2]) if weight.shape[:-2] else ()
    return f"{_spelled(values[row, column])} at {[*map(int, stack), top + row, column]}"


def _scales(weight: Weight, slab: QuantizedTensor, index: int, top: int, powers_of_two: bool) -> Iterator[Finding]:
    for part in (part for part in slab.parts if PARTS[part].is_scale):
        per_block = part in BLOCK_PARTS
        values = slab.format.scale_type.widen(slab.parts[part]) if per_block else slab.parts[part]
        rules = {"scale-not-finite": (~np.isfinite(values), "")}
        if slab.format.is_fitted:
            pass  # any sign is right, and so is a zero under any codes
        elif not per_block:
            # A zero outer scale is right for a zero weight, if it multiplies.
            may_be_zero = (
                part == "outer_scale" and part not in slab.divisors and not _units(slab, part)[values == 0].any()
            )
            rules["scale-impossible"] = values < 0 if may_be_zero else values <= 0, ", but must be positive"
        elif not slab.format.element.integer:  # with integer codes, a negative scale is a known trick
            rules["scale-impossible"] = values < 0, ", but cannot be negative"
        may_underflow = per_block and not slab.format.is_fitted
        if may_underflow and not values.all() and (lost := (values == 0) & (_units(slab, part) > 0)).any():
            narrow = slab.format.scale_type.name in ("float16", "e4m3") and not lost.all()
            rules["scale-underflow" if narrow else "scale-impossible"] = lost, " for a block whose codes are not zero"
        if per_block and powers_of_two and not slab.format.outer:  # NVFP4 experts may lie beside such layers
            rules["not-power-of-two"] = np.abs(np.frexp(values)[0]) > 0.5, ", although the config declares UE8M0"
        for code, (bad, why) in rules.items():
            if bad.any():
                height = part_block(slab.format, part)[0]
                where = _first(weight, values, bad, index, top // height if height else 0)
                yield Finding.of(code, stored_name(weight, part), f"It holds {where}{why}.")


def _units(slab: QuantizedTensor, part: str = "codes") -> Array:
    """The codes' own values, less their zero points; or their largest magnitude under each entry of a part."""
    ones = np.ones(slab.scales.shape, np.float32).astype(slab.scales.dtype)
    units = np.empty(slab.shape, np.float32)
    slab.with_parts(slab.shape, {"scales": ones} | dict.fromkeys(("outer_scale", "smoothing", "minima"))).decode_into(
        units
    )
    if part == "codes":
        return units
    height, width = part_block(slab.format, part)
    return kernels.active().maxima(units, (height or slab.shape[0], width or slab.shape[1]))


def _codes(
    weight: Weight, slab: QuantizedTensor, index: int, top: int, scratch: Scratch, scales_sound: bool
) -> Iterator[Finding]:
    values = scratch.array("decoded", slab.shape, np.float32)
    largest = slab.decode_into(values)
    rows = f"{slab.shape[0]:,} rows of the weight, from row {top}"
    if not slab.format.is_fitted and not np.ascontiguousarray(slab.scales).view(np.uint8).any():
        yield Finding.of("zero-filled", stored_name(weight, "scales"), f"Its bytes are all zero for {rows}.")
    elif (
        largest == 0
        and scales_sound
        and not slab.format.is_fitted
        and np.ptp(slab.format.scale_type.widen(slab.scales)) > 0
    ):
        # Blocks that really are zero would all have the same placeholder for a scale.
        yield Finding.of("zero-filled", stored_name(weight, "codes"), f"Its codes are all zero for {rows}.")
    if math.isfinite(largest):
        if largest > PLAUSIBLE or (largest > PLAUSIBLE_UNSCALED and (slab.steps() == 1).all()):
            yield Finding.of("scale-implausible", weight.name, f"It decodes to values as large as {largest:.3g}.")
    elif (bad := ~np.isfinite(units := _units(slab))).any():
        yield Finding.of(
            "bad-code", stored_name(weight, "codes"), f"It holds {_first(weight, units, bad, index, top)}."
        )
    elif scales_sound:
        where = _first(weight, values, ~np.isfinite(values), index, top)
        yield Finding.of("scale-impossible", stored_name(weight, "scales"), f"It makes the weight decode to {where}.")


def _dense(weight: Weight, view: Weight, values: Array, index: int, top: int) -> Iterator[Finding]:
    if values.dtype in DENSE_TYPES.values():
        if math.isfinite(kernels.active().maxima(np.ascontiguousarray(values), (len(values), values.shape[1]))[0, 0]):
            return
        values = values.astype(np.float32)
    is_mask = re.search(roles.MASK, weight.name) is not None
    is_parameter = (weight.name.endswith(("weight", "bias")) and not is_mask) or weight.was_quantized
    infinite = values == np.inf if is_mask else np.isinf(values)
    for bad, severity in ((np.isnan(values), None), (infinite, None if is_parameter else WARNING)):
        if bad.any():
            rows, cols = view.matrix_shape
            position = [int(i) for i in np.unravel_index((index * rows + top) * cols + bad.argmax(), weight.shape)]
            value = _spelled(float(values.flat[bad.argmax()].real))
            yield Finding.of("value-not-finite", weight.name, f"It holds {value} at {position}.", severity)
            return
