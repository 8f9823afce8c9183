"""From a language model's weights to llama.cpp's tensors, by the links of its row."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.models import roles
from narrowcast.models.experts import split_experts
from narrowcast.models.gguf.architecture import Link, Merge
from narrowcast.models.gguf.common import ALWAYS_F32, EXPERT_STACKS, HEAD
from narrowcast.models.gguf.naming import OUTSIDE, Naming, Spot
from narrowcast.models.gguf.settings import Settings
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import DOWN, EXPERT_PROJECTIONS, GATE, UP, single_expert, stacked_experts
from narrowcast.weights.placed import Placed
from narrowcast.weights.rearranged import Gathered, Piled
from narrowcast.weights.weight import Weight

_STACK_OF = dict(zip((GATE, UP, DOWN), EXPERT_STACKS, strict=True))


class Sorted(NamedTuple):
    """A checkpoint's weights, by what becomes of them."""

    language: dict[Spot, Weight]
    others: dict[str, Weight]  # such as a vision tower's
    unused: list[str]  # llama.cpp has no place for them, and computes the same without

    def drafts(self, depth: int) -> int:
        return max([0, *(spot.block + 1 - depth for spot in self.language)])


def sort_weights(weights: Mapping[str, Weight], naming: Naming, settings: Settings) -> Sorted:
    found, row = Sorted({}, {}, []), naming.row
    last = naming.depth + max(settings.num_nextn_predict_layers, bool(row.draft_names))
    for name, weight in weights.items():
        spot = naming.spot(name)
        if name.endswith(roles.ROTARY_TABLE):  # follows from the metadata
            continue
        if spot and spot.block >= last:
            raise InvalidValueError(
                f"{name}: The config declares only {naming.depth} layers. Repair it, or download the model again."
            )
        if re.search(row.left_out, name) or (spot and spot.block >= naming.depth and not row.has_drafts):
            found.unused.append(name)
        elif spot is None:
            found.others[name] = weight
        elif found.language.setdefault(spot, weight) is not weight:
            raise InvalidValueError(f"{name}: It is also stored as {found.language[spot].name}. Remove one of them.")
    return found


def no_such_tensor(name: str, naming: Naming) -> InvalidValueError:
    return InvalidValueError(f"{name}: llama.cpp's {naming.row.name} model has no such tensor. Choose another layout.")


def needs_f32(name: str, weight: Weight) -> bool:
    return len(weight.shape) < 2 or not name.endswith(".weight") or re.search(ALWAYS_F32, name) is not None


def place_language(
    weights: Mapping[Spot, Weight], naming: Naming, settings: Settings, model: ModelMap
) -> dict[str, Placed]:
    row = naming.row
    placed: list[Placed] = []
    outside, inside = ({link.ours: link for link in links} for links in (row.outside, row.block))
    by_name = {weight.name: weight for weight in weights.values()}
    experts: dict[Spot, dict[int, tuple[Weight, Weight]]] = {}  # by stack and number: the matrix, and its source
    for spot, weight in weights.items():
        if link := (outside if spot.block == OUTSIDE else inside).get(spot.own):
            placed += linked(link, spot.block, weight, settings)
            continue
        for matrix in split_experts(weight, by_name, model) if stacked_experts(weight) else [weight]:
            expert = single_expert((naming.spot(matrix.name) or spot).own.removesuffix(".weight"))
            if not expert or expert[0] not in row.experts or expert[2] not in EXPERT_PROJECTIONS:
                raise no_such_tensor(weight.name, naming)
            stack = Spot(spot.block, _STACK_OF[EXPERT_PROJECTIONS[expert[2]]])
            experts.setdefault(stack, {})[expert[1]] = matrix, weight
    placed += [_piled(stack, found, settings) for stack, found in experts.items()]

    tensors: dict[str, Placed] = {}
    for tensor in sorted(placed, key=lambda tensor: Spot.in_gguf(tensor.name).block):
        if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise InvalidValueError(
                f"{tensor.sources[0].name}: It is also stored as {first.sources[0].name}. Remove one of them."
            )
    return tensors


def linked(link: Link, block: int, weight: Weight, settings: Settings) -> Iterator[Placed]:
    views = [weight]
    for edit in link.edits:
        views = edit.forward(views[0], settings)
    if not link.edits and len(weight.shape) not in (1, 2):
        raise InvalidValueError(
            f"{weight.name}: Its shape is {list(weight.shape)}, where llama.cpp takes a vector or a matrix. "
            "Download the model again."
        )
    for number, (own, view) in enumerate(zip(link.theirs, views, strict=True)):
        name = Spot(block, own).gguf_name
        yield Placed.of(
            name,
            view,
            [weight],
            dense_type="F32" if needs_f32(name, view) else None,
            keeps_rows=all(edit.keeps_rows(number, settings) for edit in link.edits),
            columns=link.edits[0].columns(settings) if len(link.edits) == len(views) == 1 else None,
        )


def _piled(stack: Spot, found: Mapping[int, tuple[Weight, Weight]], settings: Settings) -> Placed:
    matrices, sources = zip(*(found[number] for number in sorted(found)), strict=True)
    is_whole = len(found) == settings.num_experts == max(found) + 1
    if not is_whole or {matrix.shape for matrix in matrices} != {matrices[0].shape[-2:]} or not matrices[0].size:
        raise InvalidValueError(
            f"{sources[0].name}: Its block does not have the {settings.num_experts} experts of one shape that the "
            "config declares. Repair the config, or download the model again."
        )
    return Placed.of(stack.gguf_name, Piled.of(matrices), list(dict.fromkeys(sources)))


def joined(name: str, pieces: Sequence[Placed]) -> Placed:
    """One tensor with the rows of them all."""
    if len({(piece.shape[:-2], piece.shape[-1]) for piece in pieces}) > 1:
        raise InvalidValueError(
            f"{pieces[0].sources[0].name}: Its shape does not fit that of {pieces[-1].sources[0].name}, with which "
            "llama.cpp joins it. Download the model again."
        )
    view = Gathered.of(pieces, np.arange(sum(piece.shape[-2] for piece in pieces)))
    return Placed.of(name, view, list(dict.fromkeys(source for piece in pieces for source in piece.sources)))


def with_merge(tensors: Mapping[str, Placed], merge: Merge) -> dict[str, Placed]:
    merged = dict(tensors)
    for block, own in map(Spot.in_gguf, tensors):
        names = [Spot(block, piece).gguf_name for piece in merge.pieces]
        if own == merge.pieces[0] and all(name in tensors for name in names):
            name = Spot(block, merge.name).gguf_name
            merged[name] = joined(name, [merged.pop(piece) for piece in names])
    return merged


def first_missing(tensors: Mapping[str, Placed], naming: Naming, settings: Settings) -> str | None:
    """The name of a weight that every such model has, and this one lacks."""
    # A checkpoint with bare names is of a model without a head, such as one that embeds text.
    needs_head = settings.given.get("tie_word_embeddings") is False and naming.prefix != ""
    for block in range(OUTSIDE, naming.depth):
        for link in naming.row.outside if block == OUTSIDE else naming.row.block:
            is_needed = link.is_needed or (link.ours == HEAD and needs_head)
            if is_needed and Spot(block, link.theirs[0]).gguf_name not in tensors:
                return naming.name(Spot(block, link.ours))
    return None
