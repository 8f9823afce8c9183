"""`eval`."""

from typing import Annotated, Any

import typer

from narrowcast.cli.options import Guidance, Json, Quiet, Seed, Size, Src, Steps, option
from narrowcast.cli.terminal import finish, progress_bar, table


def eval_(
    src: Src,
    quantized: Annotated[
        str, typer.Argument(metavar="QUANTIZED", help="The same model in any layout, or a pipeline's denoiser alone.")
    ],
    text: Annotated[str, option("FILE", "Text or prompts: plain, or a data set in JSON, CSV, Parquet or Arrow.")],
    windows: Annotated[int, option("N", "The most windows of text to score.")] = 32,
    length: Annotated[int, option("TOKENS", "Tokens in each window.")] = 512,
    from_layout: Annotated[str | None, option("LAYOUT", "QUANTIZED's layout, where its files leave that open.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    json: Json = False,
    quiet: Quiet = False,
    html: Annotated[str | None, option("FILE", "Also write one HTML page, with a pipeline's pictures.")] = None,
    samples: Annotated[int | None, option("N", "The most prompts to run a pipeline on. Default: 4.")] = None,
    steps: Steps = None,
    size: Size = None,
    seed: Seed = None,
    guidance: Guidance = None,
) -> int:
    """Measure how far quantizing moved a model's predictions, or a pipeline's pictures."""

    def work() -> dict[str, Any]:
        from narrowcast.calibration.evaluate import evaluate_checkpoint

        with progress_bar("Evaluating", quiet) as progress:
            return evaluate_checkpoint(
                src,
                quantized,
                text=text,
                windows=windows,
                length=length,
                from_layout=from_layout,
                trust_remote_code=trust_remote_code,
                progress=progress,
                html=html,
                samples=samples,
                steps=steps,
                size=size,
                seed=seed,
                guidance=guidance,
            )

    return finish(work, _render, json, quiet)


def _render(document: dict[str, Any]) -> list[str]:
    from narrowcast.calibration.figures import STEP_HEADINGS, figure_rows, headline, step_rows

    lines = [headline(document), *table(figure_rows(document))]
    if steps := step_rows(document):
        lines += ["", *table([STEP_HEADINGS, *steps])]
    return lines
