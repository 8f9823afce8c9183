"""The ways in which an entry of a config's skip list picks layers."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from narrowcast.matching import matchers
from narrowcast.matching.matchers import InvalidExpressionError, Matcher
from narrowcast.models import roles
from narrowcast.models.roles import Role

# The ways in which an entry may match a layer, cheapest first.
Syntax: TypeAlias = Callable[[str], Iterable[Matcher]]
_PATTERN = re.compile(r"^re:|[*?\[\]()|\\^$+{}]")


class SkipList(NamedTuple):
    """How a layout's loaders read its list of dense layers."""

    syntax: Syntax
    by_runtime: Mapping[str, Syntax] = {}  # where one departs from that
    # What must be listed if it is dense, besides the blocks' linear layers. Other layers get a warning...
    strict: tuple[Role, ...] = ()
    blocks_only: bool = False  # ...unless they lie outside the blocks, which these loaders never quantize,
    spared: tuple[Role, ...] = ()  # or have one of these roles
    names_linear_class: bool = False  # its usual scheme is for a class, of which a server's head is none
    needed: bool = True  # loaders go by the list, not by the tensors
    lists_all: bool = False  # every layer has an entry, so one that has none is expected quantized
    whole_names: bool = False  # in every loader, a plain entry picks only the layer of just that name


EVERY_LINEAR = (roles.ROUTER, roles.HEAD, roles.TOWER)


def _starts(expression: str) -> Iterator[Matcher]:
    with contextlib.suppress(InvalidExpressionError):  # it then matches nothing
        yield matchers.expression(expression)


def _starts_with_segments(entry: str) -> Iterable[Matcher]:
    whole_name = matchers.escaped_name(entry)
    return [whole_name] if whole_name else _starts(rf"(?:{entry})(\.|$)")


def exact(entry: str) -> Iterator[Matcher]:
    yield matchers.equal_to(entry)


def exact_or_regex(entry: str) -> Iterator[Matcher]:
    yield matchers.expression(entry[3:]) if entry.startswith("re:") else matchers.equal_to(entry)


def ending(entry: str) -> Iterator[Matcher]:
    yield matchers.equal_to(entry)
    yield matchers.ending_with(f".{entry}")


def ending_or_start(entry: str) -> Iterator[Matcher]:
    yield matchers.ending_with(entry)
    yield from _starts_with_segments(entry)


def segments(entry: str) -> Iterator[Matcher]:
    yield Matcher([entry], lambda layer: f".{entry}." in f".{layer}.")


def segments_or_start(entry: str) -> Iterator[Matcher]:
    yield from segments(entry)
    yield from _starts_with_segments(entry)


def glob(entry: str) -> Iterator[Matcher]:
    outlines, matches = matchers.glob(entry)
    yield Matcher(outlines, lambda layer: matches(layer) or any(map(matches, layer.split("."))))


def contained(entry: str) -> Iterator[Matcher]:
    yield matchers.containing(entry)


def contained_or_glob(entry: str) -> Iterator[Matcher]:
    yield from contained(entry)
    yield matchers.glob(entry)


def exact_or_omni_name(entry: str) -> Iterator[Matcher]:
    """As `exact`, but it is also tried on the name that the runtime gives a layer."""
    return exact(entry)


def is_plain(entry: str, syntax: Syntax) -> bool:
    return syntax is not exact_or_omni_name and not _PATTERN.search(entry)


def plainly(syntax: Syntax) -> Syntax:
    """A plain name can match only layers that contain it, so the syntax need not compile it for any other."""

    def read(entry: str) -> Iterable[Matcher]:
        if not is_plain(entry, syntax):
            return syntax(entry)
        return [Matcher([entry], lambda layer: entry in layer and any(way.matches(layer) for way in syntax(entry)))]

    return read
