"""Recipes as text: a JSON or YAML file, or JSON on the command line."""

import json
import os
from pathlib import Path
from typing import Any

from narrowcast.containers.headers import unique
from narrowcast.containers.model_files import quantization_config_in
from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.io.file import MAX_NESTING

MAX_RECIPE_BYTES = 64 << 20
MAX_YAML_NODES = 1_000_000  # once its aliases are expanded


def _is_inline(recipe: Any) -> bool:
    return isinstance(recipe, str) and recipe.lstrip("\ufeff \t\r\n").startswith(("{", "[", '"'))


def recipe_file(recipe: Any) -> Path | None:
    if _is_inline(recipe) or not isinstance(recipe, str | os.PathLike):
        return None
    path = Path(recipe).expanduser()
    is_name = isinstance(recipe, str) and not (path.suffix or "/" in recipe or os.sep in recipe or os.path.isfile(path))
    return None if is_name else path


def load_recipe(recipe: Any) -> Any:
    """The spec in a file or in inline JSON. Anything else, such as a method's name, is a spec already."""
    if _is_inline(recipe):
        return _parse(recipe.encode(errors="surrogatepass"), "The recipe", is_json=True)
    if (path := recipe_file(recipe)) is None:
        return recipe
    with file_errors(path, "read"), open(path, "rb") as stream:
        data = stream.read(MAX_RECIPE_BYTES + 1)
    if len(data) > MAX_RECIPE_BYTES:
        raise InvalidValueError(
            f"{path} is larger than {MAX_RECIPE_BYTES >> 20} MB, so it is no recipe. Check the path."
        )
    spec = _parse(data, str(path), is_json=path.suffix.lower() == ".json")
    if spec is None:
        raise InvalidValueError(f"{path} is empty. Write a recipe in it, such as 'method: fp8'.")
    # A model's whole config.json will do.
    return (quantization_config_in(spec) or spec) if isinstance(spec, dict) else spec


class _Decoder(json.JSONDecoder):
    """`json.loads` turns bytes in any Unicode encoding into text, and hands that to this."""

    def __init__(self, is_json: bool) -> None:
        super().__init__(object_pairs_hook=unique)
        self._is_json = is_json

    def decode(self, s: str, *_: Any) -> Any:
        text = s.replace("\u00a0", " ")  # as in text copied from a web page
        if not text.strip():
            return None
        try:
            return super().decode(text)  # in any file, since PyYAML refuses or misreads some valid JSON
        except json.JSONDecodeError:
            if self._is_json:
                raise
        return _parse_with_tabs(text)


def _parse(data: bytes, subject: str, is_json: bool) -> Any:
    try:
        return json.loads(data, cls=_Decoder, is_json=is_json)
    except UnicodeDecodeError:
        raise InvalidValueError(f"{subject} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise InvalidValueError(
            f"{subject} is not valid {'JSON' if is_json else 'YAML'}: {cause}. Repair it."
        ) from None


def _parse_with_tabs(text: str) -> Any:
    """YAML forbids tabs, and editors insert them all the same. Every usual width that parses must mean the same."""
    readings, errors = [], []
    for spaced in dict.fromkeys(text.expandtabs(width) for width in (2, 4, 8)):
        try:
            readings.append(_parse_yaml(spaced))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading != readings[0] for reading in readings[1:]):
        raise ValueError("its meaning depends on how wide a tab is, so it needs spaces instead")
    return readings[0]


def _parse_yaml(text: str) -> Any:
    import yaml

    sizes: dict[int, int] = {}

    def size(node: yaml.Node, depth: int) -> int:
        if depth > MAX_NESTING:
            raise RecursionError
        if id(node) not in sizes:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
            if isinstance(node, yaml.MappingNode):
                unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
                children = [child for pair in node.value for child in pair]
            sizes[id(node)] = 1 + sum(size(child, depth + 1) for child in children)
        return sizes[id(node)]

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and size(root, 0) > MAX_YAML_NODES:
            raise ValueError(f"its aliases expand to more than {MAX_YAML_NODES:,} values")
        return yaml.safe_load(text)
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:  # a bad tag gets past YAMLError
        marks = (getattr(error, name, None) for name in ("context_mark", "problem_mark"))
        is_at_star = any(mark and text[mark.index : mark.index + 1] == "*" for mark in marks)
        hint = " (a pattern that starts with * needs quotes)" if is_at_star else ""
        raise ValueError(str(error).replace('in "<unicode string>",', "at") + hint) from None
