"""What every writing command does: plan from headers, refuse what it must, and only then write."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

from narrowcast import kernels
from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.threads import Progress, collector_paused
from narrowcast.errors import FileError, InvalidValueError
from narrowcast.execute import dask
from narrowcast.execute.command import Command
from narrowcast.execute.journal import WORK_FOLDER, Journal, files_mark, fingerprint
from narrowcast.execute.resources import Resources, fit, parse_size
from narrowcast.execute.run import Output, run
from narrowcast.execute.work import WorkStore
from narrowcast.extras import require
from narrowcast.io.card_file import CARD
from narrowcast.io.destination import Build, Destination
from narrowcast.io.file_kinds import may_hold_weights
from narrowcast.io.locating import Location, locate
from narrowcast.io.occupants import Arrivals, Occupants
from narrowcast.io.remote.store_output import destination_for
from narrowcast.plan.adapter_loss import adapter_summary
from narrowcast.plan.files import Plan, lay_out
from narrowcast.plan.steps import ComponentPlan
from narrowcast.plan.summary import report


class WriteOptions(TypedDict, total=False):
    from_layout: str | None
    dry_run: bool
    overwrite: bool
    threads: int | None
    max_memory: int | str
    shard_size: int | str | None
    scheduler: str | None
    progress: Progress | None  # called with the source bytes done and their total
    stream: bool
    base_model: str | None  # the source's id on the hub, for the card


def write_checkpoint(command: Command, src: Location, out: Location, **options: Any) -> dict[str, Any]:
    return write_checkpoints(src, [(command, out)], **options)[0]


def write_checkpoints(
    src: Location,
    orders: Sequence[tuple[Command, Location]],
    *,
    from_layout: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    max_memory: int | str = "512MB",
    shard_size: int | str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    stream: bool = False,
    base_model: str | None = None,
) -> list[dict[str, Any]]:
    """All outputs are made from one reading of the source."""
    memory = parse_size(max_memory, "--max-memory")
    shard_bytes = None if shard_size is None else parse_size(shard_size, "--shard-size")
    destinations = [destination_for(out, overwrite) for _, out in orders]
    if scheduler:
        require("distributed", "--scheduler")
    for destination in () if dry_run else destinations:
        destination.recover()

    # Refusals come from headers, so they come before any download too.
    located, jobs = locate(src, stream), []
    for (command, _), destination in zip(orders, destinations, strict=True):
        with collector_paused():
            source = open_source(src, from_layout, located).require_sound()
            jobs.append(_Job(command, source, destination, shard_bytes, base_model))
    is_streamed = located.streams and source.is_remote
    steps = [step for job in jobs for _, steps in job.plan.shards for step in steps]
    resources = fit(steps, threads, memory, reads_ahead=is_streamed or (len(jobs) > 1 and not scheduler))
    if dry_run:
        return [job.rehearsed(resources) for job in jobs]

    for destination in destinations:
        destination.require_space(sum(job.plan.output_bytes for job in jobs))
    with contextlib.ExitStack() as stack:
        builds = [stack.enter_context(job.destination.build(job.arrivals)) for job in jobs]
        cluster = stack.enter_context(dask.connect(scheduler, threads)) if scheduler else None
        # What a refiner has fitted waits beside the output.
        may_hand_back = is_streamed and not any(job.refiner for job in jobs)
        if cluster and source.is_remote:  # what can be known before the download
            cluster.require_sight_of([], [own.staging for own in destinations], may_hand_back)
        for job in jobs:
            job.fetch()
        start, paths = time.perf_counter(), jobs[0].source.paths
        as_found = files_mark(paths)
        if cluster:
            cluster.require_sight_of(
                _read_by_workers(jobs[0].source) if is_streamed else paths,
                [own.staging for own in destinations],
                may_hand_back,
            )
        outputs = [job.begin(build, stack) for job, build in zip(jobs, builds, strict=True)]
        run(outputs, resources, progress, cluster)
        if files_mark(paths) != as_found or (located.store and located.store.has_changed()):
            raise InvalidValueError(f"{source.label} changed while it was being read. Run the command again.")
        documents = [job.finish(output, resources) for job, output in zip(jobs, outputs, strict=True)]
    seconds = {"seconds": round(time.perf_counter() - start, 3)}
    return [_with_occupants(own | seconds, build.occupants) for own, build in zip(documents, builds, strict=True)]


class _Job:
    """One output."""

    def __init__(
        self,
        command: Command,
        source: Source,
        destination: Destination,
        shard_bytes: int | None,
        base_model: str | None,
    ) -> None:
        self._command, self.source, self.destination, self._shard_bytes = command, source, destination, shard_bytes
        self._plans = command.decide(source)
        destination.require_apart(source.paths, source.located.address)
        self.plan = self._laid_out(self._plans)
        self._card = None if destination.lone else command.card(source, base_model)
        self._occupants = destination.require_free(self.arrivals())
        self.refiner = command.refiner(self._plans)

    def _laid_out(self, plans: list[ComponentPlan]) -> Plan:
        plan = lay_out(self.source, plans, self.destination, self._shard_bytes)
        if not self.destination.lone:  # it is written last, when there is something to say
            plan.copies.pop(CARD, None)
            plan.documents[CARD] = b""
        return plan

    def arrivals(self) -> Arrivals:
        inputs = [Path(path).expanduser() for path in self._command.inputs if path is not None]
        side_files = self.plan.source.side_files
        return Arrivals(self.plan.files, {*side_files, CARD}, inputs, self.plan.source.paths, side_files.get(CARD))

    def rehearsed(self, resources: Resources) -> dict[str, Any]:
        self._adapters = None if self.source.is_remote else _adapters(self.source, self._plans)
        document = self._document(resources, self._command.auditor.of_source(self.source), dry_run=True)
        return _with_occupants(document, self._occupants)

    def fetch(self) -> None:
        # Only running a pipeline needs the components that a lone file leaves out.
        self.source = self.source if self.refiner else self.plan.source
        self._adapters = _adapters(self.source.fetch(self.plan.copies.values()), self._plans)

    def begin(self, build: Build, stack: contextlib.ExitStack) -> Output:
        refiner, mark = self.refiner, fingerprint(self.plan)
        self._work = work = WorkStore(build.folder.with_name(WORK_FOLDER), mark, refiner and refiner.settings)
        # What calibration finds is no part of the fingerprint, so finished files go with its records.
        self._journal = Journal(build.folder, mark | {"recipe": work.identity} if refiner else mark)
        stack.enter_context(_judging_failures(build, work if refiner else self._journal))
        if refiner:
            self.plan = self._laid_out(refiner.refine(self._plans, work))
        return Output(self.plan, build.folder, self._journal)

    def finish(self, output: Output, resources: Resources) -> dict[str, Any]:
        warnings, is_sound = self._command.auditor.of_output(self.plan, output.folder, output.passed, resources.threads)
        if changed := self._work.changed or self._journal.changed:
            warnings.insert(
                0, f"An interrupted run was not resumed, because the {changed} has changed: started afresh."
            )
        document = self._document(resources, warnings, dry_run=False)
        if self._card:
            (output.folder / CARD).write_bytes(self.plan.documents[CARD])
        return document | {"resumed_files": self._journal.resumed, "passes_check": is_sound}

    @collector_paused()
    def _document(self, resources: Resources, found: list[str], dry_run: bool) -> dict[str, Any]:
        head = {"command": self._command.name, "dry_run": dry_run, "kernels": kernels.active_name(), "seconds": 0.0}
        document: dict[str, Any] = (
            head | report(self.plan, with_tensors=dry_run) | {"lora": self._adapters, "resumed_files": 0}
        )
        document |= self._command.summary
        document["warnings"] += [*resources.warnings, *found]
        if self._adapters and self._adapters["survives"] < 0.9:
            document["warnings"].append(
                f"Only about {self._adapters['survives']:.0%} of the adapters' change survives rounding. "
                "Merge into the unquantized model, or choose a wider format."
            )
        if self._card:
            self.plan.documents[CARD] = self._card(document)
        return document | {"output_bytes": self.plan.output_bytes}


def _read_by_workers(source: Source) -> list[Path]:
    """Of a streamed source: the shards that were in the cache already, and adapters."""
    local = (file.location for file in source.model_files if not file.is_remote)
    return [*map(Path, filter(may_hold_weights, local)), *source.adapter_paths]


def _adapters(source: Source, plans: list[ComponentPlan]) -> dict[str, float] | None:
    if not source.adapter_paths:
        return None
    return adapter_summary([step for planned in plans for step in planned.steps])


@contextlib.contextmanager
def _judging_failures(build: Build, done: Journal | WorkStore) -> Iterator[None]:
    """Finished work is worth keeping, unless a bad value would only be met again."""
    may_pass = True
    try:
        yield
    except BaseException as error:
        may_pass = isinstance(error, FileError | OSError | KeyboardInterrupt | MemoryError)
        raise
    finally:
        build.is_resumable = may_pass and done.is_worth_keeping


def _with_occupants(document: dict[str, Any], occupants: Occupants) -> dict[str, Any]:
    document["warnings"] += occupants.warnings()
    return document | {"replaced": occupants.replaced, "kept": occupants.kept}
