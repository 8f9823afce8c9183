"""`narrowcast.build_quant_config`: every way to say what gets which precision."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowcast.containers.files import require_shallow
from narrowcast.errors import InvalidValueError, about, canonical, choose
from narrowcast.formats.table import Format
from narrowcast.layouts.catalogue import get_layout
from narrowcast.recipes.config import DEFAULT, RECIPE_VERSION, LayerConfig, QuantConfig, Rule
from narrowcast.recipes.layer_specs import LAYER_KEYS, TYPE_KEYS, layer_config, layer_methods
from narrowcast.recipes.options import Options, key_of
from narrowcast.recipes.producers import from_producer, producer_methods, producer_of

_METHOD_KEYS = ("method", "quant_method")
_IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "unquantized_modules", "skip")
_FLAG_KEYS = (
    "serialized",
    "is_checkpoint_serialized",
    *(f"is_checkpoint_{name}_serialized" for name in ("fp8", "int8", "mxfp8", "mxfp4", "nvfp4")),
)
_MODEL_KEYS = ("version", "layout", "rules", "num_bf16_fallback_layers", *_IGNORE_KEYS, *_FLAG_KEYS)
_KEYS = (*_METHOD_KEYS, "format", *_MODEL_KEYS, *LAYER_KEYS)

# These only steer a runtime, or are a producer's bookkeeping.
_TOLERATED = (
    *("gguf_model", "w4a8_fallback_steps", "w4a8_fallback_layers", "require_smooth_scale", "mxfp4_scale_alg"),
    *("fmt", "dequantize", "expert_dtype", "store_dtype", "kv_cache_scheme", "modules_to_convert", "use_mxfp8"),
)
_ALIASES = {
    "fp8-per-tensor": "fp8-tensor",
    "fp8-per-block": "fp8-block",
    "fp8-per-channel": "fp8-channel",
    "gpt-oss-mxfp4": "mxfp4",
}
_ONLY_IN_VLLM = (
    *("bitsandbytes", "torchao", "quark", "fbgemm-fp8", "ptpc-fp8", "w4afp8", "modelopt-int8", "experts-int8", "hqq"),
    *("moe-wna16", "humming", "deepspeedfp", "tpu-int8", "bitblas", "gptq-bitblas", "gptq-marlin-24", "marlin", "ipex"),
    *("rtn", "petit-nvfp4", "fp-quant", "cpu-awq", "online", "lut-b-moe", "mxfp4-hadamard32", "nvfp4-per-token"),
    *("nvfp4-weight-only", "int8-per-channel-weight-only", "deepseek-v4-fp8", "inkling2"),
)


def supported_methods() -> list[str]:
    """Every name that `build_quant_config` takes as a method. Letter case and -/_ never matter."""
    return list(dict.fromkeys(["none", *layer_methods(), "gguf", *producer_methods(), *_ALIASES]))


def build_quant_config(spec: Any, **options: Any) -> QuantConfig | None:
    """A config from None, a name, a mapping with `method` or `quant_method`, or a mapping of components.

    `options` are laid over the mapping's own keys. A config is returned as it is; nothing given is ever changed.
    """
    if isinstance(spec, QuantConfig) and not options:
        return spec
    try:
        require_shallow(spec)
    except ValueError as error:
        raise InvalidValueError(f"recipe: It cannot be read: {error}. Flatten it.") from None
    return _build(spec, options, "recipe")


def _build(spec: Any, overrides: Mapping[str, Any], place: str) -> QuantConfig | None:
    if isinstance(spec, QuantConfig):
        if not overrides:
            return spec
        spec = spec.to_dict()
    if spec is None:
        return None
    if isinstance(spec, str | Format):
        spec = {"method": str(spec)}
    if not isinstance(spec, Mapping):
        raise InvalidValueError(f"{place}: It must be a method's name or a mapping, not {spec!r}.")
    if not all(isinstance(key, str) for key in spec):
        raise InvalidValueError(f"{place}: Its keys must be text. Put quotes around those that are numbers.")

    keys = set(map(key_of, spec))
    names_method = not keys.isdisjoint((*_METHOD_KEYS, "format", "rules", *TYPE_KEYS)) or producer_of(spec)
    if names_method:
        replaced = set(map(key_of, overrides))
        return _model({k: v for k, v in spec.items() if key_of(k) not in replaced} | dict(overrides), place)
    return _components(spec, overrides, place)


def _components(spec: Mapping[str, Any], overrides: Mapping[str, Any], place: str) -> QuantConfig:
    _require_version(Options({key: spec[key] for key in spec if key_of(key) == "version"}, place))
    named = {key.strip().strip("."): value for key, value in spec.items() if key_of(key) != "version"}
    for key in named or [""]:
        if not key or key_of(key) in _KEYS or difflib.get_close_matches(key_of(key), _METHOD_KEYS, cutoff=0.8):
            raise InvalidValueError(
                f"{place}: It has no 'method' or 'quant_method' key, and '{key}' is no component. "
                "Name a method, or map each component to a recipe."
            )
    Options(spec, place)  # refuses a component that is given twice
    pairs = ((DEFAULT if key_of(key) == DEFAULT else key, value) for key, value in named.items())
    built = [(key, _build(value, overrides, f"{place}.{key}")) for key, value in pairs]
    return QuantConfig(components=tuple(sorted(built, key=lambda pair: pair[0])), method="component")


def _model(spec: dict[str, Any], place: str) -> QuantConfig | None:
    options = Options(spec, place)
    from_disk = "quant_method" in options and "method" not in options
    method = _method(options.take(str, *_METHOD_KEYS), place)
    # Ascend's description keys are tensor names, whose letter case counts.
    foreign = {key if "." in key else key_of(key): value for key, value in spec.items()} | {"quant_method": method}
    layout = producer_of(foreign)
    format = options.take(str, "format") if not layout or _is_format(foreign.get("format")) else None
    flag = options.take(bool, *_FLAG_KEYS)

    if layout and format is None:
        foreign.pop("method", None)
        config = from_producer(layout, foreign, place)
        own = {
            key: options.raw(key) for key in ("scale_rule", "rounding", "activations", "scale_type") if key in options
        }
        config = _with_options(config, own, place)
        return _finished(replace(config, serialized=flag is not False), options, tolerant=True)

    options.require_known(_KEYS, _TOLERATED)
    _require_version(options)
    if method == "gguf" or layout:
        config = QuantConfig(layout=layout.name if layout else "gguf", method=method or "", names_no_format=not format)
        method = _method(format or "q8_0", place)
    else:
        if format and method not in (None, _method(format, place)):
            raise options.error("format", f"It is {format}, but the method is {method}. Give only one.")
        method = method or _method(format, place)
        config = QuantConfig(
            layout=_implied_layout(method, spec, from_disk), method=(method or "").replace("-dual", "_dual")
        )

    # As in vLLM, a checkpoint's own config means quantized weights unless the method can also be asked for online.
    stored = from_disk and (method in ("fp8", "int8") or config.layout in ("hf-fp8", "gpt-oss"))
    serialized = stored if flag is None else flag
    if method == "fp8" and serialized and _has_one_scale(options.remaining()):
        method = "fp8-tensor"
    typed = any(key in options for key in TYPE_KEYS)
    default = layer_config(method, options, None, serialized) if method not in (None, "none") or typed else None
    config = _finished(replace(config, default=default, serialized=serialized), options, tolerant=False)
    return config if config.default or config.rules or config.serialized else None


def _is_format(value: object) -> bool:
    """Whether a producer's `format` key names one of our formats, and not a packing of its own."""
    return isinstance(value, str) and canonical(value) in map(canonical, layer_methods())


def _method(name: str | None, place: str) -> str | None:
    if name is None:
        return None
    if canonical(name) in _ONLY_IN_VLLM:
        raise InvalidValueError(
            f"{place}.method: vLLM has the method '{name}', but narrowcast does not support it. "
            f"Choose from: {', '.join(supported_methods())}."
        )
    with about(f"{place}.method"):
        known = choose("quantization method", name, supported_methods())
    return _ALIASES.get(known, known)


def _require_version(options: Options) -> None:
    if (version := options.take(int, "version")) not in (None, RECIPE_VERSION):
        raise options.error(
            "version", f"This narrowcast reads recipes of version {RECIPE_VERSION}, not {version}. Upgrade it."
        )


def _implied_layout(method: str | None, spec: Mapping[str, Any], from_disk: bool) -> str | None:
    keys = {key_of(key): value for key, value in spec.items()}
    if any(keys.get(flag) for flag in _FLAG_KEYS[1:]):
        return "vllm-omni"
    if from_disk and method in ("fp8", "mxfp8") and "weight_block_size" in keys:
        return "hf-fp8"
    return "gpt-oss" if from_disk and method == "mxfp4" and "modules_to_not_convert" in keys else None


def _has_one_scale(keys: Mapping[str, Any]) -> bool:
    is_static = key_of(keys.get("activation_scheme")) == "static"
    return keys.get("weight_block_size") is None and (is_static or "weight_block_size" in keys)


def _with_options(config: QuantConfig, own: dict[str, Any], place: str) -> QuantConfig:
    def changed(layer: LayerConfig | None) -> LayerConfig | None:
        return layer_config(None, Options(own, place), layer, serialized=True) if layer and own else layer

    return replace(config, default=changed(config.default), rules=tuple(Rule(m, changed(c)) for m, c in config.rules))


def _finished(config: QuantConfig, options: Options, tolerant: bool) -> QuantConfig:
    """With the keys that any model's recipe may have."""
    # transformers takes regular expressions here with no mark.
    ignored = [
        f"re:{n}" if "\\" in n and not n.startswith("re:") else n
        for n in (*config.ignored, *options.names(*_IGNORE_KEYS))
    ]
    blocks, layout = options.take(int, "num_bf16_fallback_layers"), options.take(str, "layout")
    if blocks is not None and blocks < 0:
        raise options.error("num_bf16_fallback_layers", f"It counts blocks, so it cannot be {blocks}.")
    with about(f"{options.place}.layout"):
        layout = get_layout(layout).name if layout else config.layout
    rules = (*_rules(options.raw("rules"), config, f"{options.place}.rules"), *config.rules)
    config = replace(config, rules=rules, ignored=tuple(dict.fromkeys(ignored)), fallback_blocks=blocks, layout=layout)
    for key in options.remaining() if tolerant else ():
        # A producer's bookkeeping is passed over, but a slip in one of our keys must not be.
        near = difflib.get_close_matches(
            key, (*_KEYS, "bits", "weight_bits", "act_group_size", "q_group_size"), 1, 0.88
        )
        if near and near[0] != key:
            raise options.error(key, f"Unknown key '{key}'. Did you mean '{near[0]}'?")
    with about(options.place):
        assert config.compiled
    return config


def _rules(given: object, config: QuantConfig, place: str) -> list[Rule]:
    if isinstance(given, Mapping):
        given = [
            {"match": key, **(own if isinstance(own, Mapping) else {"method": own or "none"})}
            for key, own in given.items()
        ]
    if not isinstance(given, list | tuple | None) or not all(isinstance(rule, Mapping) for rule in given or ()):
        raise InvalidValueError(f"{place}: It must be a list of mappings, each with 'match' and 'method'.")
    rules = []
    for number, spec in enumerate(given or ()):
        options = Options(spec, f"{place}[{number}]")
        options.require_known(("match", *_METHOD_KEYS, "format", *LAYER_KEYS))
        patterns, says_null = options.names("match"), any(key in options for key in (*_METHOD_KEYS, "format"))
        name = options.take(str, *_METHOD_KEYS, "format") or ("none" if says_null else None)
        with about(f"{options.place}.method"):
            method = name and choose("quantization method", name, ["none", *layer_methods()])
        if not patterns or not (method or config.default or any(key in options for key in TYPE_KEYS)):
            raise InvalidValueError(f"{options.place}: A rule needs 'match' and 'method'. Add what is missing.")
        layer = None if method == "none" else layer_config(method, options, config.default, config.serialized)
        rules += [Rule(pattern, layer) for pattern in patterns]
    return rules
