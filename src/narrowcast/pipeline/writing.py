"""What every writing command does: plan from headers, refuse what it must, and only then write."""

import contextlib
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from narrowcast import kernels
from narrowcast.checkpoint.source import Location, Source, open_source
from narrowcast.codec.workers import collector_paused
from narrowcast.containers.output import Destination
from narrowcast.errors import FileError, InvalidValueError
from narrowcast.extras import require
from narrowcast.pipeline import cluster
from narrowcast.pipeline.journal import Journal, fingerprint, source_mark
from narrowcast.pipeline.plan import Plan, lay_out
from narrowcast.pipeline.report import report
from narrowcast.pipeline.resources import Resources, fit, parse_size
from narrowcast.pipeline.run import Progress, run
from narrowcast.pipeline.steps import Outcome
from narrowcast.pipeline.survival import adapter_summary

Refine: TypeAlias = Callable[[list[Outcome], Path], None]


class WriteOptions(TypedDict, total=False):
    from_layout: str | None
    dry_run: bool
    overwrite: bool
    threads: int | None
    max_memory: int | str
    shard_size: int | str
    scheduler: str | None
    progress: Progress | None  # called with the source bytes done and their total


def write_checkpoint(
    command: str,
    src: Location,
    out: Location,
    decide: Callable[[Source], list[Outcome]],
    refine: Refine | None = None,
    *,
    from_layout: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    max_memory: int | str = "512MB",
    shard_size: int | str = "5GB",
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """`decide` sees headers only. `refine` may change its steps before a real run, and gets a scratch folder."""
    memory, shard_bytes = parse_size(max_memory, "--max-memory"), parse_size(shard_size, "--shard-size")
    destination = Destination.of(out, overwrite)
    head = {"command": command, "dry_run": dry_run, "kernels": kernels.active_name()}
    if scheduler:
        require("distributed", "--scheduler")

    @collector_paused()
    def planned(source: Source) -> tuple[list[Outcome], Plan]:
        outcomes = decide(source.require_sound())
        destination.require_apart(source.paths)
        destination.require_free()
        return outcomes, lay_out(source, outcomes, destination, shard_bytes)

    # Refusals come from headers, so they come before any download too.
    outcomes, plan = planned(open_source(src, from_layout, download="nothing"))
    resources = fit((step for _, steps in plan.shards for step in steps), threads, memory)
    if not dry_run:
        destination.require_space(plan.output_bytes)
        if plan.source.is_remote:
            outcomes, plan = planned(open_source(src, from_layout, download="all"))
    adapters = None if plan.source.is_remote else adapter_summary([s for outcome in outcomes for s in outcome.steps])

    def refined(scratch: Path) -> Plan:
        assert refine is not None
        refine(outcomes, scratch)
        return lay_out(plan.source, outcomes, destination, shard_bytes)

    start, journal = time.perf_counter(), None
    if not dry_run:
        plan, journal = _write(plan, refined if refine else None, resources, scheduler, threads, progress)

    with collector_paused():
        document: dict[str, Any] = head | {
            "seconds": round(time.perf_counter() - start, 3),
            **report(plan, with_tensors=dry_run),
        }
    warnings = [*document["warnings"], *resources.warnings]
    if journal and journal.changed:
        warnings.append(
            f"An interrupted run was not resumed, because the {journal.changed} has changed: started afresh."
        )
    if adapters and adapters["survives"] < 0.9:
        warnings.append(
            f"Only about {adapters['survives']:.0%} of the adapters' change survives rounding. "
            "Merge into the unquantized model, or choose a wider format."
        )
    return document | {"resumed_files": journal.resumed if journal else 0, "lora": adapters, "warnings": warnings}


def _write(
    plan: Plan,
    refined: Callable[[Path], Plan] | None,
    resources: Resources,
    scheduler: str | None,
    threads: int | None,
    progress: Progress | None,
) -> tuple[Plan, Journal]:
    journal: Journal | None = None

    def is_resumable(error: BaseException) -> bool:
        """A bad value would only be met again. A run that never began leaves an earlier one's work alone."""
        return (
            not refined
            and isinstance(error, FileError | OSError | KeyboardInterrupt | MemoryError)
            and (journal is None or journal.is_worth_keeping)
        )

    with plan.destination.build(is_resumable) as folder, contextlib.ExitStack() as stack:
        mark = fingerprint(plan)
        # What calibration finds is no part of the fingerprint, so such a run matches no other.
        journal = Journal(folder, mark | {"recipe": uuid.uuid4().hex} if refined else mark)
        executor = None
        if scheduler:
            sources = {str(path.absolute()): path.stat().st_size for path in plan.source.paths if path.is_file()}
            executor = stack.enter_context(cluster.connect(scheduler, threads, sources, folder.parent))
        if refined:
            (scratch := folder.with_name("scratch")).mkdir(exist_ok=True)
            plan = refined(scratch)
        run(plan, folder, resources, progress, journal, executor)
        if source_mark(plan) != mark["source"]:
            raise InvalidValueError(f"{plan.source.label} changed while it was being read. Run the command again.")
    return plan, journal
