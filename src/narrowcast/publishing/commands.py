"""The command that made a checkpoint, as its card shows it: with no local path."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from narrowcast.checkpoint.lora import listed
from narrowcast.recipes.config import QuantConfig
from narrowcast.recipes.files import recipe_file

_REPEATED = ("skip", "lora")
_FILE_FLAGS = ("calibrate", "eval_text", "activation_stats", "imatrix", "lora")


def making(name: str, source: str, flags: Mapping[str, Any]) -> str:
    """`flags` are the keywords of the Python call that decide the output's bytes."""
    words = ["narrowcast", name, source, "OUT"]
    for key, value in flags.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            for own in listed(value) if key in _REPEATED else [value]:
                words += [flag, _spelled(key, own)]
    return shlex.join(words)


def _spelled(key: str, value: Any) -> str:
    if isinstance(value, QuantConfig | Mapping):
        return json.dumps(value.to_dict() if isinstance(value, QuantConfig) else value, default=str)
    if isinstance(value, tuple | list):  # a block's sides, or an adapter and its strength
        return (":" if key == "lora" else "x").join(_spelled(key, part) for part in value)
    if isinstance(value, str | os.PathLike) and (key in _FILE_FLAGS or (key == "recipe" and recipe_file(value))):
        return PurePath(value).name
    return str(value)
