"""Keys of a model's config, outside its quantization config, that tell a loader how weights are stored.

An output's config has them as its own weights call for, whatever the source said.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from narrowcast.formats.format import Format
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import experts_module

Quantized: TypeAlias = Mapping[str, Format]  # by layer

BUILT_DENSE_KEY = "disable_quant_module"  # LongCat: the modules of a block that get no quantization config


class WeightKey(NamedTuple):
    name: str
    value: Callable[[Quantized, ModelMap], object]  # None leaves it out
    needed_by: tuple[str, ...] = ()  # the kinds of model that get it even if their source lacks it


def _expert_type(quantized: Quantized, model: ModelMap) -> str | None:
    """Unless it says "fp8", vLLM allocates FP4 experts, and powers of two for the other layers' scales."""
    experts = {format.element.name for layer, format in quantized.items() if experts_module(layer)}
    elements = experts or {format.element.name for format in quantized.values()} - {"e2m1"}
    return "fp4" if "e2m1" in elements else "fp8" if "e4m3" in elements else None


def _draft_type(quantized: Quantized, model: ModelMap) -> str | None:
    """With "NONE", the draft layers follow the model's quantization config."""
    if not quantized:
        return None
    return "NONE" if any(map(model.is_in_any_draft, quantized)) else "BF16"


def _table_type(quantized: Quantized, model: ModelMap) -> str | None:
    names = {"fp8-tensor": "float8_e4m3fn", "nvfp4": "nvfp4"}
    return next((names.get(format.name) for layer, format in quantized.items() if ".ngram_embedding" in layer), None)


def _still_dense(quantized: Quantized, model: ModelMap) -> list[str] | None:
    modules = model.setting(BUILT_DENSE_KEY)
    if not isinstance(modules, list):
        return None
    return [module for module in modules if not any(f".{module}." in layer for layer in quantized)]


WEIGHT_KEYS = (
    WeightKey("expert_dtype", _expert_type, ("deepseek_v4", "deepseek_v41")),
    WeightKey("mtp_quant_algo", _draft_type),  # Hunyuan
    WeightKey("ple_embedding_dtype", _table_type),  # Qwen's n-gram tables
    WeightKey(BUILT_DENSE_KEY, _still_dense),
)


def with_weight_keys(config: Mapping[str, Any], quantized: Quantized, model: ModelMap) -> dict[str, Any]:
    """The config, with each of these keys set or removed wherever it has it."""
    own = dict(config)
    holders = [own]
    if isinstance(own.get("text_config"), dict):
        own["text_config"] = dict(own["text_config"])
        holders.append(own["text_config"])
    for key in WEIGHT_KEYS:
        places = [holder for holder in holders if key.name in holder]
        if not places and own.get("model_type") in key.needed_by:
            places = [own]
        for holder in places:
            holder[key.name] = key.value(quantized, model)
            if holder[key.name] is None:
                del holder[key.name]
    return own
