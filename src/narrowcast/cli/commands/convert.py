"""`convert` and `dequantize`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli.options import (
    DryRun,
    FromLayout,
    Json,
    MaxMemory,
    Out,
    Overwrite,
    Quiet,
    ShardSize,
    Src,
    Threads,
    option,
    run_writer,
)


def dequantize(
    context: typer.Context,
    src: Src,
    out: Out,
    dtype: Annotated[str | None, option("TYPE", "bfloat16, float16 or float32. Default: the model's.")] = None,
    from_layout: FromLayout = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    threads: Threads = None,
    max_memory: MaxMemory = "512MB",
    shard_size: ShardSize = "5GB",
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Write a dense copy of a quantized checkpoint."""
    return run_writer("Dequantizing", lambda **flags: nc.dequantize_checkpoint(**flags), dict(context.params))


COMMANDS = (dequantize,)
