"""Where a weight lies in a language model, by transformers' name for it and by llama.cpp's."""

import re
from collections.abc import Collection
from typing import NamedTuple

from narrowcast.models.gguf.architecture import Architecture
from narrowcast.models.gguf.common import HEAD

OUTSIDE = -1
_ENCODER = "enc."  # in GGUF it comes before the block's number, and in a row it is part of the tensor's own name
_NESTED = "language_model."
_PREFIXES = (f"model.{_NESTED}", f"{_NESTED}model.", "model.text_model.", _NESTED, "model.", "backbone.", "bert.", "")
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Spot(NamedTuple):
    block: int  # or OUTSIDE
    own: str  # its name within that

    @staticmethod
    def in_gguf(name: str) -> "Spot":
        spot = _spot(name.removeprefix(_ENCODER), "blk")
        if not name.startswith(_ENCODER):
            return spot
        return spot._replace(own=_ENCODER + spot.own)

    @property
    def gguf_name(self) -> str:
        if self.block == OUTSIDE:
            return self.own
        half = _ENCODER if self.own.startswith(_ENCODER) else ""
        return f"{half}blk.{self.block}.{self.own.removeprefix(half)}"


def _spot(name: str, blocks: str) -> Spot:
    match = re.fullmatch(rf"{blocks}\.(0|[1-9][0-9]{{0,8}})\.(.+)", name)
    return Spot(int(match[1]), match[2]) if match else Spot(OUTSIDE, name)


class Naming(NamedTuple):
    """transformers' names in one checkpoint."""

    row: Architecture
    depth: int
    prefix: str

    @staticmethod
    def found_in(names: Collection[str], row: Architecture, depth: int) -> "Naming":
        for prefix in _PREFIXES:
            marks = f"{prefix}{row.blocks}.", prefix + row.outside[0].ours
            if any(name.startswith(marks) for name in names):
                return Naming(row, depth, prefix)
        return Naming(row, depth, row.prefix)

    @property
    def head(self) -> str:
        return _NESTED + HEAD if self.prefix == f"{_NESTED}model." else HEAD

    def spot(self, name: str) -> Spot | None:
        """None for what is no part of the language model."""
        if name == self.head:
            return Spot(OUTSIDE, HEAD)
        for ours, within in self.row.draft_names.items():
            if name.startswith(ours):
                return Spot(self.depth, within + name.removeprefix(ours))
        if not name.startswith(self.prefix):
            return None
        for old, new in _OLD_ENDINGS.items():
            name = name.replace(old, new)
        return _spot(name.removeprefix(self.prefix), self.row.blocks)

    def name(self, spot: Spot) -> str:
        if spot.block == OUTSIDE:
            return self.head if spot.own == HEAD else self.prefix + spot.own
        for ours, within in self.row.draft_names.items():
            if spot.block == self.depth and spot.own.startswith(within):
                return ours + spot.own.removeprefix(within)
        return f"{self.prefix}{self.row.blocks}.{spot.block}.{spot.own}"
