"""An embedding that stays in its file, of which a text needs few rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from narrowcast.codec.threads import Scratch
from narrowcast.errors import naming_errors
from narrowcast.torch.arrays import to_torch
from narrowcast.weights.weight import Weight


class _RowLookup(TorchFunctionMode):
    """Takes the place of the lookup alone, since the module may also scale what it finds."""

    def __init__(self, weight: Weight, placeholder: torch.Tensor) -> None:
        super().__init__()
        self._weight, self._placeholder = weight, placeholder

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not torch.nn.functional.embedding or args[1] is not self._placeholder:
            return func(*args, **kwargs or {})
        wanted, places = args[0].unique(return_inverse=True)
        return _rows(self._weight, wanted.tolist()).to(self._placeholder)[places]


def can_stay(weight: Weight) -> bool:
    return weight.row_step == 1 and not weight.transposed and not any(entry.file.is_remote for entry in weight.entries)


def looking_up(weight: Weight, module: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The module's forward pass, with the rows read from `weight`."""
    with _RowLookup(weight, module.weight):
        return forward(*arguments, **named)


def _rows(weight: Weight, numbers: list[int]) -> torch.Tensor:
    scratch = Scratch()
    if numbers[0] < 0 or numbers[-1] >= weight.shape[0]:
        raise IndexError(f"{weight.name} has {weight.shape[0]} rows, and none for the token {numbers[-1]}")
    with naming_errors(weight.name):
        return to_torch(np.concatenate([weight.values(0, slice(n, n + 1), scratch).copy() for n in numbers]))
