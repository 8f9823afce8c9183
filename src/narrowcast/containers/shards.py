"""Laying tensors out in output files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from narrowcast.containers.entry import TensorSpec
from narrowcast.io.listing import INDEX

USUAL_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    offsets: Mapping[str, int]
    size: int


def by_size(layers: Iterable[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
    """Fill files in order, up to `limit` bytes each, never parting a weight from its scales."""
    files: list[list[TensorSpec]] = [[]]
    filled = 0
    for tensors in layers:
        size = sum([tensor.nbytes for tensor in tensors])
        if files[-1] and filled + size > limit:
            files.append([])
            filled = 0
        files[-1] += tensors
        filled += size
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    return {f"{stem}-{number:05}-of-{len(files):05}.safetensors": held for number, held in enumerate(files, 1)}


def index_document(files: Mapping[str, Sequence[TensorSpec]], stem: str) -> dict[str, bytes]:
    if len(files) == 1:
        return {}
    total = sum([tensor.nbytes for tensors in files.values() for tensor in tensors])
    weight_map = {tensor.name: name for name, tensors in files.items() for tensor in tensors}
    # The standard library indents in Python, which is slow for a million names.
    text = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map})
    return {stem + INDEX: msgspec.json.format(text.encode(), indent=2) + b"\n"}
