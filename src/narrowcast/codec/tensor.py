"""A quantized weight in memory, and decoding it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowcast import kernels
from narrowcast.codec.rotation import rotated
from narrowcast.codec.threads import Scratch, row_ranges, run_all, thread_count
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.bits import DENSE_TYPES, Array, DType, Shape, ceil_div, round_up
from narrowcast.formats.elements import ScaleType
from narrowcast.formats.format import Format
from narrowcast.formats.parts import part_block
from narrowcast.kernels.spec import Coding

SLAB_VALUES = 1 << 21


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A matrix of `[out, in]` weights, or a stack of them, in one canonical packing.

    Every array has the stack's leading axes, then two of its own. Scales keep the value that they were stored with.
    """

    format: Format  # what the codes and scales mean
    shape: Shape  # of the decoded values
    codes: Array  # uint8: a bit stream for each row, with the first code in the lowest bits
    scales: Array  # one for each block, unswizzled, in the format's scale type
    outer_scale: Array | None = None  # float32, on top of the block scales: one for each of the format's outer blocks
    zero_points: Array | None = None  # int8, one for each block: taken from a code's value before it is scaled
    group_index: Array | None = None  # [1, in]: each column's block, where blocks are not consecutive
    smoothing: Array | None = None  # [1, in]: runtimes multiply the input by it, so decoding multiplies the columns
    input_scale: Array | None = None  # for static activations; it has no part in the weight's values
    divisors: frozenset[str] = frozenset()  # "outer_scale" and "input_scale", where they divide and do not multiply
    transposed: bool = False  # `shape` and the decoded values are [in, out]; the arrays are still [out, in]
    minima: Array | None = None  # one for each block, in the scale type: taken from a value after it is scaled
    outer_minimum: Array | None = None  # float32, on top of the minima, as `outer_scale` is on top of the scales

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format.label}, shape={self.shape}, nbytes={self.nbytes})"

    @property
    def parts(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, cols = self.shape[-2:]
        return (cols, rows) if self.transposed else (rows, cols)

    def dequantize(self, dtype: object = "float32") -> Array:
        """The values as a NumPy array of float32, bfloat16 or float16: computed in float32, then rounded once."""
        rows, cols = self.matrix_shape
        count = math.prod(self.shape[:-2])
        out = np.empty((count, rows, cols), dense_type(dtype))
        step = round_up(ceil_div(SLAB_VALUES, cols), self.format.block[0] or 1)
        slabs = [(index, *span) for index in range(count) for span in row_ranges(rows, step)]

        def decode(slab: tuple[int, int, int], _: Scratch) -> None:
            index, start, stop = slab
            self.matrix(index).rows(slice(start, stop)).decode_into(out[index, start:stop])

        run_all(decode, slabs, min(thread_count(None), len(slabs)))
        return (out.swapaxes(1, 2) if self.transposed else out).reshape(self.shape)

    def with_parts(self, shape: Shape, parts: dict[str, Any]) -> "QuantizedTensor":
        return replace(self, shape=shape, transposed=False, **parts)

    def matrix(self, index: int) -> "QuantizedTensor":
        """One `[out, in]` matrix of the stack."""
        parts = {name: part.reshape(-1, *part.shape[-2:])[index] for name, part in self.parts.items()}
        return self.with_parts(self.matrix_shape, parts)

    def rows(self, rows: slice) -> "QuantizedTensor":
        """Some rows of a matrix. Where blocks are taller than a row, they must be consecutive and start a block."""
        start, stop, step = rows.indices(self.shape[0])
        parts = {}
        for name, part in self.parts.items():
            height = part_block(self.format, name)[0]
            parts[name] = part if height is None else part[start // height : ceil_div(stop, height) : step]
        return self.with_parts((len(range(start, stop, step)), self.shape[1]), parts)

    def steps(self) -> Array:
        """What one unit of a code is worth in each block of a matrix, as float32."""
        return self._under(self.outer_scale, self.scales, "outer_scale" in self.divisors)

    def offsets(self) -> Array | None:
        """Likewise what is taken from each block's scaled values, if anything."""
        return None if self.minima is None else self._under(self.outer_minimum, self.minima)

    def _under(self, outer: Array | None, stored: Array, divides: bool = False) -> Array:
        wide, width, outer_width = self.format.scale_type.widen(stored), self.format.block[1], self.format.super_block
        if outer is None:
            return np.ascontiguousarray(wide)
        if width and outer_width:
            outer = outer.repeat(outer_width // width, axis=1)[:, : wide.shape[1]]
        with np.errstate(all="ignore"):
            return np.asarray(wide / outer if divides else wide * outer)

    def decode_into(self, out: Array) -> float:
        """Decode a matrix on this thread. Returns its largest magnitude, which bad codes or scales make NaN."""
        coding = Coding(self.format.element, self.format.block_shape(*self.matrix_shape))
        codes, steps = np.ascontiguousarray(self.codes), self.steps()
        zero_points = None if self.zero_points is None else np.ascontiguousarray(self.zero_points)
        if self.group_index is None and self.smoothing is None and not self.format.rotation:
            largest = kernels.active().decode(codes, coding, steps, zero_points, out, self.offsets())
        else:
            values = np.empty(out.shape, np.float32)
            with np.errstate(all="ignore"):
                if self.group_index is None:
                    kernels.active().decode(codes, coding, steps, zero_points, values)
                else:
                    kernels.active().decode(codes, coding, np.ones_like(steps), None, values)
                    values -= 0 if zero_points is None else zero_points[:, self.group_index[0]]
                    values *= steps[:, self.group_index[0]]
                if self.format.rotation:
                    values = rotated(values, self.format.rotation)
                values *= 1 if self.smoothing is None else self.smoothing
                out[:] = values
            largest = float(np.abs(values).max())
        require_range(largest, out.dtype)
        return largest


def joined_rows(bands: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """One matrix of consecutive bands of rows, which have the same tensor-wide parts."""
    first = bands[0]
    names = [name for name in first.parts if part_block(first.format, name)[0]]
    parts = {name: np.concatenate([band.parts[name] for band in bands]) for name in names}
    return first.with_parts((sum(band.shape[0] for band in bands), first.shape[1]), parts)


def recast_scales(scales: Array, old: ScaleType, new: ScaleType) -> Array | None:
    """The same values in another type; None unless it holds them all exactly."""
    if old.dtype.itemsize > 2:
        recast, is_exact = _recast(scales, old, new)
        return recast if is_exact.all() else None
    # NumPy is slow with narrow floats, and there are few of them.
    (table, is_exact), codes = _recast_codes(old, new), scales.view(f"u{old.dtype.itemsize}")
    if not (is_exact[int(codes.min()) : int(codes.max()) + 1].all() or is_exact.take(codes).all()):
        return None
    return np.asarray(table.take(codes))


def _recast(scales: Array, old: ScaleType, new: ScaleType) -> tuple[Array, Array]:
    """And which of them stay the same."""
    with np.errstate(all="ignore"):
        wide = old.widen(scales)
        exponents = (np.ascontiguousarray(wide).view(np.uint32) >> 23).astype(np.uint8)
        recast = exponents.view(new.dtype) if new.powers_of_two else wide.astype(new.dtype)
        back = new.widen(recast)
    return recast, (back == wide) | (np.isnan(back) & np.isnan(wide))


@functools.cache
def _recast_codes(old: ScaleType, new: ScaleType) -> tuple[Array, Array]:
    size = old.dtype.itemsize
    return _recast(np.arange(256**size, dtype=f"u{size}").view(old.dtype), old, new)


def require_range(largest: float, dtype: DType) -> None:
    """Refuse a finite magnitude that `dtype` would turn into infinity."""
    with np.errstate(over="ignore"):
        if math.isfinite(largest) and np.isinf(np.float32(largest).astype(dtype)):
            raise InvalidValueError(f"The value {largest:g} is too large for {dtype.name}. Decode to float32.")


def dense_type(dtype: object) -> DType:
    """The NumPy type for a name, or for a NumPy or torch type."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return DENSE_TYPES[parse_choice("dtype", name, DENSE_TYPES)]
