"""Moving codes between the canonical bit stream and planes of bits, in which distant codes share a byte."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.formats.bits import Array, pack_bits, unpack_bits
from narrowcast.kernels import _grids


class Plane(NamedTuple):
    """Some bits of every code of a record. A byte holds them for codes `stride` apart, the first lowest."""

    offset: int  # of its first byte in the record
    lowest_bit: int
    bits: int
    stride: int


def to_planes(stream: Array, bits: int, planes: Sequence[Plane], records: Array) -> None:
    """`stream` and `records` have one row of bytes for each record."""
    if (target := kernels.active_name()) != "reference":
        _grids.to_planes(target, stream, bits, planes, records)
        return
    codes = unpack_bits(stream, bits, stream.shape[1] * 8 // bits)
    for plane in planes:
        pieces = (codes >> plane.lowest_bit) % (1 << plane.bits)
        pieces = pieces.reshape(len(codes), -1, 8 // plane.bits, plane.stride) << _shifts(plane)
        joined = np.bitwise_or.reduce(pieces, axis=2).reshape(len(codes), -1)
        records[:, plane.offset : plane.offset + joined.shape[1]] = joined


def from_planes(records: Array, bits: int, planes: Sequence[Plane], stream: Array) -> None:
    if (target := kernels.active_name()) != "reference":
        _grids.from_planes(target, records, bits, planes, stream)
        return
    codes = np.zeros((len(stream), stream.shape[1] * 8 // bits), np.uint8)
    for plane in planes:
        joined = records[:, plane.offset : plane.offset + codes.shape[1] * plane.bits // 8]
        pieces = (joined.reshape(len(codes), -1, 1, plane.stride) >> _shifts(plane)) % (1 << plane.bits)
        codes |= pieces.reshape(codes.shape) << plane.lowest_bit
    stream[:] = pack_bits(codes, bits)


def _shifts(plane: Plane) -> Array:
    return np.arange(0, 8, plane.bits, dtype=np.uint8)[:, None]
