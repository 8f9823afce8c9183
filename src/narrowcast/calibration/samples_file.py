"""Asking for a model's own samples, and the file that keeps them. Needs no torch."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.io.locating import Location

_VERSION_KEY, _VERSION = "narrowcast_samples_version", 1


def is_self(text: Location | None) -> bool:
    """A file of that name takes precedence."""
    return isinstance(text, str) and text.lower() == "self" and not os.path.isfile(text)


def samples_bytes(windows: list[list[int]], decode: Callable[[list[int]], str]) -> bytes:
    """An ordinary data set. The mask keeps any run of tokens from being taken for padding."""
    lines = []
    for ids in windows:
        record = {_VERSION_KEY: _VERSION, "text": decode(ids), "input_ids": ids, "attention_mask": [1] * len(ids)}
        lines.append(json.dumps(record) + "\n")
    return "".join(lines).encode()


def saved_tokens(path: Location | None) -> int:
    """How many a file of saved samples holds; 0 for anything else. A pipe is left unread."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path is not None and (file := Path(path).expanduser()).is_file():
            with open(file, "rb") as stream:
                if _VERSION_KEY.encode() in stream.read(64):
                    stream.seek(0)
                    return sum(len(json.loads(line)["input_ids"]) for line in stream)
    return 0


def require_samples_path(path: Location, text: Location | None, flag: str, overwrite: bool) -> None:
    """Refuse, before the long work, a path that the samples could not be saved to."""
    target = Path(path).expanduser()
    if not is_self(text):
        raise InvalidValueError(f"--save-samples keeps what the model writes itself. Pass {flag} self too.")
    if target.suffix != ".jsonl":
        raise InvalidValueError(f"{target}: Samples are JSON Lines. Give a name that ends in .jsonl.")
    with file_errors(target, "write"):
        tempfile.TemporaryFile(dir=target.parent).close()
    if target.exists() and not (overwrite and saved_tokens(target)):
        raise InvalidValueError(f"{target} exists, and is kept. Use it with {flag} {target}, or choose another name.")
