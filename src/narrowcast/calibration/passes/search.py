"""Encoding one matrix of a group that shares a tensor scale. Needs no torch."""

from dataclasses import dataclass

import numpy as np

from narrowcast.codec.encode import encode_rows
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.weighted import importance_of
from narrowcast.formats.bits import Array


@dataclass(frozen=True)
class SharedEncoder:
    """An encoding, with what a matrix shares with those that it is fused with."""

    encoding: Encoding
    tensor_scale: float | None = None  # as `encode_rows` takes it
    outer_divides: bool = False

    def encode(self, values: Array, searching: bool = True) -> QuantizedTensor:
        """Without data. Unless `searching`, with the scales that a search starts from."""
        return self._encoded(values, self.encoding if searching else self.encoding.unsearched, None)

    def weighted(self, values: Array, mean_squares: Array) -> QuantizedTensor:
        """With the scales that leave the least error in the output, were the input channels independent."""
        return self._encoded(values, self.encoding, importance_of(mean_squares))

    def _encoded(self, values: Array, encoding: Encoding, importance: Array | None) -> QuantizedTensor:
        format = encoding.format
        codes = np.empty((len(values), format.row_bytes(values.shape[1])), np.uint8)
        scales = np.empty(format.grid(*values.shape), format.scale_type.dtype)
        return encode_rows(values, encoding, codes, scales, self.tensor_scale, self.outer_divides, importance)
