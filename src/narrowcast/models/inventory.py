"""What the classes of transformers and diffusers need of a checkpoint, as `tools/record_inventories.py` found it.

Tensors are given as patterns, with `*` for a number in a list of blocks or experts. Settings are dotted paths into the
config, such as `text_config.hidden_size`.
"""

import functools
from collections.abc import Collection
from typing import Literal

import msgspec

from narrowcast.models.tables import look_up

FILE_NAME = "inventories.jsonl"


class Formula(msgspec.Struct):
    """The product of some settings, perhaps divided by another."""

    times: list[str]
    over: str | None = None
    unless: list[str] = []  # settings that replace it where they are given


class Size(Formula):
    axes: list[tuple[str, int]] = []  # the tensors that have this size, and along which axis


class Group(msgspec.Struct):
    """Tensors and lists that a block, or the model outside its blocks, has either all or none of."""

    tensors: list[str]
    blocks: Literal["all", "first", "some"] = "some"  # that have them, if any does
    needed: bool = False  # under the default settings
    if_set: tuple[str, bool] | None = None  # the switch that decides it, and the value that calls for them


class Inventory(msgspec.Struct):
    kind: str  # `model_type` or `_class_name`
    model_class: str
    prefix: str  # of the model without its head
    aliases: dict[str, list[str]]  # other keys for a setting
    divides_heads: bool  # `head_dim` defaults to the width over the number of heads
    assumes: dict[str, list[str]]  # the only values of these settings that it holds for
    lists: dict[str, Formula | None]  # the numbered modules, with their lengths
    groups: list[Group]
    sizes: list[Size]
    tied: dict[str, str]  # names under which a tensor may be stored instead
    own: list[str]  # tensors that another class with the same config lacks


@functools.cache
def inventory_of(kind: str) -> Inventory | None:
    return look_up("narrowcast.models", FILE_NAME, Inventory, kind=kind)


def split_name(name: str, lists: Collection[str]) -> tuple[str, tuple[int, ...]]:
    """A tensor's pattern, and the numbers that its stars stand for."""
    segments, numbers = name.split("."), []
    for position, segment in enumerate(segments[:-1]):
        if is_number(segment) and ".".join(segments[:position]) in lists:
            numbers.append(int(segment))
            segments[position] = "*"
    return ".".join(segments), tuple(numbers)


def is_number(segment: str) -> bool:
    return segment.isdecimal() and len(segment) < 10
