"""Settling what a user left open about a layer's scheme, from the layout's table."""

from dataclasses import replace
from typing import NamedTuple

from narrowcast.codec.rules import Encoding
from narrowcast.containers.files import DTYPES
from narrowcast.errors import InvalidValueError
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.table import Format, meanings
from narrowcast.layouts.catalogue import layouts_for, storages_for
from narrowcast.layouts.fields import Scheme
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.storage import MODEL, Storage
from narrowcast.recipes.config import ACTIVATION_MODES, LayerConfig


class Target(NamedTuple):
    scheme: Scheme
    storage: Storage
    encoding: Encoding


def resolve(config: LayerConfig, layout: Layout, model_dtype: str) -> Target:
    format = next((format for format in config.formats if storages_for(layout, format)), None)
    if format is None:
        raise InvalidValueError(f"The {layout.name} layout cannot hold {config.format.label}. {way_out(config.format)}")
    storages = storages_for(layout, format)
    activations = storages[0].activations[0] if config.activations is None else _mode(config.activations, format)
    storage = next((storage for storage in storages if activations in storage.activations), None)
    if storage is None:
        offered = dict.fromkeys(mode for storage in storages for mode in storage.activations)
        raise InvalidValueError(
            f"The {layout.name} layout has no '{activations}' activations for {format.name}. "
            f"Give --activations one of: {', '.join(offered)}."
        )

    if config.scale_type is None and format.scale_type.name == "float32":
        format = replace(format, scale_type=SCALE_TYPES[default_scale_type(storage, model_dtype)])
    if not storage.takes_scale_type(format.scale_type.name):
        raise InvalidValueError(
            f"The {layout.name} layout cannot hold {format.name} with {format.scale_type.name} scales. "
            f"Leave out --scale-type to get {default_scale_type(storage, model_dtype)}."
        )
    return Target(Scheme(format, activations), storage, Encoding.of(format, config.scale_rule, config.rounding))


def default_scale_type(storage: Storage, model_dtype: str) -> str:
    return DTYPES[model_dtype].name if storage.scale_types[0] == MODEL else storage.scale_types[0]


def way_out(format: Format) -> str:
    if others := layouts_for(format):
        return f"Choose --layout {' or '.join(others)}."
    return (
        "No layout holds it, so it is for narrowcast.quantize only; 'narrowcast formats' lists those that can be saved."
    )


def _mode(activations: str, format: Format) -> str:
    """A format's name as activations means that they are quantized on the fly; NVFP4 also needs a measured scale."""
    if activations == "dynamic" and format.outer == (None, None):
        return "static"
    if activations in ACTIVATION_MODES:
        return activations
    given = meanings(activations)
    if format.name in (known.name for known in given) or (
        not format.fixed and given[0].element == format.element and not given[0].fixed
    ):
        return _mode("dynamic", format)
    return given[0].name
