"""Moving between NumPy arrays and torch tensors without copying, whatever the type."""

import numpy as np
import torch

from narrowcast.containers.entry import DTYPES
from narrowcast.formats.bits import Array, DType

_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}


def numpy_type(dtype: torch.dtype) -> DType:
    return _BY_NAME[str(dtype).removeprefix("torch.")]


def as_bytes(array: Array) -> torch.Tensor:
    """The array's bytes, with its last axis widened to hold them."""
    array = np.require(np.atleast_1d(array), requirements=["C", "W"])
    return torch.from_numpy(array.view(np.uint8))


def to_torch(array: Array) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    return as_bytes(array.reshape(-1)).view(dtype).reshape(array.shape)


def to_numpy(tensor: torch.Tensor) -> Array:
    dtype = numpy_type(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype)
    flat = tensor.detach().cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))
