"""What a long run has worked out so far, kept beside its journal so that the same command can go on from there."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from narrowcast.containers import safetensors
from narrowcast.containers.entry import DTYPE_NAMES, Entry, TensorSpec
from narrowcast.errors import FaultError, file_errors
from narrowcast.formats.bits import Array
from narrowcast.io.disk import flush
from narrowcast.io.file import SourceFile

WORK_VERSION = 2
_MARK, _SUFFIX = "mark", ".arrays"


class WorkStore:
    """Records of named arrays. Each is there whole or not at all."""

    def __init__(self, folder: Path, mark: Mapping[str, object] | None = None, settings: object = None) -> None:
        """Keeps the records of an earlier run with the same `mark` and `settings`. Without settings it keeps none."""
        self.folder, self._may_resume = folder, settings is not None
        self.changed: str | None = None  # why earlier records could not be used
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()
        wanted, earlier = {**(mark or {}), "calibration": digest, "work": WORK_VERSION}, {}
        with suppress(OSError, ValueError):
            earlier = json.loads((folder / _MARK).read_bytes())
        differing = [key for key, value in wanted.items() if earlier.get(key) != value]
        self.was_resumed = not differing and self.is_worth_keeping
        if self.was_resumed:
            self.identity = str(earlier["identity"])
            return
        if differing and earlier and any(folder.glob(f"*{_SUFFIX}")):
            self.changed = "version" if differing[0] in ("journal", "work") else differing[0]
        self.identity = uuid.uuid4().hex
        with file_errors(folder, "write"):
            (folder / _MARK).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            (folder / _MARK).write_text(json.dumps(wanted | {"identity": self.identity}))
            if self._may_resume:
                flush(folder / _MARK)

    @property
    def is_worth_keeping(self) -> bool:
        return self._may_resume and any(self.folder.glob(f"*{_SUFFIX}"))

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"

    def put(self, name: str, arrays: Mapping[str, Array]) -> dict[str, Entry]:
        specs = [TensorSpec(key, DTYPE_NAMES[values.dtype], values.shape) for key, values in arrays.items()]
        header, offsets, _ = safetensors.build_header(specs, {})
        draft = self.folder / f"{name}.draft"
        with file_errors(self.folder, "write"):
            with open(draft, "wb") as stream:
                stream.write(header)
                for key in sorted(arrays, key=offsets.__getitem__):
                    stream.write(np.ascontiguousarray(arrays[key]).reshape(-1).view(np.uint8).data)
            flush(draft)
            os.replace(draft, self.path(name))
        return self._entries(name)

    def find(self, name: str) -> dict[str, Entry] | None:
        """The record's arrays, unread. One that was damaged counts as never made."""
        if self.path(name).exists():
            with suppress(FaultError):
                return self._entries(name)
        return None

    def get(self, name: str) -> dict[str, Array] | None:
        entries = self.find(name)
        return None if entries is None else {key: entry.read() for key, entry in entries.items()}

    def drop(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    def _entries(self, name: str) -> dict[str, Entry]:
        return {entry.name: entry for entry in safetensors.read_header(SourceFile.local(self.path(name)))[0]}
