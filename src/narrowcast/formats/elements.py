"""The number types that codes and scales are made of."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from narrowcast.formats.bits import Array, DType


@dataclass(frozen=True)
class Element:
    """The type of one code.

    A float is sign, exponent, mantissa from the top bit down, with subnormals. An integer's code is its value plus
    `bias`, modulo 2**bits, unless it has a table.
    """

    name: str  # eXmY for a float with X bits of exponent and Y of mantissa
    bits: int  # in one code
    highest: float  # the largest finite value
    bias: int  # of a float's exponent, or of an integer's code
    mantissa_bits: int = 0  # stored ones, without the leading 1
    integer: bool = False  # or else a float
    infinity_code: int = -1  # the positive one; -1 where there is none
    nan_code: int = -1  # only where it lies among the finite codes; those above `highest` are NaN anyway
    unsigned: bool = False  # an integer whose code is its value
    table: tuple[int, ...] = ()  # an integer's value for each code, rising, where they are not evenly spaced

    @property
    def lowest(self) -> float:
        if self.table or self.unsigned:
            return float(self.values[0])
        return -self.highest - self.integer

    @property
    def writable(self) -> bool:
        """In a format of any block and scale type. FNUZ has NaN where rounding puts negative zero."""
        return self.nan_code < 0 and self.bits in (4, 6, 8) and not (self.table or self.unsigned)

    @property
    def values(self) -> Array:
        """The float32 value of every code."""
        return _code_values(self)

    @functools.cached_property
    def highest_code(self) -> int:
        return int(np.flatnonzero(self.values == self.highest)[0])


@functools.cache
def _code_values(element: Element) -> Array:
    codes, half = np.arange(1 << element.bits), 1 << (element.bits - 1)
    if element.table or element.unsigned:
        values = np.array(element.table or codes, np.float32)
    elif element.integer:
        values = ((codes - element.bias + half) % (2 * half) - half).astype(np.float32)
    else:
        exponent, mantissa = np.divmod(codes % half, 1 << element.mantissa_bits)
        significand = mantissa + (exponent > 0) * (1 << element.mantissa_bits)
        size = significand * 2.0 ** (np.maximum(exponent, 1) - element.bias - element.mantissa_bits)
        size[(size > element.highest) | (codes == element.nan_code)] = np.nan
        size[codes % half == element.infinity_code] = np.inf
        values = np.where(codes >= half, -size, size).astype(np.float32)
    values.flags.writeable = False
    return values


_UNSIGNED = (2, 3, 4, 5, 6, 8)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

ELEMENTS = {
    element.name: element
    for element in (
        Element("e2m1", 4, 6.0, bias=1, mantissa_bits=1),
        Element("e2m3", 6, 7.5, bias=1, mantissa_bits=3),
        Element("e3m2", 6, 28.0, bias=3, mantissa_bits=2),
        Element("e4m3", 8, 448.0, bias=7, mantissa_bits=3),
        Element("e4m3fnuz", 8, 240.0, bias=8, mantissa_bits=3, nan_code=0x80),
        Element("e5m2", 8, 57344.0, bias=15, mantissa_bits=2, infinity_code=0x7C),
        Element("int2", 2, 1.0, bias=2, integer=True),
        Element("int3", 3, 3.0, bias=4, integer=True),
        Element("int4", 4, 7.0, bias=8, integer=True),
        Element("int5", 5, 15.0, bias=16, integer=True),
        Element("int6", 6, 31.0, bias=32, integer=True),
        Element("int7", 7, 63.0, bias=64, integer=True),
        Element("int8", 8, 127.0, bias=0, integer=True),
        *(Element(f"uint{bits}", bits, 2.0**bits - 1, bias=0, integer=True, unsigned=True) for bits in _UNSIGNED),
        Element("iq4", 4, 113.0, bias=0, integer=True, table=_IQ4),
    )
}


@dataclass(frozen=True)
class ScaleType:
    """The type of a block scale, and the range of it that we write."""

    name: str  # as --scale-type takes it
    dtype: DType  # of an array of them
    mantissa_bits: int  # 0 where scales are powers of two
    bias: int  # of the exponent
    smallest: float  # encoding raises a smaller scale to this
    largest: float  # and lowers a larger one to this

    @functools.cached_property
    def integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def powers_of_two(self) -> bool:
        return self.mantissa_bits == 0 and not self.integer

    def widen(self, scales: Array) -> Array:
        """Stored scales as float32."""
        if self.dtype.itemsize == 1:
            return np.asarray(_byte_values(self.dtype).take(scales.view(np.uint8)))
        return scales.astype(np.float32, copy=False)


@functools.cache
def _byte_values(dtype: DType) -> Array:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


SCALE_TYPES = {
    scale.name: scale
    for scale in (
        ScaleType("float32", np.dtype(np.float32), 23, 127, 2.0**-126, 2.0**127),
        ScaleType("bfloat16", np.dtype(ml_dtypes.bfloat16), 7, 127, 2.0**-126, 2.0**127),
        ScaleType("float16", np.dtype(np.float16), 10, 15, 2.0**-24, 65504.0),
        ScaleType("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), 3, 7, 2.0**-9, 448.0),
        ScaleType("ue8m0", np.dtype(ml_dtypes.float8_e8m0fnu), 0, 127, 2.0**-127, 2.0**127),
    )
}
# Multiples of a super-block's own scale. They cannot be chosen.
WHOLE_SCALE_TYPES = {
    scale.name: scale
    for scale in (
        ScaleType("uint4", np.dtype(np.uint8), 0, 0, 0, 15),
        ScaleType("uint6", np.dtype(np.uint8), 0, 0, 0, 63),
        ScaleType("int6", np.dtype(np.int8), 0, 0, -32, 31),
        ScaleType("int8", np.dtype(np.int8), 0, 0, -128, 127),
    )
}

ROUNDINGS = ("rint", "round", "floor")
