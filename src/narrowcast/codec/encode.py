"""Encoding matrices a slab of rows at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from narrowcast import kernels
from narrowcast.codec import fitting, zero_points
from narrowcast.codec.rotation import rotated
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.weighted import search_weighted
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.formats.format import TENSOR, grid
from narrowcast.kernels import reference
from narrowcast.kernels.spec import SMALLEST_OUTER_SCALE, Coding

Group = TypeVar("Group")

# Applies a function to every slab of each group, and returns the results by group.
Survey: TypeAlias = Callable[[Sequence[Group], Callable[[Group, Array], Array]], list[list[Array]]]


class NotFiniteError(InvalidValueError):
    """A slab holds NaN or infinity. Whoever cut the slab knows where it lies, and says so with `at`."""

    def __init__(self, values: Array) -> None:
        super().__init__("A value is not finite.")
        self.row, self.column = (int(index) for index in np.argwhere(~np.isfinite(values.astype(np.float32)))[0])
        self.value = float(values[self.row, self.column])

    def at(self, position: Iterable[int]) -> InvalidValueError:
        return InvalidValueError(
            f"The value at {[int(index) for index in position]} is {'NaN' if math.isnan(self.value) else self.value}, "
            "which cannot be quantized. Repair the weight, or skip it."
        )


def tensor_scales(
    groups: Sequence[Group], encoding_of: Callable[[Group], Encoding], survey: Survey[Group]
) -> list[float]:
    """What `encode_rows` needs to know of each group of matrices that share a tensor-wide scale.

    That is the scale itself where it is the only one, and the largest magnitude where it lies on top of others.
    """
    found = survey(groups, lambda _, values: _largest(values))
    results = [float(np.max(slabs)) for slabs in found]
    candidates: dict[Group, list[float]] = {}
    for index, group in enumerate(groups):
        search = encoding_of(group).search
        if encoding_of(group).format.block == TENSOR:
            require_scale_range(results[index], encoding_of(group))
            plain = reference.plain_scales(np.array([results[index]], np.float32), search)
            results[index] = float(plain[0])
            if search.offsets:
                candidates[group] = [float(reference.neighbour_scales(plain, o, search)[0]) for o in search.offsets]

    errors = survey(list(candidates), lambda group, values: _row_errors(values, encoding_of(group), candidates[group]))
    best = {}
    for (group, scales), slabs in zip(candidates.items(), errors, strict=True):
        # An exact sum of rows does not depend on how they were cut into slabs.
        totals = [math.fsum(rows) * scale**2 for rows, scale in zip(np.hstack(slabs).tolist(), scales, strict=True)]
        best[group] = scales[totals.index(min(totals))]
    return [best.get(group, result) for group, result in zip(groups, results, strict=True)]


def encode_rows(
    values: Array,
    encoding: Encoding,
    codes: Array,
    scales: Array,
    tensor_scale: float | None = None,
    outer_divides: bool = False,
    importance: Array | None = None,
) -> QuantizedTensor:
    """Quantize rows that start a block into the given buffers. `tensor_scale` comes from `tensor_scales`.

    `importance` says what each column's squared error costs, to a search for the blocks' scales.
    """
    if encoding.format.rotation:
        return _rotate_rows(values, encoding, codes, scales, importance)
    if encoding.format.needs_grid_search:
        return _fit_rows(values, encoding, codes, scales, importance)
    if importance is not None and encoding.search.offsets and encoding.format.block != TENSOR:
        tensor = encode_rows(values, encoding.unsearched, codes, scales, tensor_scale, outer_divides)
        search_weighted(values, encoding, tensor, importance)
        return tensor
    format, search = encoding.format, encoding.search
    coding = Coding(format.element, format.block_shape(*values.shape), encoding.rounding)
    if format.block == TENSOR:
        steps = np.full((1, 1), tensor_scale, np.float32)
        scales[:] = reference.stored_scales(steps, search)
        kernels.active().encode(values, coding, steps, codes)
        return QuantizedTensor(format, values.shape, codes, scales)

    outer = None
    if format.outer and format.outer[1]:
        outer = np.empty(grid(format.outer, *values.shape), np.float32)
        largest = kernels.active().quantize_nested(values, coding, search, format.outer[1], codes, scales, outer)
    else:
        if tensor_scale is not None:
            outer = np.full((1, 1), outer_scale_for(tensor_scale, encoding, outer_divides), np.float32)
            search = search._replace(outer=float(outer[0, 0]), outer_divides=outer_divides)
        largest = kernels.active().quantize(values, coding, search, codes, scales)
    if not math.isfinite(largest):
        raise NotFiniteError(values)
    if outer is None:
        require_scale_range(largest, encoding)
    divisors = frozenset(["outer_scale"] if outer is not None and outer_divides else [])
    return QuantizedTensor(format, values.shape, codes, scales, outer, divisors=divisors)


def _rotate_rows(
    values: Array, encoding: Encoding, codes: Array, scales: Array, importance: Array | None
) -> QuantizedTensor:
    size = encoding.format.rotation
    turned = rotated(values, size)
    if importance is not None:  # a rotated column's error falls evenly on all the columns of its group
        importance = importance.reshape(-1, size).mean(axis=1).repeat(size)
    try:
        tensor = encode_rows(turned, encoding.unrotated, codes, scales, importance=importance)
    except NotFiniteError:
        raise rotation_error(values) from None
    return replace(tensor, format=encoding.format)


def rotation_error(values: Array) -> InvalidValueError:
    """Why the rotated values are not finite."""
    if not np.isfinite(values.astype(np.float32)).all():
        return NotFiniteError(values)
    return InvalidValueError("Its values overflow float32 when they are rotated. Choose int8-channel, or skip it.")


def _fit_rows(
    values: Array, encoding: Encoding, codes: Array, scales: Array, importance: Array | None
) -> QuantizedTensor:
    format = encoding.format
    fit = zero_points.fit if format.zero_point else fitting.fit
    tensor, largest = fit(values, format, encoding.scale_rule, importance, codes)
    if not math.isfinite(largest):
        raise NotFiniteError(values)
    if largest > fitting.largest_value(format):
        kind = "float16" if format.outer else format.scale_type.name
        raise InvalidValueError(
            f"The value {largest:g} needs a larger scale than {kind} holds. Choose another format, or skip it."
        )
    scales[:] = tensor.scales
    return tensor


def outer_scale_for(largest: float, encoding: Encoding, divides: bool) -> float:
    if largest == 0:
        return 1.0
    reach = encoding.format.element.highest * encoding.format.scale_type.largest
    largest = max(largest, SMALLEST_OUTER_SCALE * reach)
    return reach / largest if divides else largest / reach


def _largest(values: Array) -> Array:
    largest = kernels.active().maxima(values, (values.shape[0], values.shape[1]))
    if not math.isfinite(largest[0, 0]):
        raise NotFiniteError(values)
    return largest


def _row_errors(values: Array, encoding: Encoding, scales: list[float]) -> Array:
    rows, cols = values.shape
    coding = Coding(encoding.format.element, (1, cols), encoding.rounding)
    errors = [kernels.active().errors(values, coding, np.full((rows, 1), scale, np.float32)) for scale in scales]
    return np.hstack(errors).T


def require_scale_range(largest: float, encoding: Encoding) -> None:
    scale_type = encoding.format.scale_type
    if largest > scale_type.largest * encoding.search.divisor:
        raise InvalidValueError(
            f"The value {largest:g} needs a larger scale than {scale_type.name} holds. "
            "Choose another scale type or format, or skip this weight."
        )
