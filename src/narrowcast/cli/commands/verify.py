"""`check` and `diff`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import render_verify
from narrowcast.cli.options import FromLayout, Gpu, Json, Quiet, Src, Threads, option
from narrowcast.cli.render import Document
from narrowcast.cli.terminal import finish, progress_bar


def check(
    src: Src,
    runtime: Annotated[str | None, option("NAME", "Also apply this loader's rules: vllm, sglang, comfyui...")] = None,
    tp: Annotated[int | None, option("N", "Also check that blocks divide among N tensor-parallel ranks.")] = None,
    gpu: Gpu = None,
    load: Annotated[bool, typer.Option("--load", help="Also try it in the installed transformers' loader.")] = False,
    from_layout: FromLayout = None,
    threads: Threads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Find damage in a checkpoint and its config."""

    def work() -> Document:
        with progress_bar("Checking", quiet) as progress:
            return nc.check_checkpoint(
                src,
                runtime=runtime,
                tp=tp,
                gpu=gpu,
                load=load,
                from_layout=from_layout,
                threads=threads,
                progress=progress,
            )

    def render(found: Document) -> list[str]:
        return [] if quiet and not found["findings"] else render_verify.checked(found)

    return finish(work, render, json, quiet=False)  # --quiet still prints what was found


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The expected checkpoint, such as the dense source.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to judge.")],
    exact: Annotated[bool, typer.Option("--exact", help="Pass only equal values.")] = False,
    allow_tuned: Annotated[bool, typer.Option("--allow-tuned", help="Pass the error that GPTQ leaves.")] = False,
    html: Annotated[str | None, option("FILE", "Also write the report as one HTML page.")] = None,
    from_layout: FromLayout = None,
    threads: Threads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Compare two checkpoints, and say why they differ."""

    def work() -> Document:
        with progress_bar("Comparing", quiet) as progress:
            return nc.diff_checkpoints(
                a,
                b,
                exact=exact,
                allow_tuned=allow_tuned,
                html=html,
                from_layout=from_layout,
                threads=threads,
                progress=progress,
            )

    def render(found: Document) -> list[str]:
        return [] if quiet and found["ok"] else render_verify.compared(found)

    return finish(work, render, json, quiet=False)  # --quiet still prints a failure
