"""Weights that were saved before they were rounded, beside the scales that they are rounded with as they run."""

from dataclasses import dataclass, fields, replace

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import pack_bits
from narrowcast.kernels import compare, reference
from narrowcast.layouts.packed import PackedWeight


@dataclass(frozen=True, eq=False)
class FrozenWeight(PackedWeight):
    """The field of its codes holds floats."""

    @staticmethod
    def of(weight: PackedWeight) -> "FrozenWeight":
        return FrozenWeight(**{field.name: getattr(weight, field.name) for field in fields(weight) if field.init})

    @np.errstate(all="ignore")
    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        slab = super().read(index, rows, scratch)
        element, block = slab.format.element, slab.format.block_shape(*slab.shape)
        # torch rounds each result to the weights' own type, which moves a few codes in a hundred.
        kind = slab.codes.dtype if slab.outer_scale is None and slab.scales.dtype == slab.codes.dtype else np.float32
        units = (slab.codes.astype(np.float32) / compare.spread(slab.steps(), block, *slab.shape)).astype(kind)
        if slab.zero_points is not None:
            units = (units.astype(np.float32) + compare.spread(slab.zero_points, block, *slab.shape)).astype(kind)
        if not np.isfinite(slab.codes.astype(np.float32)).all():
            raise BadCodesError("It holds NaN or infinity.")
        codes = reference.element_codes(np.nan_to_num(units.astype(np.float32)), element, "rint")
        return replace(slab, codes=pack_bits(codes, element.bits))
