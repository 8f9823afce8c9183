"""Weights under another name, and with each attention head's rows in another order.

transformers rotates row i of a head with row i + half. For Llama, llama.cpp rotates rows 2i and 2i + 1.
"""

from dataclasses import dataclass

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor, part_block
from narrowcast.codec.workers import Scratch
from narrowcast.formats.arrays import Array, round_up
from narrowcast.layouts.views import has_tall_blocks, traits
from narrowcast.layouts.weights import Weight, common_step


@dataclass(frozen=True, eq=False)
class Renamed(Weight):
    """An error in it still names the source's tensor."""

    base: Weight

    @staticmethod
    def of(name: str, base: Weight) -> "Renamed":
        return Renamed(name, base.shape, base, row_step=base.row_step, **traits(base))

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        return self.base.read(index, rows, scratch)

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.base.locate(index, row, column)


@dataclass(frozen=True, eq=False)
class Reordered(Weight):
    """A matrix or a bias in which row i of every head is row `order[i]` of that head in the base."""

    base: Weight
    order: Array

    @staticmethod
    def of(name: str, base: Weight, head: int, *, to_gguf: bool) -> "Reordered":
        order = np.arange(head).reshape((2, -1) if to_gguf else (-1, 2)).T.reshape(-1)
        step = common_step([base.row_step, head])
        return Reordered(name, base.shape, base, order, row_step=step, **traits(base, not has_tall_blocks(base)))

    def _in_base(self, rows: Array) -> Array:
        within = rows % len(self.order)
        return np.asarray(rows - within + self.order[within])

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        if len(self.shape) == 1:
            return self.base.values(index, rows, scratch).take(self._in_base(np.arange(self.size)), axis=1)
        step = self.row_step or self.shape[0]
        span = slice(rows.start // step * step, min(round_up(rows.stop, step), self.shape[0]))
        slab = (self.base.read if self.scheme else self.base.values)(index, span, scratch)
        picked = self._in_base(np.arange(rows.start, rows.stop)) - span.start

        def take(name: str, part: Array) -> Array:
            out = scratch.array(f"{name} of order {self.order[1]}", (len(picked), part.shape[1]), part.dtype)
            return part.take(picked, axis=0, out=out, mode="clip")

        if not isinstance(slab, QuantizedTensor):
            return take("values", slab)
        parts = {name: take(name, part) for name, part in slab.parts.items() if part_block(slab.format, name)[0]}
        return slab.with_parts((len(picked), self.shape[1]), parts)

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.base.locate(index, int(self._in_base(np.array(row))), column)
