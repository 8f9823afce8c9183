"""One process's share of a quantized matrix, under a model's tensor-parallel plan."""

from typing import Any

import numpy as np
import torch

from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, pack_bits, unpack_bits
from narrowcast.formats.parts import part_block
from narrowcast.torch.packed import Packed


def local_indices(parameter: Any) -> list[Array] | None:
    """Along each axis, the indices that this process holds of a parameter. None if it was not distributed."""
    if not hasattr(parameter, "placements"):
        return None
    mesh, indices = parameter.device_mesh, [torch.arange(size) for size in parameter.shape]
    for axis, placement in enumerate(parameter.placements):
        if hasattr(placement, "dim"):
            # A strided shard takes its share of each of several matrices that were joined, such as gate and up.
            joined = indices[placement.dim].chunk(getattr(placement, "split_factor", 1))
            shares = [part.chunk(mesh.size(axis))[mesh.get_local_rank(axis) :][:1] for part in joined]
            indices[placement.dim] = torch.cat([torch.arange(0), *(part for share in shares for part in share)])
    if tuple(map(len, indices)) != tuple(parameter.to_local().shape):
        raise InvalidValueError(f"The placement {parameter.placements} cannot be followed. Change the parallel plan.")
    return [index.numpy() for index in indices]


def take(packed: Packed, rows: Array, cols: Array) -> Packed:
    """The given rows and columns, each scale going with its weights."""
    matrix, bits = packed.numpy(), packed.format.element.bits
    if matrix.group_index is not None and len(cols) < packed.shape[1]:
        raise InvalidValueError(
            "Its columns were reordered, so its blocks are scattered and no split along the input keeps them whole. "
            "Run it in one process, or quantize the model without reordering."
        )
    parts = {}
    for name, part in matrix.parts.items():
        height, width = part_block(packed.format, name)
        part = part[_blocks(rows, height, packed.shape[0], "rows")]
        if name != "codes":
            part = part[:, _blocks(cols, width, packed.shape[1], "columns")]
        elif len(cols) < packed.shape[1]:
            part = pack_bits(unpack_bits(part, bits, packed.shape[1])[:, cols], bits)
        parts[name] = np.ascontiguousarray(part)
    return Packed.of(matrix.with_parts((len(rows), len(cols)), parts))


def _blocks(indices: Array, side: int | None, size: int, what: str) -> Array:
    """The blocks that the indices fill."""
    if side is None:
        return np.zeros(1, int)
    blocks = indices[::side] // side
    covered = (blocks[:, None] * side + np.arange(min(side, size))).ravel()
    if not len(indices) or not np.array_equal(covered[covered < size], indices):
        raise InvalidValueError(
            f"A share of {len(indices)} of its {size} {what} cuts through a block of {side}. "
            "Use fewer processes, or quantize the model with smaller blocks."
        )
    return blocks
