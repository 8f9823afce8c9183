"""The ways to multiply inputs by a packed matrix."""

import ctypes
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowcast.codec.threads import row_ranges
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import DENSE_TYPES, ceil_div, round_up
from narrowcast.kernels import linear
from narrowcast.torch import device_codec
from narrowcast.torch.packed import Packed

FUSED_TOKENS = 12  # above this, decoding once for torch's matmul costs less
TYPE_INDEX = {getattr(torch, name): index for index, name in enumerate(DENSE_TYPES)}

_TILE_VALUES = 1 << 23


def fused(
    target: linear.LinearTarget,
    form: linear.Form,
    parts: Mapping[str, Any],
    inputs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """All tensors are on the CPU. The inputs may have any leading axes."""
    inputs, bias = inputs.contiguous(), None if bias is None else bias.contiguous()
    out = inputs.new_empty((*inputs.shape[:-1], form.rows), dtype=dtype)
    target.multiply(
        form,
        _spans(parts),
        inputs.numel() // form.cols,
        _span(inputs),
        TYPE_INDEX[inputs.dtype],
        None if bias is None else _span(bias),
        0 if bias is None else TYPE_INDEX[bias.dtype],
        _span(out),
        TYPE_INDEX[dtype],
        torch.get_num_threads(),
        _openmp(),
    )
    return out


def tiled(form: linear.Form | None, packed: Packed, inputs: Tensor, bias: Tensor | None) -> Tensor:
    out = None
    for rows, tile in tiles(form, packed, inputs.dtype):
        product = functional.linear(inputs, tile, None if bias is None else bias[rows].to(inputs.dtype))
        if len(tile) == packed.shape[0]:
            return product
        out = product.new_empty((len(inputs), packed.shape[0])) if out is None else out
        out[:, rows] = product
    assert out is not None
    return out


def tiles(form: linear.Form | None, packed: Packed, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Decoded runs of rows. Each is valid until the next is asked for."""
    (rows, cols), target, codes = packed.shape, linear.active(), packed.parts["codes"]
    height = min(rows, round_up(round_up(ceil_div(_TILE_VALUES, cols), 64), packed.format.block[0] or 1))
    edits_columns = "smoothing" in packed.parts or packed.format.rotation
    if target is None or form is None or not codes.is_cpu or dtype not in TYPE_INDEX or edits_columns:
        for start, stop in row_ranges(rows, height):
            yield slice(start, stop), device_codec.decode(packed.rows(start, stop)).to(dtype)
        return
    buffer, spans = torch.empty((height, cols), dtype=dtype, device=codes.device), _spans(packed.parts)
    for start, stop in row_ranges(rows, height):
        tile, threads = buffer[: stop - start], torch.get_num_threads()
        target.decode(form, spans, start, stop - start, _span(tile), TYPE_INDEX[dtype], threads, _openmp())
        yield slice(start, stop), tile


def has_scaled_matmul(where: torch.device) -> bool:
    return where.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(where) >= (8, 9)


def suits_scaled_matmul(packed: Packed) -> bool:
    format = packed.format
    is_plain = format.element.name == "e4m3" and format.granularity in ("tensor", "channel") and not format.outer
    return is_plain and not any(side % 16 for side in packed.shape)


def scaled_matmul(packed: Packed, values: Tensor, steps: Tensor, bias: Tensor | None) -> Tensor:
    """FP8 times FP8, in float32. The scales are applied afterwards, since not every device takes one per row."""
    one, weights = device_codec.number(1, values).reshape(()), packed.parts["codes"].view(torch.float8_e4m3fn)
    out = torch._scaled_mm(values.contiguous().to(torch.float8_e4m3fn), weights.T, one, one, out_dtype=torch.float32)
    out = out * steps * device_codec.steps_of(packed).T
    return out if bias is None else out + bias


def _spans(parts: Mapping[str, Any]) -> tuple[tuple[int, int] | None, ...]:
    return tuple([_span(parts[name]) if name in parts else None for name in linear.PARTS])


def _span(tensor: Tensor) -> tuple[int, int]:
    # A wrapper, such as a distributed tensor, has no address.
    if not (tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr())):
        raise InvalidValueError("A packed layer met a tensor that is not in the CPU's memory. Move all to one device.")
    return address, tensor.nbytes


@functools.cache
def _openmp() -> int:
    """The address through which the kernels borrow torch's threads; 0 if it has no OpenMP, and they start their own."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
