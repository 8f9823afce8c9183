"""Weights made of other weights' rows, without reading anything yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.formats.bits import Array, round_up
from narrowcast.formats.parts import part_block
from narrowcast.kernels.shuffles import transposed
from narrowcast.weights.weight import WHOLE, View, Weight


def traits(weight: Weight, quantized: bool = True) -> dict[str, Any]:
    """What a view inherits. One that has to decode its base is a float32 weight."""
    if weight.scheme is not None and not quantized:
        return {"dtype": "F32", "decoded": True, "stored_bytes": weight.stored_bytes}
    return {
        name: getattr(weight, name) for name in ("dtype", "scheme", "parts", "decoded", "stored_as", "stored_bytes")
    }


def has_tall_blocks(weight: Weight) -> bool:
    return weight.scheme is not None and weight.scheme.format.granularity == "block"


@dataclass(frozen=True, eq=False)
class Transposed(View):
    """Reads each matrix of its base the other way round, so whole and decoded. Name and shape stay."""

    @staticmethod
    def of(base: Weight) -> "Transposed":
        options = traits(base, quantized=False)
        return Transposed(base.name, base.shape, base, transposed=not base.transposed, row_step=WHOLE, **options)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        values = self.base.values(index, slice(0, self.base.matrix_shape[0]), scratch)
        out = scratch.array(f"transposed {self.transposed}", values.shape[::-1], values.dtype)
        return transposed(values, out)[rows]


@dataclass(frozen=True, eq=False)
class Rows(View):
    """Evenly spaced rows of one matrix of its base."""

    index: int
    picked: range

    @staticmethod
    def of(name: str, base: Weight, index: int, picked: range) -> "Rows":
        height = base.scheme.format.block[0] if base.scheme else None
        cuts_blocks = has_tall_blocks(base) and (picked.step > 1 or picked.start % (height or 1) > 0)
        step = base.row_step if base.row_step == WHOLE or not cuts_blocks else 1
        shape = len(picked), base.matrix_shape[1]
        options = traits(base, not cuts_blocks)
        options["stored_bytes"] = base.stored_bytes * shape[0] * shape[1] // base.size
        return Rows(name, shape, base, index, picked, row_step=step, **options)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        wanted, height = self.picked[rows], self.base.matrix_shape[0]
        step = self.base.row_step or height
        span = slice(wanted[0] // step * step, min(round_up(wanted[-1] + 1, step), height))
        slab = (self.base.read if self.scheme else self.base.values)(self.index, span, scratch)
        within = slice(wanted[0] - span.start, wanted[-1] + 1 - span.start, wanted.step)
        return slab.rows(within) if isinstance(slab, QuantizedTensor) else slab[within]

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.base.locate(self.index, self.picked[row], column)


@dataclass(frozen=True, eq=False)
class Stack(Weight):
    """One matrix for each tuple of members: their rows one after the other, or taken in turns."""

    members: Sequence[Sequence[Weight]]
    interleaved: bool

    @staticmethod
    def of(name: str, members: Sequence[Sequence[Weight]], interleaved: bool, transposed: bool) -> "Stack":
        first = members[0][0]
        rows, cols = first.shape[0] * len(members[0]), first.shape[1]
        # Codes can be joined only where every part belongs to single rows.
        joinable = all(member.scheme == first.scheme for group in members for member in group) and (
            first.scheme is None or all(part_block(first.scheme.format, part)[0] == 1 for part in first.parts)
        )
        options = traits(first) if joinable else {"dtype": "F32", "decoded": True}
        options["stored_bytes"] = sum(member.stored_bytes for group in members for member in group)
        shape = (len(members), cols, rows) if transposed else (len(members), rows, cols)
        return Stack(name, shape, members, interleaved, transposed=transposed, row_step=WHOLE, **options)

    @property
    def inputs(self) -> Sequence[Weight]:
        return [member for group in self.members for member in group]

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        slabs = [
            (member.read if self.scheme or self.dtype == member.dtype else member.values)(
                0, slice(0, member.shape[0]), Scratch()
            )
            for member in self.members[index]
        ]
        first = slabs[0]
        if not isinstance(first, QuantizedTensor):
            return self._join([np.asarray(slab, None if self.dtype != "F32" else np.float32) for slab in slabs])[rows]
        parts = {name: self._join([getattr(slab, name) for slab in slabs]) for name in first.parts}
        return first.with_parts(self.matrix_shape, parts).rows(rows)

    def _join(self, arrays: list[Array]) -> Array:
        return np.stack(arrays, axis=int(self.interleaved)).reshape(-1, arrays[0].shape[1])
