"""Encoding the formats whose blocks get a fitted grid: the K-quants, IQ4, and those with minima or five bits."""

import functools
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Format
from narrowcast.formats.parts import part_type, parts_of
from narrowcast.kernels.grids import Grids, GridSearch, Trial

_LARGEST_FLOAT16 = 65504.0


@functools.cache
def grid_search(format: Format, scale_rule: str) -> GridSearch:
    if scale_rule == "max":
        return GridSearch(format, (Trial(1),))
    return GridSearch(format, tuple(Trial(1 - i / 100) for i in range(16)))


def require_whole_blocks(format: Format, cols: int) -> None:
    if cols % (unit := format.super_block or format.block[1] or 1):
        raise InvalidValueError(
            f"{format.name} holds rows of whole blocks, and {cols} is not a multiple of {unit}. Choose another format."
        )


def largest_value(format: Format) -> float:
    """That float16 scales and minima reach."""
    steps = 1 if format.minima else format.element.highest
    return _LARGEST_FLOAT16 * steps * (format.scale_type.largest if format.outer else 1)


def fitted_tensor(format: Format, codes: Array, grids: Grids) -> QuantizedTensor:
    span, parts = (format.super_block or 0) // (format.block[1] or 1), dict[str, Any]()
    for name in parts_of(format)[1:]:
        part = getattr(grids, name)
        parts[name] = np.ascontiguousarray(
            part[:, ::span] if name.startswith("outer") else part, part_type(format, name)
        )
    return QuantizedTensor(format, (len(codes), codes.shape[1] * 8 // format.element.bits), codes, **parts)
