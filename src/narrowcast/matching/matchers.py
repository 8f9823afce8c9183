"""The ways to read one pattern. Each gives the answers of `re` or `fnmatch`, and none takes long over any name."""

import fnmatch
import functools
import re
import time
from collections.abc import Callable, Sequence
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from narrowcast.matching.syntax import cost_of, outlines_of

LONGEST_MATCH = 1.0  # seconds of processor time

_LARGEST_EXPRESSION = 100_000
_LONGEST_GLOB = 2_000
_SAFE_STEPS = 2e8  # `re` cannot be interrupted, and takes a fraction of a second for these
_ESCAPED_NAME = re.compile(r"(?P<anywhere>\(\.\*\\\.\)\?)?(?P<name>(?:\w|\\[.-])+)\$")
# To `regex`, `[[:alpha:]]` is a class and `a{e}` allows errors. To `re` they are text. Escapes and counts stay.
_EXTRA_SYNTAX = re.compile(r"\\N\{[^}]*\}|\\.|\{(?:[0-9]+|[0-9]*,[0-9]*)\}|(?P<text>\{|(?<=\[):)", re.DOTALL)


class InvalidExpressionError(Exception):
    pass


class TooCostlyError(Exception):
    """Its text goes on from "The pattern ..."."""


class Matcher(NamedTuple):
    outlines: Sequence[str]  # whatever it matches fits one of these
    matches: Callable[[str], object]


def equal_to(text: str) -> Matcher:
    return Matcher([text], lambda name: name == text)


def containing(text: str) -> Matcher:
    return Matcher([text], lambda name: text in name)


def starting_with(text: str) -> Matcher:
    return Matcher([text], lambda name: name.startswith(text))


def ending_with(text: str) -> Matcher:
    return Matcher([text], lambda name: name.endswith(text))


def is_glob(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def glob(text: str) -> Matcher:
    """As `fnmatch.fnmatchcase`."""
    if not is_glob(text):
        return equal_to(text)
    if len(text) > _LONGEST_GLOB:
        raise TooCostlyError("is too large to compile")
    # fnmatch writes expressions that never backtrack far.
    compiled, outlines, _ = _compile(fnmatch.translate(text))
    return Matcher(outlines, compiled.match)


def escaped_name(text: str) -> Matcher | None:
    r"""As `re.match`, if the text is like `a\.b$` or `(.*\.)?a\.b$`. Configs hold thousands, so they go uncompiled."""
    form = _ESCAPED_NAME.fullmatch(text)
    if form is None:
        return None
    anywhere, spelled = bool(form["anywhere"]), form["name"].replace("\\", "")

    def matches(name: str) -> object:
        if "\n" in name:  # which `.` and `$` treat specially
            return re.match(text, name)
        return name == spelled or (anywhere and name.endswith(f".{spelled}"))

    return Matcher([spelled], matches)


def expression(text: str, whole: bool = False) -> Matcher:
    """As `re.match`, or with `whole` as `re.fullmatch`."""
    if not whole and (plain := escaped_name(text)):
        return plain
    compiled, outlines, longest_safe_name = _compile(text)
    method = "fullmatch" if whole else "match"
    directly, interruptible = getattr(compiled, method), _Interruptible(text, method)
    return Matcher(outlines, lambda name: directly(name) if len(name) <= longest_safe_name else interruptible(name))


@functools.lru_cache(maxsize=256)
def _compile(text: str) -> tuple[re.Pattern[str], list[str], float]:
    """The expression, its outlines, and the length of the longest name on which it is sure to end soon."""
    size = len(text)
    try:
        if size <= _LARGEST_EXPRESSION:
            tree = _parser.parse(text)
            cost = cost_of(tree)
            size = cost.size
        if size > _LARGEST_EXPRESSION:
            raise TooCostlyError("is too large to compile")
        return _compiler.compile(tree), outlines_of(tree), cost.longest_name(_SAFE_STEPS)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise InvalidExpressionError(error) from None


class _Interruptible:
    """An expression that might backtrack without end, run by the `regex` library, which can stop on any thread."""

    def __init__(self, text: str, method: str) -> None:
        self._text, self._method = text, method

    @functools.cached_property
    def _match(self) -> Any:
        import regex  # type: ignore[import-untyped]  # ordinary patterns never need it

        text = _EXTRA_SYNTAX.sub(lambda part: f"\\{part[0]}" if part["text"] else part[0], self._text)
        try:
            return getattr(regex.compile(text, regex.VERSION0), self._method)
        except (regex.error, RecursionError):
            raise TooCostlyError("is too intricate to run under a time limit") from None

    def __call__(self, name: str) -> object:
        if not (name.isascii() and name.isprintable()) and not _is_read_alike(name):
            raise TooCostlyError(f"is too intricate for the unusual letters in {name!a}")
        match, timeout = self._match, LONGEST_MATCH
        start = time.thread_time()
        # Its clock also counts what other threads do, so on a busy machine it runs out early.
        while time.thread_time() - start < LONGEST_MATCH / 2:
            try:
                return match(name, timeout=timeout)
            except TimeoutError:
                timeout *= 2
            except MemoryError:
                break
        raise TooCostlyError("takes too long")


def _is_read_alike(name: str) -> bool:
    """`re` and `regex` class a few letters differently, such as superscripts and combining accents."""
    import regex

    return all(re.findall(kind, name) == regex.findall(kind, name) for kind in (r"\w", r"\d", r"\s", "(?i)i", "(?i)I"))
