"""`narrowcast.build_quant_config`: every way to say what gets which precision."""

import difflib
from collections.abc import Mapping
from typing import Any

from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import Format
from narrowcast.io.file import require_shallow
from narrowcast.recipes.config import DEFAULT, QuantConfig
from narrowcast.recipes.dialects import MODEL_KEYS, describes_one_model, model_config, require_version
from narrowcast.recipes.schema import METHOD_KEYS, Keys, key_of


def build_quant_config(spec: Any, **options: Any) -> QuantConfig | None:
    """A config from None, a name, a mapping with `method` or `quant_method`, or a mapping of components.

    `options` are laid over the mapping's own keys. A config is returned as it is; nothing given is ever changed.
    """
    try:
        require_shallow(spec)
    except ValueError as error:
        raise InvalidValueError(f"recipe: It cannot be read: {error}. Flatten it.") from None
    return _build(spec, options, "recipe")


def config_from_flags(format: str, flags: Mapping[str, Any]) -> QuantConfig | None:
    """Its errors name no place in a recipe."""
    return model_config({"method": format, **flags}, "")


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
    if not describes_one_model(spec):
        return _components(spec, overrides, place)
    replaced = set(map(key_of, overrides))
    kept = {key: value for key, value in spec.items() if key_of(key) not in replaced}
    return model_config(kept | dict(overrides), place)


def _components(spec: Mapping[str, Any], overrides: Mapping[str, Any], place: str) -> QuantConfig:
    require_version(Keys(spec, place))
    built: dict[str, QuantConfig | None] = {}
    for key, value in spec.items():
        name = DEFAULT if key_of(key) == DEFAULT else key.strip().strip(".")
        if key_of(name) == "version":
            continue
        if not _is_component(name, value):
            raise _no_method(place, f", and '{name}' is no component")
        if name in built:
            raise InvalidValueError(f"{place}.{name}: It is given twice. Remove one.")
        built[name] = _build(value, overrides, f"{place}.{name}")
    if not built:
        raise _no_method(place, "")
    return QuantConfig(components=tuple((name, built[name]) for name in sorted(built)), method="component")


def _is_component(name: str, value: object) -> bool:
    key = key_of(name)
    is_option = key in MODEL_KEYS or difflib.get_close_matches(key, METHOD_KEYS, cutoff=0.8)
    return bool(name) and not is_option and isinstance(value, str | Format | Mapping | QuantConfig | None)


def _no_method(place: str, detail: str) -> InvalidValueError:
    return InvalidValueError(
        f"{place}: It has no 'method' or 'quant_method' key{detail}. "
        "Name a method, or map each component to a recipe of its own or to null."
    )
