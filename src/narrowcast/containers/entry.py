"""A tensor's place in a file, and what a kind of weight file must be able to do."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from narrowcast.formats.bits import Array, DType, Shape
from narrowcast.io.file import SourceFile

DTYPES: dict[str, DType] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
    }.items()
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DENSE_DTYPES = ("F32", "BF16", "F16")


class SubByte(NamedTuple):
    """What a safetensors header says of a tensor with several values in a byte. We hold it as bytes."""

    dtype: str
    shape: Shape


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    block_type: str | None = None  # in GGUF: the type of the blocks that these bytes are
    sub_byte: SubByte | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Entry(NamedTuple):
    """A tensor's place in a file."""

    name: str
    dtype: str
    shape: Shape
    file: SourceFile
    offset: int
    block_type: str | None = None
    sub_byte: SubByte | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read_into(self, start: int, out: Array) -> Array:
        """Fill a contiguous array from `start` bytes into the tensor."""
        self.file.read_into(self.offset + start, out.reshape(-1).view(np.uint8).data)
        return out

    def read(self) -> Array:
        return self.read_into(0, np.empty(self.shape, DTYPES[self.dtype]))


class Container(NamedTuple):
    """A kind of weight file."""

    suffix: str
    # The tensors and the metadata, after checking every byte range.
    read_header: Callable[[SourceFile], tuple[list[Entry], dict[str, Any]]]
    # A file's first bytes, each tensor's offset in it, and its size.
    build_header: Callable[[Sequence[TensorSpec], Mapping[str, Any]], tuple[bytes, dict[str, int], int]]
