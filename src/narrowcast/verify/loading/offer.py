"""The tensors that transformers would find in a model's folder, and the few whose values a trial needs."""

import re
from collections.abc import Iterable

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.containers import safetensors
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.bits import Array
from narrowcast.layouts.packed import PackedWeight
from narrowcast.runtimes.loadable import Layer
from narrowcast.runtimes.runtime import has_partial_blocks, is_expert

MOST_SAMPLE_VALUES = 1 << 24
_MOST_SAMPLES = 6
_FEW_BYTES = 64
# The middle part is a variant, such as fp16, which `from_pretrained` takes as an argument.
_WHOLE = re.compile(r"model(\.\w+)?\.safetensors")
_INDEX = re.compile(r"model\.safetensors\.index(\.\w+)?\.json")


def offered_tensors(files: ModelFiles, extra_files: Iterable[str] = ()) -> dict[str, Entry]:
    """narrowcast reads weights under any file name, and shards that an index forgets. transformers does not."""
    own = files.config.get("transformers_weights")
    names = [name for name in files.weight_files if name == own or _WHOLE.fullmatch(name)]
    if not names and files.index and (files.index == own or _INDEX.fullmatch(files.index)):
        names = list(files.by_name[files.index].read_json()["weight_map"].values())
    opened = {files.by_name.get(name) for name in names}
    tensors = {name: entry for name, entry in files.tensors.items() if entry.file in opened}
    for name in extra_files:
        if name in files.by_name:
            entries, _ = safetensors.CONTAINER.read_header(files.by_name[name])
            tensors |= {entry.name: entry for entry in entries}
    return tensors


def small_values(component: Component) -> dict[str, Array]:
    """Loaders branch on a few numbers, such as the shape that is stored beside packed codes."""
    values = {}
    for entry in component.files.tensors.values():
        if entry.nbytes <= _FEW_BYTES and not entry.file.is_remote:
            values[entry.name] = entry.read()
    for weight in component.weights.values():
        note = weight.entry_of("note") if isinstance(weight, PackedWeight) else None
        if note and note.file.is_remote and note.shape == (len(weight.shape),):  # this spares a request per layer
            values[note.name] = np.array(weight.shape, DTYPES[note.dtype])
    return values


def sample_weights(component: Component, may_request: bool) -> list[PackedWeight]:
    """The smallest quantized weight of each kind that a loader may decode in its own way."""
    smallest: dict[object, PackedWeight] = {}
    for weight in component.weights.values():
        if not isinstance(weight, PackedWeight) or weight.size > MOST_SAMPLE_VALUES:
            continue
        if not may_request and any(entry.file.is_remote for entry in weight.entries):
            continue
        layer = Layer.of(weight)
        kind = layer.format.label, is_expert(layer), has_partial_blocks(layer)
        if kind not in smallest or weight.size < smallest[kind].size:
            smallest[kind] = weight
    return list(smallest.values())[:_MOST_SAMPLES]
