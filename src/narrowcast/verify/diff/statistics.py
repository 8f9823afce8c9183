"""Comparing two slabs of the same shape, and adding up what was found."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from narrowcast import kernels
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import DENSE_TYPES, Array, ceil_div
from narrowcast.kernels.compare import SUMS, Side, Tally, spread, tally_rows
from narrowcast.verify.diff.rotations import as_coded, in_one_basis, rotation_of

Slab: TypeAlias = Array | QuantizedTensor

_COLUMN = {name: index for index, name in enumerate(Tally._fields)}
RECIPROCAL_ERROR = 2.0**-22
_HIGHEST_FLOOR = 2.0**-16  # that producers put under a scale: AutoRound and AWQ use 1e-5


@dataclass(frozen=True)
class Measure:
    """What some rows of two tensors have in common. Rows are numbered through the whole stack."""

    tally: Tally
    size: int
    identical: bool
    live_rows: int  # those that are not all zero
    suspect_rows: int
    first_suspect: int | None
    last_suspect: int | None
    worst_row: float  # the largest ratio of a row's noise to its steps' energy
    most_exceeding: float  # in one row

    @staticmethod
    def of(rows: Array, cols: int, identical: bool = False, first_row: int = 0) -> "Measure":
        column = {name: rows[:, index] for name, index in _COLUMN.items()}
        misrounded = np.minimum(column["off_nearest"], column["off_floor"])
        suspects = np.flatnonzero(column["exceeding"] + misrounded) + first_row
        first, last = (int(suspects[0]), int(suspects[-1])) if suspects.size else (None, None)
        with np.errstate(all="ignore"):
            ratios = np.where(column["step_energy"] > 0, column["noise"] / column["step_energy"], 0)
            tally = _total(rows)
        live = int(np.count_nonzero(column["peak"]))
        extremes = float(ratios.max()), float(column["exceeding"].max())
        return Measure(tally, len(rows) * cols, identical, live, suspects.size, first, last, *extremes)

    @staticmethod
    def merge(parts: Iterable["Measure"]) -> "Measure":
        parts = list(parts)
        return Measure(
            _total(np.array([part.tally for part in parts]).reshape(-1, len(_COLUMN))),
            sum(part.size for part in parts),
            all(part.identical for part in parts),
            sum(part.live_rows for part in parts),
            sum(part.suspect_rows for part in parts),
            min((part.first_suspect for part in parts if part.first_suspect is not None), default=None),
            max((part.last_suspect for part in parts if part.last_suspect is not None), default=None),
            max((part.worst_row for part in parts), default=0.0),
            max((part.most_exceeding for part in parts), default=0.0),
        )

    @property
    def misrounded(self) -> int:
        """Codes that encoding the other side again would not give, under the rounding mode that fits best."""
        return int(min(self.tally.off_nearest, self.tally.off_floor))

    @property
    def gain(self) -> float:
        """The least-squares factor from expected to actual."""
        t = self.tally
        return _ratio((t.expected_energy + t.actual_energy - t.noise) / 2, t.expected_energy)

    @property
    def likeness(self) -> float:
        """The squared cosine between the two: 1 if they are proportional, near 0 if they are unrelated."""
        return _ratio(self.gain * self.gain * self.tally.expected_energy, self.tally.actual_energy)

    @property
    def relative_error(self) -> float:
        return math.sqrt(_ratio(self.tally.noise, self.tally.expected_energy))


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan


def _total(rows: Array) -> Tally:
    return Tally(*rows[:, :SUMS].sum(axis=0).tolist(), *rows[:, SUMS:].max(axis=0, initial=0).tolist())


def measure_slabs(expected: Slab, actual: Slab, first_row: int = 0) -> Measure:
    identical, cols = _identical(expected, actual), expected.shape[1]
    if isinstance(expected, QuantizedTensor) and isinstance(actual, QuantizedTensor):
        actual = _without_reciprocal_error(actual, expected)
    dense = [slab for slab in (expected, actual) if not isinstance(slab, QuantizedTensor)]
    unusual = next((slab for slab in dense if slab.dtype not in DENSE_TYPES.values()), None)
    if unusual is not None and (len(dense) == 2 or unusual.dtype.kind == "c"):
        return Measure.of(_exact_rows(_values(expected), _values(actual)), cols, identical, first_row)
    is_rotated = rotation_of(expected) or rotation_of(actual)
    rows = _rotated_rows(expected, actual) if is_rotated else _rounded_rows(expected, actual)
    if unusual is not None:  # the kernel saw it as float32, and no code decodes to what float32 cannot hold
        lost = (side_of(unusual).data != unusual).sum(axis=1)
        rows[:, _COLUMN["unequal"]] = np.maximum(rows[:, _COLUMN["unequal"]], lost)
    return Measure.of(rows, cols, identical, first_row)


def _values(slab: Slab) -> Array:
    if not isinstance(slab, QuantizedTensor):
        return slab
    values = np.empty(slab.shape, np.float32)
    slab.decode_into(values)
    return values


def _rounded_rows(expected: Slab, actual: Slab) -> Array:
    slabs = expected, actual
    sides = [side_of(slab) for slab in slabs]
    rows = tally_rows(*sides)
    doubted = [_has_idle_step(side, rows) for side in sides]
    if not any(doubted):
        return rows
    return tally_rows(*(side_of(slab, strict=doubt) for slab, doubt in zip(slabs, doubted, strict=True)))


@np.errstate(all="ignore")
def _rotated_rows(expected: Slab, actual: Slab) -> Array:
    """The errors are those of the weights. Whether rounding explains them is judged where it was done."""
    ours, theirs = (side_of(_values(slab)) for slab in (expected, actual))
    rows = tally_rows(ours, theirs)
    if slabs := in_one_basis(expected, actual):
        judged = [_COLUMN[name] for name in ("exceeding", "clipped", "off_nearest", "off_floor", "step_energy")]
        rows[:, judged] = _rounded_rows(*slabs)[:, judged]
        return rows
    # The two were rounded along different axes, and all that a rotation keeps of an error is its length in each row.
    reach = np.zeros(len(rows))
    for slab in (expected, actual):
        if isinstance(slab, QuantizedTensor):
            side = side_of(as_coded(slab), strict=True)
            energy = tally_rows(side, side)[:, _COLUMN["step_energy"]] / 2
            if slab.format.rotation and slab.smoothing is not None:
                energy *= np.square(slab.smoothing, dtype=np.float64).mean()
            reach += np.sqrt(energy) + side.underflow * math.sqrt(side.cols)
            rows[:, _COLUMN["step_energy"]] += energy
    errors = np.abs(ours.data.astype(np.float32) - theirs.data.astype(np.float32))
    beyond = (errors > reach[:, None] / math.sqrt(ours.cols)).sum(axis=1)
    rows[:, _COLUMN["exceeding"]] = np.where(rows[:, _COLUMN["noise"]] > reach**2, beyond, 0)
    rows[:, [_COLUMN["off_nearest"], _COLUMN["off_floor"]]] = 0
    return rows


@np.errstate(all="ignore")
def _has_idle_step(side: Side, rows: Array) -> bool:
    """Whether a row that differs has a step so large that a whole block could have vanished within it."""
    if side.steps is None:
        return False
    sizes = np.abs(side.steps) if side.element.integer else side.steps  # only integer codes take negative scales
    largest = sizes.max(axis=1).repeat(min(side.block[0], len(rows)))[: len(rows)]
    return bool(((2 * largest > rows[:, _COLUMN["peak"]]) & (rows[:, _COLUMN["unequal"]] > 0)).any())


def _earned_steps(slab: QuantizedTensor) -> Array:
    """A block of zeros gets a placeholder for a scale, often 1, which must not excuse the loss of its values."""
    steps = slab.steps()
    if slab.format.block[0] is None or slab.group_index is not None:  # the slab shows only part of a block
        return steps
    empty = kernels.active().maxima(_values(slab), slab.format.block_shape(*slab.matrix_shape)) == 0
    return np.where(empty, np.clip(steps, -_HIGHEST_FLOOR, _HIGHEST_FLOOR), steps)


@np.errstate(all="ignore")
def side_of(slab: Slab, cols: int | None = None, strict: bool = False) -> Side:
    """A slab as the kernel takes it, or its first `cols` columns. `strict` costs a decoding: see `_earned_steps`."""
    slab = _values(slab) if rotation_of(slab) else slab  # its steps say nothing of single values
    rows, cols = slab.shape[0], min(cols or slab.shape[1], slab.shape[1])
    if not isinstance(slab, QuantizedTensor):
        values = slab[:, :cols]
        return Side(values if slab.dtype in DENSE_TYPES.values() else values.real.astype(np.float32), cols)

    format, block = slab.format, slab.format.block_shape(*slab.matrix_shape)
    grids = [_earned_steps(slab) if strict else slab.steps(), slab.zero_points, slab.offsets()]
    if slab.group_index is not None or slab.smoothing is not None:
        groups = np.arange(cols) // block[1] if slab.group_index is None else slab.group_index[0, :cols]
        grids, block = [None if grid is None else grid[:, groups] for grid in grids], (block[0], 1)
    steps, zero_points, minima = (None if grid is None else grid[:, : ceil_div(cols, block[1])] for grid in grids)
    assert steps is not None
    underflow = format.element.highest * format.scale_type.smallest
    if format.scale_type.integer:
        underflow = 0
    elif slab.outer_scale is not None:
        underflow *= float((1 / slab.outer_scale if "outer_scale" in slab.divisors else slab.outer_scale).max())
    if slab.smoothing is not None:
        steps, underflow = steps * slab.smoothing[:, :cols], underflow * float(slab.smoothing.max())
    codes = slab.codes[:rows, : format.row_bytes(cols)]
    underflow = abs(underflow) if underflow < math.inf else 0
    return Side(codes, cols, format.element, block, steps, zero_points, underflow, minima)


def per_value(side: Side) -> Side:
    """The same matrix with a step and a zero point for each value, so that values can be moved freely."""
    grids: dict[str, Any] = {
        name: spread(grid, side.block, len(side.data), side.cols) for name, grid in side.grids.items()
    }
    return side._replace(block=(1, 1), **grids)


def _identical(expected: Slab, actual: Slab) -> bool:
    if isinstance(expected, QuantizedTensor) and isinstance(actual, QuantizedTensor):
        ours, theirs = expected.parts, actual.parts
        return (
            (expected.format, expected.divisors, ours.keys()) == (actual.format, actual.divisors, theirs.keys())
        ) and all(_identical(part, theirs[name]) for name, part in ours.items())
    if isinstance(expected, QuantizedTensor) or isinstance(actual, QuantizedTensor) or expected.dtype != actual.dtype:
        return False
    bits = np.dtype(f"u{expected.itemsize}" if expected.itemsize <= 8 else f"V{expected.itemsize}")
    return np.array_equal(expected.view(bits), actual.view(bits))


@np.errstate(all="ignore")
def _without_reciprocal_error(actual: QuantizedTensor, expected: QuantizedTensor) -> QuantizedTensor:
    """One layout stores the outer scale and another its reciprocal; that last bit is no difference."""
    ours, theirs = expected.outer_scale, actual.outer_scale
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return actual
    opposed = "outer_scale" in expected.divisors ^ actual.divisors
    if opposed and (np.abs(ours.astype(np.float64) * theirs - 1) <= RECIPROCAL_ERROR).all():
        return replace(actual, outer_scale=ours, divisors=actual.divisors ^ {"outer_scale"})
    return actual


@np.errstate(all="ignore")
def _exact_rows(expected: Array, actual: Array) -> Array:
    """For types that float32 does not hold: wide integers, float64 and the rest."""
    wide = np.complex128 if "c" in (expected.dtype.kind, actual.dtype.kind) else np.float64
    a, b = expected.astype(wide), actual.astype(wide)
    unequal = a != b
    whole = [side for side in (expected, actual) if side.dtype.kind in "iu"]
    if len(whole) == 2:
        unequal = expected != actual
    elif whole:  # an integer that float64 has to round equals no float
        rounded = whole[0].astype(np.float64)
        unequal |= (rounded.astype(whole[0].dtype) != whole[0]) | (rounded >= np.iinfo(whole[0].dtype).max + 1)
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    distance = np.where(a == b, unequal & finite, np.abs(b - a))  # integers that round alike are at least 1 apart
    terms = {
        "unequal": unequal,
        "exceeding": unequal,
        "not_finite": unequal & ~finite,
        "absolute": distance,
        "signed": (b - a).real,
        "noise": distance**2,
        "expected_energy": np.abs(a) ** 2,
        "actual_energy": np.abs(b) ** 2,
    }
    rows = np.zeros((len(a), len(_COLUMN)))
    for name, term in terms.items():
        rows[:, _COLUMN[name]] = term.sum(axis=1)
    rows[:, _COLUMN["largest_error"]], rows[:, _COLUMN["peak"]] = distance.max(axis=1), np.abs(a).max(axis=1)
    return rows
