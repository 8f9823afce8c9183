"""A language model's settings, between config.json and GGUF's metadata, by the keys of its row."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast.models.gguf import rope
from narrowcast.models.gguf.architecture import Architecture, Config, Key
from narrowcast.models.gguf.settings import Settings, UnfollowedError, bad_config
from narrowcast.models.gguf.settings import parse as parse

BARE_KEY = "narrowcast.v1.bare_names"  # the source's names had no "model." before them

_NO_SETTINGS = ("pooling_type", "vocab_size")  # a config has no place for the one, and the embedding tells the other
_SAY_NOTHING = (None, 0, "none")
_ONLY_FOR_GGUF = ("deepstack_layers", "mrope_section")


def _keys(row: Architecture) -> list[Key]:
    return list({key.name: key for key in row.keys}.values())


def assumed(row: Architecture, settings: Settings) -> Config:
    return {name: value(settings) if callable(value) else value for name, value in row.assumes.items()}


def require_followed(row: Architecture, settings: Settings) -> None:
    for name, value in assumed(row, settings).items():
        given = settings.given.get(name, value)
        # To transformers any number but zero is true, and an empty list is none.
        if (bool(given) if isinstance(value, bool) else given) != value and given != []:
            raise UnfollowedError(f"{row.spelling.get(name, name)} = {given!r}")
    rope.require_followed(row, settings)


def to_metadata(row: Architecture, settings: Settings, subject: str) -> dict[str, Any]:
    metadata = {}
    for key in _keys(row):
        value = settings.given.get(key.write) if isinstance(key.write, str) else key.write(settings)
        setting = row.spelling.get(key.write, key.write) if isinstance(key.write, str) else key.name
        if value is None and key.is_needed and isinstance(key.write, str):
            raise bad_config(subject, f"{setting} is missing")
        if isinstance(value, np.ndarray | bool) and not isinstance(key.write, str):
            metadata[f"{row.name}.{key.name}"] = value
        elif value is not None:
            metadata[f"{row.name}.{key.name}"] = parse(value, key.kind, subject, setting)
    return metadata


def from_metadata(row: Architecture, metadata: Mapping[str, Any], subject: str) -> Config:
    """The settings that its keys tell, flat and under our names."""
    config: Config = dict(row.rebuilt)
    if any(key.name == "rope.freq_base" for key in row.keys):
        config["rope_theta"] = 10000.0  # llama.cpp's default, which is not that of every class
    for key in _keys(row):
        name = f"{row.name}.{key.name}"
        if name not in metadata or not (key.read or isinstance(key.write, str)):
            continue
        stored = metadata[name]
        value = parse(stored.tolist() if isinstance(stored, np.ndarray) else stored, key.kind, subject, name)
        try:
            config |= key.read(value, config) if key.read else {str(key.write): value}
        except KeyError as error:
            raise bad_config(subject, f"{name} is given, but {error.args[0]} is not") from None
    return config


def as_config(row: Architecture, flat: Config) -> Config:
    """As the architecture's own configs spell and nest them."""
    return {row.spelling.get(name, name): value for name, value in rope.nested(row, flat).items()}


def for_transformers(row: Architecture, flat: Config, settings: Settings) -> Config:
    fixed = {name: value for name, value in assumed(row, settings).items() if value is not None}
    config = as_config(row, {"num_key_value_heads": settings.num_key_value_heads} | fixed | flat)
    own = {name: value for name, value in config.items() if name not in _ONLY_FOR_GGUF}
    return {"architectures": [row.model_class], "model_type": row.kinds[0]} | own


def unread_keys(row: Architecture, settings: Settings, metadata: Mapping[str, Any], subject: str) -> list[str]:
    """Those that the settings would not give again, so that a config made of them describes another model."""
    again, unread = to_metadata(row, settings, subject), []
    for name, value in metadata.items():
        own = name.removeprefix(f"{row.name}.")
        if own == name or own in _NO_SETTINGS or own == "rope.scale_linear":
            continue
        is_mere_note = own == "rope.scaling.finetuned" and name not in again and value is True
        if not is_mere_note and not _is_same(value, again.get(name)):
            unread.append(name)
    return unread


def _is_same(stored: Any, again: Any) -> bool:
    if again is None:
        return not isinstance(stored, np.ndarray | list) and stored in _SAY_NOTHING
    if isinstance(stored, float) and isinstance(again, int | float):
        return math.isclose(stored, again, rel_tol=1e-6)
    if np.ndim(stored) and np.ndim(again):
        return np.array_equal(stored, again)
    return bool(np.all(np.asarray(stored, object) == again))  # one value may stand for every layer's
