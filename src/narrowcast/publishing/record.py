"""What a release has finished, kept in its folder so that the same command goes on from there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.io.destination import locked
from narrowcast.io.disk import replace_file
from narrowcast.io.remote import stores

RECORD_VERSION = 1
_FOLDER = ".narrowcast-release"


class Made(msgspec.Struct):
    format: str
    settings: dict[str, str]  # digests of all that decided its bytes
    files: str  # and one of its files' sizes and times
    document: dict[str, Any]


class Scored(msgspec.Struct):
    key: str  # a digest of the text and the sizes
    files: dict[str, str]  # of each output, as they were then
    flags: dict[str, Any]
    document: dict[str, Any]


class State(msgspec.Struct):
    version: int = RECORD_VERSION
    outputs: dict[str, Made] = {}  # by their paths in the release
    scored: Scored | None = None
    repositories: dict[str, str] = {}  # that it has pushed to, each with a digest of the card that it sent


class ReleaseRecord:
    def __init__(self, out: str) -> None:
        self.folder = stores.local_room("releases", out) if stores.is_address(out) else Path(out, _FOLDER)
        self.shared, self._path = self.folder / "measured", self.folder / "record.json"
        self.state = self._read()

    def _read(self) -> State:
        """One that is damaged counts as never made."""
        with suppress(OSError, msgspec.MsgspecError):
            data = self._path.read_bytes()
            if (version := msgspec.json.decode(data, type=dict).get("version")) != RECORD_VERSION:
                raise InvalidValueError(f"{self._path}: This record has version {version}. Upgrade narrowcast.")
            return msgspec.json.decode(data, type=State)
        return State()

    def save(self) -> None:
        with file_errors(self._path, "write"):
            replace_file(self._path, msgspec.json.encode(self.state))

    @contextmanager
    def working(self, out: str) -> Iterator[None]:
        with locked(self.folder, out):
            yield
            shutil.rmtree(self.shared, ignore_errors=True)
