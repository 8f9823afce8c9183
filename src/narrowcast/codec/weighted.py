"""Scale search in which each input channel's error counts by how much the layer uses it."""

from dataclasses import replace

import numpy as np

from narrowcast import kernels
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import row_ranges
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.kernels import reference
from narrowcast.kernels.spec import Coding

# A channel that the text never used may matter to other text.
_LEAST_IMPORTANCE = 0.01


def importance_of(mean_squares: Array) -> Array | None:
    """What each column's squared error costs in the output, were the input channels independent."""
    if not mean_squares.any():
        return None
    importance = mean_squares / mean_squares.max()
    return np.asarray(importance + _LEAST_IMPORTANCE * np.median(importance[importance > 0]), np.float32)


def search_weighted(values: Array, encoding: Encoding, tensor: QuantizedTensor, importance: Array) -> None:
    """Improve the scales and codes of a tensor that has the plain ones."""
    height = round_up(ceil_div(SLAB_VALUES // 16, values.shape[1]), encoding.format.block[0] or 1)
    for start, stop in row_ranges(len(values), height):
        _search(values[start:stop].astype(np.float32), encoding, tensor.rows(slice(start, stop)), importance)


@np.errstate(all="ignore")
def _search(values: Array, encoding: Encoding, tensor: QuantizedTensor, importance: Array) -> None:
    format, search = encoding.format, encoding.search
    coding = Coding(format.element, format.block_shape(*values.shape), encoding.rounding)
    plain = format.scale_type.widen(tensor.scales).copy()
    least, errors = np.full(plain.shape, np.inf, np.float32), np.empty_like(values)
    # Squares then neither vanish nor overflow. A power of two changes no comparison, so slabs may be cut anywhere.
    weights = np.ldexp(np.sqrt(importance), -max(int(np.frexp(np.abs(values).max())[1]), -100))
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
