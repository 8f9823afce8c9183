"""From a pair's measure to its `Comparison`: the verdict, and for a failure the mistake or else the symptom."""

import math

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.formats.bits import DENSE_TYPES, round_up
from narrowcast.models.projections import MERGED_GATES_AND_UPS
from narrowcast.verify.diff import mistakes
from narrowcast.verify.diff.pairs import Pair
from narrowcast.verify.diff.statistics import RECIPROCAL_ERROR, Measure, Slab, measure_slabs
from narrowcast.verify.diff.verdicts import (
    DIFFERENT,
    RESHAPED,
    TUNED,
    WITHIN_ROUNDING,
    Comparison,
    Mistake,
    Standard,
    passes,
    verdict_of,
)
from narrowcast.weights.views import Rows
from narrowcast.weights.weight import Weight

# For the verdicts that fail only under a stricter standard.
_WHY_NOT = {
    WITHIN_ROUNDING: "Rounding explains the difference, but --exact passes only equal values.",
    TUNED: (
        "Rounding does not explain it, but the error is small and unbiased: tuned as by GPTQ, rounded twice, or "
        "slightly stale. If that is meant, give --allow-tuned."
    ),
}
_LAST_BIT = (
    "It is off by no more than its tensor scale's last bit, as after a trip through a layout that stores the "
    "reciprocal. --exact passes only equal values."
)


def judge(pair: Pair, measure: Measure, standard: Standard) -> Comparison:
    """For a pair that `aligned` gave."""
    verdict, mistake = verdict_of(measure, pair.kinds), None
    if not passes(verdict):
        if mistake := _named(pair, measure):
            verdict = DIFFERENT
        elif verdict != TUNED:
            mistake = _symptom(pair, measure)
    ok = standard.passes(verdict)
    cause, detail = mistake or (None, None if ok else _why_not(verdict, pair, measure))
    return Comparison.of(measure, pair.kinds, verdict, ok, cause, detail)


def _why_not(verdict: str, pair: Pair, measure: Measure) -> str:
    has_tensor_scales = all(side.scheme and side.scheme.format.outer for side in (pair.expected, pair.actual))
    if verdict == WITHIN_ROUNDING and has_tensor_scales and measure.relative_error <= RECIPROCAL_ERROR:
        return _LAST_BIT
    return _WHY_NOT[verdict]


def judge_reshaped(pair: Pair) -> Comparison:
    expected, actual = pair.expected, pair.actual
    cause, detail = None, f"Its shape is {list(actual.shape)}, not {list(expected.shape)}."
    mirrored = len(expected.shape) > 1 and actual.shape == (*expected.shape[:-2], *expected.shape[:-3:-1])
    if mirrored and expected.size:
        ours, theirs = _corner(expected, 0), _corner(actual, 0)
        if expected.transposed == actual.transposed:
            found = mistakes.is_transposed(ours, theirs)
        else:
            found = measure_slabs(ours, theirs).relative_error < 0.5
        if found:
            cause, detail = mistakes.TRANSPOSED.code, f"{mistakes.TRANSPOSED.text} {detail}"
    return Comparison(RESHAPED, False, False, numel=expected.size, cause=cause, detail=detail)


def _corner(weight: Weight, index: int, top: int = 0) -> Slab:
    """The rows of one matrix on which mistakes are tried."""
    rows = weight.matrix_shape[0]
    step, stop = weight.row_step or rows, min(rows, top + mistakes.CORNER_ROWS)
    start = top // step * step
    slab = weight.read(index, slice(start, min(rows, round_up(stop, step))), Scratch())
    wanted = slice(top - start, stop - start)
    return slab.rows(wanted) if isinstance(slab, QuantizedTensor) else slab[wanted]


def _named(pair: Pair, measure: Measure) -> Mistake | None:
    expected, actual = pair.expected, pair.actual
    index, first_row = divmod(measure.first_suspect or 0, expected.matrix_shape[0])
    if not measure.likeness > 0.9 and _has_gate_and_up_exchanged(pair, index):
        return mistakes.GATE_UP
    # The top rows may be sound, as q's are in a fused q/k/v. A corner starts on a block, and on a swizzle's tile.
    step = math.lcm(128, *(side.row_step or 1 for side in (expected, actual)))
    for top in dict.fromkeys((0, first_row // step * step)):
        ours, theirs = _corner(expected, index, top), _corner(actual, index, top)
        partner = _corner(pair.partner, index, top) if pair.partner and _reads_alike(pair.partner, expected) else None
        if mistake := mistakes.name_mistake(ours, theirs, pair.kinds, partner):
            return mistake
    return None


def _has_gate_and_up_exchanged(pair: Pair, index: int) -> bool:
    """For a tensor that holds both: in halves, or row by row."""
    rows = pair.expected.matrix_shape[0]
    if rows % 2 or not any(mark in pair.name for mark in MERGED_GATES_AND_UPS):
        return False
    for up_rows, gate_rows in ((range(rows // 2, rows), range(rows // 2)), (range(1, rows, 2), range(0, rows, 2))):
        up, gate = Rows.of("", pair.expected, index, up_rows), Rows.of("", pair.actual, index, gate_rows)
        if measure_slabs(_corner(up, 0), _corner(gate, 0)).relative_error < 0.5:
            return True
    return False


def _reads_alike(other: Weight, weight: Weight) -> bool:
    return (other.shape, other.transposed) == (weight.shape, weight.transposed)


def _symptom(pair: Pair, measure: Measure) -> Mistake:
    """What can be said where no known mistake fits."""
    tally = measure.tally
    if tally.not_finite:
        return Mistake("not-finite", f"NaN or infinity in {int(tally.not_finite):,} of {measure.size:,} values.")
    if not tally.actual_energy and tally.expected_energy:
        return Mistake("zeros", "Every value is zero.")
    if narrowed := _narrowed(pair, measure):
        return narrowed
    if not pair.is_vector and 0 < measure.suspect_rows <= measure.live_rows / 2:
        return Mistake("some-rows", f"It differs only in {_suspects(pair.expected, measure)}.")
    if measure.likeness < 0.1:
        return Mistake("unrelated", "The values are unrelated: another layer's, or another model's.")
    changed = f"{int(tally.unequal):,} of {measure.size:,} values differ"
    size = f", by {measure.relative_error:.2g} of the weight's size" if math.isfinite(measure.relative_error) else ""
    guess = " It may be stale, or have been rounded and decoded again." if tally.unequal > measure.size / 2 else ""
    return Mistake("changed", f"{changed}{size}.{guess}")


@np.errstate(all="ignore")
def _narrowed(pair: Pair, measure: Measure) -> Mistake | None:
    if any(pair.kinds) or not measure.relative_error < 2.0**-8:
        return None
    ours, theirs = np.asarray(_corner(pair.expected, 0)), np.asarray(_corner(pair.actual, 0))
    for wide, narrow in ((ours, theirs), (theirs, ours)):
        is_cast = narrow.dtype in DENSE_TYPES.values() and wide.dtype.kind != "c"
        if is_cast and np.array_equal(wide.astype(narrow.dtype), narrow) and not np.array_equal(wide, narrow):
            return Mistake("narrowed", f"One side is the other's {wide.dtype.name} rounded to {narrow.dtype.name}.")
    return None


def _suspects(weight: Weight, measure: Measure) -> str:
    """Where the rows that differ lie in the tensor as it is shaped, which may be the other way round."""
    line = "column" if weight.transposed else "row"

    def place(number: int | None) -> str:
        index, row = divmod(number or 0, weight.matrix_shape[0])
        return f"{line} {row} of matrix {index}" if weight.count > 1 else f"{line} {row}"

    first, last = place(measure.first_suspect), place(measure.last_suspect)
    return first if first == last else f"{measure.suspect_rows:,} {line}s, from {first} to {last}"
