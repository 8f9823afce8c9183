"""Quantized weights in another format, which `plan.lossless.widening` has found to hold the same values."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.codec.quantize import empty_tensor, quantize_into
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.formats.format import Format
from narrowcast.weights.weight import View, dense_values


@dataclass(frozen=True, eq=False)
class SameValues(View):
    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        slab = self.base.read(index, rows, scratch)
        assert isinstance(slab, QuantizedTensor) and self.scheme is not None
        with np.errstate(all="ignore"):
            return self.widen(slab, self.scheme.format, scratch)

    @abstractmethod
    def widen(self, slab: QuantizedTensor, format: Format, scratch: Scratch) -> QuantizedTensor: ...


@dataclass(frozen=True, eq=False)
class UnderTensorScale(SameValues):
    """The same codes, in blocks that may be narrower."""

    outer: float  # a power of two

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield self.outer

    def widen(self, slab: QuantizedTensor, format: Format, scratch: Scratch) -> QuantizedTensor:
        kind, (rows, cols) = format.scale_type, slab.matrix_shape
        # Only the scale of a block of zeros can be out of range.
        steps = (slab.steps() / np.float32(self.outer)).clip(
            kind.smallest * slab.format.scale_type.powers_of_two, kind.largest
        )
        repeats = slab.format.block_shape(rows, cols)[1] // format.block_shape(rows, cols)[1]
        scales = steps.astype(kind.dtype).repeat(repeats, axis=1)[:, : format.grid(rows, cols)[1]]
        return replace(slab, format=format, scales=scales, outer_scale=np.full((1, 1), self.outer, np.float32))


@dataclass(frozen=True, eq=False)
class WiderCodes(SameValues):
    """New codes under scales that are powers of two, so that each takes up the difference between two old scales."""

    def widen(self, slab: QuantizedTensor, format: Format, scratch: Scratch) -> QuantizedTensor:
        out = empty_tensor(format, slab.shape)
        quantize_into(dense_values(slab, 0, scratch), Encoding.of(format, "max"), out, 1)
        return out


@dataclass(frozen=True, eq=False)
class WithMinima(SameValues):
    """Integers as unsigned codes, with their zero point times their scale as each block's minimum."""

    def widen(self, slab: QuantizedTensor, format: Format, scratch: Scratch) -> QuantizedTensor:
        element, (rows, cols) = slab.format.element, slab.matrix_shape
        offsets = np.float32(-element.lowest) + (0 if slab.zero_points is None else slab.zero_points)
        repeats = slab.format.block_shape(rows, cols)[1] // format.block_shape(rows, cols)[1]
        scales, minima = (
            part.astype(format.scale_type.dtype).repeat(repeats, axis=1)
            for part in (slab.steps(), slab.steps() * offsets)
        )
        codes = slab.codes ^ np.uint8(0x80) if element.bits == 8 else slab.codes
        return QuantizedTensor(format, slab.shape, codes, scales, minima=minima)
