"""A glance at a slab that is being written, cheap enough for every one, to tell which need a full check."""

import math

import numpy as np

from narrowcast import kernels
from narrowcast.checkpoint.zeros import looks_blank
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import DENSE_TYPES, Array
from narrowcast.formats.elements import SCALE_TYPES

# Trained weights stay far below the first. Under scales of 1, codes that pass the second have lost their real scales.
PLAUSIBLE, PLAUSIBLE_UNSCALED = 1e4, 100
# The largest activation, key or value that a scale may stand for.
PLAUSIBLE_ACTIVATIONS = 1e-5, 1e6


@np.errstate(all="ignore")
def looks_odd(slab: Array | QuantizedTensor) -> bool:
    if isinstance(slab, QuantizedTensor):
        return looks_blank(slab) or not _largest_value(slab) <= PLAUSIBLE_UNSCALED or has_odd_input_scale(slab)
    if slab.dtype not in DENSE_TYPES.values():
        return slab.dtype.kind not in "biu"
    values = np.ascontiguousarray(slab)
    return looks_blank(values) or not math.isfinite(
        kernels.active().maxima(values, (len(values), values.shape[1]))[0, 0]
    )


def _largest_value(slab: QuantizedTensor) -> float:
    """A bound. Scales are compared by their bits, since NumPy is slow with narrow floats."""
    scale_type = slab.format.scale_type
    if slab.format.is_fitted:
        return _largest_fitted(slab)
    bits = slab.scales.view(f"u{slab.scales.itemsize}")
    if slab.format.element.integer and not scale_type.powers_of_two:  # its scales may be negative
        bits = bits & (np.iinfo(bits.dtype).max >> 1)
    largest = float(scale_type.widen(np.array([bits.max()]).view(slab.scales.dtype))[0])
    if slab.outer_scale is not None:
        largest *= float((1 / slab.outer_scale if "outer_scale" in slab.divisors else slab.outer_scale).max())
    return largest * slab.format.element.highest if largest > 0 else math.nan


def _largest_fitted(slab: QuantizedTensor) -> float:
    kind, element = slab.format.scale_type, slab.format.element
    floats = (slab.outer_scale, slab.outer_minimum) if kind.integer else (slab.scales, slab.minima)
    step, minimum = (0 if part is None else float(np.abs(part.astype(np.float32)).max()) for part in floats)
    largest = (step * element.highest + minimum) * (kind.largest if kind.integer else 1)
    return largest if largest > 0 else math.nan


@np.errstate(all="ignore")
def largest_input(slab: QuantizedTensor) -> float:
    """What a static input scale says that the layer's inputs reach."""
    assert slab.input_scale is not None
    format, scale = slab.format, np.float64(slab.input_scale.max())
    reach = format.element.highest * (SCALE_TYPES["e4m3"].largest if format.outer else 1)
    return float(reach / scale if "input_scale" in slab.divisors else reach * scale)


def has_odd_input_scale(slab: QuantizedTensor) -> bool:
    lowest, highest = PLAUSIBLE_ACTIVATIONS
    return slab.input_scale is not None and not lowest <= largest_input(slab) <= highest
