"""Array types, and the bit stream that holds codes narrower than a byte."""

import math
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


def aligned_empty(shape: Shape, dtype: npt.DTypeLike) -> Array:
    """It starts on a cache line, as a vector of the kernels then does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    padded = np.empty(size + 64, np.uint8)
    return padded[-padded.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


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
