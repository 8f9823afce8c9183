"""INT4 as GPU kernels want it, shuffled so that each thread loads its own codes. These are only read.

Each is undone in one move: give the stored nibbles one axis for each digit of their place, and sort the axes.
"""

import numpy as np

from narrowcast.formats.bits import Array, Shape, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.packings.basic import Extent, Packing
from narrowcast.weights.weight import WHOLE


def _sorted_codes(stored: Array, axes: Shape, order: Shape, rows: int) -> Array:
    nibbles = unpack_bits(stored.reshape(-1).view(np.uint8), 4, 2 * stored.nbytes)
    return pack_bits(nibbles.reshape(axes).transpose(order).reshape(rows, -1), 4)


class MarlinCodes(Packing):
    """Words [in / 16, out * 2], in tiles of 16 columns by 64 rows. A tile is 32 threads of 4 words:

    thread 0, word 0   [ r8c9 r8c1 r0c9 r0c1 r8c8 r8c0 r0c8 r0c0 ]

    Each next word is 16 rows on. The next three threads are 2 columns on, and each next four are one row on.
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols // 16, round_up(extent.rows, 64) * 2

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[1] // 2, stored[0] * 16

    def unpack(self, stored: Array, extent: Extent) -> Array:
        # 16 columns, 64 rows, 1 row, 2 columns, 16 rows, 1 column, 8 rows, 8 columns
        axes = extent.cols // 16, extent.rows // 64, 8, 4, 4, 2, 2, 2
        return _sorted_codes(stored, axes, (1, 4, 6, 2, 0, 7, 3, 5), extent.rows)


class MarlinScales(Packing):
    """Scales as [groups, out], shuffled within each 64 rows, or each 32 if a row has only one.

    several   | r0 r8 r16 ... r56 | r1 r9 ... r57 | ...
    one       | r0 r1 r8 r9 r16 r17 r24 r25 | r2 r3 r10 r11 ... |
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, round_up(extent.rows, 64)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        runs = stored.reshape((-1, 4, 4, 2) if extent.cols == 1 else (-1, 8, 8, 1))
        return transposed(runs.swapaxes(1, 2).reshape(extent.cols, extent.rows))


class InterleavedRows(Packing):
    """llm-awq's 16-bit words [out / 4, in]. Four rows take turns, 64 columns at a time, and each 32 columns are:

    [ c24 c16 c8 c0 ] [ c25 c17 c9 c1 ] [ c26 c18 c10 c2 ] ... [ c31 c23 c15 c7 ]
    """

    row_step = 4

    def shape(self, extent: Extent) -> Shape:
        return extent.rows // 4, round_up(extent.cols, 64)

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[0] * 4, stored[1]

    def unpack(self, stored: Array, extent: Extent) -> Array:
        # 4 rows, 64 columns, 1 row, 32 columns, 1 column, 8 columns
        axes = extent.rows // 4, extent.cols // 64, 4, 2, 8, 4
        return _sorted_codes(stored, axes, (0, 2, 1, 3, 5, 4), extent.rows)


class TinygemmTiles(Packing):
    """PyTorch's words [out / 8, in / 128, 32 threads, 4] for CUDA, of a matrix padded to 8 rows and 1024 columns.

    thread 0, word 0   [ c25 c17 c9 c1 c24 c16 c8 c0 ]

    Each next word is 32 columns on. The next three threads are 2 columns on, and each next four are one row on.
    """

    row_step = 8

    def shape(self, extent: Extent) -> Shape:
        return round_up(extent.rows, 8) // 8, round_up(extent.cols, 1024) // 128, 32, 4

    def unpack(self, stored: Array, extent: Extent) -> Array:
        # 8 rows, 128 columns, 1 row, 2 columns, 32 columns, 1 column, 8 columns
        axes = *stored.shape[:2], 8, 4, 4, 2, 4
        codes = _sorted_codes(stored, axes, (0, 2, 1, 4, 6, 3, 5), 8 * len(stored))
        return np.ascontiguousarray(codes[: extent.rows, : extent.row_bytes])
