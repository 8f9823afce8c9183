"""Object stores, and whatever else fsspec has a protocol for."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narrowcast.errors import FileError, InvalidValueError, NarrowcastError, file_errors, first_line
from narrowcast.extras import MissingExtraError
from narrowcast.io.disk import replace_file
from narrowcast.io.file import SourceFile
from narrowcast.io.remote.retrying import attempts

_ADDRESS = re.compile(r"(?!https?:|hf:)[a-z][a-z0-9+]+://", re.IGNORECASE)
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_LASTING = (FileNotFoundError, PermissionError, ValueError)  # errors that waiting does not cure


def is_address(location: object) -> bool:
    return isinstance(location, str) and _ADDRESS.match(location) is not None


def file_system(address: str) -> tuple[Any, str]:
    """And the path in it. Credentials and endpoints are fsspec's own business."""
    import fsspec  # type: ignore[import-untyped]

    try:
        system, path = fsspec.core.url_to_fs(address, use_listings_cache=False)
    except ImportError as error:
        remedy = "Run: pip install 'narrowcast[s3]'" if address.startswith("s3") else f"{first_line(error)}."
        raise MissingExtraError(f"{address} needs a library that is not installed. {remedy}") from error
    except ValueError as error:
        raise InvalidValueError(f"{address}: {first_line(error)}. Give a path, or an address such as s3://.") from None
    return system, path.rstrip("/")


@contextmanager
def store_errors(address: str, verb: str) -> Iterator[None]:
    try:
        yield
    except (NarrowcastError, MemoryError):
        raise
    except Exception as error:  # each store's client has errors of its own
        raise FileError(
            f"Cannot {verb} {address} ({type(error).__name__}: {first_line(error)}). "
            "Check the address, the credentials and the network, then run the same command again."
        ) from error


def local_room(kind: str, key: object) -> Path:
    """A folder of ours in the hub library's cache."""
    from huggingface_hub import cached_assets_path

    return cached_assets_path("narrowcast", kind, "v1") / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@dataclass(eq=False)
class StoreFile(SourceFile):
    is_remote: bool = field(default=True, kw_only=True)

    def read_directly(self, offset: int, out: memoryview) -> None:
        if not self.is_remote:
            return super().read_directly(offset, out)
        system, path = file_system(self.location)
        with store_errors(self.location, "read"):
            for is_last in attempts() if out.nbytes else ():
                try:
                    data = system.cat_file(path, start=offset, end=offset + out.nbytes)
                    if len(data) != out.nbytes:
                        raise EOFError("the answer ends early")
                    out[:] = data
                    break
                except Exception as error:
                    if is_last or isinstance(error, _LASTING):
                        raise
        return None


def list_files(address: str, is_deep: bool = True) -> dict[str, SourceFile]:
    """By their names below a folder. One that does not exist has none."""
    (system, path), files = file_system(address), dict[str, SourceFile]()
    with store_errors(address, "list"):
        try:
            found = system.find(path, detail=True, maxdepth=None if is_deep else 1)
        except FileNotFoundError:
            return {}
    for key, info in sorted(found.items()):
        name = key.removeprefix(f"{path}/")
        # A key is any text, and some stand for folders.
        if key.startswith(f"{path}/") and not {"", ".", ".."} & set(name.split("/")) and "\\" not in name:
            version = next((str(info[own]) for own in _VERSION_KEYS if own in info), "")
            files[name] = StoreFile(f"{address.rstrip('/')}/{name}", info["size"], version=version)
    return files


@dataclass
class Store:
    """A model's folder in a store. Its weights stay there."""

    address: str
    files: dict[str, SourceFile]

    def __post_init__(self) -> None:
        self._listed = {name: (file.size, file.version) for name, file in self.files.items()}
        self.folder = local_room("stores", (self.address, self._listed))

    def download(self, files: Iterable[SourceFile]) -> None:
        """For the small files that other libraries want on disk."""
        wanted = set(files)
        for name, file in self.files.items():
            if file in wanted and file.is_remote:
                with file_errors(path := self.folder / name, "write"):
                    if not path.exists():
                        path.parent.mkdir(parents=True, exist_ok=True)
                        replace_file(path, file.read(0, file.size))
                file.location, file.is_remote = str(path), False

    def has_changed(self) -> bool:
        now = list_files(self.address, is_deep=any("/" in name for name in self.files))
        return any(name not in now or (now[name].size, now[name].version) != own for name, own in self._listed.items())
