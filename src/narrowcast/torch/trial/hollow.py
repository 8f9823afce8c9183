"""Tensors that say they are on the CPU, hold no memory, and know which stored tensors they were computed from.

Meta tensors would not do: loaders take short cuts for them, past the very code that drops a scale.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

_CPU = torch.device("cpu")


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on_meta(self) -> torch.Tensor:
        extent = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        flat = torch.empty(self.offset + extent + 1, dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.strides, self.offset)


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor shares with its views."""

    nbytes: int
    origins: set[str] = field(default_factory=set)
    # Its values, or the way to make them, where they are known.
    values: torch.Tensor | Callable[[], torch.Tensor] | None = None

    def storage(self) -> torch.UntypedStorage:
        assert self.values is not None
        if not isinstance(self.values, torch.Tensor):
            self.values = self.values()
        return self.values.untyped_storage()


class Hollow(torch.Tensor):
    """A `Tracer` computes with these."""

    geometry: Geometry
    memory: Memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, geometry: Geometry, memory: Memory) -> "Hollow":
        shape, strides, offset, dtype = geometry
        tensor: Hollow = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=_CPU)
        tensor.geometry, tensor.memory = geometry, memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside a trial. A library may have kept a constant that it made during one."""
        args, kwargs = tree_map_only(Hollow, Hollow.filled, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data" and isinstance(value, Hollow):  # this replaces a tensor's memory, and is no operator
            self.geometry, self.memory = value.geometry, value.memory

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    def numpy(self, *, force: bool = False) -> Any:
        return np.array(self.tolist())

    def filled(self) -> torch.Tensor:
        """The ordinary tensor that it stands for. Its values must be known."""
        shape, strides, offset, dtype = self.geometry
        return torch.empty(0, dtype=dtype, device="cpu").set_(self.memory.storage(), offset, shape, strides)


def hollow_like(tensor: torch.Tensor, origins: set[str]) -> Hollow:
    """It keeps the tensor's values, unless that is a meta tensor."""
    values = None if tensor.is_meta else tensor
    return Hollow(Geometry.of(tensor), Memory(tensor.untyped_storage().nbytes(), origins, values))
