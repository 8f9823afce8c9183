"""The rows for INT4 that was packed for one kernel: GEMV, llm-awq's and Marlin. They are only read."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, Shape, round_up
from narrowcast.formats.format import Block, Scheme
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packings.basic import CodeWords, Extent, Packing
from narrowcast.layouts.packings.int32_words import SCALE_DTYPES, AlwaysZeros
from narrowcast.layouts.packings.integer_runs import IntegerRuns
from narrowcast.layouts.packings.kernel_tiles import InterleavedRows, MarlinCodes, MarlinScales
from narrowcast.layouts.row import LayoutRow
from narrowcast.weights.weight import WHOLE

GEMV, MARLIN = "gemv", "marlin"
# A row's groups are filled up to a multiple that depends on their size.
_PADDINGS: dict[int, tuple[str | Block, ...]] = {8: ("group", "channel"), 16: ((1, 64),), 32: ((1, 32),)}


@dataclass(frozen=True)
class _PaddedGroups(Packing):
    """One float for each group, with zeros after a row's last. Rows run down the tensor, or across it.

    | g0 g1 g2 0 0 0 0 0 |
    """

    multiple: int
    across: bool
    pads_with_rows = True

    @property
    def row_step(self) -> int:  # type: ignore[override]
        return WHOLE if self.across else 1

    def shape(self, extent: Extent) -> Shape:
        width = round_up(extent.cols, self.multiple)
        return (width, extent.rows) if self.across else (extent.rows, width)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return transposed(stored[: extent.cols]) if self.across else np.ascontiguousarray(stored[:, : extent.cols])


@dataclass(frozen=True)
class _ScaledZeros(Field):
    """Minus the zero point times the scale, rounded to the scale's type. The whole number is recovered."""

    stored_in_terms_of: ClassVar[str] = "scales"

    def wanted(self, scheme: Scheme) -> bool:
        return True

    def combine(self, parts: dict[str, Array]) -> None:
        stored, scales = parts["zero_points"], parts["scales"].astype(np.float32)
        with np.errstate(all="ignore"):
            zeros = np.where(scales == 0, 0, -stored.astype(np.float32) / scales)
        whole = np.rint(zeros)
        # bfloat16 moves a product of 15 steps by a 17th of a step at most.
        if not ((np.abs(zeros - whole) < 0.1) & (np.abs(whole) < 100)).all():
            raise BadCodesError(
                f"Its {self.suffix[1:]} are not whole multiples of its scales, which narrowcast cannot read.",
                "Start from the unquantized model, or dequantize this one with the tool that made it.",
            )
        parts["zero_points"] = (whole - 8).astype(np.int8)


def _row(tag: str, blocks: tuple[str | Block, ...], *fields: Field) -> LayoutRow:
    return LayoutRow("int4", blocks, ("float16",), fields, tag=tag, writes=False)


def gemv_rows() -> list[LayoutRow]:
    """llm-awq has had both packings under one name, so the tensors' types decide."""
    rows = []
    for multiple, blocks in _PADDINGS.items():
        along, across = _PaddedGroups(multiple, across=False), _PaddedGroups(multiple, across=True)
        zeros = AlwaysZeros(".qzeros", "zero_points", ("I32",), IntegerRuns(32, padded_to=multiple, holds_codes=False))
        codes = Field(".qweight", "codes", ("I32",), CodeWords())
        rows.append(_row(GEMV, blocks, codes, Field(".scales", "scales", SCALE_DTYPES, along), zeros))
        for suffix in (".qzeros", ".scaled_zeros"):
            codes = Field(".qweight", "codes", ("I16",), InterleavedRows())
            scales = Field(".scales", "scales", SCALE_DTYPES, across)
            rows.append(_row(GEMV, blocks, codes, scales, _ScaledZeros(suffix, "zero_points", SCALE_DTYPES, across)))
    return rows


def marlin_row(codes: str, scales: str) -> LayoutRow:
    """Marlin is always symmetric."""
    fields = Field(codes, "codes", ("I32",), MarlinCodes()), Field(scales, "scales", SCALE_DTYPES, MarlinScales())
    return _row(MARLIN, ("group", "channel"), *fields)
