"""What the headers of all kinds of weight file are checked for."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from narrowcast.containers.entry import Entry
from narrowcast.errors import FaultError
from narrowcast.formats.bits import round_up
from narrowcast.io.file import SourceFile

MAX_HEADER_BYTES = 100_000_000  # as in the official safetensors library
MAX_AXES = 16
AGAIN = "Download or copy it again."

# A file's first bytes, what they mean, and the way out.
Impostor = tuple[bytes, str, str]
_FAILED_DOWNLOADS: tuple[Impostor, ...] = (
    (b"version https://git-lfs", "This is a Git LFS pointer, not the weights.", "Run 'git lfs pull' in its folder."),
    (b"<", "This is an HTML page, not the weights.", "Download it again; a gated model needs 'hf auth login'."),
)


def refuse_impostors(file: SourceFile, start: bytes, code: str, others: Sequence[Impostor] = ()) -> None:
    for magic, cause, remedy in (*_FAILED_DOWNLOADS, *others):
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(magic):
            raise file.fault(code, cause, remedy)


def too_short(file: SourceFile) -> FaultError:
    return file.fault("truncated", f"The file is {'truncated' if file.size else 'empty'}.", AGAIN)


def damaged(file: SourceFile, error: Exception) -> FaultError:
    return file.fault("bad-header", f"The header is damaged: {error}.", AGAIN)


def unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has a duplicate entry for '{name}'")
    return found


def is_possible(shape: Sequence[int]) -> bool:
    return len(shape) <= MAX_AXES and math.prod(filter(None, shape)) < 2**59


def end_of_data(entries: Iterable[Entry], start: int, alignment: int = 1) -> int:
    """Where the last tensor ends. Each must begin where the one before it ends."""
    end = start
    for offset, size, name in sorted([(entry.offset, entry.nbytes, entry.name) for entry in entries]):
        if offset != round_up(end, alignment):
            fault = "overlaps" if offset < end else "is misaligned or leaves a gap after"
            raise ValueError(f"'{name}' {fault} the data before it")
        end = offset + size
    return end


def require_length(file: SourceFile, end: int, alignment: int = 1) -> None:
    if end > file.size:
        raise file.fault("truncated", f"The file is truncated: it has {file.size:,} of {end:,} bytes.", AGAIN)
    if round_up(end, alignment) < file.size:
        raise file.fault("bad-header", f"{file.size - end:,} bytes at its end belong to no tensor.", AGAIN)
