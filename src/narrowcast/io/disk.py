"""Writing a large file from many threads, at the speed of the disk."""

import ctypes
import os
import sys
import uuid
from pathlib import Path

_LEAST_ADVISED = 1 << 18
_BEHIND = 1 << 26


def create(path: Path, header: bytes, size: int) -> None:
    with open(path, "wb") as stream:
        if sys.platform == "linux":
            # Blocks claimed now need no claiming under the file's lock later. Failing is harmless, unlike
            # posix_fallocate, which then writes the whole file.
            ctypes.CDLL(None).fallocate(stream.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
        stream.write(header)
        stream.truncate(size)


def write_at(path: Path, offset: int, data: memoryview) -> None:
    with open(path, "r+b", buffering=0) as stream:
        stream.seek(offset)
        size = data.nbytes
        while data.nbytes:
            data = data[stream.write(data) :]
        if hasattr(os, "posix_fadvise") and size >= _LEAST_ADVISED:
            # This starts the write to disk now, so that the final flush has little left to wait for. It also frees
            # the cache behind, which is cheaper to fill again than fresh memory, and then evicts no source.
            start = max(0, offset - _BEHIND)
            os.posix_fadvise(stream.fileno(), start, offset + size - start, os.POSIX_FADV_DONTNEED)


def replace_file(path: Path, data: bytes) -> None:
    """A small file, which appears whole or not at all."""
    draft = path.with_name(f".narrowcast-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
