"""One model's recipe: a method with its options, or another tool's quantization config."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowcast.errors import canonical, naming_errors
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS, get_layout
from narrowcast.recipes.config import RECIPE_VERSION, LayerConfig, LayerRule, QuantConfig
from narrowcast.recipes.layer_specs import LAYER_KEYS, TYPE_KEYS, layer_config, layer_methods
from narrowcast.recipes.methods import container_methods, method_of
from narrowcast.recipes.producers import from_producer, producer_of
from narrowcast.recipes.rules import read_rules
from narrowcast.recipes.schema import METHOD_KEYS, Keys, ModelSpec, key_of, keys_of

MODEL_KEYS = (*METHOD_KEYS, "format", "version", *keys_of(ModelSpec), *LAYER_KEYS)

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


def require_version(keys: Keys) -> None:
    if (version := keys.value(int, "version")) not in (None, RECIPE_VERSION):
        raise keys.error(
            "version", f"This narrowcast reads recipes of version {RECIPE_VERSION}, not {version}. Upgrade it."
        )


def model_config(spec: dict[str, Any], place: str) -> QuantConfig | None:
    keys = Keys(spec, place)
    method = _method(keys, *METHOD_KEYS)
    # Ascend's description keys are tensor names, whose letter case counts.
    foreign = {key if "." in key else key_of(key): value for key, value in spec.items() if key_of(key) != "method"}
    foreign["quant_method"] = method
    producer = producer_of(foreign)
    if producer and not _is_format(keys.get("format")):
        return _producers_config(producer, foreign, keys)
    if method in container_methods():
        producer = LAYOUTS[method]
    return _own_config(method, producer, keys)


def _method(keys: Keys, *spellings: str) -> str | None:
    name = keys.value(str, *spellings)
    return None if name is None else method_of(name, keys)


def _is_format(value: object) -> bool:
    """Whether a producer's `format` key names one of our formats, and not a packing of its own."""
    return isinstance(value, str) and canonical(value) in map(canonical, (*layer_methods(), *PRESETS))


def is_mx_data(keys: Mapping[str, Any]) -> bool:
    return key_of(keys.get("data_type")).startswith("mx_fp")


def _producers_config(producer: Layout, foreign: dict[str, Any], keys: Keys) -> QuantConfig:
    if type(keys.get("version")) is int:  # a producer's own is text
        require_version(keys)
    spec = keys.parse(ModelSpec)
    own = Keys({key: keys[key] for key in _OVER_PRODUCERS if key in keys}, keys.place)

    def adjusted(layer: LayerConfig | None) -> LayerConfig | None:
        return layer_config(None, own, layer, serialized=True) if layer and own else layer

    declared = from_producer(producer, foreign, keys.place or producer.name)
    rules = tuple(LayerRule(match, adjusted(layer)) for match, layer in declared.rules)
    config = _with_layer_choices(replace(declared, default=adjusted(declared.default), rules=rules), spec, keys)
    _refuse_slips(keys)
    # A recipe that picks layers in our words asks for quantizing, and does not describe a checkpoint.
    picks = spec.rules or spec.num_bf16_fallback_layers or ("method" in keys and config.ignored != declared.ignored)
    return replace(config, serialized=not picks if spec.serialized is None else spec.serialized)


def _refuse_slips(keys: Keys) -> None:
    """A producer's bookkeeping is passed over, but a slip in a key that counts must not be."""
    known = (*MODEL_KEYS, "bits", "weight_bits", "act_group_size", "q_group_size")
    for key in keys:
        if "." not in key and key not in known and (near := difflib.get_close_matches(key, known, cutoff=0.88)):
            raise keys.error(key, f"Unknown key '{key}'. Did you mean '{near[0]}'?")


def _own_config(method: str | None, named: Layout | None, keys: Keys) -> QuantConfig | None:
    """`named` is the layout that the method names, if `format` is left to say the format."""
    keys.require_known(MODEL_KEYS, (*_RUNTIME_KEYS, *_STORED_KEYS))
    require_version(keys)
    spec, format, implied = keys.parse(ModelSpec), _method(keys, "format"), None
    if named:
        config = QuantConfig(layout=named.name, method=method or "", names_no_format=not format)
        method = format or named.default_format
    elif format and method not in (None, format):
        raise keys.error("format", f"It is {format}, but the method is {method}. Give only one.")
    else:
        method = method or format
        implied = _implied_layout(method, keys)
        config = QuantConfig(layout=implied, method=(method or "").replace("-dual", "_dual"))

    serialized = _is_stored(method, implied, keys) if spec.serialized is None else spec.serialized
    if not serialized:
        _refuse_stored_keys(keys)
    if method == "fp8" and serialized and _has_one_scale(keys):
        method = "fp8-tensor"
    if (preset := PRESETS.get(str(method).upper())) and not serialized:
        config = replace(config, preset=str(method).upper() if spec.preset else None)
        method = None if preset.is_dense else preset.format
    default = None
    if method not in (None, "none") or keys.has_any(TYPE_KEYS):
        default = layer_config(method, keys, None, serialized)
    config = _with_layer_choices(replace(config, default=default, serialized=serialized), spec, keys)
    for key in LAYER_KEYS:
        if config.rules and not default and keys.get(key) is not None:
            raise keys.error(key, "It is an option of the recipe's method, and there is none. Put it in a rule.")
    return config if default or config.rules or config.preset or serialized else None


def _is_from_disk(keys: Keys) -> bool:
    return "quant_method" in keys and "method" not in keys


def _implied_layout(method: str | None, keys: Keys) -> str | None:
    as_on_disk = keys | {"quant_method": method if _is_from_disk(keys) else None}
    return next((layout.name for layout in LAYOUTS.values() if layout.recognizes(as_on_disk)), None)


def _is_stored(method: str | None, implied_layout: str | None, keys: Keys) -> bool:
    """As in vLLM, a checkpoint's own config means quantized weights unless the method can also be asked for online."""
    if is_mx_data(keys) and str(method).startswith("mxfp"):
        return True
    return _is_from_disk(keys) and (method in ("fp8", "int8") or implied_layout is not None)


def _refuse_stored_keys(keys: Keys) -> None:
    for key in _STORED_KEYS:
        if keys.get(key) and (key, key_of(keys[key])) != ("fmt", "e4m3"):
            way_out = "Pass --kv-cache" if key == "kv_cache_scheme" else "Say it with 'method' and 'rules'"
            raise keys.error(key, f"It describes a quantized checkpoint, and cannot be asked for. {way_out}.")


def _has_one_scale(keys: Keys) -> bool:
    is_static = key_of(keys.get("activation_scheme")) == "static"
    return keys.get("weight_block_size") is None and (is_static or "weight_block_size" in keys)


def _with_layer_choices(config: QuantConfig, spec: ModelSpec, keys: Keys) -> QuantConfig:
    ignored: dict[str, None] = {}
    for name in (*config.ignored, *spec.ignored_layers):
        # transformers takes regular expressions here with no mark.
        ignored[f"re:{name}" if "\\" in name and not name.startswith("re:") else name] = None
    with naming_errors(keys.at("layout")):
        layout = get_layout(spec.layout).name if spec.layout else config.layout
    rules = (*read_rules(spec.rules, config, keys.at("rules")), *config.rules)
    config = replace(
        config, rules=rules, ignored=tuple(ignored), fallback_blocks=spec.num_bf16_fallback_layers, layout=layout
    )
    with naming_errors(keys.place):
        _ = config.compiled  # so that a bad pattern is refused now
    return config
