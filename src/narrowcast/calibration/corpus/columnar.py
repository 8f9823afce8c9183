"""The rows of Parquet and Arrow files. Columns that hold no text, such as images, are never decoded."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from narrowcast.calibration.corpus.records import Numbered, is_known_key, no_text
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require

_JSON_TYPE = "arrow.json"
_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def parquet_rows(stream: IO[bytes]) -> Iterator[Numbered]:
    parquet = require("pyarrow.parquet", "Reading Parquet")
    file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    columns = _wanted_columns(file.schema_arrow)
    return _rows(file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False), columns)


def arrow_file_rows(stream: IO[bytes]) -> Iterator[Numbered]:
    file = require("pyarrow.ipc", "Reading Arrow").open_file(stream)
    return _rows(map(file.get_batch, range(file.num_record_batches)), _wanted_columns(file.schema))


def arrow_stream_rows(stream: IO[bytes]) -> Iterator[Numbered]:
    """The form in which `datasets` saves and caches a table."""
    batches = require("pyarrow.ipc", "Reading Arrow").open_stream(stream)
    return _rows(batches, _wanted_columns(batches.schema))


def _wanted_columns(schema: Any) -> list[str]:
    columns = [name for name in schema.names if is_known_key(name)]
    if not columns:
        raise no_text(schema.names)
    return columns


def _rows(batches: Iterable[Any], columns: list[str]) -> Iterator[Numbered]:
    number = 0
    for batch in batches:
        wanted = batch.select(columns)
        wanted.validate(full=True)  # pyarrow trusts an Arrow file's offsets, and would crash on damaged ones
        json_fields = [field for field in wanted.schema if _JSON_TYPE in str(field.type)]
        for start in range(0, len(wanted), _BATCH_ROWS):
            for row in wanted.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                for field in json_fields:
                    try:
                        row[field.name] = _with_json_decoded(row[field.name], field.type)
                    except (ValueError, RecursionError):
                        raise InvalidValueError(
                            f"row {number}: Its '{field.name}' is not valid JSON. Download or save the file again."
                        ) from None
                yield Numbered(f"row {number}", row)


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` gives Arrow's JSON type to fields whose values vary in shape, and pyarrow returns those as text."""
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON_TYPE:
        return json.loads(value)
    return value
