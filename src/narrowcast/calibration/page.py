"""An evaluation as one self-contained HTML page. Prompts, paths and all other text go through `_text`."""

import base64
import hashlib
import html
import io
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from narrowcast.calibration.chart import size_chart
from narrowcast.calibration.figures import (
    CHECKPOINT_HEADINGS,
    LAYER_HEADINGS,
    STEP_HEADINGS,
    Pictures,
    checkpoint_rows,
    figure_rows,
    headline,
    layer_rows,
    step_rows,
)
from narrowcast.errors import file_errors, printable
from narrowcast.extras import require
from narrowcast.formats.bits import Array
from narrowcast.io.disk import replace_file

_SHOWN_LAYERS = 15


def write(path: Path, document: dict[str, Any], pictures: Sequence[Pictures]) -> None:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy, title = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'", _text(headline(document))
    figures = "".join(f"<tr>{_cells(row)}</tr>" for row in figure_rows(document))
    warnings = "".join(f"<li>Warning: {_text(warning)}</li>" for warning in document["warnings"])
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>narrowcast eval: {title}</title><style>{style}</style></head><body>\n"
        f"<h1>{title}</h1><table>{figures}</table><ul>{warnings}</ul>\n"
        f"{_checkpoints(document)}{_samples(document, pictures)}\n{_steps(document)}\n</body></html>\n"
    )
    with file_errors(path, "write"):
        replace_file(path, page.encode())


def _text(value: object) -> str:
    return html.escape(printable(value))


def _cells(values: Iterable[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{_text(value)}</{tag}>" for value in values)


def _checkpoints(document: dict[str, Any]) -> str:
    checkpoints, parts = document.get("checkpoints"), []
    if not checkpoints:
        return ""
    parts.append(f"<h2>KL divergence against size</h2>{size_chart(checkpoints)}")
    if rows := checkpoint_rows(document):
        body = "".join(f"<tr>{_cells(row)}</tr>" for row in rows)
        parts.append(f"<table><tr>{_cells(CHECKPOINT_HEADINGS, 'th')}</tr>{body}</table>")
    if any(own.get("layers") for own in checkpoints):
        parts.append("<h2>The layers that cost most</h2><p>An estimate for each, were it alone quantized.</p>")
    for own in (own for own in checkpoints if own.get("layers")):
        parts.append(f"<h3>{_text(own['quantized'])}</h3><table><tr>{_cells(LAYER_HEADINGS, 'th')}<th></th></tr>")
        for row, layer in zip(layer_rows(own, _SHOWN_LAYERS), own["layers"], strict=False):
            share = layer["kl"] / (own["layers"][0]["kl"] or 1)
            parts.append(f'<tr>{_cells(row)}<td><progress value="{share:.4f}"></progress></td></tr>')
        parts.append("</table>")
    return "\n".join(parts)


def _steps(document: dict[str, Any]) -> str:
    errors = [step["output_error"]["value"] for step in document.get("by_step", ())]
    if not errors:
        return ""
    rows = []
    for row, error in zip(step_rows(document), errors, strict=True):
        rows.append(f'<tr>{_cells(row)}<td><progress value="{error / (max(errors) or 1):.4f}"></progress></td></tr>')
    return (
        "<h2>Error by step</h2><p>Both denoisers get the source's inputs, so errors do not add up here.</p>"
        f"<table><tr>{_cells(STEP_HEADINGS, 'th')}<th></th></tr>\n{''.join(rows)}</table>"
    )


def _samples(document: dict[str, Any], pictures: Sequence[Pictures]) -> str:
    if not any(shown.source for shown in pictures):
        return ""
    parts = ["<h2>From the same noise</h2><p>Each model ran all the steps by itself.</p>"]
    for sample, shown in zip(document["by_sample"], pictures, strict=True):
        parts.append(f"<h3>{_text(sample['prompt'])}</h3>")
        parts.append(f"<p>Seed {sample['seed']}, pixel error {sample['image_error']:.3%}</p>")
        for source, quantized in zip(*shown, strict=True):
            parts.append(f'<div class="pair">{_figure(source, "Source")}{_figure(quantized, "Quantized")}</div>')
    return "\n".join(parts)


def _figure(frame: Array, caption: str) -> str:
    """In PNG, since a lossy file would add errors of its own."""
    data = io.BytesIO()
    require("PIL.Image").fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame).save(data, "PNG")
    address = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<figure><img alt="{caption}" src="{address}"><figcaption>{caption}</figcaption></figure>'
