"""How it asks each layout's config about a module."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from narrowcast.formats.format import Scheme
from narrowcast.layouts.skip_syntax import Syntax, contained, exact_or_regex, segments
from narrowcast.matching import matchers
from narrowcast.matching.matchers import Matcher
from narrowcast.matching.pattern_set import PatternError, PatternSet
from narrowcast.models import roles
from narrowcast.models.projections import (
    DOWN,
    GATE,
    QKV,
    UP,
    experts_module,
)
from narrowcast.models.sglang_names import renamed
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.sglang.architectures import (
    BA,
    MEMBERS,
    QKV_A,
    QKVZ,
    USUAL,
    SglangArchitecture,
    architecture_of,
    last_part,
    modules_of,
)


class _RefusedError(Exception):
    """SGLang raises an error for this module."""


@dataclass
class _Lookup:
    """One checkpoint's config, as its model's class asks it."""

    subject: Loadable
    architecture: SglangArchitecture
    skipped: list[str] = field(init=False)
    rules: dict[str, Scheme] = field(init=False)

    def __post_init__(self) -> None:
        config = self.subject.stored_config
        assert config is not None
        self.skipped, self.rules = list(config.ignored), dict(config.rules)

    def mapped(self, entries: Iterable[str]) -> list[str]:
        return [renamed(entry, self.architecture.entries) for entry in entries]

    def matcher(self, entries: Iterable[str], syntax: Syntax) -> Callable[[str], list[int]]:
        return PatternSet(entries, syntax, self.subject.label, "quantization config").matching

    def members(self, module: str, also: tuple[str, ...] = ()) -> list[str]:
        """The layers in a fused module, if the class or the matcher itself knows them."""
        own = last_part(module)
        if not module.endswith((*self.architecture.packed, *also)) or own not in MEMBERS:
            return []
        return [module.removesuffix(own) + member for member in MEMBERS[own]]

    def is_listed(self, module: str, matches: Callable[[str], object]) -> bool:
        """By its own name, or by those of all its members."""
        return bool(matches(module)) or _agreed(bool(matches(name)) for name in self.members(module, USUAL)) is True


# Whether the config gives a module the scheme of its tensors, which is None for dense ones.
_Agrees = Callable[[str, Scheme | None], bool]


def _agreed(answers: Iterable[object]) -> object:
    distinct = set(answers)
    if len(distinct) > 1:
        raise _RefusedError
    return next(iter(distinct), None)


def _codes(scheme: Scheme | None) -> object:
    """What a config and a plan say alike of a scheme, whatever type its scales have."""
    return scheme and (scheme.format.element, scheme.format.block)


def _is_experts(module: str) -> bool:
    return last_part(module) == "experts"


def _is_head(module: str) -> bool:
    return last_part(module) == roles.OUTPUT_HEAD


def _bare(name: str) -> str:
    return re.sub(r"^(model\.language_model|language_model\.model|language_model|model)\.", "", name)


def _ending_or_regex(entry: str) -> Iterator[Matcher]:
    yield from exact_or_regex(entry)
    if not entry.startswith("re:"):
        yield matchers.ending_with(f".{entry}")


def _compressed_tensors(lookup: _Lookup) -> _Agrees:
    """layers.quantization.compressed_tensors: a target is tried on a module's name, its class, and its members."""
    assert lookup.subject.stored_config is not None
    usual, schemes = lookup.subject.stored_config.usual, list(lookup.rules.values())
    skips = lookup.matcher(lookup.mapped(lookup.skipped), _ending_or_regex)
    targets = lookup.matcher(lookup.mapped(lookup.rules), exact_or_regex)

    def is_skipped(name: str) -> object:
        return skips(name) or (last_part(name) in (*MEMBERS[QKV], GATE, UP) and skips(f"{name}.linear"))

    def by_name(name: str) -> object:
        positions = targets(name)
        return _codes(schemes[positions[0]]) if positions else None

    def declared(name: str) -> object:
        if lookup.is_listed(name, is_skipped):
            return None
        if _is_head(name):
            return by_name(name)
        found = by_name(name) or _codes(usual) or _agreed(map(by_name, lookup.members(name)))
        if not found:
            raise _RefusedError
        return found

    def agrees(module: str, scheme: Scheme | None) -> bool:
        # Experts are asked for under these names, whatever the checkpoint calls them.
        names = [f"{module}.0.{own}" for own in (GATE, UP, DOWN)] if _is_experts(module) else [module]
        return _agreed(map(declared, names)) == _codes(scheme)

    return agrees


def _hf_fp8(lookup: _Lookup) -> _Agrees:
    """layers.quantization.fp8: it reads the first list that is there, with and without the usual prefix."""
    config = lookup.subject.config
    given = config.get("ignored_layers", config.get("modules_to_not_convert")) or ()
    entries = lookup.mapped(prefix + entry.removeprefix("model.") for entry in given for prefix in ("", "model."))
    skips = lookup.matcher({entry.rstrip(".") for entry in entries}, segments)
    of_experts = "\n".join(entry for entry in entries if ".experts." in entry)

    def agrees(module: str, scheme: Scheme | None) -> bool:
        is_dense = _is_head(module) or lookup.is_listed(module, skips) or (_is_experts(module) and module in of_experts)
        return is_dense == (scheme is None)

    return agrees


# How a module's name starts, and how else it may start in the table of a ModelOpt mix.
_WRAPPERS = {
    "language_model.model.": ("model.language_model.",),
    "model.language_model.": ("language_model.model.", "model."),
    "model.": ("model.language_model.",),
}


def _whole_or_segment(entry: str) -> Iterator[Matcher]:
    outlines, matches = matchers.glob(entry)
    yield Matcher(outlines, lambda name: any(map(matches, (name, *name.split(".")))))


def _modelopt(lookup: _Lookup) -> _Agrees:
    """layers.quantization.modelopt_quant: a mix leaves dense what its table lacks."""
    entries = lookup.mapped(lookup.skipped)
    if lookup.architecture.entries:
        entries += [entry.removeprefix("language_model.") for entry in entries]
    skips, globs = lookup.matcher(entries, segments), lookup.matcher(entries, _whole_or_segment)
    # One block's entry for any of these skips that layer in every block.
    everywhere = {last_part(entry) for entry in entries} & {*MEMBERS[QKV_A], "q_b_proj", "kv_b_proj"}
    table: dict[str, Scheme] = {}
    for name, scheme in zip(lookup.mapped(lookup.rules), lookup.rules.values(), strict=True):
        table[name] = scheme
        table.setdefault(experts_module(name) or name, scheme)

    def is_skipped(module: str) -> bool:
        if globs(module) or globs(module.removeprefix("language_model.")):
            return True
        return any(own in last_part(module) for own in everywhere) or (
            not _is_experts(module) and lookup.is_listed(module, skips)
        )

    def by_name(name: str) -> object:
        names = [name, last_part(name)] if _is_head(name) else [name]
        for start, others in _WRAPPERS.items():
            if name.startswith(start):
                names += [other + name.removeprefix(start) for other in others]
                break
        return next((_codes(table[other]) for other in names if other in table), None)

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if is_skipped(module):
            return scheme is None
        if not table:
            return scheme is not None
        members = lookup.members(module) if last_part(module) in lookup.architecture.packed else []
        return (by_name(module) or _agreed(filter(None, map(by_name, members)))) == _codes(scheme)

    return agrees


def _gptq(lookup: _Lookup) -> _Agrees:
    """layers.quantization.gptq: it knows a dense layer by its tensor's name too, but never asks about experts."""
    skips = lookup.matcher(lookup.skipped, exact_or_regex)
    stored: set[str] = set()
    for weight in lookup.subject.weights:
        if len(weight.shape) == 2:
            stored.update(map(_bare, (weight.layer, *lookup.mapped([weight.layer]))))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if _is_experts(module):
            return scheme is not None
        if _is_head(module):
            return scheme is None or bool(lookup.subject.config.get(roles.OUTPUT_HEAD))
        members = lookup.members(module, (*USUAL, QKVZ, BA))
        if skips(module) or _agreed(bool(skips(name)) for name in members):
            return scheme is None
        is_found = _bare(module) in stored or (bool(members) and all(_bare(name) in stored for name in members))
        return scheme is not None or is_found

    return agrees


def _up_to_a_dot(entry: str) -> Iterator[Matcher]:
    yield Matcher([entry], lambda name: f"{entry.removesuffix('.')}." in f"{name}.")


def _awq(lookup: _Lookup) -> _Agrees:
    """layers.quantization.awq: an entry is any part of a name, though in a fused module it must end at a dot."""
    skips, skips_fused = lookup.matcher(lookup.skipped, contained), lookup.matcher(lookup.skipped, _up_to_a_dot)
    # Where a class lists one parent's fused module, others of that name are not taken apart.
    usual = tuple(own for own in USUAL if own not in map(last_part, lookup.architecture.packed))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if _is_head(module) and not lookup.subject.config.get(roles.OUTPUT_HEAD):
            return scheme is None
        is_dense = lookup.is_listed(module, skips_fused) if lookup.members(module, usual) else bool(skips(module))
        return is_dense == (scheme is None)

    return agrees


def _auto_round(lookup: _Lookup) -> _Agrees:
    """layers.quantization.auto_round: it drops the wrappers' prefixes, and knows only the class's fused modules."""
    assert lookup.subject.stored_config is not None
    blocks = tuple(map(_bare, lookup.subject.stored_config.within))
    patterns = lookup.matcher((entry for entry in lookup.skipped if entry.startswith("re:")), exact_or_regex)
    exact = {_bare(entry) for entry in lookup.skipped}
    exact.update(filter(None, map(experts_module, list(exact))))
    named = {_bare(name) for name in lookup.rules}

    def is_skipped(name: str) -> bool:
        return _bare(name) in exact or bool(patterns(name) or patterns(f"model.{_bare(name)}"))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        is_inside = _bare(module).startswith(blocks) if blocks else not _is_head(module)
        is_listed = is_skipped(module) or _agreed(map(is_skipped, lookup.members(module))) is True
        return (is_listed or not (is_inside or _bare(module) in named)) == (scheme is None)

    return agrees


LOOKUPS = {
    "compressed-tensors": _compressed_tensors,
    "hf-fp8": _hf_fp8,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}


def misread_module(subject: Loadable) -> str | None:
    architecture = architecture_of(subject)
    if architecture is None or subject.layout is None or subject.stored_config is None:
        return None
    modules = modules_of(subject, architecture)
    try:
        agrees = LOOKUPS[subject.layout.name](_Lookup(subject, architecture))
        for module, scheme in modules.items():
            try:
                if not agrees(module, scheme):
                    return module
            except _RefusedError:
                return module
    except PatternError:  # the check of the skip list reports it
        return None
    return None
