"""The unit of work: some rows of one weight, read, transformed and written at their offset."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.codec.encode import NotFiniteError, encode_rows
from narrowcast.codec.tensor import QuantizedTensor, recast_scales, require_range
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError, file_errors, naming_errors
from narrowcast.execute.glance import looks_odd
from narrowcast.formats.bits import Array, DType, ceil_div, round_up
from narrowcast.formats.parts import BLOCK_PARTS
from narrowcast.io.disk import write_at
from narrowcast.plan.steps import Step
from narrowcast.weights.weight import DenseWeight, dense_values

REPACKED_SHARE = 4  # so many values that keep their codes take the memory of one that is encoded


class Slab(NamedTuple):
    step: Step
    matrix: int
    start: int  # rows, or values where the step is flat
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def size(self) -> int:
        return (self.stop - self.start) * (1 if self.step.is_flat else self.step.weight.matrix_shape[1])

    @property
    def source_bytes(self) -> float:
        return self.step.weight.stored_bytes * self.size / self.step.weight.size


def slab_rows(step: Step, slab_values: int) -> int:
    rows, cols = step.weight.matrix_shape
    if step.action == "repack":
        slab_values *= REPACKED_SHARE
    return min(rows, round_up(ceil_div(slab_values, cols), step.row_step or rows))


def cut(step: Step, slab_values: int) -> list[Slab]:
    weight = step.weight
    if step.is_flat or weight.size == 0:
        return [Slab(step, 0, *span) for span in row_ranges(weight.size, slab_values)]
    spans = list(row_ranges(weight.matrix_shape[0], slab_rows(step, slab_values)))
    return [Slab(step, index, *span) for index in range(weight.count) for span in spans]


@contextmanager
def naming(slab: Slab) -> Iterator[None]:
    """Make any error name the tensor, and a bad value's place in it."""
    try:
        with naming_errors(slab.step.weight.name):
            yield
    except NotFiniteError as error:
        name, position = slab.step.weight.locate(slab.matrix, slab.start + error.row, error.column)
        raise InvalidValueError(f"{name}: {error.at(position)}") from None


def pieces_of(
    slab: Slab, offsets: list[int], tensor_scale: float | None, scratch: Scratch
) -> tuple[list[tuple[int, memoryview]], bool]:
    """What to write where, given the `offsets` of the step's outputs; and whether `check` might find fault with it."""
    pieces: list[tuple[int, Array] | None]
    placed = []
    with naming(slab):
        if slab.step.scheme:
            tensor = _quantized(slab, tensor_scale, scratch)
            pieces, is_odd = _stored(slab, tensor), looks_odd(tensor)
        else:
            start, values = _dense(slab, scratch)
            pieces, is_odd = [(start, values)], looks_odd(values)
    for output, offset, piece in zip(slab.step.outputs, offsets, pieces, strict=True):
        if piece is not None:
            position, data = piece[0] * DTYPES[output.dtype].itemsize, np.ascontiguousarray(piece[1])
            assert position + data.nbytes <= output.nbytes, output
            placed.append((offset + position, data.reshape(-1).view(np.uint8).data))
    return placed, is_odd


def write_pieces(path: Path, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
    for offset, data in pieces:
        with file_errors(path, "write"):
            write_at(path, offset, memoryview(data))


def _dense(slab: Slab, scratch: Scratch) -> tuple[int, Array]:
    weight, dtype = slab.step.weight, DTYPES[slab.step.outputs[0].dtype]
    if isinstance(weight, DenseWeight):
        values = scratch.array("dense", (1, slab.size), DTYPES[weight.entry.dtype])
        return slab.start, _cast(weight.entry.read_into(slab.start * values.itemsize, values), dtype, scratch)
    rows, cols = weight.matrix_shape
    values = weight.values(slab.matrix, slab.rows, scratch, dtype)
    return (slab.matrix * rows + slab.start) * cols, _cast(values, dtype, scratch)


def _cast(values: Array, dtype: DType, scratch: Scratch) -> Array:
    if values.dtype == dtype:
        return values
    if dtype != np.float32:
        largest = float(kernels.active().maxima(values, (values.shape[0], values.shape[1]))[0, 0])
        if not math.isfinite(largest):  # a mask may hold infinities on purpose
            wide = np.abs(values.astype(np.float32))
            largest = float(wide.max(where=np.isfinite(wide), initial=0))
        require_range(largest, dtype)
    out = scratch.array("cast", values.shape, dtype)
    out[:] = values if np.float32 in (values.dtype, dtype) else values.astype(np.float32)
    return out


def _quantized(slab: Slab, tensor_scale: float | None, scratch: Scratch) -> QuantizedTensor:
    step = slab.step
    with step.weight.lend(slab.matrix, slab.rows, scratch) as source:
        tensor = encoded(slab, source, tensor_scale, scratch) if step.encoding else source
    assert isinstance(tensor, QuantizedTensor)
    return conformed(tensor, step)


def _stored(slab: Slab, tensor: QuantizedTensor) -> list[tuple[int, Array] | None]:
    step, format, (rows, cols) = slab.step, tensor.format, slab.step.weight.matrix_shape
    pieces: list[tuple[int, Array] | None] = []
    for field in step.fields:
        position = slab.matrix * math.prod(field.shape(format, rows, cols)) + field.items_before(
            format, slab.start, cols
        )
        is_written = slab.start > 0 and field.row_step(format) is None
        pieces.append(None if is_written else (position, field.store(tensor, (rows, cols))))
    return pieces


def conformed(tensor: QuantizedTensor, step: Step) -> QuantizedTensor:
    """The same values with the scale type, the zero points and the input scale that the step writes."""
    assert step.scheme is not None
    format = step.scheme.format
    if format != tensor.format:
        parts: dict[str, Any] = {}
        for name in tensor.parts.keys() & BLOCK_PARTS:
            parts[name] = recast_scales(tensor.parts[name], tensor.format.scale_type, format.scale_type)
            assert parts[name] is not None  # the plan has looked at them
        if tensor.zero_points is None and format.zero_point:
            parts["zero_points"] = np.zeros(tensor.scales.shape, np.int8)
        tensor = replace(tensor, format=format, **parts)
    if step.input_maximum is not None:
        reach, divides = format.reach, step.divides("input_scale")
        scale = np.full((1, 1), reach / step.input_maximum if divides else step.input_maximum / reach, np.float32)
        divisors = tensor.divisors - {"input_scale"} | ({"input_scale"} if divides else set())
        tensor = replace(tensor, input_scale=scale, divisors=divisors)
    return tensor


def encoded(slab: Slab, source: Array | QuantizedTensor, scale: float | None, scratch: Scratch) -> QuantizedTensor:
    step, values = slab.step, dense_values(source, slab.start, scratch)
    assert step.encoding is not None
    format, (rows, cols) = step.encoding.format, values.shape
    codes = scratch.array("new codes", (rows, format.row_bytes(cols)), np.uint8)
    scales = scratch.array("new scales", format.grid(rows, cols), format.scale_type.dtype)
    divides = step.divides("outer_scale")
    importance = step.importance[slab.matrix] if step.importance else None
    tensor = encode_rows(values, step.encoding, codes, scales, scale, divides, importance)
    if isinstance(source, QuantizedTensor) and source.input_scale is not None:
        divisors = tensor.divisors | (source.divisors & {"input_scale"})
        return replace(tensor, input_scale=source.input_scale, divisors=divisors)
    return tensor
