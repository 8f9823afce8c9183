"""`convert` and `dequantize`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.options import option, run_writer


def convert(
    context: typer.Context,
    src: options.Src,
    out: options.Out,
    layout: Annotated[str, option("LAYOUT", "The layout to write; see 'formats'.")],
    format: Annotated[str | None, option("FORMAT", "Widen with the same values: mxfp4 to nvfp4 or fp8-block.")] = None,
    activation_stats: options.ActivationStats = None,
    from_layout: options.FromLayout = None,
    stream: options.Stream = False,
    base_model: options.BaseModel = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = "512MB",
    shard_size: options.ShardSize = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Write the same quantized values in another runtime's layout."""
    return run_writer("Converting", lambda **flags: nc.convert_checkpoint(**flags), dict(context.params))


def dequantize(
    context: typer.Context,
    src: options.Src,
    out: options.Out,
    dtype: Annotated[str | None, option("TYPE", "bfloat16, float16 or float32. Default: the model's.")] = None,
    lora: options.Lora = None,
    from_layout: options.FromLayout = None,
    stream: options.Stream = False,
    base_model: options.BaseModel = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = "512MB",
    shard_size: options.ShardSize = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Write a dense copy of a quantized checkpoint."""
    return run_writer(
        "Dequantizing", lambda **flags: nc.dequantize_checkpoint(**flags), context.params | {"lora": lora or ()}
    )
