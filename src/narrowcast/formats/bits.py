"""Array types, and the bit stream that holds codes narrower than a byte."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

DENSE_TYPES: dict[str, DType] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def transposed(matrix: Array, out: Array | None = None) -> Array:
    """A contiguous copy, made in strips that keep both sides in cache."""
    out = np.empty(matrix.shape[::-1], matrix.dtype) if out is None else out
    strip = 64 // matrix.itemsize
    for start in range(0, len(matrix), strip):
        out[:, start : start + strip] = matrix[start : start + strip].T
    return out


def pack_bits(codes: Array, bits: int) -> Array:
    """Pack the last axis into a little-endian bit stream, first code lowest, zero-filled to a whole byte."""
    codes = codes.astype(np.uint8, copy=False)
    if bits == 8:
        return codes
    if bits == 4:
        packed = codes[..., 0::2].copy()
        packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
        return packed
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def unpack_bits(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes along the last axis, one per byte."""
    if bits == 8:
        return packed[..., :count]
    if bits == 4:
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)[..., :count]
    stream = np.unpackbits(packed, axis=-1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(*packed.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
