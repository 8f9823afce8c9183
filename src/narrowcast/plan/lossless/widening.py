"""Giving weights another format in `convert`, where that changes no value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast import kernels
from narrowcast.codec.threads import Scratch
from narrowcast.errors import naming_errors
from narrowcast.formats.elements import ELEMENTS, SCALE_TYPES
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.parts import parts_of
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.models.model_map import ModelMap
from narrowcast.plan.planner import LossyError
from narrowcast.plan.steps import some_layers
from narrowcast.weights.weight import Weight, common_step
from narrowcast.weights.widened import SameValues, UnderTensorScale, WiderCodes, WithMinima

_MXFP4, _NVFP4 = FORMATS["mxfp4"], FORMATS["nvfp4"]
_FP8_BLOCKS = replace(FORMATS["fp8-block"], scale_type=SCALE_TYPES["ue8m0"])
# MXFP4's scales may be so many powers of two apart. Beyond that the codes decide.
_SURE_SPAN = {UnderTensorScale: 17, WiderCodes: 14}
_LARGEST_POWER = 8  # that an E4M3 scale holds
_AFFINE_GROUPS = (128, 64, 32)


def widened(
    weights: Sequence[Weight], asked: Format | None, layout: Layout, model: ModelMap
) -> tuple[list[Weight], list[str]]:
    """With no format asked for, only what the layout does not hold as it is. Also returns the warnings."""
    groups: dict[tuple[str, Format, type[SameValues]], list[Weight]] = {}
    for weight in weights:
        if weight.scheme and (asked or not _holds(layout, weight.scheme.format)):
            for format, view in _wider(weight, layout):
                if _holds(layout, format) and (asked is None or asked.name == format.name):
                    groups.setdefault((model.fused_group(weight.layer), format, view), []).append(weight)
                    break
    changed: dict[str, Weight] = {}
    names: dict[tuple[str, str], list[str]] = {}
    for (_, format, view), members in groups.items():
        for weight, own in zip(members, _exactly(members, format, view), strict=True):
            assert weight.scheme is not None
            changed[weight.name] = own
            names.setdefault((weight.scheme.format.name, format.name), []).append(weight.layer)
    result = [changed.get(weight.name, weight) for weight in weights]
    if asked and not any(weight.scheme and weight.scheme.format.name == asked.name for weight in result):
        held = " or ".join(dict.fromkeys(weight.scheme.format.name for weight in weights if weight.scheme))
        raise LossyError(f"convert does not widen its {held or 'layers'} to {asked.name} in {layout.name}.", asked)
    words = [
        f"{some_layers(layers)} go from {old} to {new}, with the same values." for (old, new), layers in names.items()
    ]
    return result, [] if asked else words


def _holds(layout: Layout, format: Format) -> bool:
    return any(row.writes and row.holds(replace(format, zero_point=False)) for row in layout.rows)


def _wider(weight: Weight, layout: Layout) -> Iterator[tuple[Format, type[SameValues]]]:
    """The smallest first."""
    assert weight.scheme is not None
    format, cols = weight.scheme.format, weight.matrix_shape[1]
    if not weight.parts <= {"codes", "scales", "zero_points"}:
        return
    if format in (_MXFP4, FORMATS["nvfp4-bare"]):
        yield _NVFP4, UnderTensorScale
    if format == _MXFP4:
        yield _FP8_BLOCKS, WiderCodes
        yield FORMATS["mxfp8"], WiderCodes
    unsigned, width = f"u{format.element.name}", format.block[1] or cols
    if unsigned in ELEMENTS and format.block[0] == 1 and not format.rotation and cols % width == 0:
        scale_type = "bfloat16" if format.scale_type.powers_of_two else format.scale_type.name
        for group in _AFFINE_GROUPS:
            if width % group == 0:
                affine = format_of(unsigned, (1, group), scale_type)
                if not rows_for(layout, FORMATS[affine.name]):  # GGUF has names of its own, such as q4_1
                    yield from ((own, WithMinima) for own in FORMATS.values() if own == affine)
                yield affine, WithMinima


def _exactly(members: list[Weight], format: Format, view: type[SameValues]) -> list[SameValues]:
    """`members` are fused, and so share a tensor scale."""
    assert members[0].scheme is not None
    is_mxfp4, more = members[0].scheme.format == _MXFP4, dict[str, Any]()
    is_sure, highest = all("zero_points" not in weight.parts for weight in members), _LARGEST_POWER
    if is_mxfp4:
        lowest, highest = _exponents(members)
        is_sure = highest - lowest <= _SURE_SPAN[view]
    if view is UnderTensorScale:
        more["outer"] = 2.0 ** max((highest if is_sure else _highest_in_use(members)) - _LARGEST_POWER, -100)
    views = [_view(weight, format, view, more) for weight in members]
    for own in () if is_sure and highest > -100 else views:
        with naming_errors(own.name):
            for index, rows in own.slabs():
                if not np.array_equal(own.values(index, rows, Scratch()), own.base.values(index, rows, Scratch())):
                    why = "its scales lie too far apart" if is_mxfp4 else "its scales times its zero points are rounded"
                    raise LossyError(
                        f"{format.name} cannot hold {members[0].scheme.format.name} exactly, since {why}.", format
                    )
    return views


def _view(weight: Weight, format: Format, view: type[SameValues], more: dict[str, Any]) -> SameValues:
    assert weight.scheme is not None
    return view(
        weight.name,
        weight.shape,
        weight,
        scheme=Scheme(format, weight.scheme.activations),
        transposed=weight.transposed,
        row_step=common_step([weight.row_step, format.block[0]]),
        parts=frozenset(parts_of(format)),
        stored_bytes=weight.stored_bytes,
        **more,
    )


def _exponents(members: list[Weight]) -> tuple[int, int]:
    """The least and the greatest, which spares reading the codes."""
    found: list[int] = []
    for weight in members:
        with naming_errors(weight.name):
            for parts in weight.scan({"scales"}):
                found += int(parts["scales"].view(np.uint8).min()), int(parts["scales"].view(np.uint8).max())
    return min(found) - 127, max(found) - 127


def _highest_in_use(members: list[Weight]) -> int:
    """A block of zeros may have any scale."""
    highest = 0.0
    for weight in members:
        for index, rows in weight.slabs():
            slab = weight.read(index, rows, Scratch())
            assert not isinstance(slab, np.ndarray)
            values = slab.dequantize()
            is_used = kernels.active().maxima(values, slab.format.block_shape(*slab.matrix_shape)) > 0
            highest = max(highest, float(slab.steps().max(where=is_used, initial=0)))
    return math.frexp(highest or 1.0)[1] - 1
