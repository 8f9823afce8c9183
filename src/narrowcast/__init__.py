"""Quantize, convert, check and run low-precision model checkpoints on any CPU.

The public interface is what this module, `narrowcast.torch`, `narrowcast.transformers` and `narrowcast.diffusers`
export. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast.errors import NarrowcastError as NarrowcastError
from narrowcast.version import VERSION

if TYPE_CHECKING:
    from narrowcast.api.check import check_checkpoint as check_checkpoint
    from narrowcast.api.convert import convert_checkpoint as convert_checkpoint
    from narrowcast.api.convert import dequantize_checkpoint as dequantize_checkpoint
    from narrowcast.api.quantize import quantize_checkpoint as quantize_checkpoint
    from narrowcast.api.record import record_activations as record_activations
    from narrowcast.api.release import release_checkpoint as release_checkpoint
    from narrowcast.calibration.evaluate import evaluate_checkpoint as evaluate_checkpoint
    from narrowcast.checkpoint.inspect import inspect_checkpoint as inspect_checkpoint
    from narrowcast.checkpoint.mapping import open_checkpoint as open_checkpoint
    from narrowcast.codec.quantize import quantize as quantize
    from narrowcast.codec.tensor import QuantizedTensor as QuantizedTensor
    from narrowcast.formats.registry import register_format as register_format
    from narrowcast.layouts.packings.swizzle import pack_ue8m0 as pack_ue8m0
    from narrowcast.layouts.packings.swizzle import swizzle as swizzle
    from narrowcast.layouts.packings.swizzle import unpack_ue8m0 as unpack_ue8m0
    from narrowcast.layouts.packings.swizzle import unswizzle as unswizzle
    from narrowcast.layouts.registry import list_formats as list_formats
    from narrowcast.recipes.build import build_quant_config as build_quant_config
    from narrowcast.recipes.config import QuantConfig as QuantConfig
    from narrowcast.recipes.methods import supported_methods as supported_methods
    from narrowcast.recipes.reconcile import resolve_quant_config_from_disk as resolve_quant_config_from_disk
    from narrowcast.runtimes.table import list_models as list_models
    from narrowcast.verify.diff.command import diff_checkpoints as diff_checkpoints
    from narrowcast.verify.diff.in_memory import compare_weights as compare_weights

__version__ = VERSION

# Imported on first use, so that `narrowcast --help` does not wait for NumPy.
_MODULES = {
    "QuantConfig": "recipes.config",
    "QuantizedTensor": "codec.tensor",
    "build_quant_config": "recipes.build",
    "check_checkpoint": "api.check",
    "compare_weights": "verify.diff.in_memory",
    "convert_checkpoint": "api.convert",
    "dequantize_checkpoint": "api.convert",
    "diff_checkpoints": "verify.diff.command",
    "evaluate_checkpoint": "calibration.evaluate",
    "inspect_checkpoint": "checkpoint.inspect",
    "list_formats": "layouts.registry",
    "list_models": "runtimes.table",
    "open_checkpoint": "checkpoint.mapping",
    "pack_ue8m0": "layouts.packings.swizzle",
    "quantize": "codec.quantize",
    "quantize_checkpoint": "api.quantize",
    "record_activations": "api.record",
    "register_format": "formats.registry",
    "release_checkpoint": "api.release",
    "resolve_quant_config_from_disk": "recipes.reconcile",
    "supported_methods": "recipes.methods",
    "swizzle": "layouts.packings.swizzle",
    "unpack_ue8m0": "layouts.packings.swizzle",
    "unswizzle": "layouts.packings.swizzle",
}

if not TYPE_CHECKING:
    __all__ = ["NarrowcastError", *_MODULES]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        return getattr(importlib.import_module(f"narrowcast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(["NarrowcastError", *_MODULES, "__version__"])
