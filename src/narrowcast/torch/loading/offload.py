"""Packed weights that stay on disk. They are mapped, so the system reads them as needed and may drop them again."""

import os
import tempfile
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from narrowcast.errors import file_errors
from narrowcast.formats.bits import round_up
from narrowcast.torch.packed import Packed

_ALIGNMENT = 64


class Spill:
    """One nameless file, which goes when the last tensor in it does."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._offsets: dict[int, int] = {}
        self._mapped: torch.Tensor | None = None

    def __enter__(self) -> Self:
        with file_errors(self._folder, "write"):
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, packed: Packed) -> Packed:
        """Returns a receipt: the same matrix, with parts that have no memory."""
        receipt = packed.to("meta")
        with file_errors(self._folder, "write"):
            for name, part in packed.parts.items():
                self._offsets[id(receipt.parts[name])] = self._file.seek(round_up(self._file.tell(), _ALIGNMENT))
                self._file.write(part.cpu().contiguous().numpy().data)
            self._file.flush()
        return receipt

    def read(self, receipt: Packed) -> Packed:
        """To be called after the last `write`."""
        if self._mapped is None:
            self._mapped = torch.from_numpy(np.memmap(self._file, np.uint8, "r+"))
        parts = {
            name: self._mapped.narrow(0, self._offsets[id(part)], part.numel()).view(part.shape)
            for name, part in receipt.parts.items()
        }
        return replace(receipt, parts=parts)
