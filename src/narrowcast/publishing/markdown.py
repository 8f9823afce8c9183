"""Markdown in which a name, whatever it holds, stays text."""

import re
from collections.abc import Iterable, Sequence

from narrowcast.errors import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|~$&#!@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def text(value: object) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", printable(value))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(lines: Iterable[str]) -> str:
    body = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}sh\n{body}\n{fence}"
