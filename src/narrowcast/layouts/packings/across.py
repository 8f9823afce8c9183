"""Packings that run across a weight's rows, so that no slab of rows is one run of bytes."""

from dataclasses import dataclass

import numpy as np

from narrowcast.formats.bits import Array, Shape, pack_bits, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.packings.basic import Extent, Packing
from narrowcast.weights.weight import WHOLE


@dataclass(frozen=True)
class Turned(Packing):
    """The transpose of what another packing stores. With codes of 4 bits:

    | r0 c1 c0 | r1 c1 c0 | ...
    | r0 c3 c2 | r1 c3 c2 | ...
    """

    upright: Packing
    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return self.upright.shape(extent)[::-1]

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return self.upright.matrix_shape(stored[::-1], element)

    def pack(self, part: Array, extent: Extent) -> Array:
        return self.upright.pack(part, extent).T

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return self.upright.unpack(transposed(stored), extent)


class RowPairs(Packing):
    """4-bit integers in two's complement, [out / 2, in]: a byte holds one column of two rows.

    | r1 r0 of c0 | r1 r0 of c1 | ...
    | r3 r2 of c0 | r3 r2 of c1 | ...
    """

    row_step = 2

    def shape(self, extent: Extent) -> Shape:
        return extent.rows // 2, extent.cols

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return 2 * stored[0], stored[1]

    def pack(self, part: Array, extent: Extent) -> Array:
        nibbles = unpack_bits(part, 4, extent.cols) ^ np.uint8(8)
        return nibbles[0::2] | nibbles[1::2] << 4

    def unpack(self, stored: Array, extent: Extent) -> Array:
        nibbles = np.stack([stored & 15, stored >> 4], axis=1).reshape(extent.rows, extent.cols)
        return pack_bits(nibbles ^ np.uint8(8), 4)
