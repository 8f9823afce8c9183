"""Comparing pairs of weights a slab at a time, on threads."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.workers import Scratch, row_ranges, run_all
from narrowcast.errors import about
from narrowcast.formats.arrays import ceil_div, round_up
from narrowcast.layouts.packing import WHOLE
from narrowcast.layouts.views import Rows, Transposed
from narrowcast.layouts.weights import DenseWeight, Weight, common_step
from narrowcast.verify import mistakes
from narrowcast.verify.slabs import Measure, Slab, measure_slabs
from narrowcast.verify.verdicts import DIFFERENT, RESHAPED, TUNED, Comparison, Kinds, Mistake, passes, verdict_of

_MOST_ROWS = 1 << 14  # each row has a tally of its own


@dataclass(frozen=True, eq=False)
class Held(Weight):
    """A tensor in memory."""

    tensor: Slab

    @staticmethod
    def of(name: str, tensor: Slab) -> "Held":
        if not isinstance(tensor, QuantizedTensor):
            return Held(name, tensor.shape, tensor, dtype=tensor.dtype.name)
        step = tensor.format.block[0] or 1
        return Held(name, tensor.shape, tensor, transposed=tensor.transposed, row_step=step)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Slab:
        if isinstance(self.tensor, QuantizedTensor):
            return self.tensor.matrix(index).rows(rows)
        return np.asarray(self.tensor.reshape(-1, *self.matrix_shape)[index, rows])


class Pair(NamedTuple):
    name: str
    expected: Weight
    actual: Weight
    # What `actual` might hold by mistake: other tensors of the expected side.
    others: Sequence[tuple[Mistake, Weight]] = ()

    @property
    def kinds(self) -> Kinds:
        sides = self.expected, self.actual
        return Kinds(sum(side.dtype is None for side in sides), sum(side.decoded for side in sides))


class Result(NamedTuple):
    comparison: Comparison
    measure: Measure | None = None


def compare_pairs(
    pairs: Sequence[Pair],
    exact: bool,
    allow_tuned: bool,
    threads: int,
    progress: Callable[[int, int], object] | None = None,
) -> list[Result]:
    aligned = [_aligned(pair) for pair in pairs]
    tasks = [(number, *task) for number, pair in enumerate(aligned) if pair for task in _tasks(pair)]
    sizes = [(pair.expected.stored_bytes + pair.actual.stored_bytes) / max(pair.expected.size, 1) for pair in pairs]
    total = sum(size * pair.expected.size for size, pair in zip(sizes, aligned, strict=True) if pair)
    done, lock, local = 0.0, threading.Lock(), threading.local()

    def measure(task: tuple[int, int, int, int], scratch: Scratch) -> Measure:
        nonlocal done
        number, index, start, stop = task
        pair = aligned[number]
        assert pair is not None
        with about(pair.name):
            found = _measure(pair, index, start, stop, (scratch, vars(local).setdefault("scratch", Scratch())))
        if progress:
            with lock:
                done += sizes[number] * found.size
                progress(round(done), round(total))
        return found

    found: list[list[Measure]] = [[] for _ in pairs]
    for task, part in zip(tasks, run_all(measure, tasks, max(1, min(threads, len(tasks)))), strict=True):
        found[task[0]].append(part)

    def judge(number: int, _: Scratch) -> Result:
        with about(pairs[number].name):
            pair = aligned[number]
            return _judged(pair, Measure.merge(found[number]), exact, allow_tuned) if pair else _reshaped(pairs[number])

    return run_all(judge, range(len(pairs)), 1)


def _aligned(pair: Pair) -> Pair | None:
    """The pair with both sides read the same way round; None if their shapes differ."""
    expected, actual = pair.expected, pair.actual
    if expected.shape != actual.shape:
        return None
    if expected.transposed != actual.transposed:
        if expected.dtype is None and actual.dtype is not None:
            return pair._replace(actual=Transposed.of(actual))
        return pair._replace(expected=Transposed.of(expected))
    first, second = in_rows(expected), in_rows(actual)
    return pair._replace(expected=first, actual=second, others=()) if first and second else pair


def in_rows(weight: Weight) -> Weight | None:
    """A dense tensor as one matrix, if its own shape makes poor slabs: a long vector, or a convolution's kernels."""
    if len(weight.shape) < 2 and weight.size > SLAB_VALUES:
        cols = math.gcd(weight.size, 4096)
    elif len(weight.shape) > 2 and 0 < math.prod(weight.shape[-2:]) < min(1024, weight.size):
        cols = weight.size // weight.shape[0]
    else:
        return None
    if isinstance(weight, DenseWeight):
        return DenseWeight.of(weight.entry._replace(shape=(weight.size // cols, cols)), weight.name)
    return replace(weight, shape=(weight.size // cols, cols)) if isinstance(weight, Held) and weight.dtype else None


def slab_height(weight: Weight, step: int = 1) -> int:
    return round_up(min(_MOST_ROWS, ceil_div(SLAB_VALUES, weight.matrix_shape[1])), step)


def _tasks(pair: Pair) -> Iterator[tuple[int, int, int]]:
    if not pair.expected.size:
        return
    rows, step = pair.expected.matrix_shape[0], common_step((pair.expected.row_step, pair.actual.row_step))
    spans = [(0, rows)] if step == WHOLE else list(row_ranges(rows, slab_height(pair.expected, step)))
    yield from ((index, *span) for index, span in itertools.product(range(pair.expected.count), spans))


def _measure(pair: Pair, index: int, start: int, stop: int, scratches: tuple[Scratch, Scratch]) -> Measure:
    """A side that can only be read whole is read once, and still compared in slabs."""
    sides = [
        Held.of(side.name, side.read(index, slice(start, stop), scratch)) if side.row_step == WHOLE else side
        for side, scratch in zip((pair.expected, pair.actual), scratches, strict=True)
    ]
    height, parts = slab_height(pair.expected, common_step(side.row_step for side in sides)), []
    for top in range(start, stop, height):
        expected, actual = (
            side.read(index if side is given else 0, slice(top, min(top + height, stop)), scratch)
            for side, given, scratch in zip(sides, (pair.expected, pair.actual), scratches, strict=True)
        )
        parts.append(measure_slabs(expected, actual, index * pair.expected.matrix_shape[0] + top))
    return Measure.merge(parts)


def _top(weight: Weight, index: int) -> Slab:
    rows = weight.matrix_shape[0]
    read = weight.read(index, slice(0, min(rows, round_up(mistakes.CORNER_ROWS, weight.row_step or rows))), Scratch())
    wanted = slice(0, min(rows, mistakes.CORNER_ROWS))
    return read.rows(wanted) if isinstance(read, QuantizedTensor) else read[wanted]


def _judged(pair: Pair, measure: Measure, exact: bool, allow_tuned: bool) -> Result:
    verdict, mistake = verdict_of(measure, pair.kinds), None
    if not passes(verdict):
        if mistake := _named(pair, measure):
            verdict = DIFFERENT
        elif verdict != TUNED:
            mistake = _symptom(pair, measure)
    return Result(Comparison.of(measure, pair.kinds, verdict, passes(verdict, exact, allow_tuned), mistake), measure)


def _named(pair: Pair, measure: Measure) -> Mistake | None:
    expected, (rows, _) = pair.expected, pair.expected.matrix_shape
    index = (measure.first_suspect or 0) // rows
    ours, theirs = _top(expected, index), _top(pair.actual, index)
    others = [(mistake, _top(other, index)) for mistake, other in pair.others if _reads_alike(other, expected)]
    if "gate_up" in pair.name and rows % 2 == 0:  # in halves, or row by row
        for first, second in ((range(rows // 2, rows), range(rows // 2)), (range(1, rows, 2), range(0, rows, 2))):
            up, gate = Rows.of("", expected, index, first), Rows.of("", pair.actual, index, second)
            if measure_slabs(_top(up, 0), _top(gate, 0)).relative_error < 0.5 and not measure.likeness > 0.9:
                return mistakes.GATE_UP
    return mistakes.name_mistake(ours, theirs, pair.kinds, others)


def _reads_alike(other: Weight, weight: Weight) -> bool:
    return (other.shape, other.transposed) == (weight.shape, weight.transposed)


def _symptom(pair: Pair, measure: Measure) -> Mistake:
    """What can be said where no known mistake fits."""
    tally, rows = measure.tally, pair.expected.matrix_shape[0]
    if tally.not_finite:
        return Mistake("not-finite", f"NaN or infinity in {int(tally.not_finite):,} of {measure.size:,} values.")
    if not tally.actual_energy and tally.expected_energy:
        return Mistake("zeros", "Every value is zero.")
    first, last = measure.first_suspect, measure.last_suspect
    if first is not None and last is not None and measure.suspect_rows <= measure.live_rows / 2:
        places = [
            f"row {row % rows}" + f" of matrix {row // rows}" * (pair.expected.count > 1) for row in (first, last)
        ]
        where = places[0] if first == last else f"{measure.suspect_rows:,} rows, from {places[0]} to {places[1]}"
        return Mistake("some-rows", f"It differs only in {where}.")
    if measure.likeness < 0.1:
        return Mistake("unrelated", "The values are unrelated: another layer's, or another model's.")
    changed = f"{int(tally.unequal):,} of {measure.size:,} values differ"
    size = f", by {measure.relative_error:.2g} of the weight's size" if math.isfinite(measure.relative_error) else ""
    return Mistake("changed", f"{changed}{size}. It may be stale, or have been rounded and decoded again.")


def _reshaped(pair: Pair) -> Result:
    expected, actual = pair.expected, pair.actual
    shapes = f"Its shape is {list(actual.shape)}, not {list(expected.shape)}."
    mirrored = len(expected.shape) > 1 and actual.shape == (*expected.shape[:-2], *expected.shape[:-3:-1])
    cause = None
    if mirrored and expected.size:
        ours, theirs = _top(expected, 0), _top(actual, 0)
        if expected.transposed == actual.transposed:
            found = mistakes.is_transposed(ours, theirs)
        else:
            found = measure_slabs(ours, theirs).relative_error < 0.5
        if found:
            cause, shapes = mistakes.TRANSPOSED.code, f"{mistakes.TRANSPOSED.text} {shapes}"
    return Result(Comparison(RESHAPED, False, False, numel=expected.size, cause=cause, detail=shapes))
