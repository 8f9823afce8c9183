"""The calls that write a checkpoint. Each plans from headers, refuses what it must, and only then writes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from narrowcast import kernels
from narrowcast.checkpoint.source import Location, Source, open_source
from narrowcast.codec.tensor import dense_type
from narrowcast.containers.files import DTYPE_NAMES
from narrowcast.containers.output import Destination
from narrowcast.errors import InvalidValueError
from narrowcast.formats.table import BlockSize, Format
from narrowcast.layouts.catalogue import get_layout
from narrowcast.pipeline import resources
from narrowcast.pipeline.dequantizing import plan_dequantizing
from narrowcast.pipeline.loaders import DEQUANTIZE_ON_LOAD, lacks_plain_weights
from narrowcast.pipeline.plan import Plan, lay_out
from narrowcast.pipeline.quantizing import Skips, plan_quantizing
from narrowcast.pipeline.report import report
from narrowcast.pipeline.run import Progress, run
from narrowcast.pipeline.steps import Outcome
from narrowcast.recipes.config import LayerConfig
from narrowcast.recipes.patterns import compile_pattern


class WriteOptions(TypedDict, total=False):
    from_layout: str | None
    dry_run: bool
    overwrite: bool
    threads: int | None
    max_memory: int | str
    shard_size: int | str
    progress: Progress | None  # called with the source bytes done and their total


def quantize_checkpoint(
    src: Location,
    out: Location,
    format: str | Format,
    *,
    layout: str | None = None,
    skip: str | Sequence[str] = (),
    block_size: BlockSize | None = None,
    scale_rule: str | None = None,
    scale_type: str | None = None,
    rounding: str | None = None,
    activations: str | None = None,
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Quantize a checkpoint, and return the document that `narrowcast quantize --json` prints."""
    config = LayerConfig.of(format, block_size, scale_type, scale_rule, rounding, activations)
    target = get_layout(layout or "compressed-tensors")
    skips = Skips([skip] if isinstance(skip, str) else list(skip))
    for pattern in skips.patterns:
        compile_pattern(pattern)

    def decide(source: Source) -> list[Outcome]:
        outcomes = [plan_quantizing(component, target, lambda _: config, skips) for component in source.components]
        if not any(step.scheme for outcome in outcomes for step in outcome.steps):
            raise _nothing_to_quantize(source, outcomes)
        family = outcomes[0].component.model.family
        if layout is None and family.transformers_only and lacks_plain_weights(outcomes[0]):
            raise InvalidValueError(
                f"{source.label}: transformers fails to load {family.name} with packed codes. Choose an 8-bit format, or "
                f"pass --layout compressed-tensors and load the result with {DEQUANTIZE_ON_LOAD}."
            )
        outcomes[0].warnings += skips.warnings()
        return outcomes

    return _write("quantize", src, out, decide, **options)


def dequantize_checkpoint(
    src: Location, out: Location, *, dtype: object = None, **options: Unpack[WriteOptions]
) -> dict[str, Any]:
    """Write a quantized checkpoint dense, as `dtype` or in the model's own type."""
    name = None if dtype is None else DTYPE_NAMES[dense_type(dtype)]

    def decide(source: Source) -> list[Outcome]:
        outcomes = [plan_dequantizing(component, name) for component in source.components]
        if not any(step.action == "dequantize" for outcome in outcomes for step in outcome.steps):
            outcomes[0].warnings.append("Nothing in the source is quantized.")
        return outcomes

    return _write("dequantize", src, out, decide, **options)


def _nothing_to_quantize(source: Source, outcomes: list[Outcome]) -> InvalidValueError:
    steps = [step for outcome in outcomes for step in outcome.steps]
    counts = Counter(step.reason for step in steps if len(step.weight.shape) > 1) or Counter(s.reason for s in steps)
    reasons = "; ".join(f"{count} for '{reason}'" for reason, count in counts.most_common())
    return InvalidValueError(
        f"{source.label}: Nothing is left to quantize. Its weights stay dense: {reasons or 'it has none'}. "
        "Change the options that exclude them, or use the model as it is."
    )


def _write(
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
