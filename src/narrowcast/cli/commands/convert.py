"""`convert` and `dequantize`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli.options import (
    ActivationStats,
    DryRun,
    FromLayout,
    Json,
    Lora,
    MaxMemory,
    Out,
    Overwrite,
    Quiet,
    Scheduler,
    ShardSize,
    Src,
    Threads,
    option,
    run_writer,
)


def convert(
    context: typer.Context,
    src: Src,
    out: Out,
    layout: Annotated[str, option("LAYOUT", "The layout to write; see 'formats'.")],
    activation_stats: ActivationStats = None,
    from_layout: FromLayout = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    threads: Threads = None,
    max_memory: MaxMemory = "512MB",
    shard_size: ShardSize = "5GB",
    scheduler: Scheduler = None,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Write the same quantized values in another runtime's layout."""
    return run_writer("Converting", lambda **flags: nc.convert_checkpoint(**flags), dict(context.params))


def dequantize(
    context: typer.Context,
    src: Src,
    out: Out,
    dtype: Annotated[str | None, option("TYPE", "bfloat16, float16 or float32. Default: the model's.")] = None,
    lora: Lora = None,
    from_layout: FromLayout = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    threads: Threads = None,
    max_memory: MaxMemory = "512MB",
    shard_size: ShardSize = "5GB",
    scheduler: Scheduler = None,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Write a dense copy of a quantized checkpoint."""
    return run_writer(
        "Dequantizing", lambda **flags: nc.dequantize_checkpoint(**flags), context.params | {"lora": lora or ()}
    )
