"""The rows of CSV and TSV files, as programs and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO

from narrowcast.calibration.corpus.records import Numbered, is_known_key
from narrowcast.errors import InvalidValueError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are a part of the text
_HEADER_LINES = 20  # a title, a comment or Excel's "sep=;" may come first
_LONGEST_CELL = 2**31 - 1
_QUOTING = "Put quotes around a cell that holds a delimiter, a line break or a quote, and double the quotes in it."


def delimited_rows(stream: IO[str]) -> Iterator[Numbered]:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        header_line, delimiter, columns = _find_header(stream)
        for number, cells in _split_rows(stream, delimiter, header_line + 1):
            if "".join(cells[len(columns) :]).strip():
                raise InvalidValueError(
                    f"line {number}: It has {len(cells)} cells, but the header has {len(columns)}. {_QUOTING}"
                )
            if "".join(cells).strip() and cells != columns:  # files that were joined repeat the header
                yield Numbered(f"line {number}", dict(zip(columns, cells, strict=False)))
    finally:
        csv.field_size_limit(limit)


def _find_header(stream: IO[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column: its number, its delimiter and its columns."""
    first = ""
    for number, line in enumerate(itertools.islice(stream, _HEADER_LINES), 1):
        if "\0" in line:
            raise UnicodeError
        first = first or line.strip()
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            columns = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(map(is_known_key, columns)):
                return number, delimiter, columns
    if not first:
        raise InvalidValueError("It is empty. Give a file of plain text, or a data set.")
    raise InvalidValueError(
        f"Its header, {first[:80]!r}, names no column of text. Start it with a header that calls that column 'text'."
    )


def _split_rows(stream: IO[str], delimiter: str, number: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of the line on which it starts."""
    row_lines: list[str] = []
    has_ended = False

    def remembered_lines() -> Iterator[str]:
        nonlocal has_ended
        for line in stream:
            if "\0" in line:
                raise UnicodeError
            row_lines.append(line)
            yield line
        has_ended = True

    reader = csv.reader(remembered_lines(), delimiter=delimiter, skipinitialspace=delimiter == ",", strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if has_ended:
                raise InvalidValueError(
                    f"line {number}: A quote opens and never closes. If the file is cut, download or save it again. "
                    + _QUOTING
                ) from None
            if len(row_lines) > 1 or delimiter not in ("\t", _NO_DELIMITER):
                raise InvalidValueError(f"line {number}: A cell goes on after its closing quote. {_QUOTING}") from None
            cells = row_lines[0].rstrip("\n").split(delimiter)  # such files are often written with no quoting at all
        yield number, cells
        number += len(row_lines)
        row_lines.clear()
