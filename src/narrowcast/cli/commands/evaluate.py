"""`eval`."""

from typing import Annotated, Any

import typer

from narrowcast.cli.options import Json, Quiet, Src, option
from narrowcast.cli.terminal import finish, progress_bar, table

_ROWS = (
    ("Perplexity, source", "source_perplexity", ".3f"),
    ("Perplexity, quantized", "perplexity", ".3f"),
    ("Their ratio", "perplexity_ratio", ".4f"),
    ("KL divergence (nats)", "kl", ".5f"),
    ("Top-1 agreement", "top1_agreement", ".2%"),
)


def eval_(
    src: Src,
    quantized: Annotated[str, typer.Argument(metavar="QUANTIZED", help="The same model, in any layout.")],
    text: Annotated[str, option("FILE", "Plain text, or a data set in JSON, CSV, Parquet or Arrow.")],
    windows: Annotated[int, option("N", "The most windows of text to score.")] = 32,
    length: Annotated[int, option("TOKENS", "Tokens in each window.")] = 512,
    from_layout: Annotated[str | None, option("LAYOUT", "QUANTIZED's layout, where its files leave that open.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Measure how far quantizing moved a model's predictions."""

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
            )

    return finish(work, _render, json, quiet)


def _render(document: dict[str, Any]) -> list[str]:
    rows = []
    for label, key, style in _ROWS:
        value, error = document[key]["value"], document[key]["standard_error"]
        rows.append((label, format(value, style), "" if error is None else f"+/- {error:{style}}"))
    tokens = f"{document['windows']} x {document['length']} tokens"
    return [f"{document['quantized']} ({document['layout']}) against {document['source']}, on {tokens}", *table(rows)]
