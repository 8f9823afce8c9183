"""Opening a data file, whatever it is packed in, and reading it only as far as its records are asked for."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from narrowcast.calibration.corpus.columnar import arrow_file_rows, arrow_stream_rows, parquet_rows
from narrowcast.calibration.corpus.delimited import delimited_rows
from narrowcast.calibration.corpus.json_stream import is_json, json_records
from narrowcast.calibration.corpus.records import Numbered
from narrowcast.errors import InvalidValueError, first_line
from narrowcast.extras import require

_HEAD_BYTES = 1 << 16
_PIECE_CHARACTERS = 1 << 20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITED_SUFFIXES = (".csv", ".tsv")


class Piece(NamedTuple):
    """A stretch of a plain text file."""

    text: str
    is_first: bool


class _Compression(NamedTuple):
    name: str
    signature: bytes  # a pattern for the first bytes
    suffixes: tuple[str, ...]
    open: Callable[[IO[bytes]], Any]


class _Table(NamedTuple):
    name: str
    signature: bytes
    suffixes: tuple[str, ...]
    rows: Callable[[IO[bytes]], Iterator[Numbered]]
    has_footer: bool  # so it cannot be read from the start alone


def _open_zstandard(stream: IO[bytes]) -> Any:
    return require("pyarrow", "Reading Zstandard").CompressedInputStream(stream, "zstd")


_COMPRESSIONS = (
    _Compression("gzip", rb"\x1f\x8b", (".gz", ".gzip"), gzip.open),
    _Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P)", (".bz2",), bz2.open),
    _Compression("xz", rb"\xfd7zXZ\x00", (".xz",), lzma.open),
    _Compression("Zstandard", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", (".zst", ".zstd"), _open_zstandard),
)
_TABLES = (
    _Table("Parquet", rb"PAR1\x15", (".parquet",), parquet_rows, has_footer=True),
    _Table("Arrow", rb"ARROW1\x00", (), arrow_file_rows, has_footer=True),
    _Table("Arrow", rb"\xff\xff\xff\xff", (".arrow",), arrow_stream_rows, has_footer=False),
)
_REFUSALS = {
    rb"version https://git-lfs": "It is a Git LFS pointer, not the data. Run 'git lfs pull', or download the file.",
    rb"PK\x03\x04": "It is a ZIP archive or a workbook. Unpack it, or save the sheet as CSV in UTF-8.",
    rb"(?s).{257}ustar[\x00 ]{1,2}[\x000]": "It is a tar archive. Unpack it, and give one of its files.",
}


def read_entries(path: Path) -> Generator[Numbered | Piece, None, None]:
    """The records of a data set, or the pieces of a plain text. `path` may be a pipe."""
    if path.is_dir():
        raise InvalidValueError("It is a folder. Give one of its data files, such as a .parquet or an .arrow file.")
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb", buffering=0))
        stream: io.BufferedReader[Any] = io.BufferedReader(file, _HEAD_BYTES)
        head, name, seeks = stream.peek(), Path(path.name.lower()), stream.seekable()
        for compression in _COMPRESSIONS:
            if name.suffix in compression.suffixes:  # also where a browser has unpacked it and kept the name
                name = Path(name.stem)
        for compression in _COMPRESSIONS:
            if re.match(compression.signature, head):
                stack.enter_context(_naming_damage(compression.name))
                stream = stack.enter_context(io.BufferedReader(compression.open(stream), _HEAD_BYTES))
                head, seeks = stream.peek(), False
                break
        for signature, refusal in _REFUSALS.items():
            if re.match(signature, head):
                raise InvalidValueError(refusal)

        table = _table_of(head, name.suffix)
        if table is None:
            yield from _text_entries(stream, head, name.suffix)
            return
        data: IO[bytes] = stream
        if table.has_footer and not seeks:
            data = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, data)
        with _naming_damage(table.name, require("pyarrow", f"Reading {table.name}").ArrowException, UnicodeError):
            yield from table.rows(data)


def _table_of(head: bytes, suffix: str) -> _Table | None:
    by_signature = [table for table in _TABLES if re.match(table.signature, head)]
    by_suffix = [table for table in _TABLES if suffix in table.suffixes]
    return next(iter(by_signature + by_suffix), None)


@contextmanager
def _naming_damage(kind: str, *own_errors: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError, *own_errors)
    try:
        yield
    except errors as error:
        if getattr(error, "errno", None):  # the disk failed, not the data
            raise
        cause = first_line(error)
        raise InvalidValueError(f"Its {kind} data is cut or damaged ({cause}). Download or save it again.") from None


def _text_entries(stream: IO[bytes], head: bytes, suffix: str) -> Iterator[Numbered | Piece]:
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
            if suffix in _JSON_SUFFIXES or is_json(head.decode("utf-8-sig", "ignore")):
                yield from json_records(text)
            elif suffix in _DELIMITED_SUFFIXES:
                yield from delimited_rows(text)
            else:
                yield from _pieces(text)
    except UnicodeError:
        raise InvalidValueError("It is not UTF-8 text. Save it in UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from None


def _pieces(stream: IO[str]) -> Iterator[Piece]:
    text, is_first = stream.readline(_PIECE_CHARACTERS) + stream.read(_PIECE_CHARACTERS), True
    while text:
        if "\0" in text:
            raise UnicodeError
        if text.strip():
            yield Piece(text, is_first)
        text, is_first = stream.read(_PIECE_CHARACTERS), False
