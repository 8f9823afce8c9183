"""The tensors in which torchao keeps a quantized parameter, and how each is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, Shape, ceil_div, pack_bits, round_up
from narrowcast.formats.format import Format
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.packings.basic import VECTOR, CodePerByte, CodeWords, Extent, Packing
from narrowcast.layouts.packings.int32_words import TRANSPOSED
from narrowcast.layouts.packings.integer_runs import IntegerRuns
from narrowcast.layouts.packings.kernel_tiles import TinygemmTiles
from narrowcast.layouts.packings.swizzle import Swizzled
from narrowcast.layouts.read_only.described import Widened
from narrowcast.layouts.strays import REPAIR
from narrowcast.weights.weight import WHOLE, Weight

CODES = "_qdata"


class _BytePerFloat(Packing):
    """Each code in the low bits of a byte of its own.

    6 bits   | 0 0 c0 | 0 0 c1 |
    """

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return pack_bits(stored, extent.element.bits)


class _SwizzledLines(Swizzled):
    """The same bytes, with 32 lines of 16 to each tile.

    | line 0 of tile 0 | line 1 of tile 0 | ...
    """

    def shape(self, extent: Extent) -> Shape:
        rows, cols = super().shape(extent)
        return rows // 4, cols * 4


class _Pairs(Packing):
    """Scales and middles as [groups, out, 2], for a matrix that is padded as its tiles are.

    group 0   | scale r0 | middle r0 | scale r1 | middle r1 | ...
    """

    row_step = WHOLE


@dataclass(frozen=True)
class _Middles(Widened):
    """The value of the code 8."""

    stored_in_terms_of = "scales"

    def combine(self, parts: dict[str, Array]) -> None:
        parts["minima"] = 8 * parts["scales"] - parts["minima"]


@dataclass(frozen=True)
class _ScalesAndMiddles(Field):
    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return format.grid(rows, round_up(cols, 1024))[1], round_up(rows, 8), 2

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        pairs = stored[: format.grid(rows, cols)[1], :rows].astype(np.float32)
        scales, middles = transposed(pairs[:, :, 0]), transposed(pairs[:, :, 1])
        return {"scales": scales, "minima": 8 * scales - middles}


@dataclass(frozen=True)
class BareScales(Field):
    """NVFP4's, where there is no tensor scale on top."""

    def combine(self, parts: dict[str, Array]) -> None:
        parts["outer_scale"] = np.ones((1, 1), np.float32)


@dataclass(frozen=True, eq=False)
class AnyBlocks(Weight):
    """Codes of one byte, less their zero points and times their scales, where no format of ours has such blocks."""

    stored: Mapping[str, Entry]  # by part
    block: Shape

    @property
    def entries(self) -> list[Entry]:
        return list(self.stored.values())

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        height, cols = self.matrix_shape
        codes = np.empty((rows.stop - rows.start, cols), DTYPES[self.stored["codes"].dtype])
        values = self.stored["codes"].read_into((index * height + rows.start) * cols, codes).astype(np.float32)
        with np.errstate(all="ignore"):
            if "zero_points" in self.stored:
                values -= self._spread("zero_points", index, rows)
            values *= self._spread("scales", index, rows)
            if "smoothing" in self.stored:
                values *= self.stored["smoothing"].read().astype(np.float32).ravel()
        if not np.isfinite(values).all():
            raise BadCodesError("It decodes to NaN or infinity, so a code or a scale is damaged.", REPAIR)
        return values

    def _spread(self, part: str, index: int, rows: slice) -> Array:
        """One for each value of the rows."""
        entry, grid = self.stored[part], grid_of(self.shape, self.block)
        place = np.unravel_index(index, self.shape[:-2]) if self.shape[:-2] else ()
        matrix = 0
        for position, side, count in zip(place, self.block, grid, strict=False):
            matrix = matrix * count + int(position) // side
        own = np.empty(grid[-2:], DTYPES[entry.dtype])
        by_row = entry.read_into(matrix * own.nbytes, own)[np.arange(rows.start, rows.stop) // self.block[-2]]
        return np.asarray(by_row[:, np.arange(self.shape[-1]) // self.block[-1]], np.float32)


SMOOTHING = Field("_act_pre_scale", "smoothing", packing=VECTOR, optional=True)
SCALES = Field("_scale", "scales")
ZERO_POINTS = Field("_zero_point", "zero_points", ("I8",), optional=True)
STATIC = Field("_act_quant_scale", "input_scale")
TINYGEMM = (
    codes(CODES, "I32", packing=TinygemmTiles()),
    _ScalesAndMiddles("_scale_and_zero", "scales", packing=_Pairs()),
)
SIGNED_NIBBLES = (
    codes(CODES, "I8", packing=IntegerRuns(8, is_signed=True)),
    Widened("_scale", "scales", packing=TRANSPOSED),
    _Middles("_zero_point", "minima", packing=TRANSPOSED),
)
PLAIN_WORDS = (
    codes(CODES, "I32", packing=CodeWords()),
    replace(SCALES, packing=TRANSPOSED),
    Field("_zero_point", "zero_points", ("I8",), IntegerRuns(8, across=True, one_to_a_word=True, holds_codes=False)),
)
BYTE_PER_INTEGER, BYTE_PER_FLOAT, SWIZZLED = CodePerByte(), _BytePerFloat(), _SwizzledLines()


def grid_of(shape: Shape, block: Shape) -> Shape:
    return tuple(map(ceil_div, shape, block))
