"""Carrying out the plans of one or more outputs."""

import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.threads import Progress, Scratch
from narrowcast.errors import FileError
from narrowcast.execute.executors import Executor, Threads
from narrowcast.execute.journal import Journal
from narrowcast.execute.ordering import Task, batches, merged, ranges_of, slab_ranges
from narrowcast.execute.resources import Resources
from narrowcast.execute.shard_files import ShardFile
from narrowcast.execute.slabs import Slab, cut, naming, pieces_of, write_pieces
from narrowcast.formats.bits import Array
from narrowcast.io.disk import flush
from narrowcast.io.file import SourceFile
from narrowcast.io.remote.read_ahead import Range, ReadAhead, in_large_requests
from narrowcast.plan.files import Plan
from narrowcast.plan.steps import Step, scale_partners
from narrowcast.weights.weight import dense_values

Group: TypeAlias = tuple[tuple[Step, ...], int]  # the steps that share a tensor scale, and a matrix of their stack

# A tensor scale takes a first pass. Batches are small enough for the second to find the data in the page cache.
_BATCH_BYTES = 1 << 29
_BATCHES_IN_ROOM = 8  # or in what is read ahead
_COPIED_BYTES = 1 << 22


@dataclass
class Output:
    plan: Plan
    folder: Path
    journal: Journal | None = None
    # The file and the name of each tensor whose values were all seen, and looked ordinary.
    passed: set[tuple[str, str]] = field(default_factory=set)


class _Write(NamedTuple):
    slab: Slab
    path: Path
    offsets: list[int]  # of the step's outputs
    tensor_scale: float | None


def run(
    outputs: Sequence[Output], resources: Resources, progress: Progress | None, executor: Executor | None = None
) -> None:
    runner = _Runner([output.plan for output in outputs], resources, progress, executor or Threads(resources.threads))
    owners: dict[ShardFile, Output] = {}
    tasks = []
    for output in outputs:
        runner.write_side_files(output)
        files = [ShardFile(shard, steps, output.folder, output.journal) for shard, steps in output.plan.shards]
        owners |= dict.fromkeys(files, output)
        tasks.append([Task(file, number, file.steps[number]) for file in files for number in sorted(file.left)])
    ordered = merged(tasks) if tasks[1:] else tasks[0]
    runner.advance(sum(step.weight.stored_bytes for f in owners for n, step in enumerate(f.steps) if n not in f.left))
    try:
        with _reading_through(_reader_for(ordered, resources)):
            for batch in batches(ordered, runner.batch_bytes):
                for task in runner.write(batch):
                    owners[task.file].passed.update((task.file.shard.name, own.name) for own in task.step.outputs)
        for file in owners:  # one may have no tensor
            file.open()
            file.save()
    except BaseException:
        for file in owners:
            file.abandon()
        raise


def _reader_for(tasks: list[Task], resources: Resources) -> ReadAhead | None:
    if not (room := resources.room_ahead):
        return None
    if any(span.file.is_remote for span in ranges_of(tasks)):
        return in_large_requests(ranges_of(tasks), room)
    return ReadAhead(slab_ranges(tasks, resources.slab_values), room, resources.threads)


@contextmanager
def _reading_through(reader: ReadAhead | None) -> Iterator[None]:
    files = reader.files if reader else set()
    for file in files:
        file.reader = reader
    try:
        yield
    finally:
        for file in files:
            file.reader = None


class _Runner:
    def __init__(self, plans: list[Plan], resources: Resources, progress: Progress | None, executor: Executor) -> None:
        self._resources, self._progress, self._executor = resources, progress, executor
        self.batch_bytes = _BATCH_BYTES * executor.machines
        if resources.room_ahead and isinstance(executor, Threads):
            self.batch_bytes = len(plans) * resources.room_ahead // _BATCHES_IN_ROOM
        self._is_merged, self._done, self._total = len(plans) > 1, 0.0, 0
        self._scales: dict[Group, float] = {}
        self._partners: dict[Step, tuple[Step, ...]] = {}
        for plan in plans:
            self._total += sum(step.weight.stored_bytes for _, steps in plan.shards for step in steps)
            self._total += sum(file.size for file in plan.copies.values())
            for planned, _ in plan.components:
                self._partners |= scale_partners(planned.steps)

    def advance(self, count: float) -> None:
        self._done += count
        if self._progress and count:
            self._progress(min(round(self._done), self._total), self._total)

    def write_side_files(self, output: Output) -> None:
        plan, folder, journal = output.plan, output.folder, output.journal
        for name in plan.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, data in plan.documents.items():
            (folder / name).write_bytes(data)
        for name, file in plan.copies.items():
            if not (journal and journal.has(name, file.size)):
                self._copy(file, folder / name, plan.destination.shown(plan.destination.path))
                if journal:
                    flush(folder / name)
                    journal.record(name)
            self.advance(file.size)

    def _copy(self, file: SourceFile, path: Path, output: str) -> None:
        try:
            if file.is_remote:
                room = self._resources.room_ahead
                reader = in_large_requests([Range(file, 0, file.size)], room) if room else None
                with _reading_through(reader), open(path, "wb") as stream:
                    for start in range(0, file.size, _COPIED_BYTES):
                        file.read_into(start, data := memoryview(bytearray(min(_COPIED_BYTES, file.size - start))))
                        stream.write(data)
            else:
                shutil.copyfile(file.location, path)
        except BaseException as error:
            path.unlink(missing_ok=True)
            if not isinstance(error, OSError):
                raise
            raise FileError(
                f"Cannot copy {file} to {output}: {error.strerror or error}. "
                "Check that it can be read, and that the disk has room."
            ) from error

    def write(self, batch: list[Task]) -> list[Task]:
        """Returns those whose values looked ordinary."""
        files, odd = dict.fromkeys(task.file for task in batch), set[Step]()
        for file in files:
            file.open()
        self._find_scales([task.step for task in batch if task.step in self._partners])

        def finish(write: _Write, result: tuple[bool, list[tuple[int, bytes]]]) -> None:
            write_pieces(write.path, result[1])
            if result[0]:
                odd.add(write.slab.step)
            self.advance(write.slab.source_bytes)

        self._executor.map(partial(_write, self._executor.sees_output), self._writes(batch), finish)
        for task in batch:
            task.file.finish_step(task.number)
        for file in files:
            file.save()
        return [task for task in batch if task.step not in odd]

    def _writes(self, batch: list[Task]) -> Iterator[_Write]:
        slabs: Iterable[tuple[Task, Slab]]
        slabs = ((task, slab) for task in batch for slab in cut(task.step, self._resources.slab_values))
        if self._is_merged:
            slabs = sorted(slabs, key=lambda pair: pair[0].place_of(pair[1]))
        for (file, _, step, *_), slab in slabs:
            offsets = [file.shard.offsets[output.name] for output in step.outputs]
            yield _Write(slab, file.path, offsets, self._scales.get((self._partners.get(step, ()), slab.matrix)))

    def _find_scales(self, steps: list[Step]) -> None:
        wanted = dict.fromkeys((self._partners[step], index) for step in steps for index in range(step.weight.count))
        groups = [group for group in wanted if group not in self._scales]
        encodings = [partners[0].encoding for partners, _ in groups if partners[0].encoding]
        slabs = [
            [slab for step in partners for slab in cut(step, self._resources.slab_values) if slab.matrix == index]
            for partners, index in groups
        ]

        # Groups go by number, which means the same on another machine.
        def survey(numbers: Sequence[int], measure: Callable[[int, Array], Array]) -> list[list[Array]]:
            tasks = ((number, slab) for number in numbers for slab in slabs[number])
            results = iter(self._executor.map(partial(_look, measure), tasks, lambda _, result: result))
            return [list(itertools.islice(results, len(slabs[number]))) for number in numbers]

        self._scales |= zip(groups, tensor_scales(range(len(groups)), encodings.__getitem__, survey), strict=True)


def _write(sees_output: bool, write: _Write, scratch: Scratch) -> tuple[bool, list[tuple[int, bytes]]]:
    """Whether the slab looks odd, and what is left for the caller to write."""
    pieces, is_odd = pieces_of(write.slab, write.offsets, write.tensor_scale, scratch)
    if not sees_output:
        return is_odd, [(offset, data.tobytes()) for offset, data in pieces]
    write_pieces(write.path, pieces)
    return is_odd, []


def _look(measure: Callable[[int, Array], Array], task: tuple[int, Slab], scratch: Scratch) -> Array:
    number, slab = task
    with naming(slab), slab.step.weight.lend(slab.matrix, slab.rows, scratch) as source:
        return measure(number, dense_values(source, slab.start, scratch))
