"""Encoding the formats whose blocks get a fitted grid: the K-quants, IQ4, affine groups and five-bit codes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Format
from narrowcast.formats.parts import part_type, parts_of
from narrowcast.kernels import grids
from narrowcast.kernels.grids import Grids, GridSearch, GridTrial

_LARGEST_FLOAT16 = 65504.0
_LARGEST_WIDE = 2.0**120  # a block's range, and a step times a code, stay finite


class _Reach(NamedTuple):
    """Which grids are worth trying for a kind of code. They were chosen on SmolLM2."""

    narrowest: float  # step, over the plain one
    widest: float
    steps: int  # between the two
    shift: float = 0  # of the middle, either way, in steps
    mirrored: int = 0  # more steps, which give the block's extreme the highest code
    room: float = 1


_REACHES = {
    "uint2": _Reach(0.68, 1.0, 4, shift=0.2),
    "uint4": _Reach(0.89, 1.035, 4, shift=0.3),
    "uint5": _Reach(0.93, 1.04, 4, shift=0.3),
    "int3": _Reach(0.78, 1.3, 12),
    "int5": _Reach(0.94, 1.15, 14),
    "int6": _Reach(0.975, 1.15, 14, room=1.1),
    "iq4": _Reach(0.87, 1.15, 8, mirrored=4),
    "uint3": _Reach(0.78, 0.97, 4, shift=0.2),
    "uint6": _Reach(0.968, 1.008, 4, shift=0.35),
    "uint8": _Reach(0.989, 1.002, 4, shift=0.5),
}
# The more values a block has, the more it pays to clip its extremes.
_BEYOND_32 = {
    "uint2": _Reach(0.45, 0.75, 4, shift=0.35),
    "uint3": _Reach(0.69, 0.92, 4, shift=0.35),
    "uint4": _Reach(0.88, 1.0, 4, shift=0.35),
    "uint5": _Reach(0.955, 1.016, 4, shift=0.35),
}
_ZERO_POINTS, _ZERO_POINTS_BEYOND_256 = _Reach(0.81, 1.02, 7, shift=0.35), _Reach(0.5, 1.0, 12, shift=0.35)


def _reach(format: Format) -> _Reach:
    name, width = format.element.name, format.block[1] or 0
    if format.zero_point and name == "uint4":
        return _ZERO_POINTS if width <= 256 else _ZERO_POINTS_BEYOND_256
    return _BEYOND_32[name] if width > 32 and name in _BEYOND_32 else _REACHES[name]


@functools.cache
def grid_search(format: Format, scale_rule: str, is_weighted: bool = False) -> GridSearch:
    """Where a few columns count for most, their errors are a matter of luck, and more trials pay."""
    if scale_rule == "max":
        return GridSearch(format, (GridTrial(1),))
    element, reach = format.element, _reach(format)
    spare = (reach.widest - reach.narrowest) / 4 * is_weighted
    narrowest, widest = reach.narrowest - spare, reach.widest + spare
    stretches = np.linspace(narrowest, widest, reach.steps * (3 if is_weighted else 1)).tolist()
    mirrored = (
        np.linspace(narrowest, 1.05, reach.mirrored * (3 if is_weighted else 1)) * element.lowest / element.highest
    )
    shifts = np.linspace(-1, 1, 5 if is_weighted else 3) * reach.shift * (1 + is_weighted / 2)
    if format.zero_point:  # a shift only chooses between two whole numbers
        shifts = np.array([-reach.shift, reach.shift])
    trials = [GridTrial(1)]  # first, since it is exact for values that were on such a grid before
    for stretch in (*stretches, *mirrored.tolist()):
        trials += [GridTrial(stretch, shift) for shift in (shifts.tolist() if format.minima else [0])]
    if format.minima:  # then a step each way from the best
        nudge, shift = 0.25 / element.highest, 0.25 if element.bits > 4 else 0.14
        trials += [
            GridTrial(1 + nudge, from_best=True),
            GridTrial(1 - nudge),
            GridTrial(1, shift),
            GridTrial(1, -shift),
        ]
    return GridSearch(format, tuple(trials), reach.room)


def fit(
    values: Array, format: Format, scale_rule: str, importance: Array | None, codes: Array
) -> tuple[QuantizedTensor, float]:
    """Fills `codes`. Also gives the largest magnitude, and the tensor is void unless that is finite."""
    cols = values.shape[1]
    if cols % (unit := format.super_block or format.block[1] or 1):
        raise InvalidValueError(
            f"{format.name} holds rows of whole blocks, and {cols} is not a multiple of {unit}. Choose another format."
        )
    search = grid_search(format, scale_rule, importance is not None)
    found, largest = grids.fit(values, search, np.ones(cols, np.float32) if importance is None else importance, codes)
    return _tensor(format, codes, found), largest


def largest_value(format: Format) -> float:
    """That its scales and minima reach."""
    if not format.outer and format.scale_type.largest > _LARGEST_FLOAT16:
        return _LARGEST_WIDE
    steps = 1 if format.minima else format.element.highest
    return _LARGEST_FLOAT16 * steps * (format.scale_type.largest if format.outer else 1)


@np.errstate(all="ignore")
def _tensor(format: Format, codes: Array, found: Grids) -> QuantizedTensor:
    span, parts = (format.super_block or 0) // (format.block[1] or 1), dict[str, Any]()
    for name in parts_of(format)[1:]:
        part = getattr(found, name)
        parts[name] = np.ascontiguousarray(
            part[:, ::span] if name.startswith("outer") else part, part_type(format, name)
        )
    return QuantizedTensor(format, (len(codes), codes.shape[1] * 8 // format.element.bits), codes, **parts)
