"""What builds of llama.cpp made of tiny models of each architecture. `tests/sweep.py llama.cpp` records it."""

import functools
from collections.abc import Collection

import msgspec

from narrowcast.models.gguf.naming import Spot
from narrowcast.models.tables import all_rows

TABLE = "verified.jsonl"
BLOCKS = "Q4_K_M"  # the case that stands for every type which needs nothing of a model's graph
WITH_BIAS = " with a bias"


class Verified(msgspec.Struct):
    kind: str  # model_type
    architecture: str
    passed: dict[str, list[str]]  # by format: the builds that gave transformers' outputs, the newest first
    scaled: list[str]  # the kinds of tensor to which they apply NVFP4's tensor scale
    unscaled: list[str]  # and those where some build computes something else, or none loads the file


@functools.cache
def all_verified() -> list[Verified]:
    return list(all_rows(__package__, TABLE, Verified))


def scale_kind(layer: str, names: Collection[str]) -> str:
    """`names` are those of the file's tensors."""
    return Spot.in_gguf(layer).own + (WITH_BIAS if f"{layer}.bias" in names else "")


def unscaled_in(architecture: str) -> set[str]:
    return {kind for row in all_verified() if row.architecture == architecture for kind in row.unscaled}
