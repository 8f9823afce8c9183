"""What error feedback needs of a format: what is fixed beforehand, rounding a panel, and keeping the result."""

from abc import ABC, abstractmethod

import numpy as np

from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec import zero_points
from narrowcast.codec.fitting import grid_search
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import Array, pack_bits, unpack_bits
from narrowcast.formats.format import Format
from narrowcast.formats.parts import BLOCK_PARTS
from narrowcast.kernels import feedback, grids, reference
from narrowcast.kernels.feedback import Panel
from narrowcast.kernels.spec import Coding

# Feedback moves values, so a super-block's scale leaves its blocks room to grow.
_ROOM = 1.1


class Rounder(ABC):
    """One matrix on its way to `tensor`. It is rounded in the order of `columns`, `group` of them under one scale."""

    chosen_parts = BLOCK_PARTS

    def __init__(self, values: Array, encoder: SharedEncoder, columns: Array, group: int, importance: Array) -> None:
        self.encoder, self.columns, self.group = encoder, columns, group
        self.tensor = self.start(values, importance)

    @abstractmethod
    def start(self, values: Array, importance: Array) -> QuantizedTensor:
        """A tensor with the scales that do not change any more."""

    @abstractmethod
    def round_panel(self, panel: Panel, rows: Array, columns: slice) -> tuple[Array, ...]:
        """The unpacked codes, then what was chosen for each block."""

    def keep(self, rows: Array, codes: Array, *chosen: Array) -> None:
        tensor, blocks = self.tensor, self.columns[:: self.group].argsort()
        tensor.codes[rows] = pack_bits(codes[:, self.columns.argsort()], tensor.format.element.bits)
        for name, part in zip(self.chosen_parts, chosen, strict=False):
            tensor.parts[name][rows] = self.stored(np.ascontiguousarray(part[:, blocks]))

    def stored(self, part: Array) -> Array:
        return part

    def decoded(self, rows: Array) -> Array:
        """With the columns in their order of rounding."""
        tensor = self.tensor
        parts = {name: part[rows] for name, part in tensor.parts.items() if len(part) == tensor.shape[0]}
        return np.asarray(tensor.with_parts((len(rows), len(self.columns)), parts).dequantize()[:, self.columns])


class ScaledRounder(Rounder):
    def start(self, values: Array, importance: Array) -> QuantizedTensor:
        if self.group > 1:
            return self.encoder.encode(values, searching=False)
        tensor = self.encoder.weighted(values, importance)
        self._steps, self._block = tensor.steps(), tensor.format.block_shape(*values.shape)
        return tensor

    def round_panel(self, panel: Panel, rows: Array, columns: slice) -> tuple[Array, ...]:
        encoding, outer = self.encoder.encoding, self.tensor.outer_scale
        coding, search = Coding(encoding.format.element, (1, self.group), encoding.rounding), encoding.search
        if self.group == 1:
            steps = np.ascontiguousarray(self._per_value(self._steps, rows, self.columns[columns]).T)
            if self.tensor.zero_points is not None:  # moved by its zero point, a value has the same code and error
                panel.values[:] += steps * self._per_value(self.tensor.zero_points, rows, self.columns[columns]).T
            return feedback.round_panel(panel, coding, search, steps)[:1]
        if outer is not None:
            search = search._replace(outer=float(outer[0, 0]), outer_divides=self.encoder.outer_divides)
        return feedback.round_panel(panel, coding, search)

    def _per_value(self, grid: Array, rows: Array, columns: Array) -> Array:
        return np.asarray(grid[np.ix_(rows // self._block[0], columns // self._block[1])])

    def stored(self, part: Array) -> Array:
        return reference.stored_scales(part, self.encoder.encoding.search)

    def decoded(self, rows: Array) -> Array:
        if self.group > 1:
            return super().decoded(rows)
        element = self.tensor.format.element
        codes = unpack_bits(self.tensor.codes[rows], element.bits, len(self.columns))[:, self.columns]
        units = element.values[codes]
        if self.tensor.zero_points is not None:
            units -= self._per_value(self.tensor.zero_points, rows, self.columns)
        return np.asarray(units * self._per_value(self._steps, rows, self.columns))


class FittedRounder(Rounder):
    def start(self, values: Array, importance: Array) -> QuantizedTensor:
        encoding, tensor = self.encoder.encoding, self.encoder.encode(values, searching=False)
        self._search = grid_search(encoding.format, encoding.scale_rule, is_weighted=True)
        room = np.float32(_ROOM * self._search.room)
        outers = {name: part for name, part in tensor.parts.items() if name.startswith("outer")}
        wider = {
            name: (part * room).clip(-65504, 65504).astype(np.float16).astype(np.float32)
            for name, part in outers.items()
        }
        return tensor.with_parts(tensor.shape, wider)

    def round_panel(self, panel: Panel, rows: Array, columns: slice) -> tuple[Array, ...]:
        tensor, firsts = self.tensor, self.columns[columns][:: self.group]
        where = np.ix_(rows, firsts // (tensor.format.super_block or 1))
        ones = np.ones((len(firsts), len(rows)), np.float32)
        outers = (ones if part is None else part[where].T for part in (tensor.outer_scale, tensor.outer_minimum))
        codes, found = grids.round_panel(panel, self._search, *outers)
        return (codes, found.scales, found.minima) if tensor.format.minima else (codes, found.scales)


class ZeroPointRounder(Rounder):
    chosen_parts = ("scales", "zero_points")

    def start(self, values: Array, importance: Array) -> QuantizedTensor:
        encoding = self.encoder.encoding
        grid = zero_points.as_grid(encoding.format, self.group)
        self._search = grid_search(grid, encoding.scale_rule, is_weighted=True)
        return self.encoder.encode(values, searching=False)

    def round_panel(self, panel: Panel, rows: Array, columns: slice) -> tuple[Array, ...]:
        format, ones = self.tensor.format, np.ones((len(panel.values) // self.group, len(rows)), np.float32)
        codes, found = grids.round_panel(panel, self._search, ones, ones)
        return zero_points.signed_codes(codes, format), found.scales, zero_points.zero_points_of(found, format)


def rounder_for(format: Format, group: int) -> type[Rounder]:
    if format.is_fitted:
        return FittedRounder
    return ZeroPointRounder if format.zero_point and group > 1 else ScaledRounder
