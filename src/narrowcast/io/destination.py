"""An output that appears whole or not at all: built in a hidden folder beside it, flushed, then renamed."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from narrowcast.errors import InvalidValueError, NarrowcastError, file_errors
from narrowcast.io import exchange
from narrowcast.io.disk import flush
from narrowcast.io.occupants import Arrivals, Occupants, survey, survey_file

LONE_SUFFIXES = (".safetensors", ".gguf")

_LOCK, _OLD, _SAVED = "lock", "old", "saved"


def staging_of(path: Path) -> Path:
    return path.parent / f".{path.name}.narrowcast-partial"


@contextmanager
def locked(folder: Path, output: object) -> Iterator[None]:
    """Makes the hidden folder of an output, and keeps other runs out of it."""
    with file_errors(output, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise NarrowcastError(
                f"Another run is writing {output}. Wait for it to end, or choose another output."
            ) from None
    try:
        yield
    finally:
        lock.release()


@dataclass
class Build:
    """One run's attempt at an output."""

    folder: Path  # named for this run alone, so that a straggler of an earlier one cannot write into it
    is_resumable: bool = True  # whether to keep the hidden folder after a failure
    is_published: bool = False
    occupants: Occupants = field(default_factory=Occupants)


@dataclass(frozen=True)
class Destination:
    path: Path  # with links resolved
    suffix: str | None  # where it names a file, which in GGUF may become several beside each other
    overwrite: bool

    @property
    def lone(self) -> bool:
        return self.suffix is not None

    @staticmethod
    def of(out: str | os.PathLike[str], overwrite: bool) -> "Destination":
        if not isinstance(out, str | os.PathLike) or not str(out):
            raise InvalidValueError(
                f"The output path is {'empty' if out == '' else repr(out)}. Name a new folder or file."
            )
        path = Path(out).expanduser()
        suffix = path.suffix.lower()
        return Destination(Path(os.path.realpath(path)), suffix if suffix in LONE_SUFFIXES else None, overwrite)

    @property
    def folder(self) -> Path:
        """That the output's files go into."""
        return self.path.parent if self.lone else self.path

    @property
    def staging(self) -> Path:
        return staging_of(self.path)

    def shown(self, path: Path) -> str:
        """What its user calls a path in or beside it."""
        return str(path)

    def require_apart(self, sources: Iterable[Path], address: str | None = None) -> None:
        """`address` is that of a source in a store."""
        for source in sources:
            real = Path(os.path.realpath(source))
            if _within(self.path, real) or _within(real, self.path):
                raise InvalidValueError(
                    f"The output {self.path} is the source {source}, or lies inside or above it. "
                    "The source is never changed; choose an output beside it."
                )

    def require_free(self, arrivals: Arrivals, staged: Path | None = None) -> Occupants:
        """What is at the output now, if it may be replaced."""
        path = self.path
        with file_errors(path, "write"):
            if not self.folder.exists():
                return Occupants()
            if path.exists() and path.is_dir() == self.lone:
                found, wanted = ("folder", "file") if self.lone else ("file", "folder")
                raise InvalidValueError(
                    f"The output {path} is a {found}, but a {wanted} is to be written. Choose another."
                )
            if os.path.ismount(path):
                raise InvalidValueError(
                    f"The output {path} is a mount point, so no file can be moved into it. Name a folder inside it."
                )
            if not self.lone and not os.listdir(path):
                return Occupants()
            occupants = survey_file(path, arrivals) if self.lone else survey(path, arrivals, staged)
        if not self.overwrite and (occupants.replaced or not self.lone):
            path = self.folder / occupants.replaced[0] if self.lone else path
            raise InvalidValueError(
                f"The output {path} already exists. Pass --overwrite to replace it, or choose another."
            )
        return occupants

    def require_space(self, size: int) -> None:
        existing = next(folder for folder in self.path.parents if folder.exists())
        with file_errors(self.path, "write"):
            # What an interrupted run left is either used or deleted.
            left = sum(path.stat().st_size for path in self.staging.rglob("*") if path.is_file())
            free = shutil.disk_usage(existing).free + left
        if free < size:
            raise NarrowcastError(
                f"The output {self.path} needs {size:,} bytes, and its disk has {free:,} free. "
                "Free some space, or choose an output on another disk."
            )

    def note_saved(self, data: bytes) -> None:
        """Remember a file that this run is about to save elsewhere, so that running it again may replace that."""
        with file_errors(self.path, "write"), open(self.staging / _SAVED, "a") as stream:
            stream.write(hashlib.sha256(data).hexdigest() + "\n")

    def has_saved(self, path: Path) -> bool:
        """Whether a file is the work of a run to this output that did not finish."""
        with suppress(OSError):
            digests = (self.staging / _SAVED).read_text().split()
            return hashlib.sha256(path.read_bytes()).hexdigest() in digests
        return False

    def recover(self) -> None:
        """Put back the checkpoint that a killed run was replacing."""
        if any(os.path.lexists(self.staging / name) for name in (_OLD, exchange.RECORD)):
            with self._locked():
                self._recover()

    @contextmanager
    def build(self, arrivals: Callable[[], Arrivals]) -> Iterator[Build]:
        """A folder to fill. If the block succeeds it, or for a named file what it holds, becomes the output."""
        with self._locked():
            build = Build(self.staging / f"new-{uuid.uuid4().hex}", is_resumable=any(self.staging.glob("new*")))
            staged: list[Path] = []
            try:
                self._recover()
                build.folder.mkdir()
                yield build
                build.occupants = self.require_free(arrivals(), build.folder)
                staged = [path for path in build.folder.rglob("*") if path.is_file()]
                self._publish(build, staged)
            except BaseException as error:
                self._recover()
                build.is_published = not all(map(os.path.lexists, staged))
                if build.is_published:
                    error.add_note(f"{self.path} was written whole before that.")
                raise
            else:
                build.is_published = True
            finally:
                self._clear(build)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with file_errors(self.path, "write"), locked(self.staging, self.path):
            yield

    def _publish(self, build: Build, staged: list[Path]) -> None:
        folder, occupants = build.folder, build.occupants
        for path in {*staged, *(path.parent for path in staged), folder}:
            flush(path)
        names = {path.relative_to(folder).as_posix() for path in staged} - set(occupants.preferred)
        if self.lone and names.union(occupants.replaced) == {self.path.name}:
            os.replace(folder / self.path.name, self.path)
        elif self.lone or occupants.kept or _within(Path.cwd(), self.path):
            exchange.exchange(self.folder, occupants.replaced, folder, sorted(names))
        else:
            if self.path.exists():
                shutil.copymode(self.path, folder)
                os.rename(self.path, self.staging / _OLD)
            os.rename(folder, self.path)
        flush(self.path.parent)

    def _recover(self) -> None:
        exchange.undo(self.folder, self.staging)
        old = self.staging / _OLD
        if old.exists() and not self.path.exists() and any(self.staging.glob("new*")):
            os.rename(old, self.path)
        for name in (_OLD, exchange.ASIDE):
            shutil.rmtree(self.staging / name, ignore_errors=True)

    def _clear(self, build: Build) -> None:
        if (self.staging / exchange.RECORD).exists() or not (build.is_published or self._is_whole()):
            return  # undoing failed too, and the hidden folder has the only copy of the old checkpoint
        if build.is_published or not (build.is_resumable or (self.staging / _SAVED).exists()):
            shutil.rmtree(self.staging, ignore_errors=True)
        elif not build.is_resumable:
            for path in self.staging.glob("*/"):
                shutil.rmtree(path, ignore_errors=True)

    def _is_whole(self) -> bool:
        return self.path.exists() or not (self.staging / _OLD).exists()


def _within(path: Path, folder: Path) -> bool:
    # Comparing files, not names, sees through bind mounts and file systems that ignore case.
    return folder.exists() and any(step.exists() and step.samefile(folder) for step in (path, *path.parents))
