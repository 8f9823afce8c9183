"""A stack of experts' matrices that stays packed, in the place of a model's three-dimensional parameter."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from narrowcast.torch.layers.linear import QuantLinear

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class QuantExpert(nn.ModuleDict):
    """One expert's matrix, in the pieces that were quantized apart: gate and up, or just one."""

    def __init__(self, pieces: dict[str, QuantLinear], interleaved: bool, transposed: bool) -> None:
        super().__init__(pieces)
        self.interleaved, self.transposed = interleaved, transposed

    def forward(self, inputs: Tensor) -> Tensor:
        return self._join([piece(inputs) for piece in self.values()])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        in_by_out = self._join([piece.dequantize(dtype).T for piece in self.pieces()])
        return in_by_out if self.transposed else in_by_out.T

    def pieces(self) -> list[QuantLinear]:
        return [piece for piece in self.values() if isinstance(piece, QuantLinear)]

    def _join(self, outputs: list[Tensor]) -> Tensor:
        if len(outputs) == 1:
            return outputs[0]
        return torch.stack(outputs, -1).flatten(-2) if self.interleaved else torch.cat(outputs, -1)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and isinstance(expert := args[1], cls) and _multiplies(function, expert.transposed):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return expert(args[0]) if bias is None else expert(args[0]) + bias
        return _on_decoded(cls, function, args, kwargs)


class QuantExperts(nn.Module):
    """Stands where an `[experts, out, in]` or `[experts, in, out]` parameter stood, so the model's own code runs.

    `linear(x, stack[e])`, `x @ stack[e]` and `bmm(x, stack)` multiply by the packed weights. Any other torch function
    gets a decoded copy.
    """

    def __init__(self, experts: Sequence[QuantExpert]) -> None:
        super().__init__()
        for number, expert in enumerate(experts):
            self.add_module(str(number), expert)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, number: int | Tensor) -> QuantExpert:
        expert = self._modules[str(range(len(self))[int(number)])]
        assert isinstance(expert, QuantExpert)
        return expert

    def __iter__(self) -> Iterator[QuantExpert]:
        return (self[number] for number in range(len(self)))

    @property
    def shape(self) -> torch.Size:
        pieces = self[0].pieces()
        rows, cols = sum(piece._shape[0] for piece in pieces), pieces[0]._shape[1]
        return torch.Size((len(self), cols, rows) if self[0].transposed else (len(self), rows, cols))

    @property
    def dtype(self) -> torch.dtype:
        return self[0].pieces()[0].weight.dtype

    @property
    def device(self) -> torch.device:
        return self[0].pieces()[0].weight.device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.stack([expert.dequantize(dtype) for expert in self])

    def __repr__(self) -> str:
        return f"QuantExperts({len(self)} x {self[0]!r})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.bmm and isinstance(stack := args[1], cls) and stack[0].transposed:
            return torch.stack([expert(inputs) for expert, inputs in zip(stack, args[0], strict=True)])
        return _on_decoded(cls, function, args, kwargs)


def _multiplies(function: Any, transposed: bool) -> bool:
    """Whether `function(inputs, weight)` is the layer's own product, for a weight that is [in, out] if transposed."""
    return function in _MATMULS if transposed else function is nn.functional.linear


def _on_decoded(kind: type[QuantExpert | QuantExperts], function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(kind, lambda held: held.dequantize(), (args, kwargs or {}))
    return function(*args, **kwargs)
