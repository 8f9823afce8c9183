"""`eval`."""

from typing import Annotated, Any

import typer

from narrowcast.cli.options import Guidance, Json, Quiet, SaveSamples, Seed, Size, Src, Steps, Stream, option
from narrowcast.cli.terminal import finish, progress_bar, table


def eval_(
    src: Src,
    quantized: Annotated[
        list[str],
        typer.Argument(metavar="QUANTIZED...", help="The same model in any layout, or a pipeline's denoiser alone."),
    ],
    text: Annotated[
        str, option("FILE", "Text or prompts, plain or as a data set; or 'self' for the source's own samples.")
    ],
    windows: Annotated[int, option("N", "The most windows of text to score.")] = 32,
    length: Annotated[int, option("TOKENS", "Tokens in each window.")] = 512,
    from_layout: Annotated[str | None, option("LAYOUT", "QUANTIZED's layout, where its files leave that open.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    json: Json = False,
    quiet: Quiet = False,
    html: Annotated[
        str | None, option("FILE", "Also write one HTML page, with charts or a pipeline's pictures.")
    ] = None,
    samples: Annotated[int | None, option("N", "The most prompts to run a pipeline on. Default: 4.")] = None,
    steps: Steps = None,
    size: Size = None,
    seed: Seed = None,
    guidance: Guidance = None,
    with_activations: Annotated[
        bool, typer.Option("--with-activations", help="Round activations and the KV cache as a server will.")
    ] = False,
    layers: Annotated[bool, typer.Option("--layers", help="Estimate what each layer costs. --html does too.")] = False,
    save_samples: SaveSamples = None,
    stream: Stream = False,
) -> int:
    """Measure how far quantizing moved a model's predictions, or a pipeline's pictures."""

    def work() -> dict[str, Any]:
        from narrowcast.calibration.evaluate import evaluate_checkpoint

        with progress_bar("Evaluating", quiet, runs_model=True) as progress:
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
                with_activations=with_activations,
                layers=layers,
                save_samples=save_samples,
                stream=stream,
            )

    return finish(work, _render, json, quiet)


def _render(document: dict[str, Any]) -> list[str]:
    from narrowcast.calibration import figures

    lines = [figures.headline(document), *table(figures.figure_rows(document))]
    if checkpoints := figures.checkpoint_rows(document):
        lines += ["", *table([figures.CHECKPOINT_HEADINGS, *checkpoints])]
    if steps := figures.step_rows(document):
        lines += ["", *table([figures.STEP_HEADINGS, *steps])]
    for own in document.get("checkpoints", ()):
        if layers := figures.layer_rows(own, 5):
            lines += ["", f"The layers that cost most in {own['quantized']}", *table([figures.LAYER_HEADINGS, *layers])]
    return lines
