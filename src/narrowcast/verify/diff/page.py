"""A diff as one self-contained HTML page. Whatever came from a checkpoint goes through `_text`."""

import base64
import hashlib
import html
import os
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from narrowcast.errors import InvalidValueError, file_errors, printable
from narrowcast.io.disk import replace_file
from narrowcast.io.locating import Location
from narrowcast.models.projections import any_expert
from narrowcast.verify.diff.verdicts import VERDICTS
from narrowcast.verify.diff.wording import Document, by_cause, decibels, facts, headline, number, words

_BLOCK = re.compile(r"(.*?(?:^|\.)\d+)\.(.+)")
_SHADES = 8
_LEAST_SPAN = 3.0  # in dB, so that layers which hardly differ look alike
_MOST_COLUMNS = 64
_BEYOND = 1e300  # a sort key past every figure
_FIGURES = {
    "max_abs_err": "Max error",
    "mean_abs_err": "Mean error",
    "num_exceed": "Past bound",
    "num_clipped": "Clipped",
}


def destination(file: Location, sources: Iterable[Path], example: str = "diff.html") -> Path:
    """Refuses now what could not be written after the comparison."""
    path = Path(os.path.realpath(Path(file).expanduser()))
    with file_errors(path, "write"):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidValueError(f"--html {file} is no file in an existing folder. Give a name such as {example}.")
        is_source = path.exists() and any(source.exists() and path.samefile(source) for source in sources)
    if is_source or path.suffix.lower() in (".safetensors", ".gguf"):
        raise InvalidValueError(f"--html {file} names a checkpoint's file. Give a name such as {example}.")
    return path


def write(path: Path, document: Document) -> None:
    with file_errors(path, "write"):
        replace_file(path, render(document).encode())


def render(document: Document) -> str:
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script))
    policy = "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'".format(*digests)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>narrowcast diff: {_text(headline(document))}</title><style>{style}</style></head><body>\n"
        f"{_verdict(document)}\n{_heat_map(document['tensors'])}\n{_table(document['tensors'])}\n"
        f"<script>{script}</script></body></html>\n"
    )


def _text(value: object) -> str:
    return html.escape(printable(value))


def _verdict(document: Document) -> str:
    labelled = [
        ("Expected", document["expected"]),
        ("Actual", document["actual"]),
        *facts(document).items(),
        *(("Warning", warning) for warning in document["warnings"]),
    ]
    lines = "".join(f"<dt>{label}</dt><dd>{_text(value)}</dd>" for label, value in labelled)
    causes = "".join(_cause(cause, tensors) for cause, tensors in by_cause(document).items())
    return (
        f'<header class="{_tone(document)}"><h1>{_text(headline(document))}</h1>'
        f"<ul>{causes}</ul><dl>{lines}</dl></header>"
    )


def _cause(cause: str, tensors: list[Document]) -> str:
    first, more = tensors[0], f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
    return f"<li><b>{_text(cause)}</b> in <code>{_text(first['name'])}</code>{more}. {_text(first['detail'])}</li>"


def _tone(judged: Document) -> str:
    return "pass" if judged["ok"] else "fail"


def _heat_map(tensors: list[Document]) -> str:
    """A row for each repeated block and a column for each matrix in it. A cell shows the worst of its experts."""
    placed = [(place, tensor) for tensor in tensors if (place := _place(tensor))]
    if not placed:
        return ""
    cells = dict(sorted(placed, key=lambda item: (not item[1]["ok"], -_snr(item[1]))))  # the last one stays
    layers, projections = (list(dict.fromkeys(place[axis] for place, _ in placed)) for axis in (0, 1))
    heading = "<h2>Error by layer and projection</h2>"
    if len(projections) > _MOST_COLUMNS:
        return f"{heading}<p>The layers have too many kinds of tensor for a map. Sort the table by SNR instead.</p>"
    # The passing tensors set the scale, so that one broken layer does not flatten the rest.
    known = [cell["snr_db"] for cell in cells.values() if cell["snr_db"] is not None and cell["ok"]]
    best = max(known, default=0.0)
    span = max(best - min(known, default=0.0), _LEAST_SPAN)
    blues = f"Blue darkens as the error grows, from {decibels(best)} to {decibels(best - span)}. " if known else ""

    head = "".join(f"<th><div>{_text(name).replace('.', '.<wbr>')}</div></th>" for name in projections)
    body = "\n".join(
        f"<tr><th><div>{_text(layer)}</div></th>"
        f"{''.join(_cell(cells.get((layer, name)), best, span) for name in projections)}</tr>"
        for layer in layers
    )
    return (
        f"{heading}<p>Signal-to-noise ratio in dB. {blues}&#x2715; fails, and = is equal.</p>"
        f'<div class="wide"><table class="map"><thead><tr><td></td>{head}</tr></thead>'
        f"<tbody>\n{body}</tbody></table></div>"
    )


def _cell(tensor: Document | None, best: float, span: float) -> str:
    if tensor is None:
        return "<td></td>"
    snr = "" if tensor["snr_db"] is None else decibels(tensor["snr_db"])
    if not tensor["ok"]:
        shade, label = "failed", f"&#x2715; {snr}"
    elif tensor["equal"]:
        shade, label = "equal", "="
    else:
        shade, label = f"shade{round(min(1, max(0, (best - _snr(tensor)) / span)) * (_SHADES - 1))}", snr
    title = f"{tensor['name']}: {words(tensor['verdict'])}. {tensor['detail'] or ''}"
    return f'<td class="{shade}" title="{_text(title)}">{label}</td>'


def _place(tensor: Document) -> tuple[str, str] | None:
    match = _BLOCK.fullmatch(tensor["name"].removesuffix(".weight"))
    if not match or (len(tensor["shape"]) < 2 and tensor["ok"]):
        return None
    return match[1], any_expert(match[2], "*")


def _snr(tensor: Document) -> float:
    """For ordering: equal tensors are best, and those that could not be measured are worst."""
    if tensor["snr_db"] is not None:
        return float(tensor["snr_db"])
    return _BEYOND if tensor["equal"] else -_BEYOND


def _table(tensors: list[Document]) -> str:
    titles = ("Tensor", "Verdict", "Format", "Shape", "SNR (dB)", *_FIGURES.values(), "Cause")
    head = "".join(f"<th><button>{title}</button></th>" for title in titles)
    failures_first = sorted(enumerate(tensors), key=lambda item: item[1]["ok"])
    body = "\n".join(_row(position, tensor) for position, tensor in failures_first)
    return (
        '<h2>Every tensor</h2><p>Click a heading to sort.</p><div class="wide"><table id="tensors">'
        f"<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"
    )


def _row(position: int, tensor: Document) -> str:
    cells = [
        _datum("name", tensor["name"], position),
        _datum("verdict", words(tensor["verdict"]), VERDICTS.index(tensor["verdict"])),
        _datum("format", f"{tensor['expected_format'] or '-'} \u2192 {tensor['actual_format'] or '-'}"),
        _datum("shape", "\u00d7".join(map(str, tensor["shape"])), tensor["numel"]),
        _datum("number", decibels(tensor["snr_db"]), _snr(tensor)),
        *(_datum("number", number(tensor[key]), _BEYOND if tensor[key] is None else tensor[key]) for key in _FIGURES),
        _datum("cause", tensor["detail"] or ""),
    ]
    return f'<tr class="{_tone(tensor)}">{"".join(cells)}</tr>'


def _datum(kind: str, text: str, sort_key: float | None = None) -> str:
    key = "" if sort_key is None else f' data-key="{sort_key}"'
    return f'<td class="{kind}"{key}>{_text(text)}</td>'
