"""What a card takes over from the model that was quantized."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError
from narrowcast.io.card_file import CARD, card_text, split_card, unstamped
from narrowcast.io.file import MAX_JSON_BYTES, require_shallow
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.io.locating import model_names
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.recipes.layer_specs import layer_methods

_GGUF_LICENCE = "general.license"
ORIGINAL = "\n<!-- The source's card follows. -->\n"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CONTAINER_SUFFIX = re.compile(r"([-_.](gguf|bf16|f16|fp16|f32))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    name: str
    hub_id: str | None
    label: str  # by which anybody can name it in a command
    metadata: dict[str, Any]  # of its card
    text: str

    @staticmethod
    def of(source: Source, base_model: str | None) -> "Origin":
        hub_id, name = names_of(source, base_model)
        label = source.label if source.located.repository else hub_id or "MODEL"
        file = source.side_files.get(CARD)
        data = file.read(0, MAX_JSON_BYTES) if file else b""
        metadata, text = _parsed((ours := unstamped(data)) or data)
        if isinstance(licence := source.components[0].files.metadata.get(_GGUF_LICENCE), str):
            metadata.setdefault("license", licence)
        return Origin(name, hub_id, label, metadata, text.partition(ORIGINAL)[2] if ours else text)


def names_of(source: Source, base_model: str | None) -> tuple[str | None, str]:
    """Its id on the hub, where that is known, and the name that its outputs are named after."""
    if base_model is not None:
        if not (isinstance(base_model, str) and _HUB_ID.fullmatch(base_model)):
            raise InvalidValueError(f"--base-model {base_model!r} is no id on the hub. Write it as OWNER/NAME.")
        hub_id, name = str(base_model), base_model.partition("/")[2]
        return hub_id, _CONTAINER_SUFFIX.sub("", name) or name
    files = source.components[0].files
    # A pipeline is named by its own folder, in which its index lies.
    file = source.side_files.get(PIPELINE_INDEX) or files.by_name[next(iter(files.weight_files))]
    found, name = model_names(file, source.lone)
    name = _CONTAINER_SUFFIX.sub("", name) or name
    if any(component.is_quantized for component in source.components):
        formats = "|".join(re.sub("[-_]", "[-_]", own) for own in (*layer_methods(), *PRESETS))
        name = re.sub(f"(?<=.)[-_.]({formats})$", "", name, flags=re.IGNORECASE)
    return found, name


def _parsed(data: bytes) -> tuple[dict[str, Any], str]:
    """A header that cannot be read stays, as text."""
    content = card_text(data)
    header, text = split_card(content)
    try:
        # Aliases can make a short header vast.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(header)):
            return {}, content
        require_shallow(metadata := yaml.safe_load(header) or {})
    except (ValueError, RecursionError, yaml.YAMLError):
        return {}, content
    return (metadata, text) if isinstance(metadata, dict) else ({}, content)
