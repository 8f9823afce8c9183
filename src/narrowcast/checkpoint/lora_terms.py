"""The ways in which adapters store a layer's change. Each gives any rows of it without making the rest.

A change is a matrix with one row for each output; a convolution's kernels lie along the row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, Shape, without_ones

# Given some of the change's rows and the weight's values there, the change in those rows.
RowMaker: TypeAlias = Callable[[range, Array], Array]


def finite(entry: Entry, stored: Array | None = None) -> Array:
    values = (entry.read() if stored is None else stored).astype(np.float32)
    if not np.isfinite(values).all():
        raise InvalidValueError(f"{entry.file}: '{entry.name}' holds NaN or infinity. Use a sound copy of the adapter.")
    return values


def _matrix(entry: Entry) -> Array:
    return finite(entry).reshape(entry.shape[0], -1)


class Term(ABC):
    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    def mixed_rows(self) -> int:
        """Each run of this many rows can only be made together."""
        return 1

    def fits(self, shape: Shape) -> bool:
        if self.shape == (shape[0], math.prod(shape[1:])):
            return len(shape) > 1
        return len(shape) > 1 and self.shape[0] == shape[0] and without_ones(self.shape) == without_ones(shape)

    @abstractmethod
    def maker(self) -> RowMaker:
        """It holds the small factors, so it is kept only for a slab."""


@dataclass(frozen=True)
class Whole(Term):
    entry: Entry

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    def fits(self, shape: Shape) -> bool:
        return without_ones(self.shape) == without_ones(shape)

    def maker(self) -> RowMaker:
        def make(rows: range, weight: Array) -> Array:
            stored = np.empty(weight.shape, DTYPES[self.entry.dtype])
            return finite(self.entry, self.entry.read_into(rows.start * weight.shape[1] * stored.itemsize, stored))

        return make


@dataclass(frozen=True)
class LowRank(Term):
    """`up @ down`, or for a convolution `up @ core @ down`, where the core holds the kernels."""

    up: Entry
    down: Entry
    core: Entry | None = None
    up_is_turned: bool = False  # it is stored [rank, out]
    transposed: bool = False  # the layer stores [in, out]

    @property
    def is_sound(self) -> bool:
        up, down, core = self.up.shape, self.down.shape, self.core and self.core.shape
        if len(up) < 2 or len(down) < 2 or 0 in (*up, *down):
            return False
        rank = up[0] if self.up_is_turned else math.prod(up[1:])
        if core is None:
            return rank == down[0]
        return core[:2] == (rank, down[0]) and math.prod((*up[2:], *down[2:])) == 1

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> Shape:
        inputs = (self.down.shape[1], *self.core.shape[2:]) if self.core else self.down.shape[1:]
        shape = (self.up.shape[self.up_is_turned], *inputs)
        return shape[::-1] if self.transposed else shape

    def factors(self) -> tuple[Array, Array]:
        up, down = _matrix(self.up), _matrix(self.down)
        up = up.T if self.up_is_turned else up
        if self.core:
            kernels = finite(self.core).reshape(*self.core.shape[:2], -1)
            down = (down.T @ kernels).reshape(len(kernels), -1)
        return (down.T, up.T) if self.transposed else (up, down)

    def maker(self) -> RowMaker:
        up, down = self.factors()
        return lambda rows, _: np.asarray(up[rows.start : rows.stop] @ down)


@dataclass(frozen=True)
class Hadamard(Term):
    """LoHa: two changes, multiplied value by value."""

    first: LowRank
    second: LowRank

    @property
    def shape(self) -> Shape:
        return self.first.shape

    def maker(self) -> RowMaker:
        first, second = self.first.maker(), self.second.maker()
        return lambda rows, weight: np.asarray(first(rows, weight) * second(rows, weight))


@dataclass(frozen=True)
class Kronecker(Term):
    """LoKr: a copy of `inner` for each value of `outer`, times that value."""

    outer: Term
    inner: Term

    @property
    def shape(self) -> Shape:
        outer, inner = self.outer.shape, self.inner.shape
        return (outer[0] * inner[0], outer[1] * inner[1], *inner[2:])

    def maker(self) -> RowMaker:
        outer, inner = self.outer.maker(), self.inner.maker()
        height, copies = self.inner.shape[0], self.outer.shape[1]

        def make(rows: range, weight: Array) -> Array:
            out = np.empty((len(rows), copies, weight.shape[1] // copies), np.float32)
            for block in range(rows.start // height, (rows.stop - 1) // height + 1):
                top = block * height
                start, stop = max(rows.start, top), min(rows.stop, top + height)
                held = out[start - rows.start : stop - rows.start]
                factors = outer(range(block, block + 1), held[:1, :, 0])
                held[:] = factors[:, :, None] * inner(range(start - top, stop - top), held[:, 0])[:, None]
            return out.reshape(weight.shape)

        return make


@dataclass(frozen=True)
class Generalized(Term):
    """GLoRA: `weight @ mixing + added`."""

    mixing: LowRank  # [in, in]
    added: LowRank

    @property
    def shape(self) -> Shape:
        return self.added.shape

    def fits(self, shape: Shape) -> bool:
        return super().fits(shape) and without_ones(self.mixing.shape) == (shape[1], shape[1])

    def maker(self) -> RowMaker:
        (up, down), added = self.mixing.factors(), self.added.maker()

        def make(rows: range, weight: Array) -> Array:
            by_kernel = weight.reshape(len(rows), len(up), -1).swapaxes(1, 2)
            mixed = (by_kernel.reshape(-1, len(up)) @ up @ down).reshape(by_kernel.shape)
            return np.asarray(mixed.swapaxes(1, 2).reshape(weight.shape) + added(rows, weight))

        return make


@dataclass(frozen=True)
class Orthogonal(Term):
    """OFT and BOFT: each block of rows is turned by the Cayley transform of a skew matrix.

    OFT's blocks are [count, size, size]. BOFT has several such stages, each of which pairs rows twice as far apart.
    """

    blocks: Entry
    rescale: Entry | None  # a factor for each row, afterwards
    limit: float  # of the skew matrices' norm; 0 for none
    strength: float

    @property
    def is_butterfly(self) -> bool:
        return len(self.blocks.shape) == 4

    @property
    def shape(self) -> Shape:
        return (math.prod(self.blocks.shape[-3:-1]),)

    @property
    def mixed_rows(self) -> int:
        return self.blocks.shape[-1] << (self.blocks.shape[0] - 1 if self.is_butterfly else 0)

    def fits(self, shape: Shape) -> bool:
        return len(shape) > 1 and self.shape[0] == shape[0]

    def maker(self) -> RowMaker:
        size = self.blocks.shape[-1]
        stored = finite(self.blocks).reshape(-1, *self.blocks.shape[-3:])
        skew, identity = stored - stored.swapaxes(2, 3), np.eye(size, dtype=np.float32)
        norm = math.sqrt(np.square(skew, dtype=np.float64).sum())
        if 0 < self.limit < norm:
            skew *= np.float32(self.limit / norm)
        rescale = finite(self.rescale).reshape(-1, 1) if self.rescale else None

        def make(rows: range, weight: Array) -> Array:
            own, turned, width = skew[:, rows.start // size : rows.stop // size], weight, weight.shape[1]
            turns = identity + np.float32(self.strength) * ((identity + own) @ np.linalg.inv(identity - own) - identity)
            for stage, blocks in enumerate(turns):
                if self.is_butterfly:
                    order = np.arange(len(rows)).reshape(-1, 2, size // 2 << stage).swapaxes(1, 2).ravel()
                    turned = (blocks @ turned[order].reshape(-1, size, width)).reshape(weight.shape)[order.argsort()]
                else:
                    turned = (blocks.swapaxes(1, 2) @ turned.reshape(-1, size, width)).reshape(weight.shape)
            return np.asarray((turned if rescale is None else turned * rescale[rows.start : rows.stop]) - weight)

        return make
