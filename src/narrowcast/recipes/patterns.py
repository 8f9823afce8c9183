"""Patterns that pick layers by name."""

import fnmatch
import functools
import re
from collections.abc import Callable

from narrowcast.errors import InvalidValueError


def matches(pattern: str, layer: str) -> bool:
    """Whether a pattern picks a layer.

    After `re:` comes a regular expression, anchored at the start. Anything else is a name or a glob that must cover
    whole dotted segments, anywhere in the name: `mlp.gate` picks neither `mlp.gate_proj` nor `shared_mlp.gate`.
    """
    return bool(compile_pattern(pattern)(layer))


@functools.lru_cache(maxsize=1 << 16)
def compile_pattern(pattern: str) -> Callable[[str], object]:
    if pattern.startswith("re:"):
        try:
            expression = re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidValueError(f"The pattern '{pattern}' is no regular expression ({error}). Repair it.") from None
        return lambda layer: expression.match(layer) or expression.match(layer + ".weight")
    segments = pattern.strip().strip(".")
    if not segments:
        raise InvalidValueError("A layer pattern is empty. Give a name, a glob, or 're:' and a regular expression.")
    if not is_wildcard(segments):
        return lambda layer: f".{segments}." in f".{layer}.weight."
    glob = re.compile(fnmatch.translate(f"*.{segments}.*"))
    return lambda layer: glob.match(f".{layer}.") or (segments.endswith("weight") and glob.match(f".{layer}.weight."))


def is_wildcard(pattern: str) -> bool:
    return pattern.startswith("re:") or any(mark in pattern for mark in "*?[")
