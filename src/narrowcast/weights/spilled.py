"""Quantized layers that wait in a scratch folder until the checkpoint is written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.errors import file_errors
from narrowcast.formats.bits import DType, Shape
from narrowcast.formats.format import Scheme
from narrowcast.weights.weight import Weight


@dataclass(frozen=True, eq=False)
class Spilled(Weight):
    path: Path
    places: dict[str, tuple[DType, Shape, int]]  # each part's type, shape and offset
    divisors: frozenset[str]

    @staticmethod
    def of(name: str, tensor: QuantizedTensor, scheme: Scheme, path: Path, stored_bytes: int) -> "Spilled":
        places = {}
        with file_errors(path, "write"), open(path, "wb") as stream:
            for part, values in tensor.parts.items():
                places[part] = values.dtype, values.shape, stream.tell()
                stream.write(np.ascontiguousarray(values).view(np.uint8).data)
                stream.write(bytes(-stream.tell() % 64))
        traits: dict[str, Any] = {"scheme": scheme, "parts": frozenset(places), "stored_bytes": stored_bytes}
        return Spilled(
            name, tensor.shape, path, places, tensor.divisors, row_step=scheme.format.block[0] or 1, **traits
        )

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        assert self.scheme is not None
        with file_errors(self.path, "read"):
            data = np.asarray(np.memmap(self.path, np.uint8, "r"))
        parts: dict[str, Any] = {
            part: np.ndarray(shape, dtype, data, offset) for part, (dtype, shape, offset) in self.places.items()
        }
        return QuantizedTensor(self.scheme.format, self.shape, divisors=self.divisors, **parts).rows(rows)
