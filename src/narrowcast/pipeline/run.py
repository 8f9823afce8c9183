"""Carrying out a plan."""

import itertools
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.rules import Encoding
from narrowcast.codec.workers import Scratch, run_all
from narrowcast.containers.shards import Shard
from narrowcast.errors import NarrowcastError, file_errors
from narrowcast.formats.arrays import Array
from narrowcast.pipeline.plan import Plan
from narrowcast.pipeline.resources import Resources
from narrowcast.pipeline.slabs import Slab, cut, naming, write_slab
from narrowcast.pipeline.steps import Step

Progress: TypeAlias = Callable[[int, int], object]
Group: TypeAlias = tuple[tuple[Step, ...], int]  # the steps that share a tensor scale, and a matrix of their stack

# A tensor scale takes a first pass. Batches are small enough for the second to find the data in the page cache.
_BATCH_BYTES = 1 << 29


def run(plan: Plan, folder: Path, resources: Resources, progress: Progress | None) -> None:
    runner = _Runner(plan, resources, progress)
    for name in (*plan.documents, *plan.copies, *(shard.name for shard, _ in plan.shards)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, data in plan.documents.items():
        (folder / name).write_bytes(data)
    for name, file in plan.copies.items():
        try:
            shutil.copyfile(file.location, folder / name)
        except OSError as error:
            raise NarrowcastError(
                f"Cannot copy {file} to {plan.destination.path}: {error.strerror or error}. "
                "Check that it can be read, and that the disk has room."
            ) from error
        runner.advance(file.size)
    for shard, steps in plan.shards:
        runner.write_shard(folder / shard.name, shard, steps)


class _Runner:
    def __init__(self, plan: Plan, resources: Resources, progress: Progress | None) -> None:
        self._resources, self._progress = resources, progress
        self._lock, self._done = threading.Lock(), 0.0
        self._total = sum(step.weight.stored_bytes for _, steps in plan.shards for step in steps)
        self._total += sum(file.size for file in plan.copies.values())
        self._scales: dict[Group, float] = {}
        self._partners: dict[Step, tuple[Step, ...]] = {}
        for outcome in plan.outcomes:
            groups: dict[str, list[Step]] = {}
            for step in outcome.steps:
                if step.scale_group is not None:
                    groups.setdefault(step.scale_group, []).append(step)
            self._partners |= {step: tuple(group) for group in groups.values() for step in group}

    def advance(self, count: float) -> None:
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(min(round(self._done), self._total), self._total)

    def write_shard(self, path: Path, shard: Shard, steps: list[Step]) -> None:
        with file_errors(path, "write"), open(path, "wb") as stream:
            stream.write(shard.header)
            stream.truncate(shard.size)

        def write(slab: Slab, scratch: Scratch) -> None:
            scale = self._scales.get((self._partners.get(slab.step, ()), slab.matrix))
            write_slab(slab, path, [shard.offsets[output.name] for output in slab.step.outputs], scale, scratch)
            self.advance(slab.source_bytes)

        for batch in _batches(steps):
            shared = [step for step in batch if step in self._partners]
            groups = dict.fromkeys((self._partners[s], index) for s in shared for index in range(s.weight.count))
            new = [group for group in groups if group not in self._scales]
            self._scales |= zip(new, tensor_scales(new, _encoding_of, self._survey), strict=True)
            slabs = (slab for step in batch for slab in cut(step, self._resources.slab_values))
            run_all(write, slabs, self._resources.threads)

    def _survey(self, groups: Sequence[Group], measure: Callable[[Group, Array], Array]) -> list[list[Array]]:
        def look(task: tuple[Group, Slab], scratch: Scratch) -> Array:
            group, slab = task
            with naming(slab):
                return measure(group, slab.step.weight.values(slab.matrix, slab.rows, scratch))

        size = self._resources.slab_values
        tasks = [
            [((steps, index), slab) for step in steps for slab in cut(step, size) if slab.matrix == index]
            for steps, index in groups
        ]
        results = iter(run_all(look, itertools.chain(*tasks), self._resources.threads))
        return [list(itertools.islice(results, len(own))) for own in tasks]


def _encoding_of(group: Group) -> Encoding:
    encoding = group[0][0].encoding
    assert encoding is not None
    return encoding


def _batches(steps: list[Step]) -> Iterator[list[Step]]:
    batch: list[Step] = []
    size = 0
    for step in steps:
        batch.append(step)
        size += step.weight.stored_bytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
