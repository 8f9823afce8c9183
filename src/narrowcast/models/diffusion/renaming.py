"""Going between a diffusion model's two sets of names, where one native layer may be several of diffusers'."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.models.family import Family, Renaming
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.weights.rearranged import Gathered, GatheredColumns
from narrowcast.weights.views import Rows
from narrowcast.weights.weight import Weight

NATIVE, DIFFUSERS = "native", "diffusers"


class Spelled(NamedTuple):
    """One native tensor or layer, under both sets of names."""

    native: str
    diffusers: tuple[str, ...]
    swaps_halves: bool = False


class Translated(NamedTuple):
    """A weight under the other set of names, and the weights that it is made from."""

    weight: Weight
    sources: Sequence[Weight]


def naming_of(names: Collection[str], family: Family) -> str | None:
    """Which names a checkpoint uses; None where the family has only one set."""
    if family.native_signature is None:
        return None
    return NATIVE if any(map(re.compile(family.native_signature).search, names)) else DIFFUSERS


def spelled(name: str, family: Family, naming: str | None, others: Collection[str] = ()) -> Spelled:
    """`name` is a tensor's or a layer's, in `naming`. `others` are the model's, which settle a row that needs one."""
    bare = DENOISER_PREFIX.sub("", name)
    for row, pattern in _patterns(family, naming or NATIVE):
        found = pattern.fullmatch(bare)
        is_ruled_out = found and row.needs and naming == DIFFUSERS and not any(n.startswith(row.needs) for n in others)
        if found and not is_ruled_out:
            number, rest = found.groupdict().get("number") or "", found["rest"]
            native, *pieces = (own.replace("*", number) + rest for own in (row.native, *row.diffusers))
            return Spelled(native, tuple(pieces), row.swaps_halves)
    return Spelled(bare, (bare,))


@functools.cache
def _patterns(family: Family, naming: str) -> list[tuple[Renaming, re.Pattern[str]]]:
    patterns = []
    for row in family.names:
        for own in [row.native] if naming == NATIVE else row.diffusers:
            patterns.append((row, name_pattern(own)))
    return patterns


def name_pattern(name: str) -> re.Pattern[str]:
    """For one name of a row. Its groups are the `number` that the star stands for, and the `rest` after the name."""
    start = re.escape(name).replace(r"\*", r"(?P<number>\d+)")
    return re.compile(rf"{start}(?P<rest>(\..*)?)")


def translated(
    weights: Mapping[str, Weight], family: Family, naming: str, shares_scales: bool = False
) -> list[Translated]:
    """All the weights under `naming`, given them under the other one.

    `shares_scales` promises that the pieces of a fused layer have equal tensor-wide scales, so that they keep their
    codes when they are joined.
    """
    results, done = [], set()
    for name, weight in weights.items():
        both = spelled(name, family, DIFFUSERS if naming == NATIVE else NATIVE, weights)
        if naming == DIFFUSERS:
            pieces = _cut(weight, piece_rows(weight, weights, len(both.diffusers)))
            made = [(own, piece, [weight]) for own, piece in zip(both.diffusers, pieces, strict=True)]
        elif len(both.diffusers) == 1:
            made = [(both.native, weight, [weight])]
        elif both.native in done:
            continue
        else:
            members = _members(name, both, weights)
            made = [(both.native, _reordered(members, shares_scales), members)]
            done.add(both.native)
        for own, view, sources in made:
            if both.swaps_halves and is_shift_and_scale(weight, weights):
                view = _reordered([view], order=np.roll(np.arange(view.shape[0]), view.shape[0] // 2))
            results.append(Translated(replace(view, name=own), sources))
    return results


def is_shift_and_scale(weight: Weight, weights: Mapping[str, Weight]) -> bool:
    return weight.shape[0] == 2 * _width(weight, weights)


def piece_rows(fused: Weight, weights: Mapping[str, Weight], count: int) -> list[range]:
    """Queries, keys and values are equally tall. Where a fourth piece follows them, they are square."""
    height = fused.shape[0] if fused.shape else 1
    if count == 1:
        return [range(height)]
    each = height // 3 if count == 3 else _width(fused, weights)
    starts = [*range(0, count * each, each or 1), height]
    if not each or (height % 3 if count == 3 else height <= 3 * each):
        raise InvalidValueError(
            f"{fused.name}: Its {height} rows are not the {count} layers that diffusers makes of them. "
            "Choose a layout that keeps its names, such as that of a lone .safetensors file."
        )
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def _width(weight: Weight, weights: Mapping[str, Weight]) -> int:
    """Of its layer's matrix, if it is a bias."""
    matrix = weights.get(weight.name.removesuffix("bias") + "weight", weight)
    return matrix.shape[-1] if len(matrix.shape) == 2 else 0


def _cut(weight: Weight, spans: Sequence[range]) -> list[Weight]:
    if len(spans) == 1:
        return [weight]
    if len(weight.shape) == 1:
        return [_reordered([weight], order=np.array(span)) for span in spans]
    return [Rows.of(weight.name, weight, 0, span) for span in spans]


def _members(name: str, both: Spelled, weights: Mapping[str, Weight]) -> list[Weight]:
    prefix = name.removesuffix(DENOISER_PREFIX.sub("", name))
    members = [weights.get(prefix + piece) for piece in both.diffusers]
    for piece, member in zip(both.diffusers, members, strict=True):
        if member is None or len(member.shape) not in (1, 2) or member.shape[1:] != weights[name].shape[1:]:
            raise InvalidValueError(
                f"{name}: It is joined with {piece} to make {both.native}, but that tensor is missing or has another "
                "width. Download the model again."
            )
    return [member for member in members if member]


def _reordered(members: Sequence[Weight], shares_scales: bool = False, order: np.ndarray | None = None) -> Weight:
    """By default, all the rows of one member after those of the other."""
    order = np.arange(sum(member.shape[0] for member in members)) if order is None else order
    if len(members[0].shape) == 1:
        return GatheredColumns.of(members, order)
    return Gathered.of(members, order, shares_scales)
