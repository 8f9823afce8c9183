"""What can be told of a regular expression without running it, from the tree that `re` itself parses it into."""

import math
from typing import Any, NamedTuple

from narrowcast.matching.outlines import GAP

_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
_ONE_LETTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_LOOKAROUNDS = ("ASSERT", "ASSERT_NOT")
_MOST_OUTLINES = 32
_SIZE_OF_GROUP = 20  # `regex` takes quadratic time to compile a run of groups


def outlines_of(tree: Any) -> list[str]:
    """An outline for each alternative. Whatever the expression matches fits one of them."""
    outlines, common = [""], ""
    for operator, argument in tree:
        # Under (?i), `re` has rules of its own for the case of other letters.
        if operator.name == "LITERAL" and argument < 128:
            common += chr(argument)
            continue
        choices = _choices(operator.name, argument)
        if len(choices) == 1:
            common += choices[0]
        elif len(outlines) * len(choices) > _MOST_OUTLINES:
            common += GAP
        else:
            outlines = [outline + common + choice for outline in outlines for choice in choices]
            common = ""
    return [outline + common for outline in outlines]


def _choices(kind: str, argument: Any) -> list[str]:
    if kind == "AT" or kind in _LOOKAROUNDS:
        return [""]
    if kind == "SUBPATTERN":
        return outlines_of(argument[-1])
    if kind == "ATOMIC_GROUP":
        return outlines_of(argument)
    choices = []
    if kind == "BRANCH":
        for alternative in argument[1]:
            choices += outlines_of(alternative)
    elif kind == "IN" and all(member.name == "LITERAL" and code < 128 for member, code in argument):
        choices = [chr(code) for _, code in argument]
    return choices or [GAP]


class Cost(NamedTuple):
    """On a name of n letters, backtracking tries at most `ways * (n + 1) ** loops` paths of `size` steps."""

    size: int = 1  # with counted repeats written out, so also the work of compiling it
    ways: float = 1
    loops: int = 0

    def longest_name(self, steps: float) -> float:
        """The length up to which a name is sure to be answered within so many steps."""
        spare = steps / self.ways / self.size
        if spare < 1:
            return -1
        return float(spare ** (1 / self.loops)) - 1 if self.loops else math.inf


def cost_of(tree: Any) -> Cost:
    size, ways, loops = 1, 1.0, 0
    for operator, argument in tree:
        if operator.name == "LITERAL":
            size += 1
            continue
        part = _cost_of_part(operator.name, argument)
        size, ways, loops = size + part.size, ways * part.ways, loops + part.loops
    return Cost(size, ways, loops)


def _cost_of_part(kind: str, argument: Any) -> Cost:
    if kind == "SUBPATTERN":
        inner = cost_of(argument[-1])
        return inner._replace(size=inner.size + _SIZE_OF_GROUP)
    if kind in _LOOKAROUNDS:
        return cost_of(argument[-1])
    if kind == "ATOMIC_GROUP":
        return cost_of(argument)
    if kind == "BRANCH":
        sizes, ways, loops = zip(*map(cost_of, argument[1]), strict=True)
        return Cost(sum(sizes), sum(ways), max(loops))
    if kind in _REPEATS:
        return _cost_of_repeat(*argument)
    if kind == "IN":
        return Cost(_size_of_set(argument))
    if kind == "GROUPREF_EXISTS":
        return Cost(cost_of(argument[1]).size + cost_of(argument[2] or ()).size, math.inf)
    return Cost() if kind == "AT" or kind in _ONE_LETTER else Cost(ways=math.inf)


def _cost_of_repeat(least: int, most: int, body: Any) -> Cost:
    once = cost_of(body)
    size = once.size * (least + 1)
    if most <= 1:
        return Cost(size, once.ways + 1, once.loops)
    if len(body) == 1 and body[0][0].name in _ONE_LETTER:
        return Cost(size, loops=int(most > least))
    return Cost(size, math.inf)


def _size_of_set(members: Any) -> int:
    """Compiling a set fills a table up to its highest letter."""
    size = 0
    for member, argument in members:
        highest = argument[1] if member.name == "RANGE" else argument if member.name == "LITERAL" else 0
        size += 1 + min(highest, 0xFFFF) // 128
    return size
