"""A stand-in for a dense weight, for model code that reads one instead of calling its layer."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from narrowcast.errors import NarrowcastError


class Holder(Protocol):
    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor: ...


def inference_only() -> NarrowcastError:
    return NarrowcastError(
        "Quantized weights are for inference only: they cannot be trained or changed in place. "
        "Train the dense model and quantize it afterwards, or train other parameters around them."
    )


class LazyWeight(Tensor):
    """Has a shape, a type and a device but no values. Any operation that needs them gets a decoded copy."""

    holder: Holder

    @staticmethod
    def __new__(cls, holder: Holder, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "LazyWeight":
        weight: LazyWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.holder = holder
        return weight

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if isinstance(first := args[0] if args else None, LazyWeight):
            if name == "__get__" and function.__self__ is torch._C.TensorBase.data:
                return first
            if name in ("__set__", "requires_grad_") and args[-1] is False:
                return first
            if name in ("__set__", "__setitem__", "requires_grad_"):
                raise inference_only()
            if name in ("numpy", "tolist", "__array__"):
                return function(first.holder.dequantize(first.dtype), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False))
        given |= kwargs or {}
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and isinstance(given.get(argument.name), cls):
                raise inference_only()
        args, kwargs = tree_map_only(cls, lambda weight: weight.holder.dequantize(weight.dtype), (args, kwargs or {}))
        return function(*args, **kwargs)
