"""Measuring how two matrices differ: the NumPy definition, and the call to the native kernel that agrees with it."""

from typing import Any, NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.formats.bits import Array, unpack_bits
from narrowcast.formats.elements import ELEMENTS, Element
from narrowcast.kernels import _compare
from narrowcast.kernels.native import DENSE_INDEX, element_fields

# Producers that work in BF16 round the scale and then the quotient, each by up to 2**-8.
BF16_SLACK = 2.0**-7
# A value may lie this many times the largest code beyond it and still count as clipped.
CLIP_REACH = 2


class Side(NamedTuple):
    """A matrix of float32, bfloat16 or float16 values; or, with `steps`, of packed codes."""

    data: Array
    cols: int
    element: Element = ELEMENTS["int8"]
    block: tuple[int, int] = (1, 1)
    steps: Array | None = None
    zero_points: Array | None = None
    underflow: float = 0.0  # the error that the scale type's smallest value can leave
    minima: Array | None = None

    @property
    def grids(self) -> dict[str, Any]:
        """The arrays that have an entry for each block."""
        return {name: grid for name in ("steps", "zero_points", "minima") if (grid := getattr(self, name)) is not None}


class Tally(NamedTuple):
    """The columns that `tally_rows` gives. Sums and maxima leave out values that are not finite."""

    unequal: float
    exceeding: float  # further apart than the two sides' steps together, and not clipped
    clipped: float
    off_nearest: float  # not what rounding to nearest gives, whichever way ties go
    off_floor: float  # not what rounding down gives
    not_finite: float
    absolute: float
    signed: float
    noise: float
    expected_energy: float
    actual_energy: float
    step_energy: float
    largest_error: float
    peak: float


SUMS = Tally._fields.index("largest_error")


def tally_rows(expected: Side, actual: Side) -> Array:
    """One `Tally` for each row, as a float64 matrix."""
    relative = 0.0 if expected.steps is None and actual.steps is None else BF16_SLACK
    absolute = expected.underflow + actual.underflow
    if kernels.active_name() == "reference":
        return _defined(expected, actual, np.float32(relative), np.float32(absolute))
    out = np.empty((len(expected.data), len(Tally._fields)))
    _compare.tally_rows(kernels.active_name(), _fields(expected), _fields(actual), actual.cols, relative, absolute, out)
    return out


def spread(grid: Array, block: tuple[int, int], rows: int, cols: int) -> Array:
    """Each position's entry of a per-block grid."""
    return np.asarray(grid.take(np.arange(cols) // block[1], axis=1).take(np.arange(rows) // block[0], axis=0))


@np.errstate(all="ignore")
def values_of(side: Side) -> Array:
    if side.steps is None:
        return side.data.astype(np.float32)
    size = len(side.data), side.cols
    zero_points = 0 if side.zero_points is None else spread(side.zero_points, side.block, *size)
    minima = 0 if side.minima is None else spread(side.minima, side.block, *size)
    return np.asarray((_units(side) - zero_points) * spread(side.steps, side.block, *size) - minima)


def _fields(side: Side) -> tuple[object, ...]:
    data, element = side.data, element_fields(side.element)
    grids = (None if own is None else np.ascontiguousarray(own) for own in (side.steps, side.zero_points, side.minima))
    return np.ascontiguousarray(data).view(np.uint8), DENSE_INDEX.get(data.dtype, 0), element, side.block, *grids


def _units(side: Side) -> Array:
    return np.asarray(side.element.values[unpack_bits(side.data, side.element.bits, side.cols)])


class _Room(NamedTuple):
    """What one side's rounding can account for."""

    step: Array  # to the next code outward
    gap: Array  # to the next code toward the other side
    size: Array
    reach: Array
    rising: Array  # the other side lies toward higher codes
    saturated: Array  # there is no code that way


def _room(side: Side, to_other: Array) -> _Room:
    if side.steps is None:
        nothing, never = np.zeros_like(to_other), np.zeros(to_other.shape, bool)
        return _Room(nothing, nothing, nothing, nothing, never, never)
    element, units, steps = side.element, _units(side), spread(side.steps, side.block, *to_other.shape)
    worth, rising = np.abs(steps), np.signbit(to_other) == np.signbit(steps)
    step = gap = worth
    if element.table:
        gaps, codes = np.diff(element.values), np.searchsorted(element.values, units)
        below, above = gaps[np.maximum(codes - 1, 0)], gaps[np.minimum(codes, len(gaps) - 1)]
        step, gap = np.maximum(below, above) * worth, np.where(rising, above, below) * worth
    if not element.integer:
        least_normal = np.float32(2.0 ** (1 - element.bias))
        binade = np.maximum((units.view(np.uint32) & 0x7F800000).view(np.float32), least_normal)
        step = binade * np.float32(2.0**-element.mantissa_bits) * worth
        # Just inside a power of two, codes lie twice as close.
        gap = np.where((np.abs(units) == binade) & (binade > least_normal) & (rising != (units > 0)), step / 2, step)
    saturated = np.where(rising, units >= element.highest, units <= element.lowest)
    reach = np.where(saturated, worth * np.float32(CLIP_REACH * element.highest), 0)
    return _Room(step, gap, np.abs(units) * worth, reach, rising, saturated)


@np.errstate(all="ignore")
def _defined(expected: Side, actual: Side, relative: np.float32, absolute: np.float32) -> Array:
    a, b = values_of(expected), values_of(actual)
    finite = np.isfinite(a) & np.isfinite(b)
    broken = ~finite & (a != b) if expected.steps is None and actual.steps is None else ~finite
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    error = b - a
    distance, first, second = np.abs(error), _room(expected, error), _room(actual, -error)

    loose = np.max([np.abs(a), np.abs(b), first.size, second.size], axis=0) * relative + absolute
    bound = first.step + second.step + loose
    free, past = ~(first.saturated | second.saturated) & finite, (distance > bound) & finite
    clipped = past & (distance <= bound + first.reach + second.reach)
    floor_gap = np.where(first.rising, first.gap, 0) + np.where(second.rising, second.gap, 0)
    summed = (
        (a != b) | broken,
        (past & ~clipped) | broken,
        clipped,
        free & (distance > (first.gap + second.gap) / 2 + loose),
        free & (distance > floor_gap + loose),
        broken,
        *(distance, error, error**2, a**2, b**2),
        np.where(finite, first.step**2 + second.step**2, 0),
    )
    sums = (terms.sum(axis=1, dtype=np.float64) for terms in summed)
    return np.stack([*sums, distance.max(axis=1), np.abs(a).max(axis=1)], axis=1)
