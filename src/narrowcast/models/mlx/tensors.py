"""A model's weights as mlx-lm holds them, and back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.models import roles
from narrowcast.models.diffusion.renaming import Translated
from narrowcast.models.experts import split_experts
from narrowcast.models.mlx.architectures import UNKNOWN_ARCHITECTURE, MlxArchitecture, Renames, architecture_of
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import DOWN, GATE, GATE_UP, UP, single_expert, stacked_experts
from narrowcast.weights.rearranged import AxisMoved, Gathered, GatheredColumns, Piled, Recomputed
from narrowcast.weights.views import Rows, Transposed
from narrowcast.weights.weight import Weight

_CONVOLUTION = re.compile(r"(conv|patch_embed)[^.]*(\.proj)?\.weight$")
# mlx-lm cuts this layer of latent attention into one matrix for each head's keys, turned, and one for its values.
_LATENT, _LATENT_KEYS, _LATENT_VALUES = ".kv_b_proj.weight", ".embed_q.weight", ".unembed_out.weight"
_GATE_UP_BIAS, _DOWN_BIAS = f".{GATE_UP}_bias", f".{DOWN}_bias"  # of interleaved experts


def is_cut_on_loading(weight: Weight) -> bool:
    return weight.name.endswith(_LATENT)


def is_left_out(name: str, model: ModelMap) -> bool:
    """mlx-lm refuses a tensor that it has no place for."""
    is_tied_head = model.ties_head and model.table_role(name.removesuffix(".weight")) is roles.HEAD
    return is_tied_head or model.is_in_any_draft(name) or name.endswith(roles.ROTARY_TABLE)


def adds_one(name: str, row: MlxArchitecture) -> bool:
    return re.search(row.adds_one_to, name) is not None and not roles.TOWER.fits(name)


def renamed(name: str, prefixes: Renames, pieces: Renames = ()) -> str:
    if fitting := [pair for pair in prefixes if name.startswith(pair[0])]:
        old, new = max(fitting, key=lambda pair: len(pair[0]))
        name = new + name.removeprefix(old)
    for old, new in pieces:
        name = name.replace(old, new)
    return name


def to_mlx(weights: Sequence[Weight], model: ModelMap) -> list[Translated]:
    row, by_name = architecture_of(model.config), {weight.name: weight for weight in weights}
    if row is UNKNOWN_ARCHITECTURE:  # any edit could make mlx-lm think that its own were made too
        return [Translated(weight, [weight]) for weight in weights]
    has_experts = any(stacked_experts(weight) or single_expert(weight.layer) for weight in weights)
    result: list[Translated] = []
    stacks: dict[str, dict[int, tuple[Weight, Weight]]] = {}
    for weight in weights:
        for own in split_experts(weight, by_name, model) if stacked_experts(weight) else [weight]:
            if (expert := single_expert(own.layer)) and len(own.shape) == 2:
                projection = dict(row.expert_names).get(expert[2], expert[2])
                name = f"{expert[0].removesuffix('experts')}{row.experts}.{projection}.weight"
                stacks.setdefault(name, {})[expert[1]] = own, weight
            else:
                result += [Translated(piece, [weight]) for piece in _edited(own, row, has_experts)]
    for name, found in stacks.items():
        if len(found) != max(found) + 1 or len({own.shape for own, _ in found.values()}) > 1:
            raise InvalidValueError(
                f"{next(iter(found.values()))[1].layer}: The experts of its block are incomplete or differ in shape, "
                "so they cannot be stacked. Download the model again."
            )
        members, sources = zip(*(found[number] for number in range(len(found))), strict=True)
        result.append(Translated(replace(Piled.of(members), name=name), list(dict.fromkeys(sources))))
    pieces = row.pieces if has_experts else row.pieces + row.dense_pieces
    return [Translated(replace(own, name=renamed(own.name, row.prefixes, pieces)), sources) for own, sources in result]


def _edited(weight: Weight, row: MlxArchitecture, has_experts: bool) -> Iterator[Weight]:
    name = weight.name
    for layer, module in () if has_experts else row.joined_gate_and_up:
        if weight.layer.endswith(layer):
            stem, half = weight.layer.removesuffix(layer) + module, weight.shape[0] // 2
            yield Rows.of(f"{stem}.{GATE}.weight", weight, 0, range(half))
            yield Rows.of(f"{stem}.{UP}.weight", weight, 0, range(half, 2 * half))
            return
    if name.endswith(_GATE_UP_BIAS):
        for first, projection in enumerate((GATE, UP)):
            half_of = GatheredColumns.of([weight], np.arange(first, weight.shape[-1], 2))
            yield replace(half_of, name=f"{name.removesuffix(_GATE_UP_BIAS)}.{projection}.bias")
    elif name.endswith(_DOWN_BIAS):
        yield replace(weight, name=f"{name.removesuffix(_DOWN_BIAS)}.{DOWN}.bias")
    elif len(weight.shape) > 2 and _CONVOLUTION.search(name):
        yield AxisMoved.between(weight, 1, -1)
    elif adds_one(name, row):
        yield Recomputed.of(weight, weight.shape, "x + 1")
    else:
        yield weight


def from_mlx(stored: Mapping[str, Weight], config: Mapping[str, object]) -> dict[str, Weight]:
    """mlx-lm also takes tensors as transformers has them, and those stay as they are."""
    row = architecture_of(config)
    stack = re.compile(rf"(.*\.){re.escape(row.experts)}\.(\w+)\.(weight|bias)")
    has_experts = any(map(stack.fullmatch, stored))
    pieces = row.pieces if has_experts else row.pieces + row.dense_pieces
    weights = {}
    for name, weight in stored.items():
        name = renamed(name, _reversed(row.prefixes), _reversed(pieces))
        weights[name] = replace(weight, name=name)
    convolutions = [own for own in weights.values() if len(own.shape) > 2 and _CONVOLUTION.search(own.name)]
    is_edited = all(_has_channels_last(own) for own in convolutions if not roles.TOWER.fits(own.name))
    for weight in filter(_has_channels_last, convolutions):
        weights[weight.name] = AxisMoved.between(weight, -1, 1)

    for name, weight in list(weights.items()):
        if is_edited and adds_one(name, row):
            weights[name] = Recomputed.of(weight, weight.shape, "x - 1")
        elif (match := stack.fullmatch(name)) and match[3] == "weight" and len(weight.shape) == 3:
            del weights[name]
            projection = dict(reversed(_reversed(row.expert_names))).get(match[2], match[2])
            for number in range(weight.count):
                own = f"{match[1]}experts.{number}.{projection}.weight"
                weights[own] = Rows.of(own, weight, number, range(weight.shape[1]))
        elif match and match[3] == "bias":
            _join_biases(weights, f"{match[1]}{row.experts}")
        elif name.endswith(_LATENT_KEYS):
            _join_latent(weights, name.removesuffix(_LATENT_KEYS))
        for layer, module in () if has_experts else row.joined_gate_and_up:
            if name.endswith(f".{module}.{GATE}.weight"):
                _join_halves(weights, name.removesuffix(f"{module}.{GATE}.weight"), module, layer)
    return weights


def _reversed(renames: Renames) -> Renames:
    return tuple((theirs, own) for own, theirs in renames)


def _has_channels_last(convolution: Weight) -> bool:
    """Unless its shape shows otherwise: a depthwise kernel has one channel, and a picture's kernel is square."""
    shape = convolution.shape
    return not (shape[1] == 1 < shape[2] if len(shape) == 3 else shape[-1] == shape[-2] != shape[-3])


def _take(weights: dict[str, Weight], *names: str) -> list[Weight]:
    """All of them, or none."""
    return [weights.pop(name) for name in names] if all(name in weights for name in names) else []


def _join_biases(weights: dict[str, Weight], module: str) -> None:
    if halves := _take(weights, f"{module}.{GATE}.bias", f"{module}.{UP}.bias"):
        in_turns = np.arange(2 * halves[0].shape[-1]).reshape(2, -1).T.ravel()
        weights[module + _GATE_UP_BIAS] = replace(GatheredColumns.of(halves, in_turns), name=module + _GATE_UP_BIAS)
    for down in _take(weights, f"{module}.{DOWN}.bias"):
        weights[module + _DOWN_BIAS] = replace(down, name=module + _DOWN_BIAS)


def _join_halves(weights: dict[str, Weight], block: str, module: str, layer: str) -> None:
    if halves := _take(weights, *(f"{block}{module}.{projection}.weight" for projection in (GATE, UP))):
        _put_rows(weights, f"{block}{layer}.weight", halves)


def _join_latent(weights: dict[str, Weight], attention: str) -> None:
    if both := _take(weights, attention + _LATENT_KEYS, attention + _LATENT_VALUES):
        keys, values = Transposed.of(both[0]), both[1]
        heads = [(own, head) for head in range(keys.count) for own in (keys, values)]
        pieces = [Rows.of(own.name, own, head, range(own.matrix_shape[0])) for own, head in heads]
        _put_rows(weights, attention + _LATENT, pieces)


def _put_rows(weights: dict[str, Weight], name: str, members: Sequence[Weight]) -> None:
    weights[name] = replace(Gathered.of(members, np.arange(sum(own.shape[0] for own in members))), name=name)
