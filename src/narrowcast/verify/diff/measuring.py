"""Comparing pairs of weights a slab at a time, on threads."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from narrowcast.codec.tensor import SLAB_VALUES
from narrowcast.codec.threads import Meter, Progress, Scratch, row_ranges, run_all
from narrowcast.errors import naming_errors
from narrowcast.formats.bits import ceil_div, round_up
from narrowcast.verify.diff.diagnosis import judge, judge_reshaped
from narrowcast.verify.diff.pairs import Pair, aligned
from narrowcast.verify.diff.statistics import Measure, measure_slabs
from narrowcast.verify.diff.verdicts import Comparison, Standard
from narrowcast.weights.weight import WHOLE, ArrayWeight, Weight, common_step

_MOST_ROWS = 1 << 14  # each row has a tally of its own


class Result(NamedTuple):
    comparison: Comparison
    measure: Measure | None = None


class _Task(NamedTuple):
    number: int  # of the pair
    matrix: int
    start: int
    stop: int


def compare_pairs(
    pairs: Sequence[Pair], standard: Standard, threads: int, progress: Progress | None = None
) -> list[Result]:
    ready = {number: aligned(pair) for number, pair in enumerate(pairs) if pair.expected.shape == pair.actual.shape}
    tasks = [task for number, pair in ready.items() for task in _tasks(number, pair)]
    meter, local = Meter(progress, sum(pair.stored_bytes for pair in ready.values())), threading.local()

    def measure(task: _Task, scratch: Scratch) -> Measure:
        pair, second_scratch = ready[task.number], vars(local).setdefault("scratch", Scratch())
        with naming_errors(pair.name):
            found = _measure(pair, task, scratch, second_scratch)
        meter.advance(pair.stored_bytes * found.size / pair.expected.size)
        return found

    parts: dict[int, list[Measure]] = {number: [] for number in ready}
    for task, part in zip(tasks, run_all(measure, tasks, max(1, min(threads, len(tasks)))), strict=True):
        parts[task.number].append(part)

    results = []
    for number, pair in enumerate(pairs):
        with naming_errors(pair.name):
            if number in ready:
                whole = Measure.merge(parts[number])
                results.append(Result(judge(ready[number], whole, standard), whole))
            else:
                results.append(Result(judge_reshaped(pair)))
    return results


def _slab_height(expected: Weight, step: int) -> int:
    return round_up(min(_MOST_ROWS, ceil_div(SLAB_VALUES, expected.matrix_shape[1])), step)


def _tasks(number: int, pair: Pair) -> Iterator[_Task]:
    if not pair.expected.size:
        return
    rows, step = pair.expected.matrix_shape[0], common_step((pair.expected.row_step, pair.actual.row_step))
    height = rows if step == WHOLE else _slab_height(pair.expected, step)
    for matrix in range(pair.expected.count):
        yield from (_Task(number, matrix, *span) for span in row_ranges(rows, height))


def _measure(pair: Pair, task: _Task, our_scratch: Scratch, their_scratch: Scratch) -> Measure:
    ours, our_matrix = _in_slabs(pair.expected, task, our_scratch)
    theirs, their_matrix = _in_slabs(pair.actual, task, their_scratch)
    height, parts = _slab_height(ours, common_step((ours.row_step, theirs.row_step))), []
    for top in range(task.start, task.stop, height):
        rows = slice(top, min(top + height, task.stop))
        slabs = ours.read(our_matrix, rows, our_scratch), theirs.read(their_matrix, rows, their_scratch)
        parts.append(measure_slabs(*slabs, first_row=task.matrix * ours.matrix_shape[0] + top))
    return Measure.merge(parts)


def _in_slabs(side: Weight, task: _Task, scratch: Scratch) -> tuple[Weight, int]:
    """A weight and its matrix to take the task's slabs from. A side that can only be read whole is read once."""
    if side.row_step != WHOLE:
        return side, task.matrix
    return ArrayWeight.of(side.name, side.read(task.matrix, slice(task.start, task.stop), scratch)), 0
