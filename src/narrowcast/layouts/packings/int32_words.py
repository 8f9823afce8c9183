"""The tensors of GPTQ and AWQ: unsigned codes in 32-bit words, with the input axis first."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from narrowcast.formats.bits import Array, Shape, ceil_div, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.formats.format import CHANNEL, Format, Scheme
from narrowcast.formats.registry import format_of
from narrowcast.kernels.shuffles import transposed, transposed_nibbles
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packings.basic import VECTOR, Extent, Packing, as_words, flip_signedness, signed, unsigned
from narrowcast.layouts.packings.bit_planes import joined_planes
from narrowcast.layouts.packings.integer_runs import EVENS_FIRST
from narrowcast.layouts.row import LayoutRow
from narrowcast.weights.weight import WHOLE

_STRAIGHT = ()
FIRST_ZERO_POINTS = "zero points are stored less one, as in GPTQ's first version"


class Words(NamedTuple):
    """GPTQModel's departures from the packing, which are only read."""

    bits: int = 32
    planar: bool = False
    borrows: bool = False  # a whole word of zero points was lowered at once, so a 0 took one from the next

    def needed_for(self, items: int, element: Element) -> int:
        return ceil_div((round_up(items, 32) if self.planar else items) * element.bits, self.bits)

    def stream(self, words: Array, element: Element) -> Array:
        return joined_planes(words.view(np.uint8), element.bits) if self.planar else words.view(np.uint8)


_USUAL_WORDS = Words()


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
        return transposed(part)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return transposed(stored)


TRANSPOSED = _Transposed()


@dataclass(frozen=True)
class _GptqCodes(Packing):
    """Words [in * bits / 32, out]: each holds neighbouring columns of one row. At 4 bits:

                       r0                             r1
        word row 0   [ c7 c6 c5 c4 c3 c2 c1 c0 ]    [ c7 ... c0 ]
        word row 1   [ c15 ... c8 ]                 [ c15 ... c8 ]

    At 3 bits the stream runs on from one word into the one below it.
    """

    words: Words
    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return self.words.needed_for(extent.cols, extent.element), extent.rows

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[1], stored[0] * self.words.bits // element.bits

    def pack(self, part: Array, extent: Extent) -> Array:
        return transposed(as_words(flip_signedness(part, extent.element)))

    def unpack(self, stored: Array, extent: Extent) -> Array:
        stream = self.words.stream(transposed(stored), extent.element)
        return flip_signedness(stream[:, : extent.row_bytes], extent.element)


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
        return transposed_nibbles(part, new_order=EVENS_FIRST).view(np.int32)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        if spare := -len(stored) % 8:
            stored = np.pad(stored, ((0, spare), (0, 0)))
        return np.ascontiguousarray(transposed_nibbles(stored, order=EVENS_FIRST)[:, : ceil_div(extent.cols, 2)])


@dataclass(frozen=True)
class _ZeroPoints(Packing):
    """Words [groups, out * bits / 32] of unsigned zero points, less `lowered_by`. At 4 bits:

    GPTQ   [ r7 r6 r5 r4 r3 r2 r1 r0 ]
    AWQ    [ r7 r5 r3 r1 r6 r4 r2 r0 ]
    """

    lowered_by: int
    order: tuple[int, ...]
    words: Words
    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, self.words.needed_for(extent.rows, extent.element)

    def pack(self, part: Array, extent: Extent) -> Array:
        return _words_across(
            unsigned(part, extent.element) - np.uint8(self.lowered_by), extent.element.bits, self.order
        )

    def unpack(self, stored: Array, extent: Extent) -> Array:
        element, lowered_by, highest = extent.element, self.lowered_by, (1 << extent.element.bits) - 1
        if self.words.borrows:
            a_one_in_each_place = ((1 << self.words.bits) - 1) // highest
            stored, lowered_by = stored + stored.dtype.type(a_one_in_each_place), 0
        values = _from_words_across(self.words.stream(stored, element), element.bits, self.order, extent.rows)
        return signed((values + np.uint8(lowered_by)) & np.uint8(highest), element)


@dataclass(frozen=True)
class AlwaysZeros(Field):
    """Zero points that are stored even where a weight is symmetric."""

    def wanted(self, scheme: Scheme) -> bool:
        return True

    def neutral(self, format: Format, rows: int, cols: int) -> Array | None:
        return None if format.zero_point else np.zeros(format.grid(rows, cols), np.int8)


@dataclass(frozen=True)
class GptqZeros(AlwaysZeros):
    @property
    def _lowered_by(self) -> int:
        assert isinstance(self.packing, _ZeroPoints)
        return self.packing.lowered_by

    @property
    def other_version(self) -> int:
        """By how much we misread those that were stored in the other version."""
        return 1 if self._lowered_by else -1

    def is_overruled(self, part: Array, format: Format) -> bool:
        """vLLM takes symmetric 4 and 8 bits, and never looks at their zero points. So it survives a wrong label."""
        return not format.zero_point and format.element.bits in (4, 8) and bool((part == self.other_version).all())

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        parts = super().load(stored, format, rows, cols)
        return {} if parts and self.is_overruled(parts[self.part], format) else parts

    def holds_values(self, part: Array, format: Format) -> bool:
        return bool(part.min() - self._lowered_by >= format.element.lowest)


@dataclass(frozen=True)
class _GroupIndex(Field):
    def neutral(self, format: Format, rows: int, cols: int) -> Array:
        return np.arange(cols, dtype=np.int32)[None] // (format.block[1] or cols)


SCALE_DTYPES = ("F16", "BF16", "F32")
_SCALES = Field(".scales", "scales", SCALE_DTYPES, TRANSPOSED)
WIDTHS = (4, 8, 2, 3)
PLANAR_WIDTHS = (5, 6, 7)  # only GPTQModel has these


def gptq_rows(
    tag: str,
    lowered_by: int,
    group_index: bool,
    widths: tuple[int, ...] = WIDTHS,
    words: Words = _USUAL_WORDS,
    **options: Any,
) -> tuple[LayoutRow, ...]:
    """GPTQ's packing at each width. Its first version stores zero points less one."""
    index = _GroupIndex(
        ".g_idx", "group_index", ("I32", "I64"), VECTOR, optional=True, always=group_index, written=group_index
    )
    dtypes = (f"I{words.bits}",)
    zeros = GptqZeros(".qzeros", "zero_points", dtypes, _ZeroPoints(lowered_by, _STRAIGHT, words))
    fields = (Field(".qweight", "codes", dtypes, _GptqCodes(words)), _SCALES, zeros, index)
    options |= {"tag": tag, "multiple": (32, 32), "partial_blocks": True}
    return tuple(LayoutRow(f"int{bits}", ("group", "channel"), ("float16",), fields, **options) for bits in widths)


def awq_row(tag: str, **options: Any) -> LayoutRow:
    zeros = AlwaysZeros(".qzeros", "zero_points", ("I32",), _ZeroPoints(0, EVENS_FIRST, _USUAL_WORDS))
    fields = (Field(".qweight", "codes", ("I32",), _AwqCodes()), _SCALES, zeros)
    return LayoutRow("int4", ("group", "channel"), ("float16",), fields, tag=tag, multiple=(8, 8), **options)


def integer_scheme(
    bits: int, group_size: int, symmetric: bool, subject: str, widths: tuple[int, ...] = WIDTHS
) -> Scheme:
    if bits not in widths or not (group_size == -1 or 0 < group_size < 2**31):
        raise unsupported(subject, f"{bits}-bit codes in groups of {group_size}")
    return Scheme(
        format_of(f"int{bits}", CHANNEL if group_size == -1 else (1, group_size), "float16", None, not symmetric)
    )


def integer_config(format: Format) -> dict[str, Any]:
    return {"bits": format.element.bits, "group_size": format.block[1] or -1}
