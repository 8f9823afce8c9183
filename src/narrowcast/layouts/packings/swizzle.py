"""The forms that GPU kernels want scales in: the 128x4 swizzle, and DeepGEMM's packed exponents."""

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, Shape, ceil_div, round_up
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.layouts.packings.basic import Extent, Packing, as_words, padded


def swizzle(scales: Array) -> Array:
    """One-byte scales [R, C] in the tiles of cuBLAS and CUTLASS, zero-padded to multiples of 128 and 4."""
    if scales.ndim != 2 or scales.itemsize != 1:
        raise InvalidValueError(
            f"Cannot swizzle {scales.dtype} {list(scales.shape)}. Give a matrix of one-byte scales."
        )
    rows, cols = round_up(scales.shape[0], 128), round_up(scales.shape[1], 4)
    words = padded(scales, rows, cols).view(np.uint32).reshape(rows // 128, 4, 32, cols // 4)
    return np.ascontiguousarray(words.transpose(0, 3, 2, 1)).view(scales.dtype).reshape(rows, cols)


def unswizzle(stored: Array, rows: int, cols: int) -> Array:
    """The [rows, cols] scales that `swizzle` was given."""
    tall, wide = round_up(rows, 128), round_up(cols, 4)
    if stored.itemsize != 1 or stored.size != tall * wide:
        raise InvalidValueError(
            f"{stored.dtype} {list(stored.shape)} is no swizzle of [{rows}, {cols}] scales, which takes "
            f"{tall * wide} bytes. Check the rows and columns."
        )
    words = np.ascontiguousarray(stored).reshape(-1).view(np.uint32).reshape(tall // 128, wide // 4, 32, 4)
    return np.ascontiguousarray(words.transpose(0, 3, 2, 1)).view(stored.dtype).reshape(tall, wide)[:rows, :cols]


class Swizzled(Packing):
    """Tiles of 128 rows by 4 scales, left to right and then down. A tile is 32 lines of 16 bytes:

    line 0    | r0  s0 s1 s2 s3 | r32 s0..s3 | r64 s0..s3 | r96  s0..s3 |
    line 1    | r1  s0 s1 s2 s3 | r33 s0..s3 | r65 s0..s3 | r97  s0..s3 |
    line 31   | r31 s0 s1 s2 s3 | r63 s0..s3 | r95 s0..s3 | r127 s0..s3 |
    """

    row_step = 128

    def shape(self, extent: Extent) -> Shape:
        return round_up(extent.rows, 128), round_up(extent.cols, 4)

    def pack(self, part: Array, extent: Extent) -> Array:
        return swizzle(part)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return unswizzle(stored, extent.rows, extent.cols)


def pack_ue8m0(scales: Array, rows: int, *, block_rows: int = 128) -> Array:
    """Power-of-two block scales [..., R, C] as DeepGEMM's int32 [..., rows, ceil(C/4)]: four exponents to a word.

        word 0 of every row in a block: [ s3 s2 s1 s0 ]

    The result is row-major; DeepGEMM wants the same values with column-major strides.
    """
    wide = np.asarray(scales).astype(np.float32)
    if wide.ndim < 2 or wide.shape[-2] != ceil_div(rows, block_rows):
        raise InvalidValueError(f"Scales {list(wide.shape)} do not cover {rows} rows in blocks of {block_rows}.")
    bits = wide.view(np.uint32)
    if ((bits & 0x807FFFFF != 0) & (wide != np.float32(2.0**-127)) | ~np.isfinite(wide)).any():
        raise InvalidValueError("Only powers of two can be packed. Quantize again with scale_type='ue8m0'.")
    exponents = (bits >> 23).astype(np.uint8).repeat(block_rows, axis=-2)[..., :rows, :]
    return as_words(exponents.reshape(-1, wide.shape[-1])).reshape(*exponents.shape[:-1], -1)


def unpack_ue8m0(packed: Array, block_cols: int, *, block_rows: int = 128) -> Array:
    """The float32 scales [..., R, block_cols] that `pack_ue8m0` was given; `block_cols` counts blocks in a row."""
    if packed.ndim < 2 or packed.itemsize != 4 or packed.shape[-1] != ceil_div(block_cols, 4):
        raise InvalidValueError(f"{packed.dtype} {list(packed.shape)} does not hold {block_cols} exponents in a row.")
    exponents = np.ascontiguousarray(packed).view(np.uint8)[..., :block_cols]
    blocks = exponents[..., ::block_rows, :]
    if (blocks.repeat(block_rows, axis=-2)[..., : packed.shape[-2], :] != exponents).any():
        raise InvalidValueError(f"The packed scales differ within a block of {block_rows} rows. Check block_rows.")
    return SCALE_TYPES["ue8m0"].widen(blocks)
