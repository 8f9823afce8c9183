"""From the tensors that an adapter holds for one layer to the change that they make."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from narrowcast.checkpoint.lora_terms import Generalized, Hadamard, Kronecker, LowRank, Orthogonal, Term, Whole
from narrowcast.containers.entry import Entry
from narrowcast.errors import InvalidValueError
from narrowcast.models.names import without_processor


class Magnitudes(NamedTuple):
    """DoRA: after the change, each row or each column is scaled to a length of its own."""

    entry: Entry
    are_pefts: bool  # PEFT divides a row by its new length, and ComfyUI by its old one

    @property
    def by_column(self) -> bool:
        shape = self.entry.shape
        return not self.are_pefts and len(shape) > 1 and shape[0] == 1 and shape[1] > 1


@dataclass(frozen=True, eq=False)
class Delta:
    """What an adapter does to one tensor: it adds `strength * scale * term`, unless a later field says otherwise."""

    entry: Entry  # the one that messages name
    target: str  # the tensor's name, as the adapter spells it
    term: Term
    scale: float
    strength: float
    magnitudes: Magnitudes | None = None
    replaces: bool = False  # the term is the new value, at any strength
    widens: bool = False  # the layer gains the inputs that it lacks, as zeros

    @property
    def key(self) -> str:
        return self.entry.name


@dataclass(frozen=True)
class Trained:
    """One layer of an adapter."""

    path: str
    name: str
    parts: dict[str, Entry]  # by role
    setting: Callable[[str], Any]  # from the adapter's config, for this layer
    strength: float

    def broken(self, cause: str) -> InvalidValueError:
        return InvalidValueError(f"{self.path}: '{self.name}' {cause}. Download it again.")

    def low_rank(self, up: str, down: str, core: str = "", turned_by_core: bool = True) -> LowRank:
        parts = self.parts
        if up in parts and down in parts:
            term = LowRank(parts[up], parts[down], parts.get(core), core in parts and turned_by_core)
            if term.is_sound:
                return term
        raise self.broken(f"lacks its {up} or {down} matrix, or their ranks differ")

    def alpha(self) -> float | None:
        alpha = self.setting("alpha")
        if "alpha" in self.parts and self.parts["alpha"].nbytes:
            alpha = float(self.parts["alpha"].read().ravel()[0]) or None
        if not isinstance(alpha, int | float | None) or not math.isfinite(alpha or 0):
            raise InvalidValueError(f"{self.path}: The alpha of '{self.name}' is {alpha!r}, not a number. Repair it.")
        return alpha

    def scale(self, rank: int) -> float:
        alpha = self.alpha()
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.setting("use_rslora") else rank)


def _lora(layer: Trained) -> tuple[Term, float]:
    term = layer.low_rank("up", "down", "mid", turned_by_core=False)
    return replace(term, transposed=bool(layer.setting("fan_in_fan_out"))), layer.scale(term.rank)


def _loha(layer: Trained) -> tuple[Term, float]:
    first, second = (layer.low_rank(f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12")
    if first.shape != second.shape:
        raise layer.broken(f"has two factors of different shapes, {list(first.shape)} and {list(second.shape)}")
    return Hadamard(first, second), layer.scale(first.rank)


def _lokr(layer: Trained) -> tuple[Term, float]:
    factors: list[Term] = []
    rank = layer.setting("r")  # PEFT scales whole factors too, and LyCORIS does not
    for number in "12":
        if whole := layer.parts.get(f"lokr_w{number}"):
            factors.append(Whole(whole))
        else:
            factors.append(own := layer.low_rank(f"lokr_w{number}_a", f"lokr_w{number}_b", f"lokr_t{number}"))
            rank = own.rank
    outer, inner = factors
    if len(outer.shape) != 2 or len(inner.shape) < 2 or 0 in (*outer.shape, *inner.shape):
        raise layer.broken("has a LoKr factor that is no matrix")
    return Kronecker(outer, inner), layer.scale(rank) if isinstance(rank, int) and rank > 0 else 1.0


def _glora(layer: Trained) -> tuple[Term, float]:
    shapes = {role: entry.shape for role, entry in layer.parts.items()}
    a1, a2, b1, b2 = ((*shapes.get(f"{role}.weight", ()), 0, 0) for role in ("a1", "a2", "b1", "b2"))
    # LyCORIS once had each pair the other way round. Where the shapes allow both, a square layer has the old order.
    is_old, is_new = a1[0] == a2[1] == b1[0] == b2[1], a1[1] == a2[0] == b1[1] == b2[0]
    up, down = "21" if is_old and (not is_new or a2[0] == b2[0] == a1[1]) else "12"
    mixing, added = (layer.low_rank(f"{pair}{up}.weight", f"{pair}{down}.weight") for pair in "ab")
    return Generalized(mixing, added), layer.scale(mixing.rank)


def _oft(layer: Trained) -> tuple[Term, float]:
    blocks, rescale = layer.parts.get("oft_blocks"), layer.parts.get("rescale")
    if not blocks or len(blocks.shape) not in (3, 4) or 0 in blocks.shape or blocks.shape[-1] != blocks.shape[-2]:
        raise layer.broken("lacks its square oft_blocks")
    term = Orthogonal(blocks, rescale, layer.alpha() or 0.0, layer.strength)
    if term.shape[0] % term.mixed_rows or (term.is_butterfly and blocks.shape[-1] % 2):
        raise layer.broken("has oft_blocks whose stages do not fit its rows")
    if rescale and math.prod(rescale.shape) != term.shape[0]:
        raise layer.broken("has a rescale that does not fit its rows")
    if rescale and not term.is_butterfly:
        raise unmergeable(layer.path, f"OFT with a rescale ('{rescale.name}'), which ComfyUI would leave out")
    if "dora_scale" in layer.parts:
        raise unmergeable(layer.path, f"OFT together with DoRA ('{blocks.name}')")
    return term, 1.0


# Each kind's roles, which are the ends of its keys.
_KINDS: dict[Callable[[Trained], tuple[Term, float]], tuple[str, ...]] = {
    _lora: ("up", "down", "mid"),
    _loha: ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    _lokr: ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    _glora: ("a1.weight", "a2.weight", "b1.weight", "b2.weight"),
    _oft: ("oft_blocks", "rescale"),
}
# Tensors that are a whole change, and the tensor of the layer that each is for.
_WHOLE_CHANGES = {"diff": "weight", "w_norm": "weight", "diff_b": "bias", "b_norm": "bias", "diff_m": "modulation"}
_DORA = ("dora_scale", "magnitude")
COMPANIONS = ("alpha", "reshape_weight", "up_bias", *_DORA)  # they mean nothing without a kind's own tensors
ROLES = {"set_weight", *_WHOLE_CHANGES, *COMPANIONS, *(role for roles in _KINDS.values() for role in roles)}


def has_factors(layer: Trained) -> bool:
    return any(role in layer.parts for roles in _KINDS.values() for role in roles)


def deltas_of(layer: Trained, widens: bool = False) -> Iterator[Delta]:
    parts, stem, strength = layer.parts, without_processor(layer.name), layer.strength
    kinds = [(read, held) for read, roles in _KINDS.items() if (held := [parts[r] for r in roles if r in parts])]
    if len(kinds) > 1:
        raise unmergeable(layer.path, f"two kinds of adapter on one layer ('{layer.name}')")
    for read, held in kinds:
        term, scale = read(layer)
        magnitudes = next((Magnitudes(parts[role], role == "magnitude") for role in _DORA if role in parts), None)
        if layer.setting("use_dora") and not magnitudes:
            raise layer.broken("lacks the magnitudes of its DoRA")
        is_widened = widens or "reshape_weight" in parts
        yield Delta(held[0], f"{stem}.weight", term, scale, strength, magnitudes, widens=is_widened)
        if bias := parts.get("up_bias"):
            yield Delta(bias, f"{stem}.bias", Whole(bias), scale, strength)
    for role, tensor in _WHOLE_CHANGES.items():
        if role in parts:
            yield Delta(parts[role], f"{stem}.{tensor}", Whole(parts[role]), 1.0, strength)
    if new := parts.get("set_weight"):
        yield Delta(new, f"{stem}.weight", Whole(new), 1.0, strength, replaces=True)


def unmergeable(path: object, what: str) -> InvalidValueError:
    return InvalidValueError(f"{path}: It uses {what}. narrowcast cannot merge that; merge it with its own tool first.")
