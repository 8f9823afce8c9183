"""A weight whose channels are scaled and put in another order as it is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.formats.bits import Array
from narrowcast.weights.weight import WHOLE, View, Weight


class Channels(NamedTuple):
    """Along one axis, the new channel i is the old channel `order[i]` times `factors[i]`."""

    order: Array
    factors: Array

    @staticmethod
    def unchanged(count: int) -> "Channels":
        return Channels(np.arange(count), np.ones(count, np.float32))

    @property
    def moves(self) -> bool:
        return bool((np.diff(self.order) != 1).any())

    def then(self, later: "Channels") -> "Channels":
        return Channels(self.order[later.order], self.factors[later.order] * later.factors)


@dataclass(frozen=True, eq=False)
class Rescaled(View):
    """A matrix, or a vector, whose channels are its `columns`."""

    rows: Channels
    columns: Channels
    offset: float = 0  # what a norm adds to its stored gains

    @staticmethod
    def of(base: Weight, rows: Channels, columns: Channels, offset: float = 0, dtype: str = "F32") -> "Rescaled":
        return Rescaled(
            base.name,
            base.shape,
            base,
            rows,
            columns,
            offset,
            dtype=dtype,
            decoded=base.was_quantized,
            row_step=WHOLE if rows.moves else base.row_step,
            stored_bytes=base.stored_bytes,
        )

    @property
    def unedited(self) -> Weight:
        return self.base.unedited

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield self.offset, [part.tobytes() for part in (*self.rows, *self.columns)]

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        values = self.base.values(index, rows, scratch)
        if self.rows.moves:
            values = values.take(self.rows.order, axis=0)
        if self.columns.moves:
            values = values.take(self.columns.order, axis=1)
        values = values.astype(np.float32)
        if self.offset:
            values += self.offset
        values *= self.rows.factors[rows, None]
        values *= self.columns.factors
        if self.offset:
            values -= self.offset
        return values.astype(DTYPES[self.dtype or "F32"], copy=False)
