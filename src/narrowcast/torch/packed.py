"""A quantized matrix held in torch tensors, on any device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import CheckpointError
from narrowcast.formats.bits import ceil_div
from narrowcast.formats.format import Format
from narrowcast.formats.parts import BLOCK_PARTS, PARTS, part_block, part_type
from narrowcast.torch.arrays import as_bytes, to_numpy


@dataclass(frozen=True)
class Packed:
    """The arrays of a `QuantizedTensor`, each as bytes: no cast of a module's floats can touch those."""

    format: Format
    shape: tuple[int, int]
    parts: Mapping[str, torch.Tensor]
    divisors: frozenset[str] = frozenset()

    @staticmethod
    def of(matrix: QuantizedTensor) -> "Packed":
        require_finite(matrix)
        parts = {
            name: as_bytes(part if name in BLOCK_PARTS else part.astype(PARTS[name].dtype, copy=False))
            for name, part in matrix.parts.items()
        }
        return Packed(matrix.format, matrix.matrix_shape, parts, matrix.divisors)

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    def numpy(self) -> QuantizedTensor:
        parts: dict[str, Any] = {
            name: to_numpy(part).view(part_type(self.format, name)) for name, part in self.parts.items()
        }
        return QuantizedTensor(self.format, self.shape, divisors=self.divisors, **parts)

    def floats(self, part: str) -> torch.Tensor:
        return self.parts[part].view(torch.float32)

    def to(self, device: torch.device | str | int) -> "Packed":
        return replace(self, parts={name: part.to(device) for name, part in self.parts.items()})

    def without(self, part: str) -> "Packed":
        return replace(self, parts={name: value for name, value in self.parts.items() if name != part})

    def rows(self, start: int, stop: int) -> "Packed":
        """Consecutive rows, the first of which starts a block."""
        heights = {name: part_block(self.format, name)[0] for name in self.parts}
        parts = {
            name: part if (height := heights[name]) is None else part[start // height : ceil_div(stop, height)]
            for name, part in self.parts.items()
        }
        return replace(self, shape=(stop - start, self.shape[1]), parts=parts)


def require_finite(matrix: QuantizedTensor) -> None:
    """The kernels would turn some NaN codes and scales into plain numbers."""
    element, damaged = matrix.format.element, []
    if element.bits == 8 and not element.integer:
        codes = matrix.codes.view(np.uint8)
        too_large = max(codes.view(np.int8).max(), codes.max() & 0x7F) > element.highest_code
        if too_large or (element.nan_code >= 0 and (codes == element.nan_code).any()):
            damaged.append("codes")
    if not np.isfinite(matrix.steps()).all():
        damaged.append("scales")
    if (offsets := matrix.offsets()) is not None and not np.isfinite(offsets).all():
        damaged.append("minima")
    if matrix.smoothing is not None and not np.isfinite(matrix.smoothing).all():
        damaged.append("smoothing factors")
    if damaged:
        raise CheckpointError(
            f"Its {' and '.join(damaged)} hold NaN or infinity, so it is damaged. "
            "Download the model again, or quantize it again from its source."
        )
