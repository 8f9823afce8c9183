"""Quantized layers that wait in a scratch folder until the checkpoint is written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.errors import file_errors
from narrowcast.formats.bits import DType, Shape
from narrowcast.weights.weight import Weight


@dataclass(frozen=True, eq=False)
class Spilled(Weight):
    path: Path
    places: dict[str, tuple[DType, Shape, int]]  # each part's type, shape and offset
    divisors: frozenset[str]

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        assert self.scheme is not None
        with file_errors(self.path, "read"):
            data = np.asarray(np.memmap(self.path, np.uint8, "r"))
        parts: dict[str, Any] = {
            part: np.ndarray(shape, dtype, data, offset) for part, (dtype, shape, offset) in self.places.items()
        }
        return QuantizedTensor(self.scheme.format, self.shape, divisors=self.divisors, **parts).rows(rows)
