"""Recognising a quantized weight among the tensors of a running model's module, from names, types and shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from narrowcast.formats.bits import Shape, ceil_div
from narrowcast.formats.format import CHANNEL, TENSOR, Block, Format, grid
from narrowcast.formats.registry import format_of

_ELEMENTS = {
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2": "e5m2",
    "int8": "int8",
    "uint8": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
}
_SCALE_TYPES = {name: name for name in ("float32", "bfloat16", "float16")} | {
    "float8_e4m3fn": "e4m3",
    "float8_e8m0fnu": "ue8m0",
    "uint8": "ue8m0",
}
_SCALES = ("_scale_inv", "_scale", "_scales")
_OUTER_SCALES = {"_scale_2": False, "_global_scale": True}  # whether it divides
_FP4_BLOCKS: tuple[Block, ...] = ((1, 32), (1, 16))
_USUAL_BLOCKS: tuple[Block, ...] = ((128, 128), (1, 128), *_FP4_BLOCKS)


class Spec(NamedTuple):
    dtype: str
    shape: Shape


class Reading(NamedTuple):
    """One quantized weight. `parts` gives the tensor that holds each array of a `QuantizedTensor`."""

    name: str
    shape: Shape
    format: Format
    parts: dict[str, str]
    divisors: frozenset[str] = frozenset()
    packed_exponents: bool = False  # DeepGEMM's: a row of int32 for each row of the weight


def find_reading(name: str, tensors: Mapping[str, Spec], hints: Sequence[Block]) -> Reading | None:
    """None where the tensor is no weight's codes, or where the tensors allow no single reading."""
    stem, (dtype, stored) = name.removesuffix("_packed").removesuffix("_blocks"), tensors[name]
    scales = next((stem + suffix for suffix in _SCALES if stem + suffix in tensors), None)
    if scales is None or any(stem + suffix in tensors for suffix in ("_zero_point", "_g_idx")):
        return None
    if name.endswith("_blocks") and len(stored) > 2:
        stored = (*stored[:-2], stored[-2] * stored[-1])
    element, scale = _ELEMENTS.get(dtype), tensors[scales]
    if element is None or len(stored) < 2 or 0 in stored:
        return None
    if element == "int8" and scale.dtype in ("uint8", "float8_e8m0fnu"):  # DeepSeek's FP4 experts
        element = "e2m1"
    stack, rows, cols = stored[:-2], stored[-2], stored[-1] * (2 if element == "e2m1" else 1)
    shape, parts = (*stack, rows, cols), {"codes": name, "scales": scales}

    if scale.dtype == "int32":
        widths = [width for _, width in (*hints, (1, 128), (1, 32)) if width]
        width = next((w for w in widths if scale.shape == (*stack, rows, ceil_div(ceil_div(cols, w), 4))), None)
        return (
            Reading(stem, shape, format_of(element, (1, width), "float32"), parts, frozenset(), True) if width else None
        )
    blocks = _FP4_BLOCKS if element == "e2m1" else hints
    block, scale_type = _block(scale.shape, stack, rows, cols, blocks), _SCALE_TYPES.get(scale.dtype)
    # Bytes are FP4 only under the blocks of NVFP4 or MXFP4; elsewhere they may be unsigned integers or FP6.
    if block is None or scale_type is None or (element == "e2m1" and block not in _FP4_BLOCKS):
        return None
    outer = next((suffix for suffix in _OUTER_SCALES if stem + suffix in tensors), None)
    if outer is None:
        return Reading(stem, shape, format_of(element, block, scale_type), parts)
    if math.prod(tensors[stem + outer].shape) != math.prod(stack):
        return None
    divisors = frozenset(["outer_scale"] * _OUTER_SCALES[outer])
    parts["outer_scale"] = stem + outer
    return Reading(stem, shape, format_of(element, block, scale_type, TENSOR), parts, divisors)


def _block(scales: Shape, stack: Shape, rows: int, cols: int, hints: Sequence[Block]) -> Block | None:
    def fits(block: Block) -> bool:
        expected = (*stack, *grid(block, rows, cols))
        squeezed = len(scales) != len(expected) and [n for n in scales if n != 1] == [n for n in expected if n != 1]
        return scales == expected or squeezed

    if known := next(filter(fits, (*hints, TENSOR, CHANNEL)), None):
        return known
    usual = next(filter(fits, _USUAL_BLOCKS), None)
    if usual is None:
        return None
    # Equal blocks of another size may give the same grid as partial ones of the usual size.
    sides = zip((rows, cols), grid(usual, rows, cols), usual, strict=True)
    return None if any(count > 1 and size % count == 0 and size % (side or 1) for size, count, side in sides) else usual
