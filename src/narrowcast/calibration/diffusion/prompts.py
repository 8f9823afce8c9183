"""Reading prompts: the lines of a plain text, or the records of a data set. Needs no torch."""

import itertools
import os
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from narrowcast.calibration.corpus.containers import Piece, read_entries
from narrowcast.calibration.corpus.records import Numbered
from narrowcast.calibration.corpus.turns import with_plain_keys
from narrowcast.errors import InvalidValueError, file_errors, naming_errors
from narrowcast.io.locating import Location

_KEYS = ("prompt", "caption", "text")


def read_prompts(location: Location, most: int) -> list[str]:
    if not isinstance(location, str | os.PathLike):
        raise InvalidValueError(
            f"The prompts are a {type(location).__name__}. Write them to a file, and give the path."
        )
    path = Path(location).expanduser()
    with file_errors(path, "read"), naming_errors(path), closing(read_entries(path)) as entries:
        prompts = list(itertools.islice(filter(None, map(str.strip, _texts(entries))), most))
        if not prompts:
            raise InvalidValueError("It holds no prompt. Give a text file with one on each line, or a data set.")
    # Scraped JSON holds halves of emoji, which tokenizers refuse.
    return [prompt.encode(errors="replace").decode() for prompt in prompts]


def _texts(entries: Iterable[Numbered | Piece]) -> Iterator[str]:
    unfinished = ""
    for entry in entries:
        if isinstance(entry, Piece):
            *lines, unfinished = (unfinished + entry.text).split("\n")
            yield from lines
        else:
            yield _prompt_of(entry)
    yield unfinished


def _prompt_of(entry: Numbered) -> str:
    fields = with_plain_keys(entry.record) if isinstance(entry.record, dict) else {"prompt": entry.record}
    texts = [fields[key] for key in _KEYS if isinstance(fields.get(key), str)]
    if not texts:
        raise InvalidValueError(
            f"{entry.place}: It has no prompt: it is {reprlib.repr(entry.record)}. "
            "Give each record a string under 'prompt', 'caption' or 'text'."
        )
    return str(next(filter(str.strip, texts), ""))
