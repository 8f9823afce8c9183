"""Ways to arrange one part of a quantized matrix in a tensor. Each comes with its inverse.

In the drawings here and in the other packings, bytes go left to right and the bits of a byte or word from highest to
lowest. `c3` is the code in column 3 of the weight, and `r3` belongs to its row 3.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, Shape, ceil_div, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.kernels.shuffles import transposed


class Extent(NamedTuple):
    """A part's size in its own items (codes, scales or zero points), and the element type of its weight."""

    rows: int
    cols: int
    element: Element

    @property
    def row_bytes(self) -> int:
        return ceil_div(self.cols * self.element.bits, 8)


class Packing:
    """Stores a part as it is, row after row.

        | r0 c0 | r0 c1 | ... | r1 c0 | r1 c1 | ...

    Any run of `row_step` rows of the part is one run of bytes in the tensor, in order.
    """

    row_step = 1
    pads_with_rows = False  # the tensor may end in whole rows of zeros

    def shape(self, extent: Extent) -> Shape:
        return extent.rows, extent.cols

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        """For codes: the weight's rows and columns."""
        return stored[0], stored[1]

    def pack(self, part: Array, extent: Extent) -> Array:
        return part

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return stored.reshape(extent.rows, extent.cols)


@dataclass(frozen=True)
class Reshaped(Packing):
    """The same bytes under another shape.

    [1, 1] as []    [rows, 1] as [rows]    [rows, cols] as [rows, cols, 1]
    """

    shape_of: Callable[[int, int], Shape]

    def shape(self, extent: Extent) -> Shape:
        return self.shape_of(extent.rows, extent.cols)


class CodeBytes(Packing):
    """The canonical bit stream, as bytes. Each row starts on a new byte.

    4 bits   | c1 c0 | c3 c2 |
    6 bits   | c1[1:0] c0 | c2[3:0] c1[5:2] | c3 c2[5:4] |
    8 bits   | c0 | c1 |
    """

    def shape(self, extent: Extent) -> Shape:
        return extent.rows, extent.row_bytes

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[0], stored[1] * 8 // element.bits

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return stored.view(np.uint8).reshape(extent.rows, -1)


class CodePerByte(Packing):
    """Each integer as its value, in a signed byte of its own.

    4 bits   codes | 0x0 0xF |    become    | 7 | -8 |
    """

    def pack(self, part: Array, extent: Extent) -> Array:
        return signed(
            unpack_bits(flip_signedness(part, extent.element), extent.element.bits, extent.cols), extent.element
        )

    def unpack(self, stored: Array, extent: Extent) -> Array:
        element = extent.element
        if not element.lowest <= stored.min() <= stored.max() <= element.highest:
            raise BadCodesError(f"It holds values beyond the {element.bits} bits that its config declares.")
        return flip_signedness(pack_bits(unsigned(stored, element), element.bits), element)


class CodeWords(Packing):
    """Unsigned codes (the value plus half the range) in 32-bit words along each row, zero-filled at its end.

    4 bits   word 0: [ c7 c6 c5 c4 c3 c2 c1 c0 ]    word 1: [ c15 ... c8 ]
    8 bits   word 0: [ c3 c2 c1 c0 ]
    """

    def shape(self, extent: Extent) -> Shape:
        return extent.rows, ceil_div(extent.row_bytes, 4)

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[0], stored[1] * 32 // element.bits

    def pack(self, part: Array, extent: Extent) -> Array:
        return as_words(flip_signedness(part, extent.element))

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return flip_signedness(stored.view(np.uint8)[:, : extent.row_bytes], extent.element)


class ZeroPointWordsDown(Packing):
    """Unsigned zero points in 32-bit words down each column of blocks. At 4 bits:

                   group 0                        group 1
    word row 0   [ r7 r6 r5 r4 r3 r2 r1 r0 ]    [ r7 ... r0 ]
    word row 1   [ r15 ... r8 ]                 [ r15 ... r8 ]
    """

    row_step = 32

    def shape(self, extent: Extent) -> Shape:
        return ceil_div(extent.rows * extent.element.bits, 32), extent.cols

    def pack(self, part: Array, extent: Extent) -> Array:
        return as_words(pack_bits(unsigned(part, extent.element).T, extent.element.bits)).T

    def unpack(self, stored: Array, extent: Extent) -> Array:
        stream = transposed(stored).view(np.uint8)
        return signed(unpack_bits(stream, extent.element.bits, extent.rows), extent.element).T


def flip_signedness(codes: Array, element: Element) -> Array:
    """Between canonical and unsigned codes, which differ only at 8 bits."""
    return codes ^ np.uint8(0x80) if element.bits == 8 else codes


def unsigned(values: Array, element: Element) -> Array:
    return (values.astype(np.int16) + (1 << (element.bits - 1))).astype(np.uint8)


def signed(codes: Array, element: Element) -> Array:
    return (codes.astype(np.int16) - (1 << (element.bits - 1))).astype(np.int8)


def padded(array: Array, rows: int, cols: int) -> Array:
    """Zero-filled to the given size, and contiguous."""
    if array.shape == (rows, cols):
        return np.ascontiguousarray(array)
    out = np.zeros((rows, cols * array.itemsize), np.uint8).view(array.dtype)
    out[: array.shape[0], : array.shape[1]] = array
    return out


def as_words(stream: Array) -> Array:
    return padded(stream, stream.shape[0], round_up(stream.shape[1], 4)).view(np.int32)


def _scalar(rows: int, cols: int) -> Shape:
    return ()


def _vector(rows: int, cols: int) -> Shape:
    return (rows * cols,)


def _columns(rows: int, cols: int) -> Shape:
    return rows, cols, 1


PLAIN = Packing()
SCALAR = Reshaped(_scalar)
VECTOR = Reshaped(_vector)
COLUMNS = Reshaped(_columns)
