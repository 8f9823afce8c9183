"""GGUF's blocks, which keep each scale beside its codes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.containers.entry import Entry, TensorSpec
from narrowcast.containers.gguf import block_type
from narrowcast.errors import BadCodesError, CheckpointError
from narrowcast.formats.bits import Array, Shape, ceil_div
from narrowcast.formats.elements import ScaleType
from narrowcast.formats.format import Format
from narrowcast.kernels.shuffles import deinterleaved, interleaved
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
        if format.scale_type.dtype.itemsize == 1 and _has_odd_scale(scales, format.scale_type):
            raise CheckpointError(
                "It has a negative or NaN scale, which GGUF would read as another number. Download the model again."
            )
        scale_bytes, code_bytes, group_bytes = self._sizes(format)
        return interleaved(scales.reshape(-1, scale_bytes), tensor.codes.reshape(-1, code_bytes), group_bytes)

    def _sizes(self, format: Format) -> tuple[int, int, int]:
        """The bytes of a block's scales, of its codes, and of a group whose halves share bytes."""
        group = format.row_bytes(format.block[1] or 0)
        return self.groups * format.scale_type.dtype.itemsize, self.groups * group, group * (format.element.bits == 4)

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        scale_bytes, code_bytes, group_bytes = self._sizes(format)
        scales, codes = deinterleaved(stored.reshape(-1, scale_bytes + code_bytes), scale_bytes, group_bytes)
        parts = {"codes": codes.reshape(rows, -1)}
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


def _has_odd_scale(scales: Array, kind: ScaleType) -> bool:
    """NaN and all that is negative have the highest codes, so the highest byte is enough to clear them."""
    return not kind.widen(scales.max(keepdims=True)).min() > 0 and not kind.widen(scales).min() >= 0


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
