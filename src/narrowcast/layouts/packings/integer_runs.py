"""Integers in runs of words, in any of the ways that producers vary: word size, order, sign and axis."""

from dataclasses import dataclass

import numpy as np

from narrowcast.formats.bits import Array, Shape, ceil_div, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.packings.basic import Extent, Packing, flip_signedness, signed
from narrowcast.weights.weight import WHOLE

EVENS_FIRST = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True)
class IntegerRuns(Packing):
    """Only read. Each line of the tensor is a row of the part, or a column if `across`. At 4 bits, in 32-bit words:

    in order      [ i7 i6 i5 i4 i3 i2 i1 i0 ]
    evens first   [ i7 i5 i3 i1 i6 i4 i2 i0 ]
    """

    word_bits: int
    is_signed: bool = False  # two's complement; or else the value plus half the range
    across: bool = False
    order: tuple[int, ...] = ()  # the item that each place of a word holds, lowest first
    one_to_a_word: bool = False
    padded_to: int = 1  # items in a line
    holds_codes: bool = True  # or else zero points

    @property
    def row_step(self) -> int:  # type: ignore[override]
        return WHOLE if self.across else 1

    def shape(self, extent: Extent) -> Shape:
        lines, count = (extent.cols, extent.rows) if self.across else (extent.rows, extent.cols)
        return lines, ceil_div(round_up(count, self.padded_to) * self._item_bits(extent.element), self.word_bits)

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        count = stored[1] * self.word_bits // self._item_bits(element)
        return (count, stored[0]) if self.across else (stored[0], count)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        element, bits = extent.element, extent.element.bits
        if self.one_to_a_word:
            items = stored.astype(np.uint8) & np.uint8((1 << bits) - 1)
        else:
            items = unpack_bits(stored.view(np.uint8), bits, stored.shape[1] * self.word_bits // bits)
        if self.order:
            items = items.reshape(len(items), -1, len(self.order))[:, :, np.argsort(self.order)].reshape(items.shape)
        items = transposed(items[:, : extent.rows]) if self.across else items[:, : extent.cols]
        if self.is_signed:
            items = items ^ np.uint8(1 << (bits - 1))
        return flip_signedness(pack_bits(items, bits), element) if self.holds_codes else signed(items, element)

    def _item_bits(self, element: Element) -> int:
        return self.word_bits if self.one_to_a_word else element.bits
