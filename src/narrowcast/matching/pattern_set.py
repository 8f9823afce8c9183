"""A list of patterns that is asked about one name after another, and is refused if it would stall the run."""

import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from narrowcast.errors import Fault, FaultError, InvalidValueError
from narrowcast.matching.matchers import LONGEST_MATCH, InvalidExpressionError, Matcher, TooCostlyError
from narrowcast.matching.outlines import OutlineIndex

# Seconds of this thread's processor time, so waiting for a busy machine costs nothing. Each allowance is many times
# what ordinary patterns need; what goes beyond it comes out of the reserve.
_RESERVE = 2.0
_TO_COMPILE = 2e-3
_TO_COMPILE_A_LETTER = 2e-5
_TO_SEARCH_THE_INDEX = 1e-3
_TO_MATCH = 5e-5
_MATCHES_FOR_A_NAME = 20  # any further ones get no allowance of their own

_SIMPLIFY = "Write it more simply, or list the layers by name."
_SHOWN_LETTERS = 120


class PatternError(FaultError, InvalidValueError):
    """A pattern is invalid or would stall the run. It may be a checkpoint's fault, or an argument's."""


class _Reserve:
    def __init__(self) -> None:
        self._seconds = _RESERVE

    def covers(self, seconds: float, allowance: float) -> bool:
        # No step of ours is longer than a match may be. The rest was a pause of the garbage collector.
        self._seconds = min(self._seconds + allowance - min(seconds, LONGEST_MATCH), _RESERVE)
        return self._seconds > 0


class PatternSet:
    """`read` gives the matchers of a pattern, any of which will do. Errors name the `subject`, and its `part`."""

    def __init__(
        self, patterns: Iterable[str], read: Callable[[str], Iterable[Matcher]], subject: str, part: str = ""
    ) -> None:
        self._patterns, self._subject, self._part = list(patterns), subject, part
        self._matchers: list[tuple[int, Callable[[str], object]]] = []  # each after its pattern's position
        self._index = OutlineIndex()
        self._for_patterns, self._for_index = _Reserve(), _Reserve()
        self._seconds = [0.0] * len(self._patterns)
        self._tried: set[int] = set()
        self._refusal: Fault | None = None
        for position, pattern in enumerate(self._patterns):
            start = time.thread_time()
            try:
                for matcher in read(pattern):
                    for outline in matcher.outlines:
                        self._index.add(outline, len(self._matchers))
                    self._matchers.append((position, matcher.matches))
            except InvalidExpressionError as error:
                self._refuse(position, f"is no regular expression ({error})", "Repair it.")
            except TooCostlyError as error:
                self._refuse(position, str(error))
            self._charge(position, time.thread_time() - start, self._to_compile(position))

    def matching(self, *names: str) -> list[int]:
        """The positions, in order, of the patterns that match any of the names."""
        if self._refusal:  # a caller that goes on to the next name must not wait again
            raise PatternError(self._refusal)
        found: set[int] = set()
        for name in names if self._matchers else ():
            self._match(name, found)
        return sorted(found)

    def _match(self, name: str, found: set[int]) -> None:
        start = time.thread_time()
        candidates = self._index.fitting(name)
        now = time.thread_time()
        if not self._for_index.covers(now - start, _TO_SEARCH_THE_INDEX):
            self._refuse_slowest()
        for turn, number in enumerate(candidates):
            position, matches = self._matchers[number]
            if position in found:
                continue
            try:
                if matches(name):
                    found.add(position)
            except TooCostlyError as error:
                self._refuse(position, str(error))
            allowance = _TO_MATCH if turn < _MATCHES_FOR_A_NAME else 0
            if number not in self._tried:  # it may have been compiled only now
                self._tried.add(number)
                allowance += self._to_compile(position)
            start, now = now, time.thread_time()
            self._charge(position, now - start, allowance)

    def _to_compile(self, position: int) -> float:
        return _TO_COMPILE + _TO_COMPILE_A_LETTER * len(self._patterns[position])

    def _charge(self, position: int, seconds: float, allowance: float) -> None:
        self._seconds[position] += seconds
        if not self._for_patterns.covers(seconds, allowance):
            self._refuse_slowest()

    def _refuse_slowest(self) -> NoReturn:
        longest = max(self._seconds)
        position = self._seconds.index(longest)
        if longest > sum(self._seconds) / 2:
            self._refuse(position, "takes too long")
        self._refuse(position, f"is the slowest of {len(self._patterns):,} that together take too long")

    def _refuse(self, position: int, why: str, remedy: str = _SIMPLIFY) -> NoReturn:
        pattern = self._patterns[position]
        shown = pattern if len(pattern) <= _SHOWN_LETTERS else f"{pattern[:_SHOWN_LETTERS]}..."
        place = f" in its {self._part}" if self._part else ""
        self._refusal = Fault("bad-config", self._subject, f"The pattern '{shown}'{place} {why}.", remedy)
        raise PatternError(self._refusal) from None
