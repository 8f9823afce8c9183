"""One model's recipe: a method with its options, or another tool's quantization config."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowcast.errors import canonical, naming_errors
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import get_layout
from narrowcast.recipes.config import RECIPE_VERSION, LayerConfig, LayerRule, QuantConfig
from narrowcast.recipes.layer_specs import LAYER_KEYS, TYPE_KEYS, layer_config, layer_methods
from narrowcast.recipes.methods import METHOD_KEYS, model_method
from narrowcast.recipes.producers import from_producer, producer_of
from narrowcast.recipes.rule_specs import read_rules
from narrowcast.recipes.schema import Options, key_of

_IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "unquantized_modules", "skip")
_OMNI_FLAGS = (
    "is_checkpoint_serialized",
    *(f"is_checkpoint_{name}_serialized" for name in ("fp8", "int8", "mxfp8", "mxfp4", "nvfp4")),
)
_FLAG_KEYS = ("serialized", *_OMNI_FLAGS)
_PICKING_KEYS = ("rules", "num_bf16_fallback_layers")
MODEL_KEYS = (*METHOD_KEYS, "format", "version", "layout", *_PICKING_KEYS, *_IGNORE_KEYS, *_FLAG_KEYS, *LAYER_KEYS)

# No producer has these keys, so they are always the user's.
_OVER_PRODUCERS = ("block_size", "scale_rule", "scale_type", "rounding", "round_mode", "activations")
_RUNTIME_KEYS = (
    *("gguf_model", "w4a8_fallback_steps", "w4a8_fallback_layers", "require_smooth_scale", "mxfp4_scale_alg"),
    "dequantize",
)
# These describe what a checkpoint holds. Asking for them would have no effect.
_STORED_KEYS = ("fmt", "data_type", "expert_dtype", "store_dtype", "kv_cache_scheme", "modules_to_convert", "use_mxfp8")


def describes_one_model(spec: Mapping[str, Any]) -> bool:
    naming_keys = (*METHOD_KEYS, "format", "rules", *TYPE_KEYS)
    return any(key_of(key) in naming_keys for key in spec) or producer_of(spec) is not None


def require_version(options: Options) -> None:
    if (version := options.take(int, "version")) not in (None, RECIPE_VERSION):
        raise options.error(
            "version", f"This narrowcast reads recipes of version {RECIPE_VERSION}, not {version}. Upgrade it."
        )


def model_config(spec: dict[str, Any], place: str) -> QuantConfig | None:
    options = Options(spec, place)
    keys = options.remaining()
    method = model_method(options.take(str, *METHOD_KEYS), place)
    # Ascend's description keys are tensor names, whose letter case counts.
    foreign = {key if "." in key else key_of(key): value for key, value in spec.items() if key_of(key) != "method"}
    foreign["quant_method"] = method
    producer = producer_of(foreign)
    if producer and not _is_format(keys.get("format")):
        return _producers_config(producer, foreign, keys, options)
    return _own_config(method, producer, keys, options)


def _is_format(value: object) -> bool:
    """Whether a producer's `format` key names one of our formats, and not a packing of its own."""
    return isinstance(value, str) and canonical(value) in map(canonical, layer_methods())


def _producers_config(producer: Layout, foreign: dict[str, Any], keys: dict[str, Any], options: Options) -> QuantConfig:
    if type(keys.get("version")) is int:  # a producer's own is text
        require_version(options)
    flag = options.take(bool, *_FLAG_KEYS)
    own = {key: options.raw(key) for key in _OVER_PRODUCERS if key in options}

    def adjusted(layer: LayerConfig | None) -> LayerConfig | None:
        return layer_config(None, Options(own, options.place), layer, serialized=True) if layer and own else layer

    declared = from_producer(producer, foreign, options.place)
    rules = tuple(LayerRule(match, adjusted(layer)) for match, layer in declared.rules)
    config = _with_layer_choices(replace(declared, default=adjusted(declared.default), rules=rules), options)
    _refuse_slips(options)
    # A recipe that picks layers in our words asks for quantizing, and does not describe a checkpoint.
    picks = any(keys.get(key) for key in _PICKING_KEYS) or ("method" in keys and config.ignored != declared.ignored)
    return replace(config, serialized=not picks if flag is None else flag)


def _refuse_slips(options: Options) -> None:
    """A producer's bookkeeping is passed over, but a slip in a key that counts must not be."""
    known = (*MODEL_KEYS, "bits", "weight_bits", "act_group_size", "q_group_size")
    for key in options.remaining():
        near = [] if "." in key else difflib.get_close_matches(key, known, n=1, cutoff=0.88)
        if near and near[0] != key:
            raise options.error(key, f"Unknown key '{key}'. Did you mean '{near[0]}'?")


def _own_config(
    method: str | None, producer: Layout | None, keys: dict[str, Any], options: Options
) -> QuantConfig | None:
    options.require_known(MODEL_KEYS, (*_RUNTIME_KEYS, *_STORED_KEYS))
    require_version(options)
    format = model_method(options.take(str, "format"), options.place)
    if method == "gguf" or producer:
        config = QuantConfig(
            layout=producer.name if producer else "gguf", method=method or "", names_no_format=not format
        )
        method = format or "q8_0"
    else:
        if format and method not in (None, format):
            raise options.error("format", f"It is {format}, but the method is {method}. Give only one.")
        method = method or format
        config = QuantConfig(layout=_implied_layout(method, keys), method=(method or "").replace("-dual", "_dual"))

    flag = options.take(bool, *_FLAG_KEYS)
    serialized = _is_stored(method, config.layout, keys) if flag is None else flag
    if not serialized:
        _refuse_stored_keys(options)
    if method == "fp8" and serialized and _has_one_scale(keys):
        method = "fp8-tensor"
    names_format = method not in (None, "none") or options.has_any(TYPE_KEYS)
    default = layer_config(method, options, None, serialized) if names_format else None
    config = _with_layer_choices(replace(config, default=default, serialized=serialized), options)
    if config.rules and not default and (unused := [key for key in LAYER_KEYS if options.raw(key) is not None]):
        raise options.error(unused[0], "It is an option of the recipe's method, and there is none. Put it in a rule.")
    return config if default or config.rules or serialized else None


def _is_from_disk(keys: Mapping[str, Any]) -> bool:
    return "quant_method" in keys and "method" not in keys


def _implied_layout(method: str | None, keys: Mapping[str, Any]) -> str | None:
    if any(keys.get(flag) for flag in _OMNI_FLAGS):
        return "vllm-omni"
    if _is_from_disk(keys) and method in ("fp8", "mxfp8") and "weight_block_size" in keys:
        return "hf-fp8"
    return "gpt-oss" if _is_from_disk(keys) and method == "mxfp4" and "modules_to_not_convert" in keys else None


def _is_stored(method: str | None, layout: str | None, keys: Mapping[str, Any]) -> bool:
    """As in vLLM, a checkpoint's own config means quantized weights unless the method can also be asked for online."""
    if is_mx_data(keys) and str(method).startswith("mxfp"):
        return True
    return _is_from_disk(keys) and (method in ("fp8", "int8") or layout in ("hf-fp8", "gpt-oss"))


def is_mx_data(keys: Mapping[str, Any]) -> bool:
    return key_of(keys.get("data_type")).startswith("mx_fp")


def _refuse_stored_keys(options: Options) -> None:
    for key in _STORED_KEYS:
        if (value := options.raw(key)) and (key, key_of(value)) != ("fmt", "e4m3"):
            way_out = "Pass --kv-cache" if key == "kv_cache_scheme" else "Say it with 'method' and 'rules'"
            raise options.error(key, f"It describes a quantized checkpoint, and cannot be asked for. {way_out}.")


def _has_one_scale(keys: Mapping[str, Any]) -> bool:
    is_static = key_of(keys.get("activation_scheme")) == "static"
    return keys.get("weight_block_size") is None and (is_static or "weight_block_size" in keys)


def _with_layer_choices(config: QuantConfig, options: Options) -> QuantConfig:
    """With the keys that any model's recipe may have: its skip list, leading blocks, layout and rules."""
    # transformers takes regular expressions here with no mark.
    names = (*config.ignored, *options.names(*_IGNORE_KEYS))
    ignored = dict.fromkeys(f"re:{name}" if "\\" in name and not name.startswith("re:") else name for name in names)
    blocks, layout = options.take(int, "num_bf16_fallback_layers"), options.take(str, "layout")
    if blocks is not None and blocks < 0:
        raise options.error("num_bf16_fallback_layers", f"It counts blocks, so it cannot be {blocks}.")
    with naming_errors(f"{options.place}.layout"):
        layout = get_layout(layout).name if layout else config.layout
    rules = (*read_rules(options.raw("rules"), config, f"{options.place}.rules"), *config.rules)
    config = replace(config, rules=rules, ignored=tuple(ignored), fallback_blocks=blocks, layout=layout)
    with naming_errors(options.place):
        _ = config.compiled  # so that a bad pattern is refused now
    return config
