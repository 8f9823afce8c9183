"""The flags that commands share. Each is the keyword of the same name in the Python call."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from narrowcast.cli import render
from narrowcast.cli.terminal import finish, progress_bar


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


Src = Annotated[
    str,
    typer.Argument(
        metavar="SRC",
        help="A model folder, a weight file, org/name[/path][@revision][:GGUF_TYPE], a hub URL or s3://...",
    ),
]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A folder, or one file if it ends in .safetensors or .gguf.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
FromLayout = Annotated[str | None, option("LAYOUT", "The source's layout, where its files leave that open.")]
Gpu = Annotated[str | None, option("NAME", "Apply the servers' kernel limits on this GPU: h100, sm90...")]
Lora = Annotated[list[str] | None, option("PATH[:STRENGTH]", "Merge an adapter into the weights. Repeatable.")]
ActivationStats = Annotated[str | None, option("FILE", "Measured input maxima, for static activations.")]
SaveSamples = Annotated[str | None, option("FILE", "Keep the samples that the model wrote itself, as .jsonl.")]
Steps = Annotated[int | None, option("N", "A pipeline's denoising steps. Default: its own.")]
Size = Annotated[str | None, option("WxH[xFRAMES]", "The size of a pipeline's pictures. Default: its own.")]
Seed = Annotated[int | None, option("N", "Of a pipeline's noise for the first prompt. Default: 0.")]
Guidance = Annotated[float | None, option("SCALE", "A pipeline's guidance scale. Default: its own.")]
Skip = Annotated[list[str] | None, option("PATTERN", "Keep layers dense: a name, a glob or re:REGEX.")]
Calibrate = Annotated[str | None, option("FILE", "Run the model on this text, these prompts or 'self', to lose less.")]
CalibrationLevel = Annotated[str | None, option("LEVEL", "feedback (the default), or the quicker search.")]
CalibrationWindows = Annotated[int | None, option("N", "Windows of text. Default: 32, or 64 of 'self'.")]
Imatrix = Annotated[str | None, option("FILE", "One of llama.cpp's importance matrices, to lose less.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Stream = Annotated[bool, typer.Option("--stream", help="Read a hub model's weights as they arrive, and keep no copy.")]
BaseModel = Annotated[str | None, option("OWNER/NAME", "A local source's id on the hub, for the model card.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and the output's size; write nothing.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the checkpoint at OUT, and keep any other files.")
]
Threads = Annotated[int | None, option("N", "Threads to work on. Default: every core.")]
Scheduler = Annotated[str | None, option("ADDRESS", "Work on a Dask cluster; 'local' starts one on this machine.")]
MaxMemory = Annotated[str, option("SIZE", "Memory to stay under.")]
ShardSize = Annotated[str | None, option("SIZE", "Largest output file. Default: 5GB, but GGUF is one file.")]


def run_writer(
    title: str,
    call: Callable[..., dict[str, Any]],
    flags: dict[str, Any],
    lines: Callable[[dict[str, Any]], list[str]] = render.written,
) -> int:
    as_json, quiet = flags.pop("json"), flags.pop("quiet")

    def work() -> dict[str, Any]:
        with progress_bar(title, quiet, runs_model=bool(flags.get("calibrate") or flags.get("eval_text"))) as progress:
            return call(progress=progress, **flags)

    return finish(work, lines, as_json, quiet)
