"""Quantize, convert, check and run low-precision model checkpoints on any CPU.

The public interface is what this module, `narrowcast.torch`, `narrowcast.transformers` and `narrowcast.diffusers`
export. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.errors import NarrowcastError
from narrowcast.version import VERSION

if TYPE_CHECKING:
    from narrowcast.api.convert import convert_checkpoint, dequantize_checkpoint
    from narrowcast.api.quantize import quantize_checkpoint
    from narrowcast.api.record import record_activations
    from narrowcast.calibration.evaluate import evaluate_checkpoint
    from narrowcast.checkpoint.describe import inspect_checkpoint
    from narrowcast.checkpoint.open import open_checkpoint
    from narrowcast.codec.arrays import quantize
    from narrowcast.codec.tensor import QuantizedTensor
    from narrowcast.formats.table import register_format
    from narrowcast.layouts.catalogue import list_formats
    from narrowcast.layouts.swizzle import pack_ue8m0, swizzle, unpack_ue8m0, unswizzle
    from narrowcast.recipes.config import QuantConfig
    from narrowcast.recipes.methods import supported_methods
    from narrowcast.recipes.reconcile import resolve_quant_config_from_disk
    from narrowcast.recipes.specs import build_quant_config
    from narrowcast.verify.check import check_checkpoint
    from narrowcast.verify.compare import compare_weights
    from narrowcast.verify.diff import diff_checkpoints

__version__ = VERSION

__all__ = [
    "NarrowcastError",
    "QuantConfig",
    "QuantizedTensor",
    "build_quant_config",
    "check_checkpoint",
    "compare_weights",
    "convert_checkpoint",
    "dequantize_checkpoint",
    "diff_checkpoints",
    "evaluate_checkpoint",
    "inspect_checkpoint",
    "list_formats",
    "open_checkpoint",
    "pack_ue8m0",
    "quantize",
    "quantize_checkpoint",
    "record_activations",
    "register_format",
    "resolve_quant_config_from_disk",
    "supported_methods",
    "swizzle",
    "unpack_ue8m0",
    "unswizzle",
]

# Imported on first use, so that `narrowcast --help` does not wait for NumPy.
_MODULES = {
    "QuantConfig": "recipes.config",
    "QuantizedTensor": "codec.tensor",
    "build_quant_config": "recipes.specs",
    "check_checkpoint": "verify.check",
    "compare_weights": "verify.compare",
    "convert_checkpoint": "api.convert",
    "dequantize_checkpoint": "api.convert",
    "diff_checkpoints": "verify.diff",
    "evaluate_checkpoint": "calibration.evaluate",
    "inspect_checkpoint": "checkpoint.describe",
    "list_formats": "layouts.catalogue",
    "open_checkpoint": "checkpoint.open",
    "pack_ue8m0": "layouts.swizzle",
    "quantize": "codec.arrays",
    "quantize_checkpoint": "api.quantize",
    "record_activations": "api.record",
    "register_format": "formats.table",
    "resolve_quant_config_from_disk": "recipes.reconcile",
    "supported_methods": "recipes.specs",
    "swizzle": "layouts.swizzle",
    "unpack_ue8m0": "layouts.swizzle",
    "unswizzle": "layouts.swizzle",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        return getattr(importlib.import_module(f"narrowcast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
