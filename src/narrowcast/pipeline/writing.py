"""What every writing command does: plan from headers, refuse what it must, and only then write."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from narrowcast import kernels
from narrowcast.checkpoint.source import Location, Source, open_source
from narrowcast.containers.output import Destination
from narrowcast.pipeline import resources
from narrowcast.pipeline.plan import lay_out
from narrowcast.pipeline.report import report
from narrowcast.pipeline.run import Progress, run
from narrowcast.pipeline.steps import Outcome
from narrowcast.pipeline.survival import adapter_summary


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
    refine: Callable[[list[Outcome], Path], None] | None = None,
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

    def outcomes_for(source: Source) -> list[Outcome]:
        outcomes = decide(source.require_sound())
        destination.require_apart(source.paths)
        destination.require_free()
        return outcomes

    # Refusals come from headers, so they come before any download too.
    source = open_source(src, from_layout, download="nothing")
    outcomes = outcomes_for(source)
    plan = lay_out(source, outcomes, destination, shard_bytes)
    fitted = resources.fit((step for _, steps in plan.shards for step in steps), threads, memory)
    if not dry_run:
        destination.require_space(plan.output_bytes)
        if source.is_remote:
            source = open_source(src, from_layout, download="all")
            outcomes = outcomes_for(source)
            plan = lay_out(source, outcomes, destination, shard_bytes)
    adapters = None if source.is_remote else adapter_summary([step for outcome in outcomes for step in outcome.steps])

    start = time.perf_counter()
    if not dry_run:
        with destination.build() as folder:
            if refine:
                (scratch := folder.with_name("scratch")).mkdir(exist_ok=True)
                refine(outcomes, scratch)
                plan = lay_out(source, outcomes, destination, shard_bytes)
            run(plan, folder, fitted, progress)

    document = report(plan, with_tensors=dry_run)
    document["warnings"] += fitted.warnings
    if adapters:
        document["lora"] = adapters
        if adapters["survives"] < 0.9:
            document["warnings"].append(
                f"Only about {adapters['survives']:.0%} of the adapters' change survives rounding. "
                "Merge into the unquantized model, or choose a wider format."
            )
    seconds = round(time.perf_counter() - start, 3)
    return {"command": command, "dry_run": dry_run, "seconds": seconds, "kernels": kernel_name, **document}
