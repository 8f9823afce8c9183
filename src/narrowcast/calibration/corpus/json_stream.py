"""The records of JSON and JSON Lines. `json` decodes them one at a time, so a long array is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from narrowcast.calibration.corpus.records import Numbered, is_ultrachat, starts_one_record
from narrowcast.calibration.corpus.wrappers import wrapped_records
from narrowcast.errors import InvalidValueError

_DECODER = json.JSONDecoder()
_READ_CHARACTERS = 1 << 13
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks inside
_CUT_WORD = re.compile(r"[\w.+\\-]{0,32}\Z")  # what is left of a number, a constant or an escape
_OPENS_OBJECT = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_REMEDY = "Mend it, or if the file is cut, download or save it again."


def is_json(head: str) -> bool:
    """Whether a file that starts so is JSON, sound or not, rather than prose that opens with a bracket."""
    has_keys = bool(_OPENS_OBJECT.match(head))
    position, values = _after_space(head, 0), 0
    while position < len(head):
        if head[position] not in "[{":
            return has_keys and values > 1
        try:
            position = _after_space(head, _DECODER.raw_decode(head, position)[1])
        except json.JSONDecodeError as error:
            return has_keys or _ran_out(error)
        except (ValueError, RecursionError):
            return has_keys
        values += 1
    return values > 0


def json_records(stream: IO[str]) -> Iterator[Numbered]:
    reader = _Reader(stream)
    while opening := reader.peek():
        place = f"line {reader.line}"
        if opening == "[":
            yield from _array_records(reader, place)
            continue
        value = reader.decode(place)
        records = None if is_ultrachat(value) else wrapped_records(value)
        if records is None:
            yield Numbered(place, value)
        else:
            for number, record in enumerate(records, 1):
                yield Numbered(f"record {number} of the object on {place}", record)


def _array_records(reader: "_Reader", place: str) -> Iterator[Numbered]:
    items = _array_items(reader)
    first = next(items, None)
    if first is None:
        return
    if starts_one_record(first.record):
        yield Numbered(place, [first.record, *(item.record for item in items)])
    else:
        yield first
        yield from items


def _array_items(reader: "_Reader") -> Iterator[Numbered]:
    reader.take("[")
    number = 0
    while not reader.take("]"):
        if number and not reader.take(","):
            raise InvalidValueError(
                f"line {reader.line}: It is not valid JSON (no ',' or ']' follows record {number}). {_REMEDY}"
            )
        number += 1
        reader.peek()
        place = f"record {number} on line {reader.line}"
        yield Numbered(place, reader.decode(place))


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could make it valid."""
    return error.msg.startswith("Unterminated string") or bool(_CUT_WORD.match(error.doc, error.pos))


class _Reader:
    """A position in a text, and as much of what follows as the next value needs."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self._position = stream, "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip space, and return the next character; none at the end."""
        self._move_to(_after_space(self._text, self._position))
        while self._position == len(self._text) and self._read_more():
            self._move_to(_after_space(self._text, self._position))
        return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        if self.peek() != mark:
            return False
        self._position += 1
        return True

    def decode(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if _ran_out(error) and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._position, error.pos)
                cause = f"{error.msg.removesuffix(' at')} on line {line}"
                raise InvalidValueError(f"{place}: It is not valid JSON ({cause}). {_REMEDY}") from None
            except (ValueError, RecursionError):
                raise InvalidValueError(f"{place}: It nests too deeply, or has too long a number. Mend it.") from None
            may_go_on = isinstance(value, int | float) and _CUT_WORD.match(self._text, end)
            if not (may_go_on and self._read_more()):
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        left = self._text[self._position :]
        more = self._stream.read(max(_READ_CHARACTERS, len(left)))  # doubling keeps a long value's cost linear
        if more:
            self._text, self._position = left + more, 0
        return bool(more)
