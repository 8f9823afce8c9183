"""Which tensor of one checkpoint is which of another, whatever the naming and the stacking of experts."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from narrowcast.checkpoint.source import Component, Source
from narrowcast.errors import InvalidValueError
from narrowcast.models import roles
from narrowcast.models.diffusion.encoder_files import named_like
from narrowcast.models.diffusion.renaming import DIFFUSERS, NATIVE, naming_of, translated
from narrowcast.models.experts import split_experts
from narrowcast.models.family import Family
from narrowcast.models.names import FILE_PREFIXES
from narrowcast.models.projections import GATES_AND_UPS, stacked_experts
from narrowcast.verify.diff.pairs import Pair
from narrowcast.weights.weight import Weight

_PARTNER = {**dict(GATES_AND_UPS), **{up: gate for gate, up in GATES_AND_UPS}}


@dataclass
class Matching:
    """Names are those of the expected side, where it has the tensor."""

    pairs: list[Pair] = field(default_factory=list)
    missing: dict[str, Weight] = field(default_factory=dict)
    extra: dict[str, Weight] = field(default_factory=dict)
    components: list[tuple[Component, Component]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def match_sources(expected: Source, actual: Source) -> Matching:
    matching = Matching()
    ours, theirs = ({component.folder: component for component in s.components} for s in (expected, actual))
    if ("" in ours) != ("" in theirs):
        pipeline, single = (theirs, ours[""]) if "" in ours else (ours, theirs[""])
        closest = _closest(single, pipeline.values())
        if len(pipeline) > 1:
            matching.warnings.append(
                f"Only '{closest.folder}' of the pipeline is compared with {single.files.label}. "
                "To choose another, give its folder."
            )
        pipeline.clear()
        pipeline[""] = closest
    for folder in {**ours, **theirs}:
        if folder in ours and folder in theirs:
            _match_components(ours[folder], theirs[folder], matching)
        else:
            component, lone = (ours[folder], matching.missing) if folder in ours else (theirs[folder], matching.extra)
            lone |= {component.prefix + name: weight for name, weight in component.weights.items()}
    return matching


def _closest(single: Component, components: Iterable[Component]) -> Component:
    def shared(other: Component) -> int:
        return max(len(b.weights.keys() & _renamed(a, b).keys()) for a, b in ((single, other), (other, single)))

    return max(components, key=shared)


def _match_components(expected: Component, actual: Component, matching: Matching) -> None:
    ours, theirs = expected.weights, named_like(actual.weights, expected.weights) or _renamed(actual, expected)
    if (expected.model.naming, actual.model.naming) == (NATIVE, DIFFUSERS) and _has_fused_layers(expected.model.family):
        ours, theirs = _renamed(expected, actual), actual.weights
    if both := _as_counterparts(expected, actual, matching):
        ours, theirs = both
    elif both := _as_counterparts(actual, expected, matching):
        theirs, ours = both
    ours, theirs = _unstacked(ours, theirs, expected), _unstacked(theirs, ours, actual)
    if any(side.layout and side.layout.rebuilds_config for side in (expected, actual)):
        ours, theirs = ({n: w for n, w in s.items() if not n.endswith(roles.ROTARY_TABLE)} for s in (ours, theirs))
    our_head, their_head = _tied_head(ours, theirs, expected), _tied_head(theirs, ours, actual)
    for component, head in ((expected, our_head), (actual, their_head)):
        matching.warnings += [f"{component.files.label} ties {name}, so its embedding is compared." for name in head]
    ours, theirs = ours | our_head, theirs | their_head
    found = match_weights(*({expected.prefix + name: w for name, w in side.items()} for side in (ours, theirs)))
    matching.pairs += found.pairs
    matching.missing |= found.missing
    matching.extra |= found.extra
    matching.components.append((expected, actual))


def _as_counterparts(
    model: Component, placed: Component, matching: Matching
) -> tuple[dict[str, Weight], dict[str, Weight]] | None:
    """Both sides' weights, where the second's layout has tensors of its own and holds only a part of some models."""
    if not placed.layout or placed.layout is model.layout:
        return None
    counterpart = placed.layout.read_like(placed.files, model.files.config, model.weights)
    if counterpart is None:
        return None
    if left_out := counterpart.left_out:
        matching.warnings.append(
            f"{len(left_out)} tensors, such as {left_out[0]}, have no place in {placed.files.label}, "
            "and are not compared."
        )
    return counterpart.others, counterpart.weights


def _tied_head(weights: dict[str, Weight], other: dict[str, Weight], component: Component) -> dict[str, Weight]:
    """Some tools store a tied head and some do not. The side without one runs on its embedding, so that stands in."""
    heads = [name for name in other if name.endswith(f"{roles.OUTPUT_HEAD}.weight") and name not in weights]
    embeddings = [weight for name, weight in weights.items() if name.endswith(f"{roles.TOKEN_TABLE}.weight")]
    is_tied = component.model.setting("tie_word_embeddings") is True
    return {heads[0]: embeddings[0]} if is_tied and len(heads) == len(embeddings) == 1 else {}


def match_weights(expected: dict[str, Weight], actual: dict[str, Weight]) -> Matching:
    """By name alone."""
    matching = Matching(extra={name: weight for name, weight in actual.items() if name not in expected})
    for name, weight in expected.items():
        if name in actual:
            partner = _partner(name)
            matching.pairs.append(Pair(name, weight, actual[name], expected.get(partner) if partner != name else None))
        else:
            matching.missing[name] = weight
    return matching


def _partner(name: str) -> str:
    return ".".join(_PARTNER.get(segment, segment) for segment in name.split("."))


def _renamed(component: Component, like: Component) -> dict[str, Weight]:
    """A component's weights, under the spelling that has most names in common with another's."""
    weights, wanted = component.weights, like.weights.keys()
    spellings = [weights]
    if not wanted >= weights.keys():
        ours, theirs = _prefix(weights), _prefix(wanted)
        bare = {name.removeprefix(ours): weight for name, weight in weights.items()}
        spellings += [_prefixed(theirs, weights), _prefixed(theirs, bare), bare]
        for family in dict.fromkeys(side.model.family for side in (component, like)):
            style = naming_of([name.removeprefix(theirs) for name in wanted], family)
            # A fused layer is cut where it can be, since its pieces may have codes that cannot be joined.
            is_cut_there = style == NATIVE and _has_fused_layers(family)
            if style and style != naming_of(bare, family) and not is_cut_there:
                spellings.append(_prefixed(theirs, _translated(bare, family, style)))
    return dict(max(spellings, key=lambda spelling: len(wanted & spelling.keys())))


def _has_fused_layers(family: Family) -> bool:
    return any(len(row.diffusers) > 1 for row in family.names)


def _translated(weights: dict[str, Weight], family: Family, naming: str) -> dict[str, Weight]:
    with contextlib.suppress(InvalidValueError):  # a damaged model stays as it is, and finds no match
        return {own.weight.name: own.weight for own in translated(weights, family, naming)}
    return weights


def _prefixed(prefix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {prefix + name: weight for name, weight in weights.items()}


def _prefix(names: Collection[str]) -> str:
    return next((prefix for prefix in FILE_PREFIXES if all(name.startswith(prefix) for name in names)), "")


def _unstacked(weights: dict[str, Weight], other: dict[str, Weight], component: Component) -> dict[str, Weight]:
    """Stacks of experts taken apart, unless the other side stacks that block's experts in the same way."""
    modules = {name: known[0] for name, weight in weights.items() if (known := stacked_experts(weight))}
    others = {name: known[0] for name, weight in other.items() if (known := stacked_experts(weight))}
    unlike = {
        module
        for name, module in (modules | others).items()
        if name not in modules or name not in others or weights[name].shape != other[name].shape
    }
    result = dict(weights)
    for name in (name for name, module in modules.items() if module in unlike):
        with contextlib.suppress(InvalidValueError):  # a stack that we cannot read stays, and finds no match
            singles = {w.name: w for w in split_experts(weights[name], component.weights, component.model)}
            if singles and result.keys().isdisjoint(singles):
                del result[name]
                result |= singles
    return result
