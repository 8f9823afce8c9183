"""The application, and its `--version`."""

import importlib
import pkgutil
from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import commands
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
    """Quantize, convert and inspect low-precision model checkpoints on any CPU."""


for _module in pkgutil.iter_modules(commands.__path__):
    for _command in importlib.import_module(f"{commands.__name__}.{_module.name}").COMMANDS:
        app.command(_command.__name__.rstrip("_"))(_command)
