"""Between a model's config.json and the config objects of transformers and diffusers."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require
from narrowcast.io.file import SourceFile

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def without_quantization(document: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in document.items() if key not in _QUANTIZATION_KEYS)
    return {key: without_quantization(value) if isinstance(value, dict) else value for key, value in kept}


def config_of(model: nn.Module) -> dict[str, Any]:
    """What the model's config.json would say, if it is one of transformers or diffusers."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_diff_dict"):
        document = config._encode_special_floats(config.to_diff_dict())
        return without_quantization(document) | {"architectures": [type(model).__name__]}
    if isinstance(config, Mapping):
        return without_quantization(config) | {"_class_name": type(model).__name__}
    return {}


def document_of(config: Any) -> dict[str, Any]:
    """Of a config object, a dict, or the path of a config.json or its folder."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        return SourceFile.local(path / "config.json" if path.is_dir() else path).read_json()
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise InvalidValueError(f"config is {config!r}. Give a model's config, a dict or a path.")
    return dict(config if isinstance(config, Mapping) else config.to_dict())


def transformers_config(document: Mapping[str, Any]) -> Any:
    """The document's `model_type` must be one that transformers knows."""
    kind = require("transformers").CONFIG_MAPPING[document["model_type"]]
    try:
        # JSON has no infinity, so the library spells it as an object.
        return kind.from_dict(kind._decode_special_floats(copy.deepcopy(without_quantization(document))))
    except Exception as error:  # each config checks itself in its own way
        cause = " ".join(str(error).split()).rstrip(".")
        raise InvalidValueError(f"transformers refuses its config ({cause}). Repair the config.") from error


def hub_arguments(source: Source) -> dict[str, Any]:
    """Where `from_pretrained` finds the files beside the weights."""
    return {"pretrained_model_name_or_path": str(source.local_folder())}
