"""Weights on disk, read a slab at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.containers.entry import DTYPE_NAMES, DTYPES, Entry
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, DType, Shape, aligned_empty, ceil_div, round_up
from narrowcast.formats.format import Scheme

WHOLE = 0  # as a row step: the matrix cannot be cut into slabs


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """A logical tensor: a stack of matrices, under the name and shape that it has in a dense checkpoint."""

    name: str
    shape: Shape
    dtype: str | None = field(default=None, kw_only=True)  # None where it is quantized
    scheme: Scheme | None = field(default=None, kw_only=True)
    transposed: bool = field(default=False, kw_only=True)  # `read` gives each matrix of `shape` transposed
    row_step: int = field(default=1, kw_only=True)  # slabs start on a multiple of it; WHOLE if there can be only one
    parts: frozenset[str] = field(default=frozenset(), kw_only=True)  # the arrays that a quantized slab has
    decoded: bool = field(default=False, kw_only=True)  # dense only because a view had to decode it
    stored_as: str | None = field(default=None, kw_only=True)  # what it was decoded from, if not a format of ours
    stored_bytes: int = field(default=0, kw_only=True)
    layer: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", self.name.removesuffix(".weight"))

    @property
    def was_quantized(self) -> bool:
        return self.scheme is not None or self.decoded

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, cols = self.shape if len(self.shape) == 2 else (1, 1, *self.shape)[-2:]
        return (cols, rows) if self.transposed else (rows, cols)

    @property
    def inputs(self) -> Sequence["Weight"]:
        """The weights that it is made from."""
        return ()

    @property
    def entries(self) -> Sequence[Entry]:
        """The stored tensors that it is read from."""
        return [entry for weight in self.inputs for entry in weight.entries]

    @property
    def unedited(self) -> "Weight":
        """Itself, before any change to its values."""
        return self

    def lineage(self) -> Iterator["Weight"]:
        """Itself, and all that it is made from."""
        yield self
        for weight in self.inputs:
            yield from weight.lineage()

    def settings(self) -> Iterator[object]:
        """What decides its values, besides its inputs and the source's files."""
        yield type(self).__name__, self.scheme and self.scheme.format.label

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        """The stored tensor, and the position in it, of a value that `read` gave."""
        stack = map(int, np.unravel_index(index, self.shape[:-2])) if self.shape[:-2] else ()
        return self.name, [*stack, *((column, row) if self.transposed else (row, column))]

    @abstractmethod
    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        """Consecutive rows of one matrix. The result may lie in `scratch`."""

    def lend(self, index: int, rows: slice, scratch: Scratch) -> AbstractContextManager[Array | QuantizedTensor]:
        """As `read`, for one who only looks: bytes that are in memory already need no copy."""
        return nullcontext(self.read(index, rows, scratch))

    def values(self, index: int, rows: slice, scratch: Scratch, dtype: DType | None = None) -> Array:
        """The same rows, dense and contiguous. Quantized ones are decoded to `dtype`, or to float32."""
        return dense_values(self.read(index, rows, scratch), rows.start, scratch, dtype)

    def slabs(self, size: int = SLAB_VALUES) -> Iterator[tuple[int, slice]]:
        """Arguments for `read` that cover the weight, about `size` values at a time."""
        rows, cols = self.matrix_shape
        step = round_up(ceil_div(size, cols), self.row_step or rows)
        return ((index, slice(*span)) for index in range(self.count) for span in row_ranges(rows, step))

    def scan(self, names: Set[str]) -> Iterator[dict[str, Array]]:
        """At least these parts of each slab of a quantized weight, sparing the codes where that is possible."""
        for index, rows in self.slabs():
            slab = self.read(index, rows, Scratch())
            assert isinstance(slab, QuantizedTensor)
            yield slab.parts

    def load(self) -> Array | QuantizedTensor:
        """The whole tensor, in memory of its own."""
        matrices = [self.read(index, slice(0, self.matrix_shape[0]), Scratch()) for index in range(self.count)]
        first = matrices[0]
        if not isinstance(first, QuantizedTensor):
            stack = np.stack([np.asarray(matrix).T if self.transposed else np.asarray(matrix) for matrix in matrices])
            return stack.reshape(self.shape)
        parts: dict[str, Any] = {}
        for name, part in first.parts.items():
            aligned = aligned_empty((self.count, *part.shape), part.dtype)
            np.stack([getattr(matrix, name) for matrix in matrices], out=aligned)
            parts[name] = aligned.reshape(*self.shape[:-2], *part.shape)
        return QuantizedTensor(first.format, self.shape, divisors=first.divisors, transposed=self.transposed, **parts)


@dataclass(frozen=True, eq=False)
class View(Weight):
    """A weight that is made from one other as it is read."""

    base: Weight

    @property
    def inputs(self) -> Sequence[Weight]:
        return (self.base,)


@dataclass(frozen=True, eq=False)
class ArrayWeight(Weight):
    """A tensor in memory."""

    tensor: Array | QuantizedTensor

    @staticmethod
    def of(name: str, tensor: Array | QuantizedTensor) -> "ArrayWeight":
        if not isinstance(tensor, QuantizedTensor):
            return ArrayWeight(name, tensor.shape, tensor, dtype=DTYPE_NAMES.get(tensor.dtype, tensor.dtype.name))
        return ArrayWeight(
            name, tensor.shape, tensor, transposed=tensor.transposed, row_step=tensor.format.block[0] or 1
        )

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield np.asarray(self.tensor).tobytes()  # those that a plan makes up are small and dense

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        if isinstance(self.tensor, QuantizedTensor):
            return self.tensor.matrix(index).rows(rows)
        return np.asarray(self.tensor.reshape(-1, *self.matrix_shape)[index, rows])


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    entry: Entry

    @staticmethod
    def of(entry: Entry, name: str | None = None) -> "DenseWeight":
        return DenseWeight(name or entry.name, entry.shape, entry, dtype=entry.dtype, stored_bytes=entry.nbytes)

    @property
    def entries(self) -> Sequence[Entry]:
        return (self.entry,)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        height, cols = self.matrix_shape
        out = scratch.array("dense", (rows.stop - rows.start, cols), DTYPES[self.entry.dtype])
        return self.entry.read_into((index * height + rows.start) * cols * out.itemsize, out)

    @contextmanager
    def lend(self, index: int, rows: slice, scratch: Scratch) -> Iterator[Array]:
        (height, cols), dtype = self.matrix_shape, DTYPES[self.entry.dtype]
        row_bytes = cols * dtype.itemsize
        offset = self.entry.offset + (index * height + rows.start) * row_bytes
        with self.entry.file.lend(offset, (rows.stop - rows.start) * row_bytes) as held:
            if held is not None and (values := held.view(dtype)).flags.aligned:
                yield values.reshape(-1, cols)
            else:
                yield self.read(index, rows, scratch)

    def load(self) -> Array:
        return self.entry.read()


@dataclass(frozen=True, eq=False)
class UnscaledWeight(View):
    """FP8 values with no scale, which a runtime widens as it loads them."""

    @staticmethod
    def of(entry: Entry) -> "UnscaledWeight":
        options: dict[str, Any] = {"stored_as": DTYPES[entry.dtype].name, "stored_bytes": entry.nbytes}
        return UnscaledWeight(entry.name, entry.shape, DenseWeight.of(entry), dtype="F32", decoded=True, **options)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        return self.base.values(index, rows, scratch).astype(np.float32)


def dense_values(slab: Array | QuantizedTensor, first_row: int, scratch: Scratch, dtype: DType | None = None) -> Array:
    if not isinstance(slab, QuantizedTensor):
        return np.ascontiguousarray(slab)
    out = scratch.array("decoded", slab.shape, np.float32 if dtype is None else dtype)
    if not math.isfinite(slab.decode_into(out)):
        row, column = np.argwhere(~np.isfinite(out.astype(np.float32)))[0]
        raise BadCodesError(
            f"It decodes to NaN or infinity at [{first_row + row}, {column}], so a code or a scale is damaged.",
            "Download the model again, or quantize it again from its source.",
        )
    return out


def common_step(steps: Iterable[int | None]) -> int:
    """The least row step that suits them all; WHOLE, being 0, absorbs the others."""
    return math.lcm(*(step for step in steps if step is not None))
