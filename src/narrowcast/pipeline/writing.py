"""What every writing command does: plan from headers, refuse what it must, and only then write."""

import time
from collections.abc import Callable
from typing import Any, TypedDict

from narrowcast import kernels
from narrowcast.checkpoint.source import Location, Source, open_source
from narrowcast.containers.output import Destination
from narrowcast.pipeline import resources
from narrowcast.pipeline.plan import Plan, lay_out
from narrowcast.pipeline.report import report
from narrowcast.pipeline.run import Progress, run
from narrowcast.pipeline.steps import Outcome


class WriteOptions(TypedDict, total=False):
    from_layout: str | None
    dry_run: bool
    overwrite: bool
    threads: int | None
    max_memory: int | str
    shard_size: int | str
    progress: Progress | None  # called with the source bytes done and their total


def write_checkpoint(
    command: str,
    src: Location,
    out: Location,
    decide: Callable[[Source], list[Outcome]],
    *,
    from_layout: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    max_memory: int | str = "512MB",
    shard_size: int | str = "5GB",
    progress: Progress | None = None,
) -> dict[str, Any]:
    memory, shard_bytes = (
        resources.parse_size(max_memory, "--max-memory"),
        resources.parse_size(shard_size, "--shard-size"),
    )
    destination = Destination.of(out, overwrite)
    kernel_name = kernels.active_name()

    def plan_for(source: Source) -> Plan:
        destination.require_apart(source.paths)
        destination.require_free()
        return lay_out(source, decide(source.require_sound()), destination, shard_bytes)

    # Refusals come from headers, so they come before any download too.
    plan = plan_for(open_source(src, from_layout, download="nothing"))
    fitted = resources.fit((step for _, steps in plan.shards for step in steps), threads, memory)
    start = time.perf_counter()
    if not dry_run:
        destination.require_space(plan.output_bytes)
        if plan.source.is_remote:
            plan = plan_for(open_source(src, from_layout, download="all"))
            start = time.perf_counter()
        run(plan, fitted, progress)

    document = report(plan, with_tensors=dry_run)
    document["warnings"] += fitted.warnings
    seconds = round(time.perf_counter() - start, 3)
    return {"command": command, "dry_run": dry_run, "seconds": seconds, "kernels": kernel_name, **document}
