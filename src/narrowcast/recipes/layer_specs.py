"""From a method and its options to one `LayerConfig`."""

from dataclasses import asdict, replace
from typing import Any

from narrowcast.errors import InvalidValueError, canonical, naming_errors, parse_choice
from narrowcast.formats.registry import format_names
from narrowcast.recipes.config import LayerConfig
from narrowcast.recipes.known_names import KNOWN_NAMES
from narrowcast.recipes.schema import Keys, LayerSpec, keys_of

# Weight and activation formats. Their scales are all E8M0, and only W4A4's hardware has more than one rounding mode.
SCHEMES = {"W8A8_MXFP8": ("mxfp8", "mxfp8"), "W4A4_MXFP4": ("mxfp4", "mxfp4"), "W4A8_MXFP": ("mxfp4", "mxfp8")}
_ANY_ROUNDING = "W4A4_MXFP4"

TYPE_KEYS = ("weight_quant_type", "act_quant_type", "per_token_scale_type", "per_token_scale_dtype")
LAYER_KEYS = keys_of(LayerSpec)
_ELEMENT_TYPES = {
    **dict.fromkeys(("float8_e4m3fn", "e4m3", "fp8", "mxfp8"), "mxfp8"),
    **dict.fromkeys(("float4_e2m1fn_x2", "float4_e2m1fn", "e2m1", "fp4", "mxfp4"), "mxfp4"),
}
_SCALE_TYPES = {"float8-e8m0fnu": "ue8m0", "e8m0": "ue8m0", "float": "float32", "float8-e4m3fn": "e4m3"}


def layer_config(method: str | None, keys: Keys, parent: LayerConfig | None, serialized: bool) -> LayerConfig:
    """`method` is a format or a scheme. Without one it is the parent's, or what the number types say."""
    spec = keys.parse(LayerSpec)
    scheme = _typed_scheme(method, spec, keys) if keys.has_any(TYPE_KEYS) else method
    options = {
        "block_size": spec.block_size,
        "scale_type": _scale_type(spec.scale_type),
        "rounding": spec.rounding,
        "activations": _activations(spec, keys, serialized),
        "zero_point": spec.zero_point,
    }
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if "scale_rule" in keys:  # null undoes what a rule would inherit
        given["scale_rule"] = spec.scale_rule

    if scheme in SCHEMES:
        method, activations = SCHEMES[scheme]
        given.setdefault("activations", activations)
    elif scheme in KNOWN_NAMES:
        method, implied = KNOWN_NAMES[scheme]
        given = implied | given
    elif method is None:
        assert parent is not None
        given = asdict(parent) | given
        method = given.pop("format_name")
    elif method == "fp8" and "block_size" in given:
        method = "fp8-block"

    with naming_errors(keys.place):
        layer = LayerConfig.of(method, **given)
        is_for_hardware = scheme in SCHEMES or "round_mode" in keys
        if is_for_hardware and layer.rounding != "rint" and not _rounds_freely(layer):
            asked = "W4A8_MXFP" if layer.format_name == "mxfp4" else scheme or method
            raise InvalidValueError(
                f"The hardware for {asked} has only the rounding mode 'rint', not '{layer.rounding}'. "
                f"Leave it out, or use {_ANY_ROUNDING}."
            )
    return _inherit(layer, parent, given) if parent else layer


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


def _activations(spec: LayerSpec, keys: Keys, serialized: bool) -> str | None:
    if spec.activation_scheme is None:
        return spec.activations or None
    with naming_errors(keys.at("activation_scheme")):
        scheme = parse_choice("activation scheme", spec.activation_scheme, ("dynamic", "static"))
        if scheme == "static" and not serialized:
            raise InvalidValueError(
                "'static' describes a serialized checkpoint, which has measured scales. "
                "To measure them while quantizing, give activations: static and --calibrate."
            )
    return spec.activations or scheme


def _typed_scheme(method: str | None, spec: LayerSpec, keys: Keys) -> str:
    """The scheme that number types given one by one stand for. A method's name fills in those that are left out."""
    pair = list(SCHEMES.get(method or "", (method or "mxfp8",) * 2))
    for position, key in enumerate(("weight_quant_type", "act_quant_type")):
        if (given := getattr(spec, key)) is not None:
            with naming_errors(keys.at(key)):
                pair[position] = _ELEMENT_TYPES[parse_choice("type", str(given).removeprefix("torch."), _ELEMENT_TYPES)]
    for key in ("scale_type", "per_token_scale_type"):
        if (name := _scale_type(getattr(spec, key))) not in (None, "ue8m0"):
            raise keys.error(key, f"These schemes have only float8_e8m0fnu scales, not {name}. Leave it out.")

    weights, activations = pair
    found = {types: name for name, types in SCHEMES.items()}.get((weights, activations))
    if found is None or method not in (None, found, weights):
        named = f", but the method is {method}" if method else ""
        raise InvalidValueError(
            f"{keys.place}: {weights} weights with {activations} activations are {found or 'no scheme'}{named}. "
            f"Choose from: {', '.join(SCHEMES)}."
        )
    return found


def layer_methods() -> list[str]:
    return [*format_names(), *SCHEMES, *KNOWN_NAMES]
