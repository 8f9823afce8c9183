"""GGUF's blocks, which keep each scale beside its codes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.containers.entry import Entry, TensorSpec
from narrowcast.containers.gguf import block_type
from narrowcast.errors import BadCodesError, CheckpointError
from narrowcast.formats.bits import Array, DType, Shape, ceil_div
from narrowcast.formats.format import Format
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packings.basic import VECTOR, Packing
from narrowcast.weights.weight import Weight

_DECODED_AT_ONCE = 1 << 17  # values; the gguf package makes several temporary copies


@dataclass(frozen=True)
class Blocks(Field):
    """Each block is `groups` scales, then their codes. Byte j of a 4-bit group holds codes j and j + half.

    Q8_0    | f16 scale  | c0 | c1 | ... | c31 |                                 34 bytes
    Q4_0    | f16 scale  | c16 c0 | c17 c1 | ... | c31 c15 |                     18 bytes
    MXFP4   | e8m0 scale | c16 c0 | c17 c1 | ... | c31 c15 |                     17 bytes
    NVFP4   | 4 e4m3 scales | c8 c0 | ... | c15 c7 | and so for 3 more groups    36 bytes
    """

    suffix: str = ".weight"
    part: str = "codes"
    dtypes: tuple[str, ...] = ("U8",)
    kind: str = ""  # GGUF's name for the block
    groups: int = 1

    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return rows, format.row_bytes(cols) + format.grid(rows, cols)[1] * format.scale_type.dtype.itemsize

    def spec(self, layer: str, format: Format, stack: Shape, matrix_shape: tuple[int, int]) -> TensorSpec:
        return super().spec(layer, format, stack, matrix_shape)._replace(block_type=self.kind)

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        format = tensor.format
        scales = np.ascontiguousarray(tensor.scales).view(np.uint8)
        if format.scale_type.dtype.itemsize == 1 and not format.scale_type.widen(scales).min() >= 0:
            raise CheckpointError(
                "It has a negative or NaN scale, which GGUF would read as another number. Download the model again."
            )
        codes = _to_halves(tensor.codes, format) if format.element.bits == 4 else np.ascontiguousarray(tensor.codes)
        record = self._record(format)
        blocks = np.empty(scales.size // record["scales"].itemsize, record)
        for name, part in (("scales", scales), ("codes", codes)):
            blocks[name] = part.reshape(-1).view(record[name])
        return blocks.view(np.uint8)

    def _record(self, format: Format) -> DType:
        """NumPy moves a whole field far faster than a few columns of bytes."""
        sizes = {"scales": format.scale_type.dtype.itemsize, "codes": format.row_bytes(format.block[1] or 0)}
        return np.dtype([(name, f"V{self.groups * size}") for name, size in sizes.items()])

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        blocks = np.ascontiguousarray(stored).reshape(-1).view(self._record(format))
        scales, codes = (blocks[name].copy().view(np.uint8) for name in ("scales", "codes"))
        parts = {"codes": (_from_halves(codes, format) if format.element.bits == 4 else codes).reshape(rows, -1)}
        if format.outer:  # NVFP4: scales have no sign, the NaN code is zero, and the tensor scale may be absent
            scales = np.where(scales == 0x7F, np.uint8(0), scales & np.uint8(0x7F))
            parts["outer_scale"] = np.ones((1, 1), np.float32)
        return parts | {"scales": scales.view(format.scale_type.dtype).reshape(rows, -1)}


@dataclass(frozen=True)
class MatrixScales(Field):
    """One float32 for each matrix, which llama.cpp takes only as a vector."""

    dtypes: tuple[str, ...] = ("F32",)
    packing: Packing = VECTOR

    def spec(self, layer: str, format: Format, stack: Shape, matrix_shape: tuple[int, int]) -> TensorSpec:
        return super().spec(layer, format, stack, matrix_shape)._replace(shape=stack or (1,))


def _halves(codes: Array, format: Format) -> tuple[Array, Array]:
    """Views of each group's first and second half, as one word each."""
    words = np.ascontiguousarray(codes).reshape(-1).view(f"u{(format.block[1] or 0) // 4}")
    return words[0::2], words[1::2]


def _to_halves(codes: Array, format: Format) -> Array:
    low, high = (half.copy().view(np.uint8).astype(np.uint16) for half in _halves(codes, format))
    high <<= 8
    low |= high
    return _middle_nibbles_swapped(low, high)


def _from_halves(codes: Array, format: Format) -> Array:
    pairs = codes.view(np.uint16)
    _middle_nibbles_swapped(pairs, np.empty_like(pairs))
    low, high = pairs.astype(np.uint8), (pairs >> 8).astype(np.uint8)
    for half, packed in zip(_halves(codes, format), (low, high), strict=True):
        half[:] = packed.view(half.dtype)
    return codes


def _middle_nibbles_swapped(words: Array, spare: Array) -> Array:
    """In place, since fresh memory costs more than these operations."""
    np.right_shift(words, 4, out=spare)
    spare ^= words
    spare &= 0x00F0
    spare *= 0x11
    words ^= spare
    return words


def decode(blocks: Array, name: str) -> Array:
    import gguf

    if name == "Q1_0":  # which the package only names: a float16 magnitude, then a bit for each sign
        blocks = blocks.reshape(-1, block_type(name).nbytes)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
        return np.asarray(signs * blocks[:, :2].copy().view(np.float16)).reshape(-1)
    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name])).reshape(-1)


def can_decode(name: str) -> bool:
    """This also has the package build its tables, before any thread needs them."""
    try:
        decode(np.zeros(block_type(name).nbytes, np.uint8), name)
    except (NotImplementedError, KeyError):
        return False
    return True


@dataclass(frozen=True, eq=False)
class Decoded(Weight):
    """Blocks that are no format of ours, or that do not follow the rows, as the gguf package decodes them."""

    entry: Entry

    @staticmethod
    def of(entry: Entry, shape: Shape) -> "Decoded":
        kind = str(entry.block_type).lower()
        return Decoded(entry.name, shape, entry, dtype="F32", decoded=True, stored_as=kind, stored_bytes=entry.nbytes)

    @property
    def entries(self) -> Sequence[Entry]:
        return (self.entry,)

    # A convolution is read as one matrix, not as thousands of tiny ones.
    @property
    def count(self) -> int:
        return super().count if len(self.shape) < 4 else 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return super().matrix_shape if len(self.shape) < 4 else (self.shape[0], self.size // self.shape[0])

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        block, (height, cols) = block_type(str(self.entry.block_type)), self.matrix_shape
        first, skip = divmod((index * height + rows.start) * cols, block.values)
        size = (rows.stop - rows.start) * cols
        count = ceil_div(skip + size, block.values)
        stored = self.entry.read_into(first * block.nbytes, scratch.array("blocks", (count, block.nbytes), np.uint8))
        out = scratch.array("block values", (count, block.values), np.float32)
        for start, stop in row_ranges(count, _DECODED_AT_ONCE // block.values):
            out[start:stop] = decode(stored[start:stop], block.name).reshape(-1, block.values)
        if not np.isfinite(out).all():
            raise BadCodesError("It decodes to NaN or infinity, so a scale is damaged.")
        return out.reshape(-1)[skip : skip + size].reshape(-1, cols)
