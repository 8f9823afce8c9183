"""Patterns that pick layers by name.

After `re:` comes a regular expression, anchored at the start. Anything else is a name or a glob that must cover whole
dotted segments, anywhere in the name and in any letter case: `mlp.gate` picks neither `mlp.gate_proj` nor
`shared_mlp.gate`. A layer's `.weight` may be spelled out.
"""

from collections.abc import Iterable, Iterator

from narrowcast.errors import InvalidValueError
from narrowcast.matching.matchers import Matcher, containing, expression, glob, is_glob
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.names import as_text_only


class Patterns:
    """Many patterns at once. A long list costs a layer little more than a short one."""

    def __init__(self, patterns: Iterable[str], subject: str = "skip", part: str = "") -> None:
        self._patterns, self._subject, self._part = list(patterns), subject, part
        self._expressions = PatternSet(self._patterns, _as_expression, subject, part)
        self._segments = PatternSet(self._patterns, _as_segments, subject, part)

    def __reduce__(self) -> tuple[object, ...]:
        """Configs are copied and pickled, and a `PatternSet` cannot be."""
        return Patterns, (self._patterns, self._subject, self._part)

    def matching(self, names: Iterable[str]) -> list[int]:
        """The positions, in order, of the patterns that pick any of a layer's names."""
        found: set[int] = set()
        for name in dict.fromkeys(names) if self._patterns else ():
            found.update(self._expressions.matching(name, f"{name}.weight"))
            found.update(self._segments.matching(f".{name.lower()}."))
        return sorted(found)


def _as_expression(pattern: str) -> Iterator[Matcher]:
    if pattern.startswith("re:"):
        yield expression(pattern.removeprefix("re:"))


def _as_segments(pattern: str) -> Iterator[Matcher]:
    """For a name in lower case, between dots."""
    if pattern.startswith("re:"):
        return
    segments = pattern.strip().strip(".").lower().removesuffix(".weight")
    if not segments:
        raise InvalidValueError("A layer pattern is empty. Give a name, a glob, or 're:' and a regular expression.")
    # A multimodal model's list must still hold when only its language model is loaded.
    for spelling in {segments, as_text_only(segments)}:
        yield glob(f"*.{spelling}.*") if is_glob(spelling) else containing(f".{spelling}.")
