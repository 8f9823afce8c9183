"""Views that move, cut, join or pile the rows and columns of other weights, or change a small one's values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.formats.bits import Array, Shape, round_up
from narrowcast.formats.parts import part_block
from narrowcast.weights.views import Transposed, traits
from narrowcast.weights.weight import WHOLE, View, Weight, common_step

_WIDEST_GAP = 256  # rows; it is cheaper to read fewer than this in vain than to read twice

CHANGES: dict[str, Callable[[Array], Array]] = {
    "none": lambda values: values,
    "x + 1": lambda values: values + 1,
    "x + 1 as BF16": lambda values: (values + 1).astype(DTYPES["BF16"]),
    "x + 1 as F16": lambda values: (values + 1).astype(DTYPES["F16"]),
    "x - 1": lambda values: values - 1,
    # Through float64, whose last digits vary with the instruction set but are then rounded away.
    "-exp(x)": lambda values: -np.exp(values.astype(np.float64)),
    "log(-x)": lambda values: np.log(-values.astype(np.float64)),
}


def _shared_traits(members: Sequence[Weight], keeps_codes: bool) -> dict[str, Any]:
    """Those of the members where they are all alike; else those of float32 values."""
    first = members[0]
    is_alike = all((own.scheme, own.parts, own.dtype) == (first.scheme, first.parts, first.dtype) for own in members)
    options: dict[str, Any] = traits(first, keeps_codes) if is_alike else {"dtype": "F32"}
    if not options.get("scheme"):
        options["decoded"] = any(member.was_quantized for member in members)
    return options | {"stored_bytes": sum(member.stored_bytes for member in members)}


@dataclass(frozen=True, eq=False)
class Combined(Weight):
    """A weight that is made from several as it is read."""

    members: Sequence[Weight]

    @property
    def inputs(self) -> Sequence[Weight]:
        return self.members

    def _read_member(self, member: Weight, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        if self.scheme:
            return member.read(index, rows, scratch)
        values = member.values(index, rows, scratch)
        return values.astype(np.float32, copy=False) if self.dtype == "F32" else values


@dataclass(frozen=True, eq=False)
class Piled(Combined):
    """A stack with one matrix for each member. Each keeps its own tensor scale."""

    @staticmethod
    def of(members: Sequence[Weight]) -> "Piled":
        shape = (len(members), *members[0].matrix_shape)
        step = common_step({member.row_step for member in members})
        return Piled(members[0].name, shape, members, row_step=step, **_shared_traits(members, True))

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        return self._read_member(self.members[index], 0, rows, scratch)

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.members[index].locate(0, row, column)


@dataclass(frozen=True, eq=False)
class Gathered(Combined):
    """In each matrix, row i is row `order[i]` of the members' rows, counted through one member after the other."""

    order: Array
    level: int  # more than that of any such view below it, whose buffers are still in use while it fills its own

    @staticmethod
    def of(members: Sequence[Weight], order: Array, shares_scales: bool = False) -> Weight:
        """`shares_scales` promises that the members' tensor-wide parts are equal."""
        first, height = members[0], sum(member.matrix_shape[0] for member in members)
        if len(members) == 1 and np.array_equal(order, np.arange(height)):
            return first
        # A part that covers all the rows of a member cannot cover those of another too.
        heights = {part_block(first.scheme.format, part)[0] for part in first.parts} if first.scheme else set()
        options = _shared_traits(members, heights <= ({1, None} if shares_scales or len(members) == 1 else {1}))
        options["stored_bytes"] = options["stored_bytes"] * len(order) // height
        step = WHOLE if any(member.row_step == WHOLE for member in members) else 1
        level = 1 + max((own.level for m in members for own in m.lineage() if isinstance(own, Gathered)), default=0)
        shape = (*first.shape[:-2], len(order), first.matrix_shape[1])
        return Gathered(first.name, shape, members, order, level, row_step=step, **options)

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield self.order.tobytes()

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        wanted = self.order[rows]
        out: dict[str, Array] = {}
        for member, span, places, picked in self._spans(wanted):
            slab = self._read_member(member, index, span, scratch)
            is_all = len(places) == len(wanted)
            if is_all and np.array_equal(picked, np.arange(span.stop - span.start)):
                return slab
            for name, part in _row_parts(slab).items():
                shape = len(wanted), part.shape[1]
                out[name] = scratch.array(f"{name} gathered at level {self.level}", shape, part.dtype)
                if is_all:
                    part.take(picked, axis=0, out=out[name], mode="clip")
                else:
                    out[name][places] = part[picked]
        if isinstance(slab, QuantizedTensor):
            return slab.with_parts((len(wanted), self.shape[-1]), out)
        return out["values"]

    def _spans(self, wanted: Array) -> Iterator[tuple[Weight, slice, Array, Array]]:
        """What to read: a member, its rows, the places of the result that they fill, and with which of them."""
        first = 0
        for member in self.members:
            height = member.matrix_shape[0]
            step = member.row_step or height
            places = np.flatnonzero((wanted >= first) & (wanted < first + height))
            own, first = wanted[places] - first, first + height
            if not own.size:
                continue
            ascending = np.sort(own)
            for run in np.split(ascending, np.flatnonzero(np.diff(ascending) > max(_WIDEST_GAP, step)) + 1):
                span = slice(int(run[0]) // step * step, min(round_up(int(run[-1]) + 1, step), height))
                inside = (own >= run[0]) & (own <= run[-1])
                yield member, span, places[inside], own[inside] - span.start

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        member, span, _, picked = next(self._spans(self.order[row : row + 1]))
        return member.locate(index, span.start + int(picked[0]), column)


def _row_parts(slab: Array | QuantizedTensor) -> dict[str, Array]:
    if not isinstance(slab, QuantizedTensor):
        return {"values": slab}
    return {name: part for name, part in slab.parts.items() if part_block(slab.format, name)[0]}


@dataclass(frozen=True, eq=False)
class GatheredColumns(Combined):
    """Likewise along the last axis, which is a vector's only one. Blocks of codes do not survive that."""

    order: Array

    @staticmethod
    def of(members: Sequence[Weight], order: Array) -> Weight:
        first, width = members[0], sum(member.shape[-1] for member in members)
        if len(members) == 1 and np.array_equal(order, np.arange(width)):
            return first
        options = _shared_traits(members, False)
        options["stored_bytes"] = options["stored_bytes"] * len(order) // width
        step = common_step(member.row_step for member in members)
        return GatheredColumns(first.name, (*first.shape[:-1], len(order)), members, order, row_step=step, **options)

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield self.order.tobytes()

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        # Copied, since the next member may be read into the same buffer.
        slabs = [np.array(self._read_member(member, index, rows, scratch)) for member in self.members]
        return np.asarray(np.concatenate(slabs, axis=1).take(self.order, axis=1))

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        column = int(self.order[column])
        for member in self.members:
            if column < member.shape[-1]:
                break
            column -= member.shape[-1]
        return member.locate(index, row, column)


@dataclass(frozen=True, eq=False)
class Recomputed(View):
    """A small weight in float32, in another shape or after one of `CHANGES`. It is read whole."""

    change: str

    @staticmethod
    def of(base: Weight, shape: Shape, change: str = "none") -> "Recomputed":
        options: dict[str, Any] = {"dtype": "F32", "decoded": base.was_quantized, "stored_bytes": base.stored_bytes}
        return Recomputed(base.name, shape, base, change, row_step=WHOLE, **options)

    # A convolution is read as one matrix, not as thousands of tiny ones.
    @property
    def count(self) -> int:
        return 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return super().matrix_shape if len(self.shape) < 3 else (self.shape[0], self.size // self.shape[0])

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield self.change

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        return np.asarray(self.load().reshape(self.matrix_shape)[rows])

    def load(self) -> Array:
        values = self.base.load()
        dense = values.dequantize() if isinstance(values, QuantizedTensor) else values.astype(np.float32)
        with np.errstate(all="ignore"):
            return CHANGES[self.change](dense).astype(np.float32).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class AxisMoved(Recomputed):
    """A convolution with its channels at another axis. A dense one keeps its type."""

    axes: tuple[int, int]

    @staticmethod
    def between(base: Weight, old: int, new: int) -> "AxisMoved":
        shape = np.moveaxis(np.broadcast_to(0, base.shape), old, new).shape
        return AxisMoved(base.name, shape, base, "none", (old, new), row_step=WHOLE, **traits(base, quantized=False))

    def load(self) -> Array:
        values = self.base.load()
        dense = values.dequantize() if isinstance(values, QuantizedTensor) else values
        return np.ascontiguousarray(np.moveaxis(dense, *self.axes))


def turned(matrix: Weight) -> Weight:
    """Its transpose, as a weight of that shape."""
    return replace(Transposed.of(matrix), shape=matrix.matrix_shape[::-1], transposed=False)
