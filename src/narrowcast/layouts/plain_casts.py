"""Weights that were cast to FP8 with no scale, and telling them from codes that have lost theirs."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import Fault
from narrowcast.models.projections import looks_like_experts
from narrowcast.weights.rearranged import Recomputed
from narrowcast.weights.weight import UnscaledWeight, Weight

CAST_TYPES = ("F8_E4M3", "F8_E5M2")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 15, 1 << 15
# A scale stretches the largest code to 240 or more. Of trained matrices, only a few tables come near this.
_LEAST_CODE = 64


def is_plain_cast(tensors: Mapping[str, Entry]) -> bool:
    """Whether some tensors are FP8, and none beside them could be a scale that we do not know by name."""
    cast = {name for name, entry in tensors.items() if entry.dtype in CAST_TYPES}
    layers = {name.removesuffix(".weight") for name in cast if len(tensors[name].shape) > 1}
    for name in tensors:
        if "scale" in name.lower() and not name.endswith((".weight", ".bias")):
            # Its layer's name ends at a dot or an underscore, as in `proj.scales` and `up_proj_scale`.
            owners = (name[:end] for end, letter in enumerate(name) if letter in "._")
            if not layers.isdisjoint(owners):
                return False
    return bool(cast)


def widened(entry: Entry) -> Weight:
    weight = UnscaledWeight.of(entry)
    if len(entry.shape) < 3 or not weight.size or looks_like_experts(weight):
        return weight
    # A convolution is read at once, and not kernel by kernel.
    return replace(Recomputed.of(weight.base, entry.shape), decoded=True, stored_as=weight.stored_as)


def lost_scales(tensors: Iterable[Entry]) -> Fault | None:
    """Headers cannot tell a cast from codes whose scales were removed. The starts of a few matrices can."""
    matrices = [entry for entry in tensors if entry.dtype in CAST_TYPES and len(entry.shape) > 1 and entry.nbytes]
    matrices.sort(key=lambda entry: hashlib.sha256(entry.name.encode()).digest())  # a stride could meet just one kind
    sample, large = matrices[:_SAMPLED_MATRICES], []
    for entry in sample:
        start = entry.read_into(0, np.empty(min(entry.nbytes, _SAMPLED_VALUES), DTYPES[entry.dtype]))
        if (largest := np.fmax.reduce(np.abs(start.astype(np.float32)))) >= _LEAST_CODE:
            large.append((entry.name, largest))
    if 2 * len(large) <= len(sample):
        return None
    name, largest = large[0]
    cause = (
        f"Its FP8 values reach {largest:g}, and most matrices have such values: they are codes without their scales."
    )
    return Fault("missing-scale", name, cause, "Download the model again, with all its files.")
