"""FP4 codes stored one float each, as Ascend's tools do."""

from dataclasses import dataclass

import numpy as np

from narrowcast.containers.entry import DTYPES
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, pack_bits, unpack_bits
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packings.basic import Extent, Packing


@dataclass(frozen=True)
class _Values(Packing):
    """Each code as the float that it stands for, without its scale.

    codes | 0xF 0x1 |    become    | 0.5 | -6.0 |
    """

    dtype: str

    def pack(self, part: Array, extent: Extent) -> Array:
        table = extent.element.values.astype(DTYPES[self.dtype])
        return np.asarray(table.take(unpack_bits(part, extent.element.bits, extent.cols)))

    def unpack(self, stored: Array, extent: Extent) -> Array:
        kind = f"u{stored.itemsize}"
        table = np.full(1 << (8 * stored.itemsize), 255, np.uint8)
        table[extent.element.values.astype(stored.dtype).view(kind)] = np.arange(1 << extent.element.bits)
        codes = table.take(stored.view(kind))
        if codes.max() == 255:
            raise BadCodesError(
                f"It holds {float(stored[codes == 255][0]):g}, which is no {extent.element.name} value, although its "
                "config says that it is quantized.",
                "Quantize the model again from its source.",
            )
        return pack_bits(codes, extent.element.bits)


def unpacked_codes(suffix: str, *dtypes: str) -> Field:
    return Field(suffix, "codes", dtypes, _Values(dtypes[0]))
