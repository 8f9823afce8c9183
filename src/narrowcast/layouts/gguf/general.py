"""What a GGUF file says of its model besides the architecture: name, licence, sampling defaults and pooling."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import yaml

from narrowcast.containers.gguf import ARCHITECTURE_KEY, value_shape
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import NarrowcastError, some_of
from narrowcast.io.card_file import CARD, card_text, split_card
from narrowcast.io.locating import model_names
from narrowcast.layouts.config import WrittenModel
from narrowcast.layouts.gguf.tokenizer import fitting_name

_MOST_BYTES = 1 << 20  # that are read of a card or of a list of modules
# The entries of a card that may hold several values, and those of them whose values may be records.
_RECORDS = ("base_model", "base_models", "base_model_sources", "datasets", "dataset", "dataset_sources")
_LISTS = ("tags", "pipeline_tag", "language", "languages", *_RECORDS)

# From generation_config.json's names. Of two for one key, the later counts.
_SAMPLING = {
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "xtc_probability": ("xtc_probability", np.float32),
    "xtc_threshold": ("xtc_threshold", np.float32),
    "temperature": ("temp", np.float32),
    "penalty_last_n": ("penalty_last_n", np.int32),
    "repetition_penalty": ("penalty_repeat", np.float32),
    "penalty_repeat": ("penalty_repeat", np.float32),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", np.float32),
    "mirostat_eta": ("mirostat_eta", np.float32),
}

# llama.cpp's numbers, by sentence-transformers' names, old and new.
_POOLING = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_NO_POOLING = 0
_UNPOOLED = "{}, so the file does not say how to pool. Give llama.cpp --pooling."
_APPLIED_MODULES = ("Transformer", "Pooling", "Normalize")  # llama.cpp's tools normalize unless told not to


class _ListedModule(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Pooling(NamedTuple):
    number: int | None
    warnings: list[str]


def general_metadata(written: WrittenModel) -> dict[str, Any]:
    """A GGUF source has described itself, so it gains at most the pooling that it lacks."""
    source, values = written.source, description(written)
    if written.placement and (number := _pooling(written).number) is not None:
        values[f"{written.placement.metadata[ARCHITECTURE_KEY]}.pooling_type"] = number
    return {key: value for key, value in values.items() if not source.is_gguf or key not in source.metadata}


def general_warnings(written: WrittenModel) -> list[str]:
    """Where llama.cpp's embeddings will not be those of sentence-transformers."""
    return _pooling(written).warnings


def description(written: WrittenModel) -> dict[str, Any]:
    """The `general.*` keys, which a projector has too."""
    return {} if written.source.is_gguf else _authorship(written) | dict(_sampling(written.source))


def _authorship(written: WrittenModel) -> dict[str, Any]:
    import gguf  # here, since that slows every command's start

    source, counts = written.source, _parameter_counts(written)
    file = source.by_name.get(next(iter(source.weight_files), ""))  # a model in memory has none
    hub_id, own_name = model_names(file, source.is_lone) if file else (None, "model")
    # A config's name is often that of the model which this one was tuned from, so the hub's comes first.
    stated = hub_id or source.config.get("_name_or_path")
    named = {"_name_or_path": stated} if isinstance(stated, str) and stated.strip("./ ") else {}
    found = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), _card(source), named, Path(own_name), counts[0])
    found.name = fitting_name(found.name or own_name, source)
    found.size_label = found.size_label or gguf.size_label(*counts)
    collector = gguf.GGUFWriter(None, "")
    found.set_gguf_meta_model(collector)
    return {key: stored.value for key, stored in collector.kv_data[0].items() if key != "general.architecture"}


def _parameter_counts(written: WrittenModel) -> tuple[int, int, int, int]:
    """All, those outside experts, those of one expert in each block, and the number of experts."""
    shared, in_experts, experts = 0, 0, 0
    for tensor in written.tensors:
        shape = value_shape(tensor)
        if "_exps." in tensor.name and len(shape) == 3:
            in_experts, experts = in_experts + math.prod(shape), max(experts, shape[0])
        else:
            shared += math.prod(shape)
    return shared + in_experts, shared, in_experts // max(experts, 1), experts


def _card(source: ModelFiles) -> dict[str, Any]:
    """The entries of the card's front matter that have the form which they should. A broken card has none."""
    document = None
    with suppress(KeyError, NarrowcastError, yaml.YAMLError, RecursionError, ValueError):
        header, _ = split_card(card_text(source.by_name[CARD].read(0, _MOST_BYTES)))
        # This loader makes every value a string, so Norwegian stays `no` and a version stays `1.10`.
        document = yaml.load(header.replace("\t", "  "), yaml.BaseLoader)
    card: dict[str, Any] = {}
    for key, value in document.items() if isinstance(document, dict) else ():
        items = value if isinstance(value, list) else [value]
        if key in _LISTS:
            records = [item for item in items if isinstance(item, dict)] if key in _RECORDS else []
            card[key] = [item for item in items if _is_text(item)]
            card[key] += [{name: text for name, text in record.items() if _is_text(text)} for record in records]
        elif texts := [item for item in items if _is_text(item)]:
            card[key] = ",".join(texts)
    return card


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value not in ("", "~", "null") and not re.search("[\ud800-\udfff]", value)


def _sampling(source: ModelFiles) -> Iterator[tuple[str, Any]]:
    try:
        given = source.document("generation_config.json") or {}
    except NarrowcastError:  # these are only defaults, and `check` reports the file
        return
    if _is_text(given.get("sequence")):
        yield "general.sampling.sequence", given["sequence"]
    for name, (key, kind) in _SAMPLING.items():
        value = given.get(name)
        if isinstance(value, int | float) and abs(value) < 2**31:
            yield f"general.sampling.{key}", np.array(value).astype(kind)[()]


def _pooling(written: WrittenModel) -> _Pooling:
    source = written.source
    if "modules.json" not in source.by_name:
        is_bert = written.placement is not None and written.placement.metadata[ARCHITECTURE_KEY] == "bert"
        is_unsaid = is_bert and "bert.pooling_type" not in source.metadata
        return _Pooling(None, [_UNPOOLED.format("The source has no modules.json")] if is_unsaid else [])
    try:
        modules = msgspec.convert(json.loads(source.by_name["modules.json"].read(0, _MOST_BYTES)), list[_ListedModule])
        folder = next((module.path for module in modules if module.kind == "Pooling"), None)
        settings = {} if folder is None else source.by_name[str(PurePosixPath(folder, "config.json"))].read_json()
    except (KeyError, NarrowcastError, ValueError, RecursionError, msgspec.ValidationError):
        cause = "modules.json, or the pooling config that it names, is missing or damaged"
        return _Pooling(None, [_UNPOOLED.format(cause)])

    warnings = []
    if lost := [module.path or module.kind for module in modules if module.kind not in _APPLIED_MODULES]:
        warnings.append(
            f"llama.cpp does not apply these sentence-transformers modules: {some_of(lost)}. "
            "Its embeddings will not be the model's, unless you apply them to its output."
        )
    if folder is None:
        return _Pooling(None, warnings)
    if settings.get("include_prompt") is False:
        warnings.append("This model leaves the prompt out of its pooling, and llama.cpp does not.")
    modes = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, value in settings.items()
        if key.startswith("pooling_mode_") and value
    ]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING:
        warnings.append(
            f"llama.cpp cannot pool by '{mode}', so it gives an embedding for each token. Pool them yourself."
        )
    return _Pooling(_POOLING.get(mode, _NO_POOLING), warnings)
