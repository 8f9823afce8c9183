"""Comparing with rotated codes, whose steps bound the error of the rotated values and not of the weights."""

from dataclasses import replace

from narrowcast.codec.rotation import rotated
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import Array


def rotation_of(slab: Array | QuantizedTensor) -> int:
    return slab.format.rotation if isinstance(slab, QuantizedTensor) else 0


def as_coded(slab: QuantizedTensor) -> QuantizedTensor:
    """Codes times scales, with any rotation left in."""
    return replace(slab, format=slab.format.unrotated, smoothing=None) if slab.format.rotation else slab


def in_one_basis(*slabs: Array | QuantizedTensor) -> list[Array | QuantizedTensor] | None:
    """All as the rotated codes see them. None where some have codes of another rotation, or of none."""
    coded = [slab for slab in slabs if isinstance(slab, QuantizedTensor)]
    size = coded[0].format.rotation
    if any(slab.format.rotation != size or slab.smoothing is not None for slab in coded):
        return None
    return [as_coded(slab) if isinstance(slab, QuantizedTensor) else rotated(slab.real, size) for slab in slabs]
