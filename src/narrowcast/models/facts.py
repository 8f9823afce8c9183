"""What each runtime's loader does with an architecture's stored matrices, as `tests/sweep.py` recorded it.

Names are patterns, with `*` for each number.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from narrowcast.models import roles
from narrowcast.models.projections import FUSED
from narrowcast.models.tables import look_up

FILE_NAME = "facts.jsonl"
TRANSFORMERS, VLLM = "transformers", "vLLM"

# The kinds of module that hold a matrix.
LINEAR, EXPERTS, OTHER = "linear", "experts", "other"
UNKNOWN = "unknown"  # a layer that the model had not, as it was built
DENSE = "dense"  # a linear layer that the loader builds dense, whatever the config says

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Facts(msgspec.Struct, omit_defaults=True):
    kind: str  # `model_type`
    runtime: str
    layers: dict[str, list[str]]  # the kind of module that holds each, then its names where they are not the layer's
    inner: list[str] = []  # the kinds of the language model inside it, as it was built
    prefix: str = ""  # that the loader adds to the names of a model without its head
    tied: dict[str, list[str]] = {}  # by class: linear layers that may have no tensor of their own
    stacks: dict[str, bool] = {}  # tensors that hold all of a block's experts, and whether as [in, out] matrices
    unstacks: list[str] = []  # values of quant_method under which it builds each expert as linear layers instead


class Place(NamedTuple):
    kind: str
    modules: tuple[str, ...]  # as the loader looks them up in a config


def pattern_of(name: str) -> tuple[str, list[str]]:
    """And the numbers that its stars stand for."""
    return _NUMBER.sub("*", name), _NUMBER.findall(name)


def filled(pattern: str, numbers: Sequence[str]) -> str:
    for number in numbers:
        pattern = pattern.replace("*", number, 1)
    return pattern


def facts_of(kind: str, runtime: str) -> Facts | None:
    return look_up("narrowcast.models", FILE_NAME, Facts, kind=kind, runtime=runtime)


class Loader:
    """One runtime's facts applied to one model. A language model that is new to its wrapper brings its own."""

    def __init__(self, runtime: str, kinds: Sequence[str]) -> None:
        outer = facts_of(kinds[0], runtime) if kinds else None
        self.outer = outer or Facts("", runtime, {})
        self.is_as_built = len(kinds) < 2 or kinds[-1] in (kinds[0], *self.outer.inner)
        self.inner = None if self.is_as_built else facts_of(kinds[-1], runtime)
        self.language = self.inner or self.outer
        self.is_known = bool(outer or self.inner)
        self._templates: dict[str, Place | None] = {}

    def place(self, layer: str) -> Place | None:
        """None for a layer of which nothing is known."""
        if not self.is_known:
            return None
        pattern, numbers = pattern_of(layer)
        if pattern not in self._templates:
            self._templates[pattern] = self._template(pattern)
        template = self._templates[pattern]
        return template and Place(template.kind, tuple([filled(module, numbers) for module in template.modules]))

    @property
    def has_experts(self) -> bool:
        """Whether the model had any, as it was built."""
        layers = self.outer.layers | self.language.layers
        return any(kind == EXPERTS or "expert" in pattern for pattern, (kind, *_) in layers.items())

    @functools.cached_property
    def partners(self) -> dict[tuple[str, str], tuple[str, ...]]:
        """The siblings that it merges into one matrix, by the last two parts of any one's name."""
        merged: dict[tuple[str, str], list[str]] = {}
        for pattern, (kind, *modules) in (self.outer.layers | self.language.layers).items():
            parent, _, member = pattern.rpartition(".")
            for module in modules if kind == LINEAR else ():
                merged.setdefault((parent, module), []).append(member)
        partners = {}
        for (parent, _), members in sorted(merged.items(), key=lambda item: len(item[1])):
            for member in members if len(members) > 1 else ():
                partners[parent.rpartition(".")[2], member] = _in_order(members)
        return partners

    def _template(self, pattern: str) -> Place | None:
        blocks, star, within = pattern.partition(".*.")
        renamed = self._renamed_blocks.get(blocks, blocks)
        if self.inner and star and not roles.TOWER.fits(pattern):
            for own, (kind, *modules) in self.inner.layers.items():
                if own.partition(".*.")[2] == within:
                    return Place(kind, tuple(f"{renamed}.*.{name.partition('.*.')[2]}" for name in modules or [own]))
        start = f"{self.outer.prefix}."
        if recorded := self.outer.layers.get(pattern):
            return Place(recorded[0], tuple(recorded[1:] or [pattern]))
        if recorded := self.outer.layers.get(start + pattern):  # saved without its head, and loaded with or without
            modules = recorded[1:] or [start + pattern]
            return Place(recorded[0], (*modules, *(module.removeprefix(start) for module in modules)))
        for kind, *modules in self.outer.layers.values():
            if pattern in modules:  # saved under the loader's own names
                return Place(kind, (pattern,))
        return Place(UNKNOWN, (renamed + star + within,)) if renamed != blocks else None

    @functools.cached_property
    def _renamed_blocks(self) -> dict[str, str]:
        """What the loader calls each list of blocks."""
        renamed = {}
        for pattern, (_, *modules) in self.outer.layers.items():
            if modules and ".*." in pattern and ".*." in modules[0]:
                renamed[pattern.partition(".*.")[0]] = modules[0].partition(".*.")[0]
        return renamed


def _in_order(members: list[str]) -> tuple[str, ...]:
    """As they lie in the merged matrix, as far as the usual groups tell."""
    usual = [name for group in FUSED for name in group]
    return tuple(sorted(members, key=lambda name: usual.index(name) if name in usual else len(usual)))
