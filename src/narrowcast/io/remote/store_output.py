"""An output in an object store: built and checked on this disk, uploaded under a hidden name, then moved into place."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.io import exchange, file_kinds
from narrowcast.io.destination import Build, Destination, staging_of
from narrowcast.io.disk import replace_file
from narrowcast.io.file import json_bytes
from narrowcast.io.occupants import Arrivals, Occupants
from narrowcast.io.remote.stores import file_system, is_address, list_files, local_room, store_errors

_RECORD, _RECORD_VERSION = "uploads", 1
_MOST_COMPARED = 32 << 20


def destination_for(out: str | os.PathLike[str], overwrite: bool) -> Destination:
    if isinstance(out, str) and re.match(r"(https?|hf)://", out, re.IGNORECASE):
        raise InvalidValueError(f"{out} cannot be written to. For the hub, use 'narrowcast release --push OWNER'.")
    if not is_address(out):
        return Destination.of(out, overwrite)
    address = str(out).rstrip("/")
    if "/" not in file_system(address)[1].strip("/"):
        raise InvalidValueError(f"The output {out} is a whole bucket. Name a folder or a file in it.")
    local = Destination.of(local_room("outputs", address) / address.rpartition("/")[2], overwrite)
    return StoreDestination(local.path, local.suffix, overwrite, address)


@dataclass(frozen=True)
class StoreDestination(Destination):
    """Nothing is ever at `path`. The output is built in the hidden folder beside it."""

    address: str

    @property
    def _parent(self) -> str:
        return self.address.rpartition("/")[0]

    @property
    def _folder(self) -> str:
        return self._parent if self.lone else self.address

    def shown(self, path: Path) -> str:
        return f"{self._parent}/{path.relative_to(self.path.parent).as_posix()}".removesuffix("/.")

    def require_apart(self, sources: Iterable[Path], address: str | None = None) -> None:
        theirs, ours = f"{address}/", f"{self.address}/"
        if address and (theirs.startswith(ours) or ours.startswith(theirs)):
            raise InvalidValueError(
                f"The output {self.address} is the source {address}, or lies inside or above it. "
                "The source is never changed; choose an output beside it."
            )
        system, path = file_system(self.address)
        if "file" in system.protocol:
            Destination.of(path, self.overwrite).require_apart(sources)

    def require_free(self, arrivals: Arrivals, staged: Path | None = None) -> Occupants:
        """Judged as a folder on disk is, on a likeness of it in which the weight files are empty."""
        if found := self._record().get("occupants"):  # what is there now is partly ours
            return Occupants(**found)
        with tempfile.TemporaryDirectory() as scratch, file_errors(scratch, "write"):
            likeness = Destination(Path(scratch, self.path.name), self.suffix, self.overwrite)
            for name, file in list_files(self._folder, is_deep=not self.lone).items():
                is_read = not self.lone and file.size <= _MOST_COMPARED and not file_kinds.may_hold_weights(name)
                (likeness.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (likeness.folder / name).write_bytes(file.read(0, file.size) if is_read else b"")
            try:
                return likeness.require_free(arrivals, staged)
            except InvalidValueError as error:
                raise InvalidValueError(str(error).replace(scratch, self._parent)) from None

    def require_space(self, size: int) -> None:
        """It is asked before the long work, so this is the time to find a bucket that is missing or read-only."""
        super().require_space(size)
        system, hidden = file_system(self._hidden)
        with store_errors(self.address, "write"):
            _make_parent(system, f"{hidden}/trial")
            system.pipe_file(f"{hidden}/trial", b"")
            system.rm_file(f"{hidden}/trial")

    @property
    def _hidden(self) -> str:
        return f"{self._parent}/{staging_of(self.path).name}"

    def _publish(self, build: Build, staged: list[Path]) -> None:
        """Configs leave first and arrive last. Each step is written down, so that the same command can go on."""
        (system, hidden), (_, folder) = file_system(self._hidden), file_system(self._folder)
        names = {path.relative_to(build.folder).as_posix() for path in staged} - set(build.occupants.preferred)
        # Large files go first, since a run that goes on writes the small ones anew, and so would send them twice.
        order = sorted(names, key=lambda name: (exchange.rank_of(name), -(build.folder / name).stat().st_size, name))
        marks = {name: exchange.mark_of(build.folder / name) for name in order}
        record: dict[str, Any] = {"version": _RECORD_VERSION, "uploaded": {}, "placed": {}} | self._record()
        waiting, placed = list_files(self._hidden), record["placed"]

        def note() -> None:
            replace_file(self.staging / _RECORD, json_bytes(record))

        with store_errors(self.address, "write"):
            left = [name for name, mark in marks.items() if placed.get(name) != mark]
            for name in left:
                if name not in waiting or record["uploaded"].get(name) != marks[name]:
                    _make_parent(system, f"{hidden}/{name}")
                    system.put_file(str(build.folder / name), f"{hidden}/{name}")
                    record["uploaded"][name] = marks[name]
                    note()
            record["occupants"] = asdict(build.occupants)
            note()
            leaving = {*build.occupants.replaced, *placed} - (marks.keys() - left)
            for name in sorted(leaving, key=exchange.rank_of, reverse=True):
                with suppress(FileNotFoundError):
                    system.rm_file(f"{folder}/{name}")
            for name in left:
                placed[name] = None  # it may be there, though it is not known to be
                note()
                _make_parent(system, f"{folder}/{name}")
                system.cp_file(f"{hidden}/{name}", f"{folder}/{name}")
                placed[name] = marks[name]
                note()
                system.rm_file(f"{hidden}/{name}")
            with suppress(FileNotFoundError):
                system.rm(hidden, recursive=True)

    def _record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            record: dict[str, Any] = json.loads((self.staging / _RECORD).read_bytes())
            if record["version"] == _RECORD_VERSION:
                return record
        return {}

    def _clear(self, build: Build) -> None:
        build.is_resumable |= bool(self._record())
        super()._clear(build)


def write_small_file(location: str, data: bytes) -> None:
    """On disk or in a store."""
    if not is_address(location):
        with file_errors(location, "write"):
            Path(location).parent.mkdir(exist_ok=True, parents=True)
            return replace_file(Path(location), data)
    system, path = file_system(location)
    with store_errors(location, "write"):
        _make_parent(system, path)
        system.pipe_file(path, data)
    return None


def _make_parent(system: Any, path: str) -> None:
    """A store of objects has no folders, and would take this for a wish to make a bucket."""
    if not system.async_impl:
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
