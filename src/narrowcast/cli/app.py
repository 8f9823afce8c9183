"""The application, and its `--version`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli.commands import convert, evaluate, inspect, quantize, release, verify
from narrowcast.cli.help import GroupedCommand
from narrowcast.cli.terminal import FAILED, fail, say

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
    """Quantize, convert and check low-precision model checkpoints on any CPU."""


_COMMANDS = (
    quantize.quantize,
    release.release,
    convert.convert,
    convert.dequantize,
    inspect.inspect,
    verify.check,
    verify.diff,
    evaluate.eval_,
    inspect.formats,
    inspect.models,
)
for _command in _COMMANDS:
    app.command(_command.__name__.rstrip("_"), cls=GroupedCommand)(_command)
