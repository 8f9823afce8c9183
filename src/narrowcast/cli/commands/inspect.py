"""`inspect`, `formats` and `models`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import render, render_models
from narrowcast.cli.options import FromLayout, Json, Quiet, Src
from narrowcast.cli.terminal import finish


def inspect(src: Src, from_layout: FromLayout = None, json: Json = False, quiet: Quiet = False) -> int:
    """Say what a checkpoint holds, from its headers."""
    return finish(lambda: nc.inspect_checkpoint(src, from_layout=from_layout), render.inspected, json, quiet)


def formats(json: Json = False, quiet: Quiet = False) -> int:
    """List which format goes in which layout, and what loads it."""
    return finish(lambda: {"formats": nc.list_formats()}, render.formats, json, quiet)


def models(
    model_type: Annotated[str | None, typer.Argument(metavar="[TYPE]", help="As in a config.json.")] = None,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """List which architecture is verified in which runtime."""
    show = render_models.overview if model_type is None else render_models.one
    return finish(lambda: {"models": nc.list_models(model_type)}, show, json, quiet)
