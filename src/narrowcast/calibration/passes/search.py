"""Scale search in which each input channel's error counts by how much the layer uses it. Needs no torch."""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast import kernels
from narrowcast.codec.encode import encode_rows
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import row_ranges
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.formats.format import TENSOR
from narrowcast.kernels import reference
from narrowcast.kernels.spec import Coding

# A channel that the text never used may matter to other text.
_LEAST_IMPORTANCE = 0.01


@dataclass(frozen=True)
class SharedEncoder:
    """An encoding, with what a matrix shares with those that it is fused with."""

    encoding: Encoding
    tensor_scale: float | None = None  # as `encode_rows` takes it
    outer_divides: bool = False

    def encode(self, values: Array, searching: bool = True) -> QuantizedTensor:
        """Without data. Unless `searching`, with the scales that a search starts from."""
        encoding, format = self.encoding, self.encoding.format
        if encoding.scale_rule == "search" and not searching:
            encoding = replace(encoding, scale_rule="floor" if format.scale_type.powers_of_two else "max")
        codes = np.empty((len(values), format.row_bytes(values.shape[1])), np.uint8)
        scales = np.empty(format.grid(*values.shape), format.scale_type.dtype)
        return encode_rows(values, encoding, codes, scales, self.tensor_scale, self.outer_divides)

    def weighted(self, values: Array, mean_squares: Array) -> QuantizedTensor:
        """With the scales that leave the least error in the output, were the input channels independent."""
        format = self.encoding.format
        if not self.encoding.search.offsets or format.block == TENSOR or not mean_squares.any():
            return self.encode(values)
        importance = mean_squares / mean_squares.max()
        importance = (importance + _LEAST_IMPORTANCE * np.median(importance)).astype(np.float32)
        tensor = self.encode(values, searching=False)
        height = round_up(ceil_div(SLAB_VALUES // 16, values.shape[1]), format.block[0] or 1)
        for start, stop in row_ranges(len(values), height):
            self._search(values[start:stop].astype(np.float32), tensor.rows(slice(start, stop)), importance)
        return tensor

    @np.errstate(all="ignore")
    def _search(self, values: Array, tensor: QuantizedTensor, importance: Array) -> None:
        format, search = self.encoding.format, self.encoding.search
        coding = Coding(format.element, format.block_shape(*values.shape), self.encoding.rounding)
        plain = format.scale_type.widen(tensor.scales).copy()
        least, errors = np.full(plain.shape, np.inf, np.float32), np.empty_like(values)
        weights = np.sqrt(importance) / (np.abs(values).max() or np.float32(1))  # squares neither vanish nor overflow
        tops, lefts = (np.arange(0, size, side) for size, side in zip(values.shape, coding.block, strict=True))
        for offset in search.offsets:
            scales = np.copysign(reference.neighbour_scales(np.abs(plain), offset, search), plain)
            trial = replace(tensor, scales=reference.stored_scales(scales, search))
            steps = trial.steps()
            kernels.active().encode(values, coding, steps, tensor.codes)
            kernels.active().decode(tensor.codes, coding, steps, None, errors)
            errors -= values
            errors *= weights
            costs = np.add.reduceat(np.square(errors, out=errors), lefts, axis=1)
            costs = np.add.reduceat(costs, tops, axis=0) if len(tops) < len(costs) else costs
            np.copyto(tensor.scales, trial.scales, where=costs < least)
            least = np.fmin(costs, least)
        kernels.active().encode(values, coding, tensor.steps(), tensor.codes)
