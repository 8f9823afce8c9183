"""Scale rules: how each one turns a block's extreme value into a scale."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.elements import ROUNDINGS, Element
from narrowcast.formats.format import Format
from narrowcast.kernels.spec import ScaleSearch

SCALE_RULES = ("search", "max", "floor", "ceil", "even")
_POWER_OF_TWO_RULES = ("floor", "ceil", "even")

# Search candidates, as distances from the plain scale in float32 bits. An octave is 2**23, and an eighth of one is
# an E4M3 code. The plain scale comes first, so it wins ties.
_OCTAVE = 1 << 23
_POWER_OF_TWO_OFFSETS = (0, _OCTAVE, -_OCTAVE)
_FLOAT_OFFSETS = tuple(eighths * _OCTAVE // 8 for eighths in (0, -1, 1, -2, 2, 3, 4, 5, 6))
_INTEGER_OFFSETS = tuple(
    steps * _OCTAVE // 32 for steps in (0, 1, 2, -1, -2, -3, -4, -5, -6, -8, -10, -12, -14, -16, -20, -24)
)


@dataclass(frozen=True)
class Encoding:
    """A format, and how its codes are chosen."""

    format: Format
    scale_rule: str
    rounding: str

    @staticmethod
    def of(format: Format, scale_rule: str | None = None, rounding: str | None = None) -> "Encoding":
        if not (format.element.writable or format.is_fitted):
            raise InvalidValueError(f"{format.label} can be read but not made. Run 'narrowcast formats' for a choice.")
        if format.zero_point and not takes_zero_points(format):
            raise InvalidValueError(
                f"{format.name} cannot have zero points. They go with int4 and int8-channel, under float scales."
            )
        return Encoding(format, *Encoding.check(format, scale_rule, rounding))

    @staticmethod
    def check(format: Format, scale_rule: str | None, rounding: str | None) -> tuple[str, str]:
        """The rule and the mode in their one spelling, or the format's defaults."""
        default_rule = "search" if format.element.bits < 8 else "max"
        rule = parse_choice("scale rule", default_rule if scale_rule is None else scale_rule, SCALE_RULES)
        if rule in _POWER_OF_TWO_RULES and not format.scale_type.powers_of_two:
            raise InvalidValueError(
                f"The scale rule '{rule}' picks a power of two, but {format.name} has {format.scale_type.name} scales "
                "here. Use 'max' or 'search'."
            )
        mode = parse_choice("rounding mode", "rint" if rounding is None else rounding, ROUNDINGS)
        if format.needs_grid_search and mode != "rint":
            raise InvalidValueError(f"{format.label} is only rounded to nearest, not by '{mode}'. Leave that out.")
        return rule, mode

    @property
    def unsearched(self) -> "Encoding":
        """With the scales that a search starts from."""
        plain = "floor" if self.format.scale_type.powers_of_two else "max"
        return replace(self, scale_rule=plain) if self.scale_rule == "search" else self

    @property
    def unrotated(self) -> "Encoding":
        """For values that have been rotated already."""
        return replace(self, format=self.format.unrotated)

    @functools.cached_property
    def search(self) -> ScaleSearch:
        element, scale_type = self.format.element, self.format.scale_type
        offsets = _INTEGER_OFFSETS if element.integer else _FLOAT_OFFSETS
        if scale_type.powers_of_two:
            offsets = _POWER_OF_TWO_OFFSETS
        # No code times its scale may overflow float32.
        finite = 2.0 ** (127 - math.floor(math.log2(max(-element.lowest, element.highest))))
        return ScaleSearch(
            scale_type,
            largest=min(scale_type.largest, finite),
            divisor=-element.lowest if self.format.signed_scale else element.highest,
            follows_sign=self.format.signed_scale,
            bump_above=_bump_above(self.scale_rule, element),
            offsets=offsets if self.scale_rule == "search" else (),
        )


def takes_zero_points(format: Format) -> bool:
    is_plain = not (format.fixed or format.minima or format.rotation or format.outer)
    return is_plain and format.element.integer and format.block[0] == 1 and format.scale_type.dtype.itemsize > 1


def _bump_above(rule: str, element: Element) -> int:
    """The largest float32 mantissa of a block maximum that keeps the OCP exponent."""
    precision = element.bits - 2 if element.integer else element.mantissa_bits
    return {
        "floor": _OCTAVE - 1,
        "search": _OCTAVE - 1,
        "ceil": 0,
        "max": int(np.float32(element.highest).view(np.int32)) % _OCTAVE,
        "even": _OCTAVE - (_OCTAVE >> (precision + 1)) - 1,
    }[rule]
