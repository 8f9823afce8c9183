"""Mixture-of-experts weights, between one stack per projection and one matrix per expert."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from narrowcast.errors import InvalidValueError
from narrowcast.models.facts import TRANSFORMERS
from narrowcast.models.families import Family
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import DOWN, GATE, GATE_UP, UP, as_stack, single_expert, stacked_experts
from narrowcast.weights.views import Rows, Stack, Transposed
from narrowcast.weights.weight import Weight


def out_by_in(stack: Weight, weights: Mapping[str, Weight], model: ModelMap) -> Weight:
    """The stack, read as [out, in] matrices."""
    return stack if stack.transposed == _is_in_by_out(stack, weights, model) else Transposed.of(stack)


def _is_in_by_out(stack: Weight, weights: Mapping[str, Weight], model: ModelMap) -> bool:
    module, projection = _require_known(stack)
    gate_up, down = (
        weights.get(f"{module}.{name}") or weights.get(f"{module}.{name}.weight") for name in (GATE_UP, DOWN)
    )
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        # The two shapes together can be read only one way, even where each is square.
        if gate_up.shape[1:] == (2 * down.shape[2], down.shape[1]):
            return False
        if gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1]):
            return True
    hidden = [bool(size == model.setting("hidden_size")) for size in stack.shape[1:]]
    if hidden[0] != hidden[1]:
        return hidden[0] != (projection == DOWN)
    for known in _stacks_in(module, model):
        if known.projection == projection and not model.family.stacked_experts:
            return known.in_by_out
    return model.family.stacked_experts


class _Stored(NamedTuple):
    """A stack, as an architecture's own checkpoints have it."""

    name: str
    projection: str
    in_by_out: bool


def _stacks_in(module: str, model: ModelMap) -> list[_Stored]:
    """Those that hold a module's experts; none where they are stored one by one."""
    if model.family.stacked_experts:
        return [_Stored(f"{module}.{projection}", projection, True) for projection in (GATE_UP, DOWN)]
    stacks = {}
    *_, within = re.split(r"\.\d+\.", module, maxsplit=1)
    for pattern, in_by_out in model.loaders[TRANSFORMERS].language.stacks.items():
        own = pattern.partition(".*.")[2]
        known = as_stack(own.removesuffix(".weight"))
        if known and known[0] == within:
            stacks[known[1]] = _Stored(module.removesuffix(within) + own, known[1], in_by_out)
    return list(stacks.values())


def is_stacked_in_transformers(module: str, model: ModelMap) -> bool:
    """Whether its loader finds these experts only in stacks."""
    return bool(_stacks_in(module, model))


def _require_known(stack: Weight) -> tuple[str, str]:
    known = stacked_experts(stack)
    if known is None or (known[1] == GATE_UP and stack.shape[1] % 2 and stack.shape[2] % 2):
        raise InvalidValueError(
            f"{stack.name}: This looks like a stack of experts, {list(stack.shape)}, in an arrangement that narrowcast "
            f"does not know. Keep it dense with --skip '{stack.layer.rpartition('.')[2]}'."
        )
    return known


def split_experts(stack: Weight, weights: Mapping[str, Weight], model: ModelMap) -> list[Weight]:
    module, projection = _require_known(stack)
    stack = out_by_in(stack, weights, model)
    gate, up, down = model.family.expert_names
    rows = stack.matrix_shape[0]
    if projection != GATE_UP:
        pieces = {{GATE: gate, UP: up, DOWN: down}[projection]: range(rows)}
    elif model.family.interleaved:
        pieces = {gate: range(0, rows, 2), up: range(1, rows, 2)}
    else:
        pieces = {gate: range(rows // 2), up: range(rows // 2, rows)}
    return [
        Rows.of(f"{module}.{expert}.{name}.weight", stack, expert, picked)
        for expert in range(stack.count)
        for name, picked in pieces.items()
    ]


def stack_experts(weights: Iterable[Weight], model: ModelMap) -> list[Weight]:
    """The same weights, with single experts joined into the stacks that the architecture's own checkpoints have."""
    result: list[Weight] = []
    modules: dict[str, dict[tuple[int, str], Weight]] = {}
    stacks_in = functools.cache(lambda module: _stacks_in(module, model))
    for weight in weights:
        expert = single_expert(weight.layer) if len(weight.shape) == 2 else None
        if expert and expert[2] in model.family.expert_names and stacks_in(expert[0]):
            modules.setdefault(expert[0], {})[expert[1:]] = weight
        else:
            result.append(weight)

    gate, up, down = model.family.expert_names
    members_of = {GATE_UP: (gate, up), GATE: (gate,), UP: (up,), DOWN: (down,)}
    for module, found in modules.items():
        count = 1 + max(number for number, _ in found)
        inner, hidden = next(weight.shape[:: -1 if name == down else 1] for (_, name), weight in found.items())
        would_not_be_turned = model.family.turned_by_shape and hidden in (inner, 2 * inner)
        per_expert = sum(len(members_of[stored.projection]) for stored in stacks_in(module))
        for stored in stacks_in(module):
            names = members_of[stored.projection]
            shapes = {weight.shape for (_, name), weight in found.items() if name in names}
            if len(found) != per_expert * count or len(shapes) != 1:
                raise InvalidValueError(
                    f"{module}: Its experts are incomplete or differ in shape, so they cannot be stacked. "
                    "Download the model again."
                )
            members = [[found[number, name] for name in names] for number in range(count)]
            transposed = stored.in_by_out and not would_not_be_turned
            result.append(Stack.of(stored.name, members, model.family.interleaved, transposed))
    return result


def under_its_usual_name(weight: Weight, model: ModelMap) -> Weight:
    """llmcompressor calls all experts' layers alike, and transformers finds Mixtral's only as w1, w2 and w3."""
    names = dict(zip((GATE, UP, DOWN), model.family.expert_names, strict=True))
    expert = single_expert(weight.layer)
    if expert is None or (own := names.get(expert[2], expert[2])) == expert[2]:
        return weight
    layer = f"{expert[0]}.{expert[1]}.{own}"
    is_expected = model.loaders[TRANSFORMERS].place(layer) and not model.loaders[TRANSFORMERS].place(weight.layer)
    return replace(weight, name=layer + weight.name.removeprefix(weight.layer)) if is_expected else weight


def module_names(stack: Weight, family: Family) -> list[str]:
    """What skip lists call a stack: transformers knows its module, and vLLM its single experts."""
    known = stacked_experts(stack)
    if known is None:
        return []
    names = [known[0]]
    for number in range(stack.count):
        names += [f"{known[0]}.{number}.{name}" for name in family.expert_names]
    return names
