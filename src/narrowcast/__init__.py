"""Quantize, convert and inspect low-precision model checkpoints on any CPU.

The names exported here are the public interface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.errors import NarrowcastError

if TYPE_CHECKING:
    from narrowcast.api.convert import dequantize_checkpoint
    from narrowcast.api.quantize import quantize_checkpoint
    from narrowcast.checkpoint.describe import inspect_checkpoint
    from narrowcast.checkpoint.open import open_checkpoint
    from narrowcast.codec.arrays import quantize
    from narrowcast.codec.tensor import QuantizedTensor
    from narrowcast.formats.table import register_format
    from narrowcast.layouts.catalogue import list_formats

__version__ = "0.1.0"

__all__ = [
    "NarrowcastError",
    "QuantizedTensor",
    "dequantize_checkpoint",
    "inspect_checkpoint",
    "list_formats",
    "open_checkpoint",
    "quantize",
    "quantize_checkpoint",
    "register_format",
]

# Imported on first use, so that `narrowcast --help` does not wait for NumPy.
_MODULES = {
    "QuantizedTensor": "codec.tensor",
    "build_quant_config": "recipes.specs",
    "check_checkpoint": "verify.check",
    "compare_weights": "verify.compare",
    "convert_checkpoint": "api.convert",
    "dequantize_checkpoint": "api.convert",
    "diff_checkpoints": "verify.diff",
    "evaluate_checkpoint": "calibration.evaluate",
    "resolve_quant_config_from_disk": "recipes.reconcile",
    "inspect_checkpoint": "checkpoint.describe",
    "list_formats": "layouts.catalogue",
    "open_checkpoint": "checkpoint.open",
    "quantize": "codec.arrays",
    "quantize_checkpoint": "api.quantize",
    "register_format": "formats.table",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        return getattr(importlib.import_module(f"narrowcast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
