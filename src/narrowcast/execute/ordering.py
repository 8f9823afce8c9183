"""The order of the work, in which each part of the source is read once, whatever the number of outputs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.execute.shard_files import ShardFile
from narrowcast.execute.slabs import Slab, cut
from narrowcast.io.remote.read_ahead import Range
from narrowcast.plan.steps import Step

_MOST_BYTES_A_VALUE = 5  # float32, and the rest of the last row


class Task(NamedTuple):
    file: ShardFile
    number: int  # among the file's steps
    step: Step
    # Where it reads, on a line on which each of the source's tensors is one long.
    start: float = 0
    stop: float = 0

    def place_of(self, slab: Slab) -> float:
        weight = self.step.weight
        done = slab.start if self.step.is_flat else slab.matrix * weight.matrix_shape[0] + slab.start
        whole = weight.size if self.step.is_flat else weight.count * weight.matrix_shape[0]
        return self.start + (self.stop - self.start) * done / whole


def ranges_of(tasks: Iterable[Task]) -> Iterator[Range]:
    for task in tasks:
        for entry in task.step.weight.entries:
            yield Range(entry.file, entry.offset, entry.offset + entry.nbytes)


def slab_ranges(tasks: Iterable[Task], slab_values: int) -> list[Range]:
    """Cut where the first to read each tensor cuts its slabs, so that a slab can be lent instead of copied."""
    sizes: dict[Range, int] = {}
    for task in tasks:
        first = cut(task.step, slab_values)[:1]
        size = round(first[0].source_bytes) if first else 1
        for span in ranges_of([task]):
            sizes.setdefault(span, min(max(size, slab_values), _MOST_BYTES_A_VALUE * slab_values))
    return [piece for span, size in sizes.items() for piece in span.cut(size)]


def merged(outputs: Sequence[list[Task]]) -> list[Task]:
    """The tasks of several outputs, by where they start to read."""
    places: dict[Range, int] = {}
    ordered = []
    for tasks in outputs:
        spans = []
        for task in tasks:
            own = [places.setdefault(span, len(places)) for span in ranges_of([task])] or [0]
            spans.append((min(own), max(own) + 1))
        # The experts of one stack take turns.
        counts, turns = Counter(spans), Counter[tuple[int, int]]()
        for task, span in zip(tasks, spans, strict=True):
            length = (span[1] - span[0]) / counts[span]
            ordered.append(
                task._replace(start=span[0] + turns[span] * length, stop=span[0] + (turns[span] + 1) * length)
            )
            turns[span] += 1
    return sorted(ordered, key=lambda task: task.start)


@dataclass
class _Gathered:
    tasks: list[Task]
    size: int = 0
    reach: float = 0
    ends_a_file: bool = False


def batches(tasks: Iterable[Task], limit: int) -> Iterator[list[Task]]:
    """Each ends where no task is part way through the source: past `limit` bytes, or once a file is whole."""
    batch, left = _Gathered([]), dict[ShardFile, int]()
    for task in tasks:
        if (batch.size >= limit or batch.ends_a_file) and task.start >= batch.reach - 1e-9:
            yield batch.tasks
            batch = _Gathered([])
        batch.tasks.append(task)
        batch.size += task.step.weight.stored_bytes
        batch.reach = max(batch.reach, task.stop)
        left[task.file] = left.get(task.file, len(task.file.left)) - 1
        batch.ends_a_file |= not left[task.file]
    if batch.tasks:
        yield batch.tasks
