"""Activations that wait on disk, and are read a few rows at a time."""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import torch

from narrowcast.errors import file_errors

_CHUNK_ROWS = 2048


class Spool:
    """A matrix that grows by rows, in a file without a name. It is sliced as a tensor is."""

    def __init__(self, folder: Path) -> None:
        with file_errors(folder, "write"):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.folder, self._count, self._empty = folder, 0, torch.empty(0, 0)

    def append(self, rows: torch.Tensor) -> slice:
        """Returns where they are."""
        with file_errors(self.folder, "write"), open(self._file.fileno(), "ab", closefd=False) as stream:
            stream.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)
        self._count, self._empty = self._count + len(rows), rows.new_empty(0, rows.shape[1])
        return slice(self._count - len(rows), self._count)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(self._count)
        out = torch.empty(stop - start, self._empty.shape[1], dtype=self._empty.dtype)
        with file_errors(self.folder, "read"), open(self._file.fileno(), "rb", closefd=False) as stream:
            stream.seek(start * out.shape[1] * out.itemsize)
            stream.readinto(out.view(torch.uint8).numpy().data)
        return out.to(self._empty.device)


Rows: TypeAlias = torch.Tensor | Spool


def spans(start: int, stop: int) -> Iterator[slice]:
    return (slice(first, min(first + _CHUNK_ROWS, stop)) for first in range(start, stop, _CHUNK_ROWS))


def chunks(rows: Rows) -> Iterator[torch.Tensor]:
    return (rows[span] for span in spans(0, len(rows)))
