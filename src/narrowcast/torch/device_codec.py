"""Quantizing, decoding and comparing in plain torch operations, where the tensor lies.

The bytes are those of `kernels.reference`. Nothing here needs float64 or FP8 types, which some devices lack, and
every divisor is a tensor, because CUDA multiplies by the reciprocal of a plain number.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from narrowcast.codec.encode import NotFiniteError, outer_scale_for, require_scale_range, rotation_error
from narrowcast.codec.rotation import require_whole_groups
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.threads import row_ranges
from narrowcast.formats.bits import ceil_div, round_up
from narrowcast.formats.elements import Element, ScaleType
from narrowcast.formats.format import TENSOR, block_shape
from narrowcast.kernels.spec import SMALLEST_OUTER_SCALE, Coding, ScaleSearch
from narrowcast.torch.arrays import to_numpy
from narrowcast.torch.packed import Packed

_SLAB_VALUES = 1 << 22
_CHUNK = 16


def decode(packed: Packed) -> Tensor:
    """The float32 values."""
    format, (rows, cols) = packed.format, packed.shape
    codes = _unpack(packed.parts["codes"], format.element.bits, cols)
    values = _table(format.element, codes.device)[codes.int()]
    height, width = format.block_shape(rows, cols)

    def per_value(grid: Tensor) -> Tensor:
        if "group_index" not in packed.parts:
            return spread(grid, (height, width), packed.shape)
        return spread(grid[:, packed.parts["group_index"].view(torch.int32)[0]], (height, 1), packed.shape)

    if "zero_points" in packed.parts:
        values -= per_value(packed.parts["zero_points"].view(torch.int8))
    values *= per_value(steps_of(packed))
    if "minima" in packed.parts:
        values -= per_value(steps_of(packed, "minima", "outer_minimum"))
    if format.rotation:
        values = rotated(values, format.rotation)
    return values * packed.floats("smoothing") if "smoothing" in packed.parts else values


def rotated(values: Tensor, size: int) -> Tensor:
    """The twin of `codec.rotation.rotated`. float64 stays as it is."""
    require_whole_groups(values.shape[1], size)
    turned, stride = values.to(torch.promote_types(values.dtype, torch.float32)), 1
    while stride < size:
        fours = turned.reshape(-1, 4, stride)
        half_sum = (fours[:, 0] + fours[:, 1] + fours[:, 2] + fours[:, 3]) * 0.5
        turned = half_sum[:, None] - fours.flip(1)
        stride *= 4
    return turned.reshape(values.shape)


def steps_of(packed: Packed, part: str = "scales", outer_part: str = "outer_scale") -> Tensor:
    kind, stored = packed.format.scale_type, packed.parts[part]
    if kind.dtype.itemsize == 1:
        steps = _table(kind, stored.device)[stored.int()]
    else:
        steps = stored.view(getattr(torch, kind.name)).float()
    if outer_part not in packed.parts:
        return steps
    width, outer_width, outer = packed.format.block[1], packed.format.super_block, packed.floats(outer_part)
    if width and outer_width:
        outer = outer.repeat_interleave(outer_width // width, 1)[:, : steps.shape[1]]
    return steps / outer if outer_part in packed.divisors else steps * outer


def differences(expected: Packed | Tensor, actual: Packed | Tensor) -> Iterator[Tensor]:
    """The absolute differences of two matrices of one shape, in float32, a slab of rows at a time."""
    heights = [side.format.block[0] or 1 for side in (expected, actual) if isinstance(side, Packed)]
    rows, cols = expected.shape
    for start, stop in row_ranges(rows, round_up(ceil_div(_SLAB_VALUES, cols), math.lcm(*heights))):
        first, second = (
            decode(side.rows(start, stop)) if isinstance(side, Packed) else side[start:stop].float()
            for side in (expected, actual)
        )
        yield (first - second).abs()


def quantize(values: Tensor, encoding: Encoding, tensor_scale: float | None, outer_divides: bool = False) -> Packed:
    """The twin of `codec.encode.encode_rows`, for a whole matrix."""
    format, search, (rows, cols) = encoding.format, encoding.search, values.shape
    if format.rotation:
        try:
            return replace(quantize(rotated(values, format.rotation), encoding.unrotated, None), format=format)
        except NotFiniteError:
            raise rotation_error(to_numpy(values)) from None
    if not math.isfinite(largest := float(values.abs().amax())):
        raise NotFiniteError(to_numpy(values))
    coding = Coding(format.element, format.block_shape(rows, cols), encoding.rounding)
    shared: dict[str, Tensor] = {}
    if format.block == TENSOR:
        assert tensor_scale is not None
        shared["scales"] = _stored(number(tensor_scale, values), format.scale_type)
    elif format.outer is None:
        require_scale_range(largest, encoding)
    elif tensor_scale is not None:
        outer = float(np.float32(outer_scale_for(tensor_scale, encoding, outer_divides)))
        search = search._replace(outer=outer, outer_divides=outer_divides)
        shared["outer_scale"] = number(outer, values).view(torch.uint8)

    slabs = []
    for slab in torch.split(values, round_up(ceil_div(_SLAB_VALUES, cols), format.block[0] or 1)):
        slab, parts = slab.float(), {}
        if format.outer is not None and format.outer != TENSOR:
            slab, outers = take_out_outer_scales(slab, block_shape(format.outer, rows, cols), format.element)
            parts["outer_scale"] = outers.view(torch.uint8)
        if format.block == TENSOR:
            steps = number(tensor_scale or 1, slab)
        else:
            scales, steps = choose_scales(slab, coding, search)
            parts["scales"] = _stored(scales, format.scale_type)
        rounded = round_to_element(slab / spread(steps, coding.block, slab.shape), format.element, encoding.rounding)
        slabs.append(parts | {"codes": _pack(_codes(rounded, format.element), format.element.bits)})
    joined = {name: torch.cat([slab[name] for slab in slabs]) for name in slabs[0]}
    divisors = frozenset(["outer_scale"] if "outer_scale" in shared and outer_divides else [])
    return Packed(format, (rows, cols), joined | shared, divisors)


def take_out_outer_scales(values: Tensor, block: tuple[int, int], element: Element) -> tuple[Tensor, Tensor]:
    maxima = _blocks(values, block).abs().amax((2, 3))
    outer = (maxima / number(element.highest, values)).clamp(min=SMALLEST_OUTER_SCALE)
    outer = torch.where(maxima == 0, 1.0, outer).contiguous()
    return (values / spread(outer, block, values.shape)).clamp(element.lowest, element.highest), outer


def choose_scales(values: Tensor, coding: Coding, search: ScaleSearch) -> tuple[Tensor, Tensor]:
    """Each block's scale, and its step."""
    blocks, outer = _blocks(values, coding.block), number(search.outer, values)
    sizes = blocks.abs().amax((2, 3))
    sign = torch.where(blocks.amin((2, 3)) > -sizes, -1.0, 1.0).float() if search.follows_sign else 1.0

    def steps(scales: Tensor) -> Tensor:
        return sign * (scales / outer if search.outer_divides else scales * outer)

    if search.scale_type.powers_of_two:
        bits, divisor_exponent = sizes.view(torch.int32), int(np.float32(search.divisor).view(np.int32)) >> 23
        plain = _from_exponent((bits >> 23) - divisor_exponent + 127 + ((bits & 0x7FFFFF) > search.bump_above), search)
    else:
        plain = sizes / number(search.divisor, values)
        plain = _representable(plain * outer if search.outer_divides else plain / outer, search)
    best = plain = torch.where(sizes == 0, 1.0, plain)
    least = torch.full_like(plain, math.inf)
    for offset in search.offsets:
        bits = plain.view(torch.int32) + offset
        if search.scale_type.powers_of_two:
            candidate = _from_exponent(bits >> 23, search)
        else:
            candidate = _representable(bits.view(torch.float32), search)
        error = _errors(blocks, coding, steps(candidate)) * (candidate / plain).square()
        best, least = torch.where(error < least, candidate, best), torch.fmin(error, least)
    return sign * best, steps(best)


def round_to_element(values: Tensor, element: Element, rounding: str) -> Tensor:
    values = values.clamp(element.lowest, element.highest)
    quantum: Tensor | float = 1.0
    if not element.integer:
        binade = ((values.view(torch.int32) >> 23) & 0xFF).clamp(min=128 - element.bias)
        quantum = ((binade - element.mantissa_bits) << 23).view(torch.float32)
    quanta = values / quantum
    if rounding == "round":
        whole = quanta.trunc().abs() + (quanta.frac().abs() >= 0.5)
    else:
        whole = (quanta.round() if rounding == "rint" else quanta.floor()).abs()
    return torch.copysign(whole * quantum, values)


def spread(grid: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """Each position's entry of a per-block grid, or something that broadcasts to it."""
    for axis, side in enumerate(block):
        if side > 1 and grid.shape[axis] > 1:
            grid = grid.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return grid


def number(value: float, beside: Tensor) -> Tensor:
    return torch.full((1, 1), value, dtype=torch.float32, device=beside.device)


def _blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    """Zero-padded, as [down, across, block rows, block columns]."""
    (rows, cols), (height, width) = values.shape, map(min, block, values.shape)
    padded = functional.pad(values, (0, -cols % width, 0, -rows % height))
    return padded.reshape(ceil_div(rows, height), height, ceil_div(cols, width), width).transpose(1, 2)


def _errors(blocks: Tensor, coding: Coding, steps: Tensor) -> Tensor:
    scaled = blocks * (number(1, steps) / steps)[..., None, None]
    squares = (scaled - round_to_element(scaled, coding.element, coding.rounding)).square()
    chunks = functional.pad(squares, (0, -squares.shape[-1] % _CHUNK)).reshape(*steps.shape, -1, _CHUNK)
    sums = functools.reduce(torch.add, chunks.unbind(2))  # the order is part of the definition
    while (half := sums.shape[-1] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return sums[..., 0]


def _from_exponent(biased: Tensor, search: ScaleSearch) -> Tensor:
    bits = (biased.clamp(0, 254) << 23).clamp(min=1 << 22)  # 2**-127 is subnormal
    return bits.view(torch.float32).clamp(max=search.largest)


def _representable(scales: Tensor, search: ScaleSearch) -> Tensor:
    kind = search.scale_type
    scales = scales.clamp(kind.smallest, search.largest)
    if not (dropped := 23 - kind.mantissa_bits):
        return scales
    bits = scales.view(torch.int32)
    nearest = ((bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped << dropped).view(torch.float32)
    upward = (scales / kind.smallest).ceil() * kind.smallest
    return torch.where(scales < 2.0 ** (1 - kind.bias), upward, nearest)


def _stored(scales: Tensor, kind: ScaleType) -> Tensor:
    if kind.powers_of_two:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    if kind.dtype.itemsize == 1:
        return torch.searchsorted(_table(kind, scales.device)[:127], scales.contiguous()).to(torch.uint8)
    narrow = torch.empty(scales.shape, dtype=getattr(torch, kind.name), device=scales.device)
    return narrow.copy_(scales).view(torch.uint8)


def _codes(rounded: Tensor, element: Element) -> Tensor:
    if element.integer:
        return ((rounded.int() + element.bias) & ((1 << element.bits) - 1)).to(torch.uint8)
    sizes = _table(element, rounded.device)[: element.highest_code + 1]
    index = torch.searchsorted(sizes, rounded.abs().contiguous())
    return (index + rounded.signbit() * (1 << (element.bits - 1))).to(torch.uint8)


def _pack(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else _regroup(codes, bits, 8, ceil_div(codes.shape[1] * bits, 8))


def _unpack(stream: Tensor, bits: int, count: int) -> Tensor:
    return stream if bits == 8 else _regroup(stream, 8, bits, count)


def _regroup(items: Tensor, bits: int, new_bits: int, count: int) -> Tensor:
    """Rows of a little-endian bit stream, cut into items of another width."""
    word = math.lcm(bits, new_bits)
    groups = functional.pad(items, (0, -items.shape[1] % (word // bits))).reshape(len(items), -1, word // bits)
    wide = torch.int32 if word < 32 else torch.int64
    shifts = torch.arange(word, dtype=wide, device=items.device)
    words = (groups.to(wide) << shifts[::bits]).sum(2, keepdim=True, dtype=wide)
    return ((words >> shifts[::new_bits]) & ((1 << new_bits) - 1)).flatten(1)[:, :count].to(torch.uint8).contiguous()


@functools.cache
def _table(kind: Element | ScaleType, device: torch.device) -> Tensor:
    values = kind.values if isinstance(kind, Element) else kind.widen(np.arange(256, dtype=np.uint8))
    return torch.tensor(values, device=device)
