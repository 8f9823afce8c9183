"""Naming the cause of a difference: undo each known mistake on a corner of the two tensors, and compare again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import Array, pack_bits, unpack_bits
from narrowcast.formats.elements import ELEMENTS
from narrowcast.kernels.compare import BF16_SLACK, Side, tally_rows, values_of
from narrowcast.layouts.packings.swizzle import swizzle, unswizzle
from narrowcast.verify.diff.rotations import as_coded, in_one_basis, rotation_of
from narrowcast.verify.diff.statistics import Measure, Slab, per_value, side_of
from narrowcast.verify.diff.verdicts import TUNED, Kinds, Mistake, passes, verdict_of

CORNER_ROWS, CORNER_COLS = 256, 256

NIBBLES = Mistake("nibbles-swapped", "The two 4-bit codes in each byte are in the opposite order.")
SWIZZLED = Mistake("scales-swizzled", "The block scales are in the 128x4 swizzle, but are read row by row.")
NOT_SWIZZLED = Mistake("scales-not-swizzled", "The block scales are stored row by row, but are read as swizzled.")
INVERTED = Mistake("scale-inverted", "A scale holds its reciprocal: it divides where it should multiply.")
NOT_APPLIED = Mistake("scale-not-applied", "The values are bare codes: a scale was never applied, or is stored as 1.")
TRANSPOSED = Mistake("transposed", "Rows and columns are exchanged.")
FNUZ = Mistake("fnuz", "The values are off by exactly 2, as when E4M3 is taken for E4M3-FNUZ or the reverse.")
ROTATION = Mistake("rotation-ignored", "One side is the other's rotated values: the rotation was never undone.")
GATE_UP = Mistake("gate-up-exchanged", "The gate and up projections are exchanged.")

_NARROW = 64  # columns enough to tell one order of values from another
_HEAD_SIZES = (4, 8, 16, 24, 32, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256)
_OTHER_FP8 = {"e4m3": "e4m3fnuz", "e4m3fnuz": "e4m3"}


class Attempt(NamedTuple):
    mistake: Mistake
    expected: Side
    actual: Side


@np.errstate(all="ignore")
def name_mistake(expected: Slab, actual: Slab, kinds: Kinds, partner: Slab | None = None) -> Mistake | None:
    """The mistake that explains some rows of two matrices. `partner` is those rows of `Pair.partner`."""
    if (rotation_of(expected) or rotation_of(actual)) and (mistake := _name_rotated(expected, actual, kinds)):
        return mistake
    ours, theirs = side_of(expected, CORNER_COLS), side_of(actual, CORNER_COLS)
    before = _measure(ours, theirs)
    verdict = verdict_of(before, kinds)
    if passes(verdict):
        return None
    attempts = list(_rescalings(expected, actual, ours, theirs, before.gain))
    if not before.likeness > 0.9:
        attempts += _rearrangements(*(per_value(side_of(slab, _NARROW)) for slab in (expected, actual)))
        if partner is not None:
            attempts.append(Attempt(GATE_UP, side_of(partner, CORNER_COLS), theirs))
    results = [(_measure(attempt.expected, attempt.actual), attempt.mistake) for attempt in attempts]
    results = [pair for pair in results if pair[0].likeness > 0.5 and not pair[0].tally.not_finite]
    results.sort(key=lambda pair: pair[0].relative_error)

    for after, mistake in results:
        if passes(verdict_of(after, kinds)):
            return mistake
    if before.tally.not_finite:
        return None
    if _lacks_scale(expected, ours, theirs, before) or _lacks_scale(actual, theirs, ours, before):
        return NOT_APPLIED
    if factor := _constant_factor(ours, theirs, before, kinds):
        return _factor_mistake(factor)
    if verdict == TUNED:
        return None
    # A mistake on top of tuning, or of rounding whose steps are gone, can be undone only roughly.
    for after, mistake in results:
        if after.relative_error < 0.3 and not before.relative_error < 2 * after.relative_error:
            return mistake
    if before.likeness > 0.9 and not 0.8 < before.gain < 1.25:
        return _factor_mistake(before.gain, "about ")
    return None


def _name_rotated(expected: Slab, actual: Slab, kinds: Kinds) -> Mistake | None:
    """The mistakes that show in the codes and scales. Those that move values show once they are decoded."""
    if rotation_of(expected) != rotation_of(actual):
        plain = (as_coded(slab) if isinstance(slab, QuantizedTensor) else slab for slab in (expected, actual))
        if _measure(*(side_of(slab, CORNER_COLS) for slab in plain)).relative_error < 0.3:
            return ROTATION
    slabs = in_one_basis(expected, actual)
    return name_mistake(slabs[0], slabs[1], kinds) if slabs else None


def is_transposed(expected: Slab, actual: Slab) -> bool:
    """For the top rows of two matrices whose shapes mirror each other."""
    ours, theirs = (values_of(side_of(slab, CORNER_COLS)) for slab in (expected, actual))
    rows, cols = min(ours.shape[0], theirs.shape[1]), min(ours.shape[1], theirs.shape[0])
    return _measure(Side(ours[:rows, :cols], cols), Side(theirs.T[:rows, :cols], cols)).relative_error < 0.5


def _measure(expected: Side, actual: Side) -> Measure:
    return Measure.of(tally_rows(expected, actual), expected.cols)


def _factor_mistake(factor: float, roughly: str = "") -> Mistake:
    return Mistake("constant-factor", f"Every value is {roughly}{factor:.3g} times what it should be.")


def _rescalings(expected: Slab, actual: Slab, ours: Side, theirs: Side, gain: float) -> Iterator[Attempt]:
    """Either side may be the one whose scales were misread."""
    if isinstance(actual, QuantizedTensor):
        yield from (Attempt(mistake, ours, side) for mistake, side in _other_scales(actual))
    if isinstance(expected, QuantizedTensor):
        # Against a dense copy, the change that explains it was made, not undone.
        mirrored = {SWIZZLED: NOT_SWIZZLED, NOT_SWIZZLED: SWIZZLED}
        yield from (Attempt(mirrored.get(m, m), side, theirs) for m, side in _other_scales(expected))
    if any(side.steps is not None and side.element.name in _OTHER_FP8 for side in (ours, theirs)):
        yield Attempt(FNUZ, ours, _scaled(theirs, 0.5 if gain > 1 else 2))


def _other_scales(slab: QuantizedTensor) -> Iterator[tuple[Mistake, Side]]:
    format = slab.format
    # A fitted format's scales lie inside its blocks, where no layout turns or moves them.
    if format.is_fitted and format.element.name not in _OTHER_FP8:
        return iter(())
    as_floats = replace(format, scale_type=replace(format.scale_type, dtype=np.dtype(np.float32)))
    scales = format.scale_type.widen(slab.scales)
    unscaled = replace(slab, format=as_floats, scales=np.ones_like(scales))
    variants = [(INVERTED, replace(slab, format=as_floats, scales=1 / scales)), (NOT_APPLIED, unscaled)]
    if slab.outer_scale is not None:
        variants += [
            (INVERTED, replace(slab, divisors=slab.divisors ^ {"outer_scale"})),
            (NOT_APPLIED, replace(slab, outer_scale=None)),
            (NOT_APPLIED, replace(unscaled, outer_scale=None)),
        ]
    rows, cols = slab.scales.shape
    if slab.scales.itemsize == 1 and rows % 128 == 0 and cols % 4 == 0:
        stored = np.ascontiguousarray(slab.scales).view(np.uint8)
        for mistake, moved in ((SWIZZLED, unswizzle(stored, rows, cols)), (NOT_SWIZZLED, swizzle(stored))):
            variants.append((mistake, replace(slab, scales=moved.reshape(rows, cols).view(slab.scales.dtype))))
    if other := _OTHER_FP8.get(format.element.name):
        codes = np.where(slab.codes == 0x80, np.uint8(0), slab.codes)  # negative zero in one, NaN in the other
        variants.append((FNUZ, replace(slab, format=replace(format, element=ELEMENTS[other]), codes=codes)))
    return ((mistake, side_of(variant, CORNER_COLS)) for mistake, variant in variants)


def _scaled(side: Side, factor: float) -> Side:
    if side.steps is None:
        return side._replace(data=side.data.astype(np.float32) * np.float32(factor))
    minima = None if side.minima is None else side.minima * np.float32(factor)
    return side._replace(steps=side.steps * np.float32(factor), underflow=side.underflow * abs(factor), minima=minima)


def _moved(side: Side, move: Callable[[Array], Array], with_scales: bool = True) -> Side:
    """The values rearranged; or only the codes, which then meet other codes' scales."""
    if side.steps is None:
        values = move(side.data)
        return side._replace(data=values, cols=values.shape[1])
    codes = move(unpack_bits(side.data, side.element.bits, side.cols))
    grids: dict[str, Any] = {
        name: move(own) if with_scales else own[: len(codes), : codes.shape[1]] for name, own in side.grids.items()
    }
    return side._replace(data=pack_bits(codes, side.element.bits), cols=codes.shape[1], **grids)


def _rearrangements(expected: Side, actual: Side) -> Iterator[Attempt]:
    rows, cols = len(expected.data), expected.cols

    def attempt(mistake: Mistake, move: Callable[[Array], Array], with_scales: bool = True) -> Attempt:
        # Scales stay behind on the side that has some.
        flipped = actual.steps is None and not with_scales
        moved = _moved(expected if flipped else actual, move, with_scales)
        other = _moved(actual if flipped else expected, lambda array: array[: len(moved.data), : moved.cols])
        return Attempt(mistake, moved, other) if flipped else Attempt(mistake, other, moved)

    def reorder(mistake: Mistake, order: Array, axis: int, with_scales: bool = True) -> Attempt:
        return attempt(mistake, lambda array: array.take(order, axis), with_scales)

    coded = [side for side in (expected, actual) if side.steps is not None]
    if not coded or any(side.element.bits == 4 for side in coded):
        # A byte holds neighbours in most layouts, values 16 or 8 apart in GGUF, and rows 2 apart in AWQ.
        for apart, axis in ((1, 1), (16, 1), (8, 1), (2, 0)):
            if count := (rows, cols)[axis] // (2 * apart) * 2 * apart:
                yield reorder(NIBBLES, np.arange(count) ^ apart, axis, with_scales=False)
    for with_scales in (True, False) if coded else (True,):
        yield attempt(TRANSPOSED, lambda array: array[: min(rows, cols), : min(rows, cols)].T, with_scales)
        for head in (size for size in _HEAD_SIZES if size <= rows):
            text = f"The rows of each head of {head} are in the other rotary order: halves against interleaved pairs."
            for halves in ((2, head // 2), (head // 2, 2)):
                order = np.arange(max(1, min(rows, 64) // head) * head).reshape(-1, *halves).swapaxes(1, 2).ravel()
                yield reorder(Mistake("qk-permuted", text), order, 0, with_scales)


def _lacks_scale(slab: Slab, side: Side, other: Side, before: Measure) -> bool:
    """Whether one side is the other's codes. Its scale is lost, so only the signs can be compared."""
    if 0.8 < before.gain < 1.25 and before.relative_error < 3:  # with scales of either sign, the gain is chance
        return False
    values, wanted = values_of(side), values_of(other)
    agrees = before.likeness > 0.1 and bool(np.mean(values * np.sign(wanted) < 0) < 0.01)
    if not isinstance(slab, QuantizedTensor):
        return agrees and _are_codes(values) and not _are_codes(wanted)
    if (slab.format.scale_type.widen(slab.scales) == 1).all():
        return agrees or (slab.format.element.integer and before.relative_error > 3)  # its scales may have had signs
    return agrees and slab.outer_scale is not None and bool((slab.outer_scale == 1).all())


def _are_codes(values: Array) -> bool:
    return any(np.isin(values, ELEMENTS[name].values).all() for name in ("e4m3", "int8"))


def _constant_factor(expected: Side, actual: Side, before: Measure, kinds: Kinds) -> float | None:
    """A factor whose removal makes the two agree.

    Honest rounding moves the least-squares gain by several percent, so near it we look for the factors under which
    every code is right.
    """
    if not before.likeness > 0.5 or not math.isfinite(before.gain):
        return None
    fitting, reach = [], 30 if before.likeness > 0.95 else 60  # two bits shrink a weight by an eighth
    for factor in before.gain * 1.004 ** (np.arange(-reach, reach + 1) if kinds == Kinds(1) else np.zeros(1)):
        after = _measure(expected, _scaled(actual, 1 / factor))
        if passes(verdict_of(after, kinds)) if kinds.coded else after.relative_error < BF16_SLACK / 2:
            fitting.append(float(factor))
    found = float(np.median(fitting)) if fitting else 1.0
    return found if abs(found - 1) > BF16_SLACK else None
