"""The kernels' arithmetic in torch, written for `torch.compile` to fuse. It takes whole blocks only."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowcast.codec.scale_rules import Encoding
from narrowcast.formats.format import TENSOR


def compiled(weight: Tensor, encoding: Encoding) -> Callable[[], Tensor]:
    """A call that returns the packed codes."""
    format, search, element = encoding.format, encoding.search, encoding.format.element
    height, width = format.block_shape(*weight.shape)
    shape = len(weight) // height, height, weight.shape[1] // width, width

    def blocks(values: Tensor) -> Tensor:
        return values.view(shape).float()

    def representable(scales: Tensor) -> Tensor:
        dropped = 23 - format.scale_type.mantissa_bits
        bits = scales.clamp(format.scale_type.smallest, search.largest).view(torch.int32)
        if dropped not in (0, 23):
            bits = bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)
        return (bits >> dropped << dropped).view(torch.float32)

    def quanta(values: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded count of quanta, and their float32 exponent."""
        values = values.clamp(element.lowest, element.highest)
        exponent = ((values.view(torch.int32) >> 23) & 0xFF).clamp(min=128 - element.bias) - element.mantissa_bits
        return (values if element.integer else values / power(exponent)).round(), exponent

    def power(exponent: Tensor) -> Tensor:
        return (exponent << 23).view(torch.float32)

    @torch.compile(dynamic=False)
    def take_out_outer_scales(values: Tensor) -> Tensor:
        runs = values.view(len(values), -1, format.outer[1]).float()
        outer = runs.abs().amax(2, keepdim=True) / element.highest
        return (runs / outer).clamp(element.lowest, element.highest).view(values.shape)

    @torch.compile(dynamic=False)
    def plain_scales(values: Tensor) -> tuple[Tensor, Tensor]:
        sizes = blocks(values).abs().amax((1, 3), keepdim=True)
        outer = sizes.amax() / (element.highest * search.largest) if format.outer == TENSOR else torch.ones(())
        if format.scale_type.powers_of_two:
            bits, top = sizes.view(torch.int32), int(element.highest).bit_length() - 1
            return power((bits >> 23) - top + ((bits & 0x7FFFFF) > search.bump_above).int()), outer
        scales = representable(sizes / search.divisor / outer)
        if search.follows_sign:
            outer = torch.where(blocks(values).amin((1, 3), keepdim=True) > -sizes, -1.0, 1.0)
        return scales, outer

    @torch.compile(dynamic=False)
    def try_offset(values: Tensor, plain: Tensor, outer: Tensor, offset: Tensor, best: Tensor, least: Tensor) -> tuple:
        candidate = representable((plain.view(torch.int32) + offset).view(torch.float32))
        scaled = blocks(values) * (1 / (candidate * outer))
        count, exponent = quanta(scaled)
        rounded = count if element.integer else count * power(exponent)
        error = (scaled - rounded).square().sum((1, 3), keepdim=True) * (candidate / plain).square()
        return torch.where(error < least, candidate, best), torch.minimum(error, least)

    @torch.compile(dynamic=False)
    def encode(values: Tensor, scales: Tensor, outer: Tensor) -> Tensor:
        scaled = blocks(values) / (scales * outer)
        count, exponent = quanta(scaled)
        if element.integer:
            codes = (count.int() + element.bias) & ((1 << element.bits) - 1)
        else:
            binades = exponent + element.mantissa_bits + element.bias - 128
            sign = (scaled.view(torch.int32) >> 31) & (1 << (element.bits - 1))
            codes = (count.abs().int() + (binades << element.mantissa_bits)) | sign
        codes = codes.to(torch.uint8).view(weight.shape)
        if element.bits == 4:
            return codes[:, ::2] | codes[:, 1::2] << 4
        if element.bits == 6:
            a, b, c, d = (codes[:, first::4] for first in range(4))
            return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], 2).flatten(1)
        return codes

    def quantize() -> Tensor:
        values = weight if format.outer in (None, TENSOR) else take_out_outer_scales(weight)
        plain, outer = plain_scales(values)
        best, least = plain.clone(), torch.full_like(plain, torch.inf)
        for offset in search.offsets:
            best, least = try_offset(values, plain, outer, torch.tensor(offset, dtype=torch.int32), best, least)
        return encode(values, best, outer)

    torch.compiler.reset()
    return quantize
