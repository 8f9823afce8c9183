"""What every writing command does: plan from headers, refuse what it must, and only then write."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict

from narrowcast import kernels
from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.threads import Progress, collector_paused
from narrowcast.errors import FileError, InvalidValueError
from narrowcast.execute import dask
from narrowcast.execute.journal import WORK_FOLDER, Journal, fingerprint, source_mark
from narrowcast.execute.resources import Resources, fit, parse_size
from narrowcast.execute.run import run
from narrowcast.execute.work import WorkStore
from narrowcast.extras import require
from narrowcast.io.destination import Build, Destination
from narrowcast.io.locating import Location
from narrowcast.io.occupants import Arrivals, Occupants
from narrowcast.plan.adapter_loss import adapter_summary
from narrowcast.plan.files import Plan, lay_out
from narrowcast.plan.steps import ComponentPlan
from narrowcast.plan.summary import report


class Refiner(NamedTuple):
    """What replaces a command's plans before a real run."""

    refine: Callable[[list[ComponentPlan], WorkStore], list[ComponentPlan]]
    settings: object  # all that decides its result, besides the plans; None if it always starts over


class Auditor(Protocol):
    """Says, as warnings, what `check` would say."""

    def of_source(self, source: Source) -> list[str]: ...

    def of_output(self, plan: Plan, folder: Path, passed: Collection[tuple[str, str]], threads: int) -> list[str]: ...


class WriteOptions(TypedDict, total=False):
    from_layout: str | None
    dry_run: bool
    overwrite: bool
    threads: int | None
    max_memory: int | str
    shard_size: int | str | None
    scheduler: str | None
    progress: Progress | None  # called with the source bytes done and their total


@dataclass(frozen=True)
class Command:
    """What one writing command does differently from the others."""

    name: str
    decide: Callable[[Source], list[ComponentPlan]]  # sees headers only
    auditor: Auditor
    refiner: Callable[[list[ComponentPlan]], Refiner | None] = lambda _: None
    inputs: Collection[Location | None] = ()  # files that it reads besides the source


def write_checkpoint(
    command: Command,
    src: Location,
    out: Location,
    *,
    from_layout: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    max_memory: int | str = "512MB",
    shard_size: int | str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    memory = parse_size(max_memory, "--max-memory")
    shard_bytes = None if shard_size is None else parse_size(shard_size, "--shard-size")
    destination = Destination.of(out, overwrite)
    head = {"command": command.name, "dry_run": dry_run, "kernels": kernels.active_name()}
    if scheduler:
        require("distributed", "--scheduler")
    if not dry_run:
        destination.recover()

    # Refusals come from headers, so they come before any download too.
    with collector_paused():
        source = open_source(src, from_layout).require_sound()
        plans = command.decide(source)
        destination.require_apart(source.paths)
        plan = lay_out(source, plans, destination, shard_bytes)
    inputs = [Path(path).expanduser() for path in command.inputs if path is not None]
    occupants = destination.require_free(_arrivals(plan, inputs))
    resources = fit((step for _, steps in plan.shards for step in steps), threads, memory)
    if dry_run:
        adapters = None if source.is_remote else _adapters(source, plans)
        document = _document(plan, resources, adapters, command.auditor.of_source(source), with_tensors=True)
        return head | {"seconds": 0.0} | _with_occupants(document | {"resumed_files": 0}, occupants)

    refiner = command.refiner(plans)
    destination.require_space(plan.output_bytes)
    with destination.build(lambda: _arrivals(plan, inputs)) as build, contextlib.ExitStack() as stack:
        executor = stack.enter_context(dask.connect(scheduler, threads)) if scheduler else None
        if executor and source.is_remote:  # what can be known before the download
            executor.require_sight_of([], destination.staging)
        # Only running a pipeline needs the components that a lone file leaves out.
        source = source if refiner else plan.source
        adapters = _adapters(source.fetch(plan.copies.values()), plans)
        start, paths, mark = time.perf_counter(), source.paths, fingerprint(plan)
        as_found = source_mark(paths)
        if executor:
            executor.require_sight_of(paths, destination.staging)
        work = WorkStore(build.folder.with_name(WORK_FOLDER), mark, refiner and refiner.settings)
        # What calibration finds is no part of the fingerprint, so finished files go with its records.
        journal = Journal(build.folder, mark | {"recipe": work.identity} if refiner else mark)
        stack.enter_context(_judging_failures(build, work if refiner else journal))
        if refiner:
            plan = lay_out(source, refiner.refine(plans, work), destination, shard_bytes)
        passed = run(plan, build.folder, resources, progress, journal, executor)
        if source_mark(paths) != as_found:
            raise InvalidValueError(f"{source.label} changed while it was being read. Run the command again.")
        warnings = command.auditor.of_output(plan, build.folder, passed, resources.threads)
        if changed := work.changed or journal.changed:
            warnings.insert(
                0, f"An interrupted run was not resumed, because the {changed} has changed: started afresh."
            )
        document = _document(plan, resources, adapters, warnings) | {"resumed_files": journal.resumed}
    return head | {"seconds": round(time.perf_counter() - start, 3)} | _with_occupants(document, build.occupants)


def _arrivals(plan: Plan, inputs: list[Path]) -> Arrivals:
    return Arrivals(plan.files, plan.source.side_files.keys(), inputs, plan.source.paths)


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


@collector_paused()
def _document(
    plan: Plan, resources: Resources, adapters: dict[str, float] | None, found: list[str], with_tensors: bool = False
) -> dict[str, Any]:
    document = report(plan, with_tensors)
    document["warnings"] += [*resources.warnings, *found]
    if adapters and adapters["survives"] < 0.9:
        document["warnings"].append(
            f"Only about {adapters['survives']:.0%} of the adapters' change survives rounding. "
            "Merge into the unquantized model, or choose a wider format."
        )
    return document | {"lora": adapters}


def _with_occupants(document: dict[str, Any], occupants: Occupants) -> dict[str, Any]:
    document["warnings"] += occupants.warnings()
    return document | {"replaced": occupants.replaced, "kept": occupants.kept}
