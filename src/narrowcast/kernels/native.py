"""One compiled instruction set, behind the same calls as the NumPy definition."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import DENSE_TYPES, Array
from narrowcast.formats.elements import ROUNDINGS, Element
from narrowcast.formats.format import grid
from narrowcast.kernels._codec import Target
from narrowcast.kernels.spec import SMALLEST_OUTER_SCALE, Coding, ScaleSearch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DENSE_INDEX = {dtype: index for index, dtype in enumerate(DENSE_TYPES.values())}


def dense_fields(values: Array) -> tuple[Array, int]:
    return values.view(np.uint8), DENSE_INDEX[values.dtype]


@functools.cache
def element_fields(e: Element) -> tuple[object, ...]:
    special_codes = e.highest_code, e.infinity_code, e.nan_code
    return e.bits, e.integer, e.mantissa_bits, e.bias, e.lowest, e.highest, *special_codes, e.table


def _coded(values: Array, coding: Coding) -> tuple[Array, int, tuple[int, int], tuple[object, ...], int]:
    return *dense_fields(values), coding.block, element_fields(coding.element), ROUNDINGS.index(coding.rounding)


def search_fields(search: ScaleSearch) -> tuple[object, ...]:
    kind = search.scale_type
    scale_type = kind.dtype.itemsize, kind.mantissa_bits, kind.bias, kind.smallest, search.largest
    plain = search.follows_sign, search.divisor, search.bump_above, search.outer, search.outer_divides
    return *scale_type, *plain, search.offsets


def _checked(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The binding refuses arrays of the wrong size or type; this makes that an error of ours."""

    @functools.wraps(method)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return method(*arguments, **keywords)
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            cause = error if isinstance(error, ValueError) else "an array has the wrong type, axes or block"
            raise InvalidValueError(
                f"The parts of a quantized tensor do not fit together: {cause}. Make it anew."
            ) from error

    return call


@dataclass(frozen=True)
class NativeKernels:
    target: Target

    @_checked
    def maxima(self, values: Array, block: tuple[int, int]) -> Array:
        out = np.empty(grid(block, *values.shape), np.float32)
        self.target.maxima(*dense_fields(values), block, out)
        return out

    @_checked
    def errors(self, values: Array, coding: Coding, steps: Array) -> Array:
        out = np.empty(steps.shape, np.float32)
        self.target.errors(*_coded(values, coding), steps, out)
        return out

    @_checked
    def encode(self, values: Array, coding: Coding, steps: Array, codes: Array) -> None:
        self.target.encode(*_coded(values, coding), steps, codes)

    @_checked
    def quantize(self, values: Array, coding: Coding, search: ScaleSearch, codes: Array, scales: Array) -> float:
        return self.target.quantize(*_coded(values, coding), search_fields(search), codes, scales.view(np.uint8))

    @_checked
    def quantize_nested(
        self, values: Array, coding: Coding, search: ScaleSearch, width: int, codes: Array, scales: Array, outer: Array
    ) -> float:
        outputs = codes, scales.view(np.uint8), outer
        return self.target.quantize_nested(
            *_coded(values, coding), search_fields(search), width, SMALLEST_OUTER_SCALE, *outputs
        )

    @_checked
    def decode(
        self,
        codes: Array,
        coding: Coding,
        steps: Array,
        zero_points: Array | None,
        out: Array,
        minima: Array | None = None,
    ) -> float:
        element = element_fields(coding.element)
        return self.target.decode(codes, coding.block, element, steps, zero_points, minima, *dense_fields(out))
