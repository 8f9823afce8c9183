"""The arithmetic, defined in NumPy. The native kernels give the same bytes; `spec.Kernels` documents each call."""

import numpy as np

from narrowcast.formats.bits import Array, ceil_div, pack_bits, round_up, unpack_bits
from narrowcast.formats.elements import Element
from narrowcast.kernels.spec import SMALLEST_OUTER_SCALE, Coding, ScaleSearch

_CHUNK = 16


def round_to_element(values: Array, element: Element, rounding: str) -> Array:
    """The element's value for each float32, saturating."""
    values = np.clip(values, np.float32(element.lowest), np.float32(element.highest)).astype(np.float64)
    quantum = np.ones(())
    if not element.integer:
        binade = np.maximum(np.frexp(values)[1] - 1, 1 - element.bias)
        quantum = np.ldexp(1.0, binade - element.mantissa_bits)
    quanta = values / quantum
    if rounding == "round":
        whole = np.floor(np.abs(quanta) + 0.5)
    else:
        whole = np.abs(np.rint(quanta) if rounding == "rint" else np.floor(quanta))
    return np.asarray(np.copysign(whole * quantum, values), np.float32)


def element_codes(values: Array, element: Element, rounding: str) -> Array:
    """One code per float32, unpacked."""
    rounded = round_to_element(values, element, rounding)
    if element.integer:
        return ((rounded.astype(np.int32) + element.bias) % (1 << element.bits)).astype(np.uint8)
    index = np.searchsorted(element.values[: element.highest_code + 1], np.abs(rounded))
    return np.asarray(index + np.signbit(rounded) * (1 << (element.bits - 1)), np.uint8)


def plain_scales(maxima: Array, search: ScaleSearch) -> Array:
    """The float32 value of each block's scale before any search. A zero block gets 1."""
    if search.scale_type.powers_of_two:
        bits = maxima.view(np.int32)
        divisor_exponent = np.float32(search.divisor).view(np.int32) >> 23
        bump = (bits & 0x7FFFFF) > search.bump_above
        scales = _from_exponent((bits >> 23) - divisor_exponent + 127 + bump, search)
    else:
        scales, outer = maxima / np.float32(search.divisor), np.float32(search.outer)
        scales = _representable(scales * outer if search.outer_divides else scales / outer, search)
    return np.where(maxima == 0, np.float32(1), scales)


def neighbour_scales(scales: Array, offset: int, search: ScaleSearch) -> Array:
    bits = scales.view(np.int32) + np.int32(offset)
    if search.scale_type.powers_of_two:
        return _from_exponent(bits >> 23, search)
    return _representable(bits.view(np.float32), search)


def _from_exponent(biased: Array, search: ScaleSearch) -> Array:
    return np.asarray(np.clip(np.ldexp(1.0, biased - 127), search.scale_type.smallest, search.largest), np.float32)


def _representable(scales: Array, search: ScaleSearch) -> Array:
    """To nearest, but upward among subnormals, where rounding down would clip much of the block."""
    kind = search.scale_type
    scales = np.clip(scales.astype(np.float64), kind.smallest, search.largest)
    nearest = scales.astype(np.float32).astype(kind.dtype).astype(np.float64)
    upward = np.ceil(scales / kind.smallest) * kind.smallest
    return np.where(scales < 2.0 ** (1 - kind.bias), upward, nearest).astype(np.float32)


def _blocks(values: Array, block: tuple[int, int]) -> Array:
    """Float32, zero-padded, as [down, across, block rows, block columns]."""
    height, width = min(block[0], values.shape[0]), min(block[1], values.shape[1])
    down, across = ceil_div(values.shape[0], height), ceil_div(values.shape[1], width)
    padded = np.zeros((down * height, across * width), np.float32)
    padded[: values.shape[0], : values.shape[1]] = values
    return padded.reshape(down, height, across, width).swapaxes(1, 2)


def _spread(grid: Array, block: tuple[int, int], shape: tuple[int, ...]) -> Array:
    """Each position's entry of a per-block grid."""
    return np.asarray(grid[np.arange(shape[0]) // block[0]][:, np.arange(shape[1]) // block[1]])


@np.errstate(all="ignore")
def maxima(values: Array, block: tuple[int, int]) -> Array:
    return np.asarray(np.abs(_blocks(values, block)).max(axis=(2, 3)))


@np.errstate(all="ignore")
def errors(values: Array, coding: Coding, steps: Array) -> Array:
    scaled = _blocks(values, coding.block) * (np.float32(1) / steps)[..., None, None]
    squares = np.square(scaled - round_to_element(scaled, coding.element, coding.rounding))
    # The order of a float sum is part of the definition: 16 running sums by column, then folded in halves.
    width = squares.shape[-1]
    squares = np.pad(squares, [(0, 0)] * 3 + [(0, round_up(width, _CHUNK) - width)])
    sums = np.add.accumulate(squares.reshape(*steps.shape, -1, _CHUNK), axis=2)[:, :, -1]
    while (half := sums.shape[-1] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return np.asarray(sums[..., 0])


@np.errstate(all="ignore")
def encode(values: Array, coding: Coding, steps: Array, codes: Array) -> None:
    scaled = values.astype(np.float32) / _spread(steps, coding.block, values.shape)
    codes[:] = pack_bits(element_codes(scaled, coding.element, coding.rounding), coding.element.bits)


@np.errstate(all="ignore")
def quantize(values: Array, coding: Coding, search: ScaleSearch, codes: Array, scales: Array) -> float:
    sizes = maxima(values, coding.block)
    if not np.isfinite(sizes).all():
        return float(sizes.max())
    sign = np.ones_like(sizes)
    if search.follows_sign:
        sign[_blocks(values, coding.block).min(axis=(2, 3)) > -sizes] = -1

    def steps(scale: Array) -> Array:
        outer = np.float32(search.outer)
        return np.asarray(sign * (scale / outer if search.outer_divides else scale * outer))

    best = plain = plain_scales(sizes, search)
    least = np.full_like(plain, np.inf)
    for offset in search.offsets:
        candidate = neighbour_scales(plain, offset, search)
        error = errors(values, coding, steps(candidate)) * np.square(candidate / plain)
        best, least = np.where(error < least, candidate, best), np.fmin(error, least)
    scales[:] = stored_scales(sign * best, search)
    encode(values, coding, steps(best), codes)
    return float(sizes.max())


@np.errstate(all="ignore")
def quantize_nested(
    values: Array, coding: Coding, search: ScaleSearch, width: int, codes: Array, scales: Array, outer: Array
) -> float:
    sizes, highest = maxima(values, (1, width)), np.float32(coding.element.highest)
    outer[:] = np.where(sizes == 0, 1, np.maximum(sizes / highest, np.float32(SMALLEST_OUTER_SCALE)))
    quotients = values.astype(np.float32) / _spread(outer, (1, width), values.shape)
    # The quotient of a maximum may be one bit above the element's range, and must not cost its block an exponent.
    quantize(quotients.clip(-highest, highest), coding, search, codes, scales)
    return float(sizes.max())


def stored_scales(scales: Array, search: ScaleSearch) -> Array:
    """Float32 scales that the scale type holds exactly, in that type."""
    if search.scale_type.powers_of_two:
        return (scales.view(np.int32) >> 23).astype(np.uint8).view(search.scale_type.dtype)
    return scales.astype(search.scale_type.dtype)


@np.errstate(all="ignore")
def decode(
    codes: Array, coding: Coding, steps: Array, zero_points: Array | None, out: Array, minima: Array | None = None
) -> float:
    values = coding.element.values[unpack_bits(codes, coding.element.bits, out.shape[1])]
    if zero_points is not None:
        values -= _spread(zero_points, coding.block, out.shape)
    values *= _spread(steps, coding.block, out.shape)
    if minima is not None:
        values -= _spread(minima, coding.block, out.shape)
    out[:] = values
    return float(np.abs(values).max())
