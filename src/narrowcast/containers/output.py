"""An output that appears whole or not at all: built in a hidden folder beside it, flushed, then renamed."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from narrowcast.containers.disk import flush
from narrowcast.containers.listing import INDEX, STEMS
from narrowcast.errors import InvalidValueError, NarrowcastError, file_errors

LONE_SUFFIXES = (".safetensors", ".gguf")


@dataclass(frozen=True)
class Destination:
    path: Path  # with links resolved
    suffix: str | None  # where it is one file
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
    def staging(self) -> Path:
        return self.path.with_name(f".{self.path.name}.narrowcast-partial")

    def require_apart(self, sources: Iterable[Path]) -> None:
        for source in sources:
            real = Path(os.path.realpath(source))
            if _within(self.path, real) or _within(real, self.path):
                raise InvalidValueError(
                    f"The output {self.path} is the source {source}, or lies inside or above it. "
                    "The source is never changed; choose an output beside it."
                )

    def require_free(self) -> None:
        path = self.path
        with file_errors(path, "write"):
            if not path.exists():
                return
            if path.is_dir() == self.lone:
                found, wanted = ("folder", "file") if self.lone else ("file", "folder")
                raise InvalidValueError(
                    f"The output {path} is a {found}, but a {wanted} is to be written. Choose another."
                )
            if os.path.ismount(path) or _within(Path.cwd(), path):
                raise InvalidValueError(
                    f"The output {path} is a mount point or holds the current folder, so it cannot be replaced in one "
                    "step. Name a new folder inside it."
                )
            names = None if self.lone else os.listdir(path)
        if names == []:
            return
        if names and not _is_checkpoint(names):
            raise InvalidValueError(
                f"The output {path} is not empty and holds no checkpoint, so even --overwrite will not replace it. "
                "Choose a new folder."
            )
        if not self.overwrite:
            raise InvalidValueError(
                f"The output {path} already exists. Pass --overwrite to replace it, or choose another."
            )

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

    @contextmanager
    def build(self, keep: Callable[[BaseException], bool] = lambda _: False) -> Iterator[Path]:
        """A folder to fill. If the block succeeds it, or for a lone file its one file, becomes the output.

        After a failure that `keep` approves of, or a kill, the next run finds the folder as it was left.
        """
        with file_errors(self.path, "write"):
            self.staging.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.staging / "lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise NarrowcastError(
                    f"Another run is writing {self.path}. Wait for it to end, or choose another output."
                ) from None
            folder, kept = self.staging / "new", False
            try:
                self._recover()
                folder.mkdir(exist_ok=True)
                yield folder
                self.require_free()
                self._publish(folder)
            except BaseException as error:
                kept = keep(error)
                raise
            finally:
                self._recover()
                if not kept:
                    shutil.rmtree(self.staging, ignore_errors=True)
                lock.release()

    def _publish(self, folder: Path) -> None:
        for directory, _, names in os.walk(folder):
            for name in [*names, "."]:
                flush(Path(directory, name))
        if self.lone:
            os.replace(folder / self.path.name, self.path)
        else:
            if self.path.exists():
                os.rename(self.path, self.staging / "old")
            os.rename(folder, self.path)
        flush(self.path.parent)

    def _recover(self) -> None:
        """Put back a checkpoint that was moved aside for one that never arrived."""
        old = self.staging / "old"
        if old.exists() and not self.path.exists() and (self.staging / "new").exists():
            os.rename(old, self.path)
        shutil.rmtree(old, ignore_errors=True)


def _within(path: Path, folder: Path) -> bool:
    # Comparing files, not names, sees through bind mounts and file systems that ignore case.
    return folder.exists() and any(step.exists() and step.samefile(folder) for step in (path, *path.parents))


def _is_checkpoint(names: list[str]) -> bool:
    """Whether a folder is one model's own, and not merely a place where somebody keeps a weight file."""
    marks = {"model_index.json", *(stem + end for stem in STEMS for end in (".safetensors", ".gguf", INDEX))}
    has_weights = any(name.endswith(LONE_SUFFIXES) for name in names)
    return not marks.isdisjoint(names) or (has_weights and "config.json" in names)
