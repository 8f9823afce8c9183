"""Running quantized checkpoints in PyTorch, with their weights packed. Every submodule is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.extras import require

require("torch")

if TYPE_CHECKING:
    from narrowcast.torch.checker import WeightChecker
    from narrowcast.torch.experts import QuantExperts
    from narrowcast.torch.linear import QuantLinear
    from narrowcast.torch.loading import load_model
    from narrowcast.torch.quantizing import quantize_model, set_activation_quantization

__all__ = [
    "QuantExperts",
    "QuantLinear",
    "WeightChecker",
    "load_model",
    "quantize_model",
    "set_activation_quantization",
]

_MODULES = {
    "QuantExperts": "experts",
    "QuantLinear": "linear",
    "WeightChecker": "checker",
    "load_model": "loading",
    "quantize_model": "quantizing",
    "set_activation_quantization": "quantizing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'narrowcast.torch' has no attribute {name!r}")
        return getattr(importlib.import_module(f"narrowcast.torch.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
