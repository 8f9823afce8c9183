"""Encoding integers with zero points, as unsigned codes on a grid whose minimum is a whole number of steps."""

from dataclasses import replace

import numpy as np

from narrowcast.codec.fitting import grid_search
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import Array, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import ELEMENTS
from narrowcast.formats.format import Format
from narrowcast.kernels import grids
from narrowcast.kernels.grids import Grids

_CHUNK = 16  # the kernels' blocks are a multiple of it


def as_grid(format: Format, width: int) -> Format:
    return replace(format, element=ELEMENTS[f"u{format.element.name}"], block=(1, width), minima=True)


@np.errstate(all="ignore")
def zero_points_of(found: Grids, format: Format) -> Array:
    return np.asarray(np.rint(found.minima / found.scales) + format.element.lowest).astype(np.int8)


def signed_codes(codes: Array, format: Format) -> Array:
    """Canonical codes for unsigned ones, from which they differ only at 8 bits."""
    return codes ^ np.uint8(0x80) if format.element.bits == 8 else codes


def fit(
    values: Array, format: Format, scale_rule: str, importance: Array | None, codes: Array
) -> tuple[QuantizedTensor, float]:
    """As `fitting.fit`, for blocks of any width. They are filled up with zeros, which every such grid holds."""
    (rows, cols), bits = values.shape, format.element.bits
    width = min(format.block[1] or cols, cols)
    filled_width = round_up(width, _CHUNK)
    search = grid_search(as_grid(format, filled_width), scale_rule, importance is not None)
    importance = np.ones(cols, np.float32) if importance is None else importance
    if width == filled_width and cols % width == 0:
        found, largest = grids.fit(values, search, importance, codes)
    else:
        places = np.arange(cols) // width * filled_width + np.arange(cols) % width
        size = format.grid(rows, cols)[1] * filled_width
        filled, shares = np.zeros((rows, size), values.dtype), np.ones(size, np.float32)
        filled[:, places], shares[places] = values, importance
        stream = np.empty((rows, size * bits // 8), np.uint8)
        found, largest = grids.fit(filled, search, shares, stream)
        codes[:] = pack_bits(unpack_bits(stream, bits, size)[:, places], bits)
    codes[:] = signed_codes(codes, format)
    scales = found.scales.astype(format.scale_type.dtype)
    return QuantizedTensor(format, (rows, cols), codes, scales, zero_points=zero_points_of(found, format)), largest
