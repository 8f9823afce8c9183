"""A diff as one self-contained HTML page. Whatever came from a checkpoint goes through `_text`."""

import base64
import hashlib
import html
import math
import os
import re
import tempfile
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from narrowcast.checkpoint.source import Location
from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.verify.verdicts import VERDICTS

Document = dict[str, Any]

_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BLOCK = re.compile(r"(.*?(?:^|\.)\d+)\.(.+)")
_SHADES = 8
_MOST_COLUMNS = 64
_COLUMNS = {
    "Max error": "max_abs_err",
    "Mean error": "mean_abs_err",
    "Past bound": "num_exceed",
    "Clipped": "num_clipped",
}


def destination(file: Location, sources: Iterable[Path]) -> Path:
    """Refuses now what could not be written after the comparison."""
    path = Path(os.path.realpath(Path(file).expanduser()))
    with file_errors(path, "write"):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidValueError(f"--html {file} is no file in an existing folder. Give a name such as diff.html.")
        is_source = path.exists() and any(source.exists() and path.samefile(source) for source in sources)
    if is_source or path.suffix.lower() in (".safetensors", ".gguf"):
        raise InvalidValueError(f"--html {file} names a checkpoint's file. Give a name such as diff.html.")
    return path


def write(path: Path, document: Document) -> None:
    with file_errors(path, "write"), tempfile.TemporaryDirectory(dir=path.parent, prefix=".narrowcast-") as folder:
        draft = Path(folder, "page.html")
        draft.write_text(render(document), encoding="utf-8")
        os.replace(draft, path)


def headline(document: Document) -> str:
    total = len(document["tensors"])
    if document["ok"]:
        return f"Pass: all {total:,} tensors are {words(document['verdict'])}" + " or closer" * (
            len(document["counts"]) > 1
        )
    return f"Fail: {document['failed']:,} of {total:,} tensors"


def words(verdict: str) -> str:
    return verdict.replace("same-values", "equal in value").replace("-", " ")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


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
    return html.escape(_INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value)))


def _verdict(document: Document) -> str:
    facts = {
        "Expected": document["expected"],
        "Actual": document["actual"],
        "Tensors": ", ".join(f"{count:,} {words(verdict)}" for verdict, count in document["counts"].items()),
    }
    if document["snr_db"] is not None:
        facts["Error"] = (
            f"SNR {decibels(document['snr_db'])} dB, maximum {number(document['max_abs_err'])}, "
            f"mean {number(document['mean_abs_err'])}; {document['num_exceed']:,} values past the bound, "
            f"{document['num_clipped']:,} clipped"
        )
    lines = [f"<dt>{label}</dt><dd>{_text(value)}</dd>" for label, value in facts.items()]
    lines += [f"<dt>Warning</dt><dd>{_text(warning)}</dd>" for warning in document["warnings"]]
    causes = [
        f"<li><b>{_text(cause)}</b> in <code>{_text(found[0]['name'])}</code>"
        f"{f' and {len(found) - 1:,} more' * (len(found) > 1)}. "
        f"{_text(found[0]['detail'] or '')}</li>"
        for cause, found in by_cause(document).items()
    ]
    return (
        f'<header class="{"pass" if document["ok"] else "fail"}"><h1>{_text(headline(document))}</h1>'
        f"<ul>{''.join(causes)}</ul><dl>{''.join(lines)}</dl></header>"
    )


def by_cause(document: Document) -> dict[str, list[Document]]:
    """The tensors that fail, by their cause or else their verdict."""
    groups: dict[str, list[Document]] = {}
    for tensor in document["tensors"]:
        if not tensor["ok"]:
            groups.setdefault(tensor["cause"] or tensor["verdict"], []).append(tensor)
    return groups


def _heat_map(tensors: list[Document]) -> str:
    """A row for each repeated block and a column for each matrix in it. A cell shows the worst of its experts."""
    cells: dict[tuple[str, str], Document] = {}
    for tensor in sorted(tensors, key=lambda tensor: (not tensor["ok"], -_snr(tensor))):
        if place := _place(tensor):
            cells[place] = tensor
    places = [place for tensor in tensors if (place := _place(tensor))]
    layers, projections = (list(dict.fromkeys(place[axis] for place in places)) for axis in (0, 1))
    if not cells or len(projections) > _MOST_COLUMNS:
        return ""
    # The passing tensors set the scale, so that one broken layer does not flatten the rest.
    known = [cell["snr_db"] for cell in cells.values() if cell["snr_db"] is not None and cell["ok"]]
    best = max(known, default=40.0)
    span = max(best - min(known, default=0.0), 3.0)

    def cell(tensor: Document | None) -> str:
        if tensor is None:
            return "<td></td>"
        shade = "failed" if not tensor["ok"] else "equal" if tensor["equal"] else None
        shade = shade or f"shade{round(min(1, max(0, (best - _snr(tensor)) / span)) * (_SHADES - 1))}"
        label = "=" if tensor["equal"] else "&#x2715; " * (not tensor["ok"]) + decibels(tensor["snr_db"])
        title = f"{tensor['name']}: {words(tensor['verdict'])}. {tensor['detail'] or ''}"
        return f'<td class="{shade}" title="{_text(title)}">{label}</td>'

    head = "".join(f"<th>{_text(name).replace('.', '.<wbr>')}</th>" for name in projections)
    body = "\n".join(
        f"<tr><th>{_text(layer)}</th>{''.join(cell(cells.get((layer, name))) for name in projections)}</tr>"
        for layer in layers
    )
    return (
        "<h2>Error by layer and projection</h2><p>Signal-to-noise ratio in dB. Darker blue is more error, "
        '&#x2715; fails, = is equal.</p><div class="wide"><table class="map">'
        f"<thead><tr><th></th>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"
    )


def _place(tensor: Document) -> tuple[str, str] | None:
    match = _BLOCK.fullmatch(tensor["name"].removesuffix(".weight"))
    if not match or (len(tensor["shape"]) < 2 and tensor["ok"]):
        return None
    return match[1], re.sub(r"(?<=experts\.)\d+", "*", match[2])


def _snr(tensor: Document) -> float:
    return float(tensor["snr_db"]) if tensor["snr_db"] is not None else math.inf if tensor["equal"] else -math.inf


def _table(tensors: list[Document]) -> str:
    def row(position: int, tensor: Document) -> str:
        formats = f"{tensor['expected_format'] or '-'} \u2192 {tensor['actual_format'] or '-'}"
        cells = [
            (position, "name", tensor["name"]),
            (VERDICTS.index(tensor["verdict"]), "verdict", words(tensor["verdict"])),
            (None, "", formats),
            (tensor["numel"], "", "\u00d7".join(map(str, tensor["shape"]))),
            (max(-1e9, min(1e9, _snr(tensor))), "number", decibels(tensor["snr_db"])),
            *((-1 if tensor[key] is None else tensor[key], "number", number(tensor[key])) for key in _COLUMNS.values()),
            (None, "cause", tensor["detail"] or ""),
        ]
        marked = (
            f'<td class="{kind}"' + ("" if key is None else f' data-key="{key}"') + f">{_text(text)}</td>"
            for key, kind, text in cells
        )
        return f'<tr class="{"pass" if tensor["ok"] else "fail"}">{"".join(marked)}</tr>'

    titles = ("Tensor", "Verdict", "Format", "Shape", "SNR (dB)", *_COLUMNS, "Cause")
    head = "".join(f"<th><button>{title}</button></th>" for title in titles)
    body = "\n".join(row(*item) for item in sorted(enumerate(tensors), key=lambda item: item[1]["ok"]))
    return (
        '<h2>Every tensor</h2><p>Click a heading to sort.</p><div class="wide"><table id="tensors">'
        f"<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"
    )
