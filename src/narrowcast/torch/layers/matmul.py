"""The ways to multiply inputs by a packed matrix."""

import ctypes
import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from narrowcast.codec.threads import row_ranges
from narrowcast.formats.bits import DENSE_TYPES, Array, ceil_div, round_up
from narrowcast.kernels import linear
from narrowcast.torch import device_codec
from narrowcast.torch.packed import Packed

FUSED_TOKENS = 12  # above this, decoding once for torch's matmul costs less
TYPE_INDEX = {getattr(torch, name): index for index, name in enumerate(DENSE_TYPES)}

_TILE_VALUES = 1 << 23


def fused(
    target: linear.LinearTarget,
    form: linear.Form,
    packed: Packed,
    inputs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = torch.empty((inputs.shape[0], form.rows), dtype=dtype, device=inputs.device)
    target.multiply(
        form,
        _arrays(packed),
        inputs.shape[0],
        _bytes(inputs),
        TYPE_INDEX[inputs.dtype],
        None if bias is None else _bytes(bias),
        0 if bias is None else TYPE_INDEX[bias.dtype],
        _bytes(out),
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
    buffer, arrays = torch.empty((height, cols), dtype=dtype, device=codes.device), _arrays(packed)
    for start, stop in row_ranges(rows, height):
        tile, threads = buffer[: stop - start], torch.get_num_threads()
        target.decode(form, arrays, start, stop - start, _bytes(tile), TYPE_INDEX[dtype], threads, _openmp())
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


def _arrays(packed: Packed) -> tuple[Array | None, ...]:
    return tuple([None if (part := packed.parts.get(name)) is None else part.numpy() for name in linear.PARTS])


def _bytes(tensor: Tensor) -> Array:
    if not tensor.is_contiguous() or tensor.stride(-1) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(torch.uint8).numpy()


@functools.cache
def _openmp() -> int:
    """The address through which the kernels borrow torch's threads; 0 if it has no OpenMP, and they start their own."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
