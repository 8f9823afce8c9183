"""What every set of kernels takes and promises."""

from typing import NamedTuple, Protocol

from narrowcast.formats.bits import Array
from narrowcast.formats.elements import Element, ScaleType

# Keeps every block's step, and its reciprocal, a normal float32.
SMALLEST_OUTER_SCALE = 2.0**-116


class Coding(NamedTuple):
    """How a matrix is cut into blocks and its values rounded."""

    element: Element
    block: tuple[int, int]
    rounding: str = "rint"


class ScaleSearch(NamedTuple):
    """How a block's extreme value becomes its scale.

    The plain scale is `extreme / divisor`, with the outer scale taken out, rounded to `scale_type`. For powers of
    two it is the difference of the two exponents, plus one if the extreme's float32 mantissa exceeds `bump_above`.
    Each of `offsets`, added to the plain scale's float32 bits, gives a candidate; the first with the least squared
    error wins.
    """

    scale_type: ScaleType
    largest: float
    divisor: float
    follows_sign: bool = False
    bump_above: int = 0
    outer: float = 1.0
    outer_divides: bool = False
    offsets: tuple[int, ...] = ()


class Kernels(Protocol):
    """Matrices are 2-D, C-contiguous and not empty. A step is the float32 value that one unit of a code is worth."""

    def maxima(self, values: Array, block: tuple[int, int]) -> Array:
        """Each block's largest magnitude; NaN where it holds one."""

    def errors(self, values: Array, coding: Coding, steps: Array) -> Array:
        """Each block's sum of squared rounding errors, in steps."""

    def encode(self, values: Array, coding: Coding, steps: Array, codes: Array) -> None:
        """Fill `codes` with `values / steps`, rounded, saturated and packed."""

    def quantize(self, values: Array, coding: Coding, search: ScaleSearch, codes: Array, scales: Array) -> float:
        """Choose `scales`, then encode. Returns the largest magnitude; the output is void unless that is finite."""

    def quantize_nested(
        self, values: Array, coding: Coding, search: ScaleSearch, width: int, codes: Array, scales: Array, outer: Array
    ) -> float:
        """Fill `outer` with a float32 scale for every `width` values of a row, and `quantize` the quotients."""

    def decode(
        self,
        codes: Array,
        coding: Coding,
        steps: Array,
        zero_points: Array | None,
        out: Array,
        minima: Array | None = None,
    ) -> float:
        """Fill `out` with `(code - zero point) * step - minimum`. Returns the largest magnitude before rounding."""
