"""Running quantized checkpoints in PyTorch, with their weights packed. Every submodule is internal."""

from narrowcast.extras import require

require("torch")

# ruff: noqa: E402
from narrowcast.torch.checker import WeightChecker
from narrowcast.torch.comparing import measure_error
from narrowcast.torch.layers.experts import QuantExperts
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.loading.in_place import quantize_model, set_activation_quantization
from narrowcast.torch.loading.load_model import load_model

__all__ = [
    "QuantExperts",
    "QuantLinear",
    "WeightChecker",
    "load_model",
    "measure_error",
    "quantize_model",
    "set_activation_quantization",
]
