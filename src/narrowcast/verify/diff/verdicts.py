"""From a measure to a verdict."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowcast.errors import InvalidValueError
from narrowcast.verify.diff.statistics import Measure

IDENTICAL, SAME_VALUES, WITHIN_ROUNDING = "identical", "same-values", "within-rounding"
TUNED, DIFFERENT, RESHAPED, MISSING, EXTRA = "tuned", "different", "reshaped", "missing", "extra"
VERDICTS = (IDENTICAL, SAME_VALUES, WITHIN_ROUNDING, TUNED, DIFFERENT, RESHAPED, EXTRA, MISSING)  # best first

# Error feedback moves codes in nearly every row, by a step or two, and keeps the weight's size and mean.
_TUNED_LEAST_ROWS = 0.75
_TUNED_MOST_ERROR = 0.5
_TUNED_MOST_GAIN = 0.1
# Against the steps' energy. Plain rounding leaves a twelfth; GPTQ on SmolLM2 left up to a third, and 8 in one row.
_TUNED_MOST_NOISE = 1.0
_TUNED_MOST_ROW_NOISE = 32.0
_RECOMPUTED_ERROR = 2**-22  # adding one, or an exponential, and its inverse: a rounding or two in float32


class Mistake(NamedTuple):
    code: str
    text: str


class Kinds(NamedTuple):
    """How many of the two sides were rounded: with steps that we know, and without."""

    coded: int
    decoded: int = 0
    recomputed: bool = False  # neither was, but one is stored as a function of its values, in float32


def verdict_of(measure: Measure, kinds: Kinds) -> str:
    tally = measure.tally
    if not tally.unequal:
        return IDENTICAL if measure.identical else SAME_VALUES
    if kinds.recomputed:
        is_close = not tally.not_finite and tally.largest_error <= _RECOMPUTED_ERROR * max(1, tally.peak)
        return WITHIN_ROUNDING if is_close else DIFFERENT
    if tally.not_finite or not any(kinds) or (tally.peak**2 > 1e-30 and not tally.actual_energy):
        return DIFFERENT
    if kinds.coded and _rescaled(measure, kinds):
        return DIFFERENT
    # Against exact values the codes themselves can be judged, which is far stricter than the bound.
    if not tally.exceeding and not (kinds == Kinds(1) and measure.misrounded):
        return WITHIN_ROUNDING
    return TUNED if _looks_tuned(measure, kinds) else DIFFERENT


def _rescaled(measure: Measure, kinds: Kinds) -> bool:
    """Two FP4 steps together are so wide that even a doubled scale stays inside them; the energies still tell."""
    tally = measure.tally
    if not measure.likeness > 0.9 or not 0 < 16 * tally.peak**2 <= tally.expected_energy:
        return False  # a few outliers can all round one way
    drift = abs(math.log(tally.actual_energy / tally.expected_energy)) / 2
    variety = measure.size * tally.peak**2 / tally.expected_energy  # so can a constant or a ternary weight
    proportional = measure.likeness > 1 - 1e-4
    return (proportional and variety > 8 and drift > 0.015) or (kinds.coded == 2 and variety > 2 and drift > 0.25)


def _looks_tuned(measure: Measure, kinds: Kinds) -> bool:
    tally = measure.tally
    unbiased = abs(tally.signed) <= tally.absolute / 4 + 4 * math.sqrt(tally.noise)
    small = measure.relative_error <= _TUNED_MOST_ERROR and abs(measure.gain - 1) <= _TUNED_MOST_GAIN
    if kinds.decoded:
        return small and unbiased
    widespread = measure.suspect_rows >= _TUNED_LEAST_ROWS * measure.live_rows
    if kinds.coded == 2:  # the bound is so wide that tuning crosses it only here and there, but never in a cluster
        scattered = measure.most_exceeding <= 2 + 8 * tally.exceeding / max(measure.live_rows, 1)
        widespread |= scattered and tally.unequal >= measure.size / 20
    return (
        small
        and unbiased
        and widespread
        and tally.noise <= _TUNED_MOST_NOISE * tally.step_energy
        and measure.worst_row <= _TUNED_MOST_ROW_NOISE
    )


@dataclass(frozen=True)
class Standard:
    """Which verdicts pass."""

    exact: bool = False
    allow_tuned: bool = False

    def __post_init__(self) -> None:
        if self.exact and self.allow_tuned:
            raise InvalidValueError(
                "--exact passes only equal values, so it cannot allow tuned ones. Give one of the two."
            )

    def passes(self, verdict: str) -> bool:
        worst = SAME_VALUES if self.exact else TUNED if self.allow_tuned else WITHIN_ROUNDING
        return VERDICTS.index(verdict) <= VERDICTS.index(worst)


passes = Standard().passes


@dataclass(frozen=True)
class Comparison:
    """How one tensor differs from what was expected. The errors are NaN where the two cannot be subtracted."""

    verdict: str  # a word for how close the two are; docs/verify.md lists them
    ok: bool  # passes
    equal: bool  # exactly, in value
    max_abs_err: float = math.nan  # the largest difference between two decoded values
    mean_abs_err: float = math.nan  # and the mean of them all
    num_exceed: int = 0  # further apart than both sides' steps together
    num_clipped: int = 0  # as far, but because a code was at the end of its range
    num_misrounded: int = 0  # codes that encoding the dense side with the stored scales does not give
    numel: int = 0  # how many values were compared
    snr_db: float = math.nan  # the expected values' energy over that of the differences, in decibels
    cause: str | None = None  # the stable name of a known mistake that explains a failure
    detail: str | None = None  # a sentence about it, for people

    @staticmethod
    def of(
        measure: Measure, kinds: Kinds, verdict: str, ok: bool, cause: str | None, detail: str | None
    ) -> "Comparison":
        tally = measure.tally
        spoilt = math.nan if tally.not_finite else 0.0
        return Comparison(
            verdict,
            ok,
            not tally.unequal,
            tally.largest_error + spoilt,
            tally.absolute / max(measure.size, 1) + spoilt,
            int(tally.exceeding),
            int(tally.clipped),
            measure.misrounded if kinds == Kinds(1) else 0,
            measure.size,
            snr_db(tally.expected_energy, tally.noise) + spoilt,
            cause,
            detail,
        )

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, which has None for NaN and infinity."""
        return {key: finite(value) if isinstance(value, float) else value for key, value in vars(self).items()}


def snr_db(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
