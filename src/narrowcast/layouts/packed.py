"""A quantized weight as a layout stores it."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.formats.bits import Array
from narrowcast.layouts.fields import Field
from narrowcast.layouts.row import LayoutRow
from narrowcast.weights.weight import Weight


@dataclass(frozen=True, eq=False)
class PackedWeight(Weight):
    stored: tuple[tuple[Field, Entry], ...]
    row: LayoutRow  # the one that the reader matched

    @property
    def entries(self) -> Sequence[Entry]:
        return [entry for _, entry in self.stored]

    def as_layer(self, name: str, stored: tuple[tuple[Field, Entry], ...]) -> "PackedWeight":
        """Another that is stored alike. `replace` takes several times as long, and there may be a million."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), name=name, layer=name.removesuffix(".weight"), stored=stored)
        return other

    def entry_of(self, part: str) -> Entry | None:
        return next((entry for field, entry in self.stored if field.part == part), None)

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        assert self.scheme is not None
        parts: dict[str, Any] = self._read_fields(self.stored, index, rows, scratch)
        divisors = frozenset(field.part for field, _ in self.stored if field.divides)
        shape = rows.stop - rows.start, self.matrix_shape[1]
        return QuantizedTensor(self.scheme.format, shape, divisors=divisors, **parts)

    def scan(self, names: Set[str]) -> Iterator[dict[str, Array]]:
        if not names <= {field.part for field, _ in self.stored}:
            yield from super().scan(names)
            return
        needed = [field.stored_in_terms_of for field, _ in self.stored if field.part in names]
        wanted = [pair for pair in self.stored if pair[0].part in (*names, *needed, "input_scale")]
        for index, rows in self.slabs(16 * SLAB_VALUES):
            yield self._read_fields(wanted, index, rows, Scratch())

    def _read_fields(
        self, stored: Sequence[tuple[Field, Entry]], index: int, rows: slice, scratch: Scratch
    ) -> dict[str, Array]:
        assert self.scheme is not None
        format, height, cols = self.scheme.format, rows.stop - rows.start, self.matrix_shape[1]
        parts: dict[str, Array] = {}
        for field, entry in stored:
            if field.part != "note":
                out = scratch.array(field.part, field.shape(format, height, cols), DTYPES[entry.dtype])
                start = field.items_before(format, rows.start, cols) * out.itemsize
                if entry.nbytes > out.nbytes:  # or else all matrices of a stack share it
                    start += index * (entry.nbytes // self.count)
                parts |= field.load(entry.read_into(start, out), format, height, cols)
        for field, _ in stored:
            field.combine(parts)
        return parts


def packed_source(weight: Weight) -> PackedWeight | None:
    """The stored layer that a weight is, or is a view of."""
    return next((source for source in weight.lineage() if isinstance(source, PackedWeight)), None)
