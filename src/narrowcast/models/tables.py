"""Recorded tables that ship with the package: a line of JSON for each row, of which a run needs one or two."""

import functools
import json
from collections.abc import Iterator
from importlib import resources
from typing import TypeVar

import msgspec

Row = TypeVar("Row")


def look_up(package: str, file_name: str, row_type: type[Row], **first_fields: str) -> Row | None:
    start = json.dumps(first_fields, separators=(",", ":"))[:-1] + ","
    line = _line(package, file_name, start.encode())
    return None if line is None else msgspec.json.decode(line, type=row_type)


@functools.cache
def _line(package: str, file_name: str, start: bytes) -> bytes | None:
    with resources.files(package).joinpath(file_name).open("rb") as lines:
        for line in lines:
            if line.startswith(start):
                return line
    return None


def all_rows(package: str, file_name: str, row_type: type[Row]) -> Iterator[Row]:
    for line in resources.files(package).joinpath(file_name).read_bytes().splitlines():
        yield msgspec.json.decode(line, type=row_type)
