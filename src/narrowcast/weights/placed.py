"""A tensor of the output, under the name and in the arrangement that one runtime gives it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.formats.bits import Array
from narrowcast.weights.views import traits
from narrowcast.weights.weight import View, Weight


@dataclass(frozen=True, eq=False)
class Placed(View):
    """`base` has the values. An error in them still names the source's tensor."""

    # The model's own weights that it is made from: one, one for each matrix of a stack, or none if it is made up.
    sources: Sequence[Weight]
    dense_type: str | None = field(default=None, kw_only=True)  # the only type that the runtime takes it in
    side_file: str = field(default="", kw_only=True)  # that it goes to, if not to the model's own file
    # Each row is a row of a source, value for value. Codes then pass through, so a source can be quantized instead.
    keeps_rows: bool = field(default=True, kw_only=True)
    # Otherwise: for each column, the source's column that takes the same input, if there is one.
    columns: Array | None = field(default=None, kw_only=True)

    @staticmethod
    def of(name: str, base: Weight, sources: Sequence[Weight] | None = None, **options: Any) -> "Placed":
        """By default `base` is itself the source."""
        sources = (base,) if sources is None else sources
        inherited: dict[str, Any] = traits(base) | {"row_step": base.row_step, "transposed": base.transposed}
        return Placed(name, base.shape, base, sources, **inherited, **options)

    @property
    def unedited(self) -> Weight:
        source = origin(self)
        return self if source is self or source is source.unedited else replace(self, dtype=source.unedited.dtype)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array | QuantizedTensor:
        return self.base.read(index, rows, scratch)

    def lend(self, index: int, rows: slice, scratch: Scratch) -> AbstractContextManager[Array | QuantizedTensor]:
        return self.base.lend(index, rows, scratch)

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.base.locate(index, row, column)


def origin(weight: Weight) -> Weight:
    """The weight by whose name the model knows it."""
    return weight.sources[0] if isinstance(weight, Placed) and weight.sources else weight
