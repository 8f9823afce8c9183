"""From llama.cpp's tensors and keys back to a language model's weights and config, by the links of its row."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from narrowcast.containers.gguf import ARCHITECTURE_KEY
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import FaultError
from narrowcast.layouts.gguf import metadata as keys
from narrowcast.models.gguf import rope
from narrowcast.models.gguf.architecture import Architecture, Config, Link
from narrowcast.models.gguf.common import EXPERT_STACKS, OUTPUT, TOKENS
from narrowcast.models.gguf.edits import mismatch
from narrowcast.models.gguf.naming import OUTSIDE, Naming, Spot
from narrowcast.models.gguf.settings import Count, Settings, UnfollowedError, parse
from narrowcast.models.gguf.table import ARCHITECTURES
from narrowcast.models.projections import DOWN, GATE_UP
from narrowcast.weights.rearranged import Gathered
from narrowcast.weights.views import Rows
from narrowcast.weights.weight import Weight

_ALWAYS_GIVEN = ("block_count", "embedding_length")


class Interpretation(NamedTuple):
    """A file, as a model of one row."""

    naming: Naming
    settings: Settings
    config: Config
    unread: list[str]  # keys that this config does not express


def architecture_name(files: ModelFiles) -> str:
    return parse(files.metadata.get(ARCHITECTURE_KEY, "unnamed"), str, files.label)


def best_reading(stored: Mapping[str, Weight], files: ModelFiles, kind: object) -> Interpretation | str:
    """By a row for that `model_type` if one fits, and else by the row that loses least. Or why there is none."""
    name = architecture_name(files)
    readings, obstacles = [], []
    for row in ARCHITECTURES:
        if row.name != name:
            continue
        try:
            reading = _reading(row, stored, files)
        except (FaultError, UnfollowedError):
            # llama.cpp loads nothing without these. Any other key may be of a variant that the row does not know.
            for key in _ALWAYS_GIVEN:
                parse(files.metadata.get(f"{name}.{key}"), Count, files.label, f"{name}.{key}")
            reading = "these settings"
        if isinstance(reading, str):
            obstacles.append(reading)
        else:
            readings.append(reading)
    if readings:
        return min(readings, key=lambda reading: (kind not in reading.naming.row.kinds, len(reading.unread)))
    why_not = f"narrowcast has no map of names for the architecture '{name}'"
    return f"{why_not} with {obstacles[0]}" if obstacles else why_not


def _reading(row: Architecture, stored: Mapping[str, Weight], files: ModelFiles) -> Interpretation | str:
    if strange := _first_strange(row, stored):
        return f"'{strange}'"
    flat = keys.from_metadata(row, files.metadata, files.label)
    factors = {name: stored[name] for name in rope.TENSORS if name in stored}
    scaling = None
    if all(weight.dtype == "F32" and len(weight.shape) == 1 for weight in factors.values()):
        scaling = rope.of_tensors(
            row, flat, {name: np.asarray(own.load()) for name, own in factors.items()}, files.label
        )
    if scaling is None:
        return f"a '{min(factors)}' that does not fit its other rotary settings"
    flat |= scaling | _of_tensors(row, stored, files.metadata)
    settings = row.settings(keys.as_config(row, flat), files.label)
    flat |= row.implied(stored, settings)
    settings = row.settings(keys.as_config(row, flat), files.label)
    if not row.when(settings):
        return "these kinds of layer"
    unread = keys.unread_keys(row, settings, files.metadata, files.label)
    if f"{row.name}.rope.dimension_count" in unread:  # the order of rows depends on it
        return "rotary embeddings on a part of each head"
    naming = Naming(row, settings.num_hidden_layers, "" if files.metadata.get(keys.BARE_KEY) is True else row.prefix)
    return Interpretation(naming, settings, keys.for_transformers(row, flat, settings), unread)


def _links(row: Architecture, block: int) -> dict[str, Link]:
    """By the name of each tensor."""
    return {name: link for link in reversed(row.outside if block == OUTSIDE else row.block) for name in link.theirs}


def _first_strange(row: Architecture, names: Collection[str]) -> str | None:
    """A tensor that the row does not know, or that lacks the others with which it makes up a weight."""
    outside, inside = _links(row, OUTSIDE), _links(row, 0)
    whole = {*(merge.name for merge in row.merges), *(EXPERT_STACKS if row.experts else ())}
    for name in names:
        block, own = Spot.in_gguf(name)
        if link := (outside if block == OUTSIDE else inside).get(own):
            if any(Spot(block, partner).gguf_name not in names for partner in link.theirs):
                return name
        elif own not in (rope.TENSORS if block == OUTSIDE else whole):
            return name
    return None


def _of_tensors(row: Architecture, stored: Mapping[str, Weight], metadata: Mapping[str, Any]) -> Config:
    """The settings that show in which tensors there are, and in the tokenizer."""
    present = {Spot.in_gguf(name).own for name in stored}
    config: Config = {setting: name in present for setting, name in row.flags.items()}
    for setting, name in row.heights.items():
        config |= {setting: stored[name].matrix_shape[0]} if name in stored else {}
    config |= {"vocab_size": stored[TOKENS].matrix_shape[0]} if TOKENS in stored else {}
    config["tie_word_embeddings"] = OUTPUT not in stored
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        if type(token) is int or ours == "pad":  # a class's own id for padding may lie outside this vocabulary
            config[f"{ours}_token_id"] = token if type(token) is int else None
    return config


def restored(stored: Mapping[str, Weight], naming: Naming, settings: Settings) -> dict[str, Weight]:
    row, tensors = naming.row, dict(_unmerged(stored, naming.row, settings))
    weights: dict[str, Weight] = {}
    outside, inside = _links(row, OUTSIDE), _links(row, 0)
    for (block, own), tensor in tensors.items():
        if own in EXPERT_STACKS:
            if len(tensor.shape) != 3 or tensor.count != settings.num_experts or not tensor.size:
                raise mismatch(tensor, f"{settings.num_experts} experts")
            for weight in _experts(Spot(block, own), tensors, naming):
                weights[weight.name] = weight
        elif (link := (outside if block == OUTSIDE else inside).get(own)) and own == link.theirs[0]:
            views = [tensors[Spot(block, partner)] for partner in link.theirs]
            for edit in reversed(link.edits):
                views = [edit.back(views, settings)]
            name = naming.name(Spot(block, link.ours))
            weights[name] = replace(views[0], name=name)
    return weights


def _experts(spot: Spot, tensors: Mapping[Spot, Weight], naming: Naming) -> Iterator[Weight]:
    """One by one where that loads, since it keeps the codes of a gate and an up projection that differ in type."""
    row, stack, (gate, up, down) = naming.row, tensors[spot], EXPERT_STACKS
    module = naming.name(Spot(spot.block, f"{row.experts[0]}."))
    if not row.only_stacks:
        projection = row.expert_names[EXPERT_STACKS.index(spot.own)]
        for number in range(stack.count):
            yield Rows.of(f"{module}{number}.{projection}.weight", stack, number, range(stack.shape[1]))
    elif spot.own == down:
        yield replace(stack, name=f"{module}{DOWN}")
    elif spot.own == gate:
        partner = tensors.get(Spot(spot.block, up))
        if partner is None or partner.shape != stack.shape:
            raise mismatch(stack, "up projections of the same shape")
        yield replace(Gathered.of([stack, partner], np.arange(2 * stack.shape[1])), name=f"{module}{GATE_UP}")


def _unmerged(stored: Mapping[str, Weight], row: Architecture, settings: Settings) -> Iterator[tuple[Spot, Weight]]:
    merges = {merge.name: merge for merge in row.merges}
    for name, tensor in stored.items():
        spot = Spot.in_gguf(name)
        if spot.own not in merges:
            yield spot, tensor
            continue
        shares, rows = merges[spot.own].shares(settings), tensor.matrix_shape[0]
        if len(tensor.shape) < 2 or not tensor.size or not all(shares) or rows % sum(shares):
            raise mismatch(tensor, f"parts in the proportion {list(shares)}")
        orders = np.split(np.arange(rows), np.cumsum(shares[:-1]) * (rows // sum(shares)))
        for piece, order in zip(merges[spot.own].pieces, orders, strict=True):
            yield Spot(spot.block, piece), Gathered.of([tensor], order)
