"""Carrying out a plan, one output file after another."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.threads import Progress, Scratch
from narrowcast.containers.shards import Shard
from narrowcast.errors import FileError, file_errors
from narrowcast.execute.executors import Executor, Threads
from narrowcast.execute.journal import Journal
from narrowcast.execute.resources import Resources
from narrowcast.execute.slabs import Slab, cut, naming, write_slab
from narrowcast.formats.bits import Array
from narrowcast.io.disk import create, flush
from narrowcast.plan.files import Plan
from narrowcast.plan.steps import Step, scale_partners

Group: TypeAlias = tuple[tuple[Step, ...], int]  # the steps that share a tensor scale, and a matrix of their stack
_Write: TypeAlias = tuple[Slab, list[int], float | None]  # with its outputs' offsets and its tensor scale

# A tensor scale takes a first pass. Batches are small enough for the second to find the data in the page cache.
_BATCH_BYTES = 1 << 29


def run(
    plan: Plan,
    folder: Path,
    resources: Resources,
    progress: Progress | None,
    journal: Journal | None = None,
    executor: Executor | None = None,
) -> set[tuple[str, str]]:
    """Returns the file and the name of each tensor whose values were all seen, and looked ordinary."""
    runner = _Runner(plan, resources.slab_values, progress, executor or Threads(resources.threads))
    for name in (*plan.documents, *plan.copies, *(shard.name for shard, _ in plan.shards)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, data in plan.documents.items():
        (folder / name).write_bytes(data)

    def produce(name: str, size: int, source_bytes: int, write: Callable[[Path], None]) -> None:
        if journal and journal.has(name, size):
            runner.advance(source_bytes)
            return
        try:
            write(folder / name)
        except BaseException:
            (folder / name).unlink(missing_ok=True)  # on a full disk, this is the room to go on
            raise
        if journal:
            flush(folder / name)
            journal.record(name)

    for name, file in plan.copies.items():
        produce(name, file.size, file.size, partial(runner.copy, file.location, file.size))
    for shard, steps in plan.shards:
        source_bytes = sum(step.weight.stored_bytes for step in steps)
        produce(shard.name, shard.size, source_bytes, partial(runner.write_shard, shard, steps))
    return runner.passed


class _Runner:
    def __init__(self, plan: Plan, slab_values: int, progress: Progress | None, executor: Executor) -> None:
        self._slab_values, self._progress, self._executor = slab_values, progress, executor
        self._output, self._done = plan.destination.path, 0.0
        self._total = sum(step.weight.stored_bytes for _, steps in plan.shards for step in steps)
        self._total += sum(file.size for file in plan.copies.values())
        self.passed: set[tuple[str, str]] = set()
        self._scales: dict[Group, float] = {}
        self._partners: dict[Step, tuple[Step, ...]] = {}
        for planned, _ in plan.components:
            self._partners |= scale_partners(planned.steps)

    def advance(self, count: float) -> None:
        self._done += count
        if self._progress:
            self._progress(min(round(self._done), self._total), self._total)

    def copy(self, source: str, size: int, path: Path) -> None:
        try:
            shutil.copyfile(source, path)
        except OSError as error:
            raise FileError(
                f"Cannot copy {source} to {self._output}: {error.strerror or error}. "
                "Check that it can be read, and that the disk has room."
            ) from error
        self.advance(size)

    def write_shard(self, shard: Shard, steps: list[Step], path: Path) -> None:
        with file_errors(path, "write"):
            create(path, shard.header, shard.size)
        for batch in _batches(steps, _BATCH_BYTES * self._executor.machines):
            self._find_scales([step for step in batch if step in self._partners])
            odd = set(self._executor.map(partial(_write, path), self._writes(batch, shard), self._count))
            for step in batch:
                if step.outputs[0].name not in odd:
                    self.passed.update((shard.name, output.name) for output in step.outputs)

    def _count(self, write: _Write) -> None:
        self.advance(write[0].source_bytes)

    def _writes(self, steps: list[Step], shard: Shard) -> Iterator[_Write]:
        for step in steps:
            offsets = [shard.offsets[output.name] for output in step.outputs]
            for slab in cut(step, self._slab_values):
                yield slab, offsets, self._scales.get((self._partners.get(step, ()), slab.matrix))

    def _find_scales(self, steps: list[Step]) -> None:
        wanted = dict.fromkeys((self._partners[step], index) for step in steps for index in range(step.weight.count))
        groups = [group for group in wanted if group not in self._scales]
        encodings = [partners[0].encoding for partners, _ in groups if partners[0].encoding]
        slabs = [
            [slab for step in partners for slab in cut(step, self._slab_values) if slab.matrix == index]
            for partners, index in groups
        ]

        # Groups go by number, which means the same on another machine.
        def survey(numbers: Sequence[int], measure: Callable[[int, Array], Array]) -> list[list[Array]]:
            tasks = ((number, slab) for number in numbers for slab in slabs[number])
            results = iter(self._executor.map(partial(_look, measure), tasks))
            return [list(itertools.islice(results, len(slabs[number]))) for number in numbers]

        self._scales |= zip(groups, tensor_scales(range(len(groups)), encodings.__getitem__, survey), strict=True)


def _write(path: Path, write: _Write, scratch: Scratch) -> str | None:
    """The name of the step's first output, if the slab looks odd."""
    slab, offsets, tensor_scale = write
    return slab.step.outputs[0].name if write_slab(slab, path, offsets, tensor_scale, scratch) else None


def _look(measure: Callable[[int, Array], Array], task: tuple[int, Slab], scratch: Scratch) -> Array:
    number, slab = task
    with naming(slab):
        return measure(number, slab.step.weight.values(slab.matrix, slab.rows, scratch))


def _batches(steps: list[Step], limit: int) -> Iterator[list[Step]]:
    batch: list[Step] = []
    size = 0
    for step in steps:
        batch.append(step)
        size += step.weight.stored_bytes
        if size >= limit:
            yield batch
            batch, size = [], 0
    yield batch
