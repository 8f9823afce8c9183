"""From a method and its options to one `LayerConfig`."""

from dataclasses import replace
from typing import Any

from narrowcast.errors import InvalidValueError, canonical, naming_errors, parse_choice
from narrowcast.formats.registry import format_names
from narrowcast.recipes.config import LayerConfig
from narrowcast.recipes.schema import Options

# Weight and activation formats. Their scales are all E8M0, and only W4A4's hardware has more than one rounding mode.
SCHEMES = {"W8A8_MXFP8": ("mxfp8", "mxfp8"), "W4A4_MXFP4": ("mxfp4", "mxfp4"), "W4A8_MXFP": ("mxfp4", "mxfp8")}
_ANY_ROUNDING = "W4A4_MXFP4"

TYPE_KEYS = ("weight_quant_type", "act_quant_type", "per_token_scale_type", "per_token_scale_dtype")
LAYER_KEYS = (
    *("block_size", "weight_block_size", "group_size", "scale_type", "scale_dtype", "scale_fmt", "scale_rule"),
    *("rounding", "round_mode", "activations", "activation_scheme", "zero_point", *TYPE_KEYS),
)
_ELEMENT_TYPES = {
    **dict.fromkeys(("float8_e4m3fn", "e4m3", "fp8", "mxfp8"), "mxfp8"),
    **dict.fromkeys(("float4_e2m1fn_x2", "float4_e2m1fn", "e2m1", "fp4", "mxfp4"), "mxfp4"),
}
_SCALE_TYPES = {"float8-e8m0fnu": "ue8m0", "e8m0": "ue8m0", "float": "float32", "float8-e4m3fn": "e4m3"}


def layer_config(method: str | None, options: Options, parent: LayerConfig | None, serialized: bool) -> LayerConfig:
    """`method` is a format or a scheme. Without one it is the parent's, or what the number types say."""
    scale_type = _scale_type(options.raw("scale_type", "scale_dtype", "scale_fmt"))
    scheme = _scheme(method, options, scale_type)
    strict = scheme is not None or "round_mode" in options
    given: dict[str, Any] = {
        "block_size": options.raw("block_size", "weight_block_size", "group_size"),
        "scale_type": scale_type,
        "rounding": options.take(str, "rounding", "round_mode"),
        "activations": _activations(options, serialized),
        "zero_point": options.take(bool, "zero_point"),
    }
    settings = {key: value for key, value in given.items() if value is not None}
    if "scale_rule" in options:  # null undoes what a rule would inherit
        settings["scale_rule"] = options.take(str, "scale_rule")

    if scheme:
        method, activations = SCHEMES[scheme]
        settings = {"activations": activations} | settings
    elif method is None:
        assert parent is not None
        own = {key: value for key, value in vars(parent).items() if key in given or key == "scale_rule"}
        method, settings = parent.format_name, own | settings
    elif method == "fp8" and "block_size" in settings:
        method = "fp8-block"

    with naming_errors(options.place):
        layer = LayerConfig.of(method, **settings)
        if strict and layer.rounding != "rint" and not _rounds_freely(layer):
            asked = "W4A8_MXFP" if layer.format_name == "mxfp4" else scheme or method
            raise InvalidValueError(
                f"The hardware for {asked} has only the rounding mode 'rint', not '{layer.rounding}'. "
                f"Leave it out, or use {_ANY_ROUNDING}."
            )
    return _inherit(layer, parent, settings) if parent else layer


def _rounds_freely(layer: LayerConfig) -> bool:
    return layer.format_name.startswith("mxfp4") and layer.activations != "mxfp8"


def _inherit(layer: LayerConfig, parent: LayerConfig, given: dict[str, Any]) -> LayerConfig:
    """A rule keeps the recipe's rounding mode and scale rule where its own scheme has them."""
    same = (layer.format_name, layer.activations) == (parent.format_name, parent.activations)
    if "rounding" not in given and (same or _rounds_freely(layer)):
        layer = replace(layer, rounding=parent.rounding)
    if "scale_rule" not in given and (parent.scale_rule in ("max", "search") or layer.format.scale_type.powers_of_two):
        layer = replace(layer, scale_rule=parent.scale_rule)
    return layer


def _scale_type(given: object) -> str | None:
    name = canonical(str(given).removeprefix("torch."))
    return None if given is None else _SCALE_TYPES.get(name, name)


def _activations(options: Options, serialized: bool) -> str | None:
    scheme = options.take(str, "activation_scheme")
    if scheme is not None:
        with naming_errors(f"{options.place}.activation_scheme"):
            scheme = parse_choice("activation scheme", scheme, ("dynamic", "static"))
    if scheme == "static" and not serialized:
        raise options.error(
            "activation_scheme",
            "'static' describes a serialized checkpoint, which has measured scales. "
            "To measure them while quantizing, give activations: static and --calibrate.",
        )
    return options.take(str, "activations") or scheme


def _scheme(method: str | None, options: Options, scale_type: str | None) -> str | None:
    """The scheme that a name, number types given one by one, or both, stand for."""
    if not options.has_any(TYPE_KEYS):
        return method if method in SCHEMES else None
    types = {}
    for key in TYPE_KEYS[:2]:
        if (value := options.raw(key)) is not None:
            with naming_errors(f"{options.place}.{key}"):
                types[key] = _ELEMENT_TYPES[parse_choice("type", str(value).removeprefix("torch."), _ELEMENT_TYPES)]
    for key, value in (("scale_type", scale_type), (TYPE_KEYS[2], _scale_type(options.raw(*TYPE_KEYS[2:])))):
        if value not in (None, "ue8m0"):
            raise options.error(key, f"These schemes have only float8_e8m0fnu scales, not {value}. Leave it out.")

    named = SCHEMES.get(method or "", (method, method))
    pair = types.get(TYPE_KEYS[0], named[0] or "mxfp8"), types.get(TYPE_KEYS[1], named[1] or "mxfp8")
    found = next((name for name, held in SCHEMES.items() if held == pair), None)
    if found is None or method not in (None, found, pair[0]):
        raise InvalidValueError(
            f"{options.place}: {pair[0]} weights with {pair[1]} activations are {found or 'no scheme'}"
            f"{f', but the method is {method}' if method else ''}. Choose from: {', '.join(SCHEMES)}."
        )
    return found


def layer_methods() -> list[str]:
    return [*format_names(), *SCHEMES]
