"""The native kernels of a linear layer: which matrices they take, and how one is described to them.

Every array reaches them as its address and its size in bytes, since handing over a torch tensor would take as long
as a small product. `LinearTarget.multiply` gives `values @ weights.T + bias`, summed in float32 without
writing the weights out; `LinearTarget.decode` gives rows of the weights, with the bytes of the NumPy definition.
Neither looks for NaN among the codes or scales, so the caller must.
"""

from typing import NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.format import TENSOR, Format
from narrowcast.kernels._linear import LinearTarget as LinearTarget
from narrowcast.kernels._linear import targets
from narrowcast.kernels.native import element_fields

PARTS = ("codes", "scales", "outer_scale", "zero_points", "minima", "outer_minimum")  # in the kernels' order

_CHUNK, _LEAST_SPAN = 16, 8
_SCALE_TYPES = [*(kind.dtype for kind in SCALE_TYPES.values()), np.dtype(np.uint8), np.dtype(np.int8)]
_TARGETS = targets()


class Form(NamedTuple):
    element: tuple[object, ...]
    rows: int
    cols: int
    block_rows: int
    block_cols: int
    scale_type: int
    outer_span: int  # blocks of a row under one outer scale; 0 if there is at most one for the matrix
    outer_divides: bool


def active() -> LinearTarget | None:
    """None where the NumPy definition was asked for."""
    return _TARGETS.get(kernels.active_name())


def form_of(format: Format, rows: int, cols: int, outer_divides: bool) -> Form | None:
    """None for a format that the kernels do not take."""
    block_rows, block_cols = format.block_shape(rows, cols)
    if block_cols < cols and block_cols % _CHUNK:
        return None
    if format.zero_point and not format.element.integer:
        return None
    span = 0
    if format.outer is not None and format.outer != TENSOR:
        height, width = format.outer
        span, rest = divmod(width or 0, block_cols)
        if height != 1 or block_rows != 1 or rest or span < _LEAST_SPAN or span.bit_count() != 1 or outer_divides:
            return None
    scale_type = _SCALE_TYPES.index(format.scale_type.dtype)
    return Form(element_fields(format.element), rows, cols, block_rows, block_cols, scale_type, span, outer_divides)
