"""`narrowcast.quantize`: a whole array, on all cores."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from narrowcast.codec.encode import NotFiniteError, encode_rows, tensor_scales
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import Scratch, row_ranges, run_all, thread_count
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import DENSE_TYPES, Array, ceil_div, round_up
from narrowcast.formats.format import BlockSize, Format, grid
from narrowcast.formats.parts import part_block, part_type, parts_of
from narrowcast.formats.registry import get_format

Result = TypeVar("Result")


def quantize(
    weight: Any,
    format: str | Format,
    *,
    scale_rule: str | None = None,
    scale_type: str | None = None,
    rounding: str | None = None,
    block_size: BlockSize | None = None,
    threads: int | None = None,
    zero_point: bool = False,
) -> QuantizedTensor:
    """Quantize an `[out, in]` NumPy array or torch tensor, or a stack of them, each with scales of its own."""
    chosen = get_format(format).with_options(block_size, scale_type)
    encoding = Encoding.of(replace(chosen, zero_point=True) if zero_point else chosen, scale_rule, rounding)
    values = as_dense(weight)
    if values.ndim < 2 or values.size == 0:
        raise InvalidValueError(
            f"Cannot quantize shape {list(values.shape)}. Give an [out, in] matrix or a stack of them, not empty."
        )
    out = empty_tensor(encoding.format, values.shape)
    quantize_into(values, encoding, out, thread_count(threads))
    return out


def as_dense(weight: Any) -> Array:
    """A C-contiguous float32, bfloat16 or float16 array; shares memory where it can."""
    if isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    torch = sys.modules.get("torch")  # a caller who holds a tensor has imported it
    if torch is not None and isinstance(weight, torch.Tensor):
        name = str(weight.dtype).removeprefix("torch.")
        if name not in (*DENSE_TYPES, "float64"):
            raise _wrong_type(name)
        weight = weight.detach().cpu()
        weight = weight.view(torch.int16).numpy().view(DENSE_TYPES[name]) if name == "bfloat16" else weight.numpy()
    values = np.asarray(weight)
    if values.dtype.kind == "f" and values.itemsize > 1 and values.dtype not in DENSE_TYPES.values():
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    if values.dtype not in DENSE_TYPES.values():
        raise _wrong_type(values.dtype.name)
    return np.ascontiguousarray(values)


def _wrong_type(name: str) -> InvalidValueError:
    return InvalidValueError(f"Cannot quantize {name} values. Give float32, bfloat16 or float16 weights.")


def empty_tensor(format: Format, shape: tuple[int, ...]) -> QuantizedTensor:
    *stack, rows, cols = shape
    parts: dict[str, Any] = {"codes": np.empty((*stack, rows, format.row_bytes(cols)), np.uint8)}
    for name in parts_of(format)[1:]:
        parts[name] = np.empty((*stack, *grid(part_block(format, name), rows, cols)), part_type(format, name))
    return QuantizedTensor(format, shape, **parts)


def quantize_into(values: Array, encoding: Encoding, out: QuantizedTensor, threads: int) -> None:
    *stack, rows, cols = values.shape
    matrices = values.reshape(-1, rows, cols)
    height = encoding.format.block[0] or 1
    spans = list(row_ranges(rows, round_up(ceil_div(SLAB_VALUES, cols), height)))
    indices = range(math.prod(stack))

    def over_slabs(chosen: Sequence[int], work: Callable[[int, slice], Result]) -> list[list[Result]]:
        def run(slab: tuple[int, int, int], _: Scratch) -> Result:
            index, start, stop = slab
            try:
                return work(index, slice(start, stop))
            except NotFiniteError as error:
                leading = np.unravel_index(index, stack) if stack else ()
                raise error.at([*map(int, leading), start + error.row, error.column]) from None

        slabs = [(index, *span) for index in chosen for span in spans]
        results = run_all(run, slabs, max(1, min(threads, len(slabs))))
        return [results[first : first + len(spans)] for first in range(0, len(results), len(spans))]

    def survey(chosen: Sequence[int], measure: Callable[[int, Array], Array]) -> list[list[Array]]:
        return over_slabs(chosen, lambda index, span: measure(index, matrices[index, span]))

    shared = tensor_scales(indices, lambda _: encoding, survey) if encoding.format.has_tensor_scale else None

    def encode(index: int, span: slice) -> None:
        target = out.matrix(index).rows(span)
        scale = shared[index] if shared else None
        done = encode_rows(matrices[index, span], encoding, target.codes, target.scales, scale)
        for name in parts_of(encoding.format)[2:]:
            target.parts[name][:] = done.parts[name]

    over_slabs(indices, encode)
