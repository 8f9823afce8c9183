"""The arrays that a quantized weight may be made of. Each is a field of `QuantizedTensor`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from narrowcast.formats.bits import DType
from narrowcast.formats.format import TENSOR, Block, Format


class Part(NamedTuple):
    block: Callable[[Format], Block]  # the weights that one of its entries covers
    dtype: type  # those in BLOCK_PARTS have their format's scale type instead
    is_scale: bool = False
    extra: str | None = None  # for those that change the values, and that only some layouts have: what to call them


PARTS = {
    "codes": Part(lambda _: (1, 1), np.uint8),
    "scales": Part(lambda format: format.block, np.uint8, is_scale=True),
    "outer_scale": Part(lambda format: format.outer or TENSOR, np.float32, is_scale=True),
    "minima": Part(lambda format: format.block, np.uint8, is_scale=True),
    "outer_minimum": Part(lambda format: format.outer or TENSOR, np.float32, is_scale=True),
    "zero_points": Part(lambda format: format.block, np.int8, extra="zero points"),
    "group_index": Part(lambda _: (None, 1), np.int32, extra="reordered groups"),
    "smoothing": Part(lambda _: (None, 1), np.float32, is_scale=True, extra="smoothing scales"),
    "input_scale": Part(lambda _: TENSOR, np.float32, is_scale=True),
}
BLOCK_PARTS = ("scales", "minima")
EXTRA_PARTS = frozenset(name for name, part in PARTS.items() if part.extra)


def part_block(format: Format, part: str) -> Block:
    return PARTS[part].block(format)


def parts_of(format: Format) -> list[str]:
    """Those that encoding gives a weight."""
    has = {"outer_scale": format.outer, "minima": format.minima, "outer_minimum": format.minima and format.outer}
    has["zero_points"] = format.zero_point
    return ["codes", "scales", *(part for part, is_there in has.items() if is_there)]


def part_type(format: Format, part: str) -> DType:
    return format.scale_type.dtype if part in BLOCK_PARTS else np.dtype(PARTS[part].dtype)
