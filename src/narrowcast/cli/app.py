"""The commands and their flags. Each flag is the keyword of the same name in the Python call."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import narrowcast as nc
from narrowcast.cli import render
from narrowcast.cli.terminal import FAILED, fail, finish, progress_bar, say

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


Src = Annotated[str, typer.Argument(metavar="SRC", help="A model folder, a weight file, or org/name[@revision].")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A folder, or one file if it ends in .safetensors.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
FromLayout = Annotated[str | None, _option("LAYOUT", "The source's layout, where its files leave that open.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and the output's size; write nothing.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint at OUT.")]
Threads = Annotated[int | None, _option("N", "Threads to work on. Default: every core.")]
MaxMemory = Annotated[str, _option("SIZE", "Memory to stay under.")]
ShardSize = Annotated[str, _option("SIZE", "Largest output file, unless one layer is larger.")]


def _version(asked: bool) -> None:
    if asked:
        from narrowcast import kernels

        try:
            say([f"narrowcast {nc.__version__} ({kernels.active_name()} kernels)"])
        except nc.NarrowcastError as error:
            raise typer.Exit(fail(str(error), FAILED, as_json=False)) from None
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_version, is_eager=True, help="Print the version and the kernels in use."),
    ] = False,
) -> None:
    """Quantize, convert and inspect low-precision model checkpoints on any CPU."""


def _write(title: str, call: Callable[..., dict[str, Any]], flags: dict[str, Any]) -> int:
    as_json, quiet = flags.pop("json"), flags.pop("quiet")

    def work() -> dict[str, Any]:
        with progress_bar(title, quiet) as progress:
            return call(progress=progress, **flags)

    return finish(work, render.written, as_json, quiet)


@app.command()
def quantize(
    context: typer.Context,
    src: Src,
    out: Out,
    format: Annotated[str, _option("FORMAT", "Such as nvfp4, mxfp4, fp8, fp8-block or int8; see 'formats'.")],
    layout: Annotated[str | None, _option("LAYOUT", "Default: what the model is usually served from.")] = None,
    skip: Annotated[list[str] | None, _option("PATTERN", "Keep layers dense: a name, a glob or re:REGEX.")] = None,
    block_size: Annotated[str | None, _option("N[xM]", "For fp8-block and int4. Default: 128.")] = None,
    scale_rule: Annotated[str | None, _option("RULE", "search or max; for MX also floor, ceil, even.")] = None,
    scale_type: Annotated[str | None, _option("TYPE", "float32, bfloat16, float16 or ue8m0.")] = None,
    rounding: Annotated[str | None, _option("MODE", "rint (the default), round or floor.")] = None,
    activations: Annotated[str | None, _option("MODE", "none, dynamic, static or a format.")] = None,
    from_layout: FromLayout = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    threads: Threads = None,
    max_memory: MaxMemory = "512MB",
    shard_size: ShardSize = "5GB",
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Write a quantized copy of a checkpoint."""
    return _write("Quantizing", lambda **flags: nc.quantize_checkpoint(**flags), context.params | {"skip": skip or ()})


@app.command()
def dequantize(
    context: typer.Context,
    src: Src,
    out: Out,
    dtype: Annotated[str | None, _option("TYPE", "bfloat16, float16 or float32. Default: the model's.")] = None,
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
    return _write("Dequantizing", lambda **flags: nc.dequantize_checkpoint(**flags), dict(context.params))


@app.command()
def inspect(src: Src, from_layout: FromLayout = None, json: Json = False, quiet: Quiet = False) -> int:
    """Say what a checkpoint holds, from its headers."""
    return finish(lambda: nc.inspect_checkpoint(src, from_layout=from_layout), render.inspected, json, quiet)


@app.command()
def formats(json: Json = False, quiet: Quiet = False) -> int:
    """List which format goes in which layout, and what loads it."""
    return finish(lambda: {"formats": nc.list_formats()}, render.formats, json, quiet)
