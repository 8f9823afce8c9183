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
    from narrowcast.checkpoint.inspect import inspect_checkpoint
    from narrowcast.checkpoint.mapping import open_checkpoint
    from narrowcast.codec.quantize import quantize
    from narrowcast.codec.tensor import QuantizedTensor
    from narrowcast.formats.registry import register_format
    from narrowcast.layouts.packings.swizzle import pack_ue8m0, swizzle, unpack_ue8m0, unswizzle
    from narrowcast.layouts.registry import list_formats
    from narrowcast.recipes.build import build_quant_config
    from narrowcast.recipes.config import QuantConfig
    from narrowcast.recipes.methods import supported_methods
    from narrowcast.recipes.reconcile import resolve_quant_config_from_disk
    from narrowcast.verify.check.command import check_checkpoint
    from narrowcast.verify.diff.command import diff_checkpoints
    from narrowcast.verify.diff.in_memory import compare_weights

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
    "build_quant_config": "recipes.build",
    "check_checkpoint": "verify.check.command",
    "compare_weights": "verify.diff.in_memory",
    "convert_checkpoint": "api.convert",
    "dequantize_checkpoint": "api.convert",
    "diff_checkpoints": "verify.diff.command",
    "evaluate_checkpoint": "calibration.evaluate",
    "inspect_checkpoint": "checkpoint.inspect",
    "list_formats": "layouts.registry",
    "open_checkpoint": "checkpoint.mapping",
    "pack_ue8m0": "layouts.packings.swizzle",
    "quantize": "codec.quantize",
    "quantize_checkpoint": "api.quantize",
    "record_activations": "api.record",
    "register_format": "formats.registry",
    "resolve_quant_config_from_disk": "recipes.reconcile",
    "supported_methods": "recipes.methods",
    "swizzle": "layouts.packings.swizzle",
    "unpack_ue8m0": "layouts.packings.swizzle",
    "unswizzle": "layouts.packings.swizzle",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        return getattr(importlib.import_module(f"narrowcast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
