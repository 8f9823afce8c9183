"""The tensors of GPTQ and AWQ: unsigned codes in 32-bit words, with the input axis first."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array, Shape, ceil_div, pack_bits, transposed, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.formats.format import CHANNEL, Format, Scheme
from narrowcast.formats.registry import format_of
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packings.basic import VECTOR, Extent, Packing, as_words, flip_signedness, signed, unsigned
from narrowcast.layouts.row import LayoutRow
from narrowcast.weights.weight import WHOLE

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the row that each nibble of a word holds, lowest first
_STRAIGHT = ()
FIRST_ZERO_POINTS = "zero points are stored less one, as in GPTQ's first version"


def _words_across(values: Array, bits: int, order: tuple[int, ...]) -> Array:
    """Unsigned [out, n] as words [n, out * bits / 32]."""
    across = transposed(values)
    if order:
        across = across.reshape(len(across), -1, len(order))[:, :, order].reshape(across.shape)
    return as_words(pack_bits(np.ascontiguousarray(across), bits))


def _from_words_across(words: Array, bits: int, order: tuple[int, ...], count: int) -> Array:
    across = unpack_bits(words.view(np.uint8), bits, count)
    if order:
        across = across.reshape(len(across), -1, len(order))[:, :, np.argsort(order)].reshape(across.shape)
    return transposed(across)


class _Transposed(Packing):
    """Scales as [groups, out].

    group 0   | r0 | r1 | r2 | ...
    group 1   | r0 | r1 | r2 | ...
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, extent.rows

    def pack(self, part: Array, extent: Extent) -> Array:
        return part.T

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return transposed(stored)


class _GptqCodes(Packing):
    """Words [in * bits / 32, out]: each holds neighbouring columns of one row. At 4 bits:

                       r0                             r1
        word row 0   [ c7 c6 c5 c4 c3 c2 c1 c0 ]    [ c7 ... c0 ]
        word row 1   [ c15 ... c8 ]                 [ c15 ... c8 ]

    At 3 bits the stream runs on from one word into the one below it.
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return ceil_div(extent.row_bytes, 4), extent.rows

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[1], stored[0] * 32 // element.bits

    def pack(self, part: Array, extent: Extent) -> Array:
        return transposed(as_words(flip_signedness(part, extent.element)))

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return flip_signedness(transposed(stored).view(np.uint8)[:, : extent.row_bytes], extent.element)


class _AwqCodes(Packing):
    """Words [in, out / 8]: each holds eight rows of one column, the even ones in its lower half.

    c0   [ r7 r5 r3 r1 r6 r4 r2 r0 ]    [ r15 r13 r11 r9 r14 r12 r10 r8 ]
    c1   [ r7 r5 r3 r1 r6 r4 r2 r0 ]    ...
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, extent.rows // 8

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[1] * 8, stored[0]

    def pack(self, part: Array, extent: Extent) -> Array:
        return _words_across(unpack_bits(part, 4, extent.cols), 4, _AWQ_ORDER)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return pack_bits(_from_words_across(stored, 4, _AWQ_ORDER, extent.rows), 4)


@dataclass(frozen=True)
class _ZeroPoints(Packing):
    """Words [groups, out * bits / 32] of unsigned zero points, less `lowered_by`. At 4 bits:

    GPTQ   [ r7 r6 r5 r4 r3 r2 r1 r0 ]
    AWQ    [ r7 r5 r3 r1 r6 r4 r2 r0 ]
    """

    lowered_by: int
    order: tuple[int, ...]
    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, ceil_div(extent.rows * extent.element.bits, 32)

    def pack(self, part: Array, extent: Extent) -> Array:
        return _words_across(
            unsigned(part, extent.element) - np.uint8(self.lowered_by), extent.element.bits, self.order
        )

    def unpack(self, stored: Array, extent: Extent) -> Array:
        values = _from_words_across(stored, extent.element.bits, self.order, extent.rows) + np.uint8(self.lowered_by)
        return signed(values & np.uint8((1 << extent.element.bits) - 1), extent.element)


@dataclass(frozen=True)
class _Zeros(Field):
    """Stored even where a weight is symmetric."""

    def wanted(self, scheme: Scheme) -> bool:
        return True

    def neutral(self, format: Format, rows: int, cols: int) -> Array | None:
        return None if format.zero_point else np.zeros(format.grid(rows, cols), np.int8)

    def holds_values(self, part: Array, format: Format) -> bool:
        assert isinstance(self.packing, _ZeroPoints)
        return bool(part.min() - self.packing.lowered_by >= format.element.lowest)


@dataclass(frozen=True)
class _GroupIndex(Field):
    def neutral(self, format: Format, rows: int, cols: int) -> Array:
        return np.arange(cols, dtype=np.int32)[None] // (format.block[1] or cols)


def _zeros(lowered_by: int, order: tuple[int, ...] = _STRAIGHT) -> Field:
    return _Zeros(".qzeros", "zero_points", ("I32",), _ZeroPoints(lowered_by, order))


_SCALES = Field(".scales", "scales", ("F16", "BF16", "F32"), _Transposed())
_GPTQ_CODES = Field(".qweight", "codes", ("I32",), _GptqCodes())


def gptq_rows(tag: str, lowered_by: int, group_index: bool, **options: Any) -> tuple[LayoutRow, ...]:
    """GPTQ's packing at each width. Its first version stores zero points less one."""
    index = _GroupIndex(
        ".g_idx", "group_index", ("I32",), VECTOR, optional=True, always=group_index, written=group_index
    )
    fields = (_GPTQ_CODES, _SCALES, _zeros(lowered_by), index)
    options |= {"tag": tag, "multiple": (32, 32), "partial_blocks": True}
    return tuple(
        LayoutRow(f"int{bits}", ("group", "channel"), ("float16",), fields, **options) for bits in (4, 8, 2, 3)
    )


def awq_row(tag: str, **options: Any) -> LayoutRow:
    fields = (Field(".qweight", "codes", ("I32",), _AwqCodes()), _SCALES, _zeros(0, _AWQ_ORDER))
    return LayoutRow("int4", ("group", "channel"), ("float16",), fields, tag=tag, multiple=(8, 8), **options)


def integer_scheme(bits: int, group_size: int, symmetric: bool, subject: str) -> Scheme:
    if bits not in (2, 3, 4, 8) or not (group_size == -1 or 0 < group_size < 2**31):
        raise unsupported(subject, f"{bits}-bit codes in groups of {group_size}")
    return Scheme(
        format_of(f"int{bits}", CHANNEL if group_size == -1 else (1, group_size), "float16", None, not symmetric)
    )


def integer_config(format: Format) -> dict[str, Any]:
    return {"bits": format.element.bits, "group_size": format.block[1] or -1}
