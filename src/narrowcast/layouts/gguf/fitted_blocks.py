"""The blocks of the K-quants, IQ4, Q4_1, Q5_0 and Q5_1, whose codes and small scales lie in planes of bits.

Bytes go left to right, with their counts below. `d` and `dmin` are float16. "4 by 32" is four bits of each code, where
a byte holds them for codes 32 apart, the first lowest.

    Q4_1     | d | -minimum | codes, 4 by 16 |                                          2 + 2 + 16
    Q5_0     | d | bit 4, 1 by 1 | bits 0-3, 4 by 16 |                                  2 + 4 + 16
    Q5_1     | d | -minimum | bit 4, 1 by 1 | bits 0-3, 4 by 16 |                       2 + 2 + 4 + 16
    IQ4_NL   | d | codes, 4 by 16 |                                                     2 + 16
    Q2_K     | m0 s0 | ... | m15 s15 | codes, 2 by 32 | d | dmin |                      16 + 64 + 2 + 2
    Q3_K     | bit 2, 1 by 32 | bits 0-1, 2 by 32 | scales + 32 | d |                   32 + 64 + 12 + 2
    Q4_K     | d | dmin | scales and minima | codes, 4 by 32 |                          2 + 2 + 12 + 128
    Q5_K     | d | dmin | scales and minima | bit 4, 1 by 32 | bits 0-3, 4 by 32 |      2 + 2 + 12 + 32 + 128
    Q6_K     | bits 0-3, 4 by 64 | bits 4-5, 2 by 32 | int8 scales | d |                128 + 64 + 16 + 2
    IQ4_XS   | d | scales + 32 | codes, 4 by 16 |                                       2 + 6 + 128

Q3_K's scales are bits 0-3, 4 by 8, then bits 4-5, 2 by 4. IQ4_XS's are bits 4-5, 2 by 1, then bits 0-3, 4 by 1.
Q4_K's and Q5_K's are three runs of four bytes, for i from 0 to 3 and j = i + 4:

    | sj[5:4] si | ... | mj[5:4] mi | ... | mj[3:0] sj[3:0] | ... |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.entry import TensorSpec
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.format import Format
from narrowcast.formats.parts import part_type
from narrowcast.kernels.planes import Plane, from_planes, to_planes
from narrowcast.layouts.fields import Field


class Bits(NamedTuple):
    """Some bits of a run of scales or minima, at one place in each of a run of bytes."""

    part: str
    items: slice
    lowest_bit: int
    width: int  # in bits
    offset: int  # of the first byte
    shift: int  # within a byte


class Record(NamedTuple):
    size: int
    floats: dict[str, int]  # the offset of each float16 part
    planes: tuple[Plane, ...]
    small: tuple[Bits, ...] = ()
    scale_bias: int = 0


def _by_stride(lowest_bit: int, count: int, stride: int, items: int, offset: int) -> Iterator[Bits]:
    """A plane of scales. Its stride is 1, or as long as the plane."""
    per_byte = 8 // count
    for place in range(per_byte):
        own = slice(place, items, per_byte) if stride == 1 else slice(place * stride, (place + 1) * stride)
        yield Bits("scales", own, lowest_bit, count, offset, place * count)


_FIRST, _SECOND, _ALL = slice(0, 4), slice(4, 8), slice(0, 16)
_SIX_BIT_PAIRS = (
    *(Bits(part, _FIRST, 0, 6, offset, 0) for part, offset in (("scales", 4), ("minima", 8))),
    *(Bits(part, _SECOND, 4, 2, offset, 6) for part, offset in (("scales", 4), ("minima", 8))),
    *(Bits(part, _SECOND, 0, 4, 12, shift) for part, shift in (("scales", 0), ("minima", 4))),
)
_BOTH_OUTER = {"outer_scale": 0, "outer_minimum": 2}

RECORDS = {
    "Q4_1": Record(20, {"scales": 0, "minima": 2}, (Plane(4, 0, 4, 16),)),
    "Q5_0": Record(22, {"scales": 0}, (Plane(2, 4, 1, 1), Plane(6, 0, 4, 16))),
    "Q5_1": Record(24, {"scales": 0, "minima": 2}, (Plane(4, 4, 1, 1), Plane(8, 0, 4, 16))),
    "Q2_K": Record(
        84,
        {"outer_scale": 80, "outer_minimum": 82},
        (Plane(16, 0, 2, 32),),
        (Bits("scales", _ALL, 0, 4, 0, 0), Bits("minima", _ALL, 0, 4, 0, 4)),
    ),
    "Q3_K": Record(
        110,
        {"outer_scale": 108},
        (Plane(0, 2, 1, 32), Plane(32, 0, 2, 32)),
        (*_by_stride(0, 4, 8, 16, 96), *_by_stride(4, 2, 4, 16, 104)),
        scale_bias=32,
    ),
    "Q4_K": Record(144, _BOTH_OUTER, (Plane(16, 0, 4, 32),), _SIX_BIT_PAIRS),
    "Q5_K": Record(176, _BOTH_OUTER, (Plane(16, 4, 1, 32), Plane(48, 0, 4, 32)), _SIX_BIT_PAIRS),
    "Q6_K": Record(
        210, {"outer_scale": 208}, (Plane(0, 0, 4, 64), Plane(128, 4, 2, 32)), (Bits("scales", _ALL, 0, 8, 192, 0),)
    ),
    "IQ4_NL": Record(18, {"scales": 0}, (Plane(2, 0, 4, 16),)),
    "IQ4_XS": Record(
        136,
        {"outer_scale": 0},
        (Plane(8, 0, 4, 16),),
        (*_by_stride(4, 2, 1, 8, 2), *_by_stride(0, 4, 1, 8, 4)),
        scale_bias=32,
    ),
}


@dataclass(frozen=True)
class FittedBlocks(Field):
    suffix: str = ".weight"
    part: str = "codes"
    dtypes: tuple[str, ...] = ("U8",)
    kind: str = ""  # a key of RECORDS

    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return rows, cols // _values(format) * RECORDS[self.kind].size

    def spec(self, layer: str, format: Format, stack: Shape, matrix_shape: tuple[int, int]) -> TensorSpec:
        return super().spec(layer, format, stack, matrix_shape)._replace(block_type=self.kind)

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        record, format = RECORDS[self.kind], tensor.format
        stream = np.ascontiguousarray(tensor.codes).reshape(-1, format.row_bytes(_values(format)))
        blocks = np.zeros((len(stream), record.size), np.uint8)
        for part, offset in record.floats.items():
            floats = tensor.parts[part].astype(np.float16).reshape(-1).view(np.uint16)
            blocks.view(np.uint16)[:, offset // 2] = floats ^ _SIGN_FLIPS.get(part, 0)
        if record.small:
            # Turned, so that NumPy's inner loops run over the blocks and not over a few bytes.
            first, last = _span(record)
            joined, small = np.zeros((last - first, len(blocks)), np.uint8), {}
            for part in {bits.part for bits in record.small}:
                own = np.ascontiguousarray(tensor.parts[part].reshape(len(blocks), -1).T).view(np.uint8)
                small[part] = own + np.uint8(record.scale_bias)
            for bits in record.small:
                piece = (small[bits.part][bits.items] >> bits.lowest_bit & (1 << bits.width) - 1) << bits.shift
                joined[bits.offset - first :][: len(piece)] |= piece
            blocks[:, first:last] = joined.T
        to_planes(stream, format.element.bits, record.planes, blocks)
        return blocks

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        record = RECORDS[self.kind]
        blocks = np.ascontiguousarray(stored).reshape(-1, record.size)
        parts = {"codes": np.empty((len(blocks), format.row_bytes(_values(format))), np.uint8)}
        from_planes(blocks, format.element.bits, record.planes, parts["codes"])
        for part, offset in record.floats.items():
            floats = blocks.view(np.uint16)[:, offset // 2] ^ _SIGN_FLIPS.get(part, 0)
            parts[part] = floats.view(np.float16).astype(part_type(format, part), copy=False)
        if record.small:
            first, last = _span(record)
            joined, count = np.ascontiguousarray(blocks[:, first:last].T), _values(format) // (format.block[1] or 1)
            small = {bits.part: np.zeros((count, len(blocks)), np.uint8) for bits in record.small}
            for bits in record.small:
                own = small[bits.part][bits.items]
                own |= (
                    joined[bits.offset - first :][: len(own)] >> bits.shift & (1 << bits.width) - 1
                ) << bits.lowest_bit
            for part, own in small.items():
                parts[part] = np.ascontiguousarray((own - np.uint8(record.scale_bias)).T).view(part_type(format, part))
        return {part: values.reshape(rows, -1) for part, values in parts.items()}


_SIGN_FLIPS = {"minima": 0x8000}  # a float16 minimum is stored as what is added


def _values(format: Format) -> int:
    return format.super_block or format.block[1] or 1


def _span(record: Record) -> tuple[int, int]:
    """The bytes that hold the small scales."""
    ends = [bits.offset + len(range(16)[bits.items]) for bits in record.small]
    return min(bits.offset for bits in record.small), max(ends)
