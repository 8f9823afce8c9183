"""How far two weights are apart, computed on the device where they lie."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.errors import InvalidValueError
from narrowcast.torch import device_codec
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.packed import Packed


class WeightError(NamedTuple):
    max_abs_err: float
    mean_abs_err: float


def measure_error(expected: Tensor | QuantLinear, actual: Tensor | QuantLinear) -> WeightError:
    """Neither side is decoded whole or copied to the CPU. A NaN on either side makes both figures NaN."""
    first, second = _matrix(expected), _matrix(actual)
    if tuple(first.shape) != tuple(second.shape) or first.device != second.device:
        places = " and ".join(f"{list(side.shape)} on {side.device}" for side in (first, second))
        raise InvalidValueError(f"The weights are {places}. Give two of one shape, on one device.")
    slabs = torch.stack([torch.stack([slab.amax(), slab.sum()]) for slab in device_codec.differences(first, second)])
    return WeightError(float(slabs[:, 0].amax()), float(slabs[:, 1].sum()) / math.prod(first.shape))


def _matrix(side: Tensor | QuantLinear) -> Tensor | Packed:
    if isinstance(side, QuantLinear):
        return side._packed()
    if not (isinstance(side, Tensor) and side.ndim == 2 and side.numel() and side.dtype.itemsize > 1):
        raise InvalidValueError("measure_error takes dense matrices and QuantLinear layers. Use nc.compare_weights.")
    return side.detach()
