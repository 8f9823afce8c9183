"""From a GGUF file's tensors and metadata to the weights and the config that the model was made from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from narrowcast.containers.entry import Entry
from narrowcast.containers.gguf import value_shape
from narrowcast.containers.headers import MAX_AXES
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Shape
from narrowcast.formats.format import Scheme
from narrowcast.formats.parts import parts_of
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.gguf import metadata as sizes
from narrowcast.layouts.gguf.blocks import Decoded, can_decode
from narrowcast.layouts.layout import Contents
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.row import LayoutRow
from narrowcast.models import gguf_names
from narrowcast.models.families import FAMILIES
from narrowcast.weights.views import Reordered
from narrowcast.weights.weight import DenseWeight, Weight

_AGAIN = "Download the model again."
_OTHER_DENOISERS = ("sd1", "sdxl", "sd3", "aura", "hidream", "cosmos", "ltxv")  # they keep their native names too
_SPLIT = ("count", "tensors.count")


def read(files: ModelFiles, rows: Sequence[LayoutRow]) -> Contents:
    contents, rest = Contents(), dict(files.tensors)
    if files.faults:
        return contents
    by_type = {row.tag: row for row in rows}
    try:
        _require_all_parts(files)
        # Blocks come first, so that they can claim the scales beside them.
        for entry in sorted(files.tensors.values(), key=lambda entry: entry.block_type is None):
            if rest.pop(entry.name, None):
                contents.weights[entry.name] = _weight(entry, _shape(entry, files), by_type, rest)
        _restore_model(contents, files)
    except FaultError as error:
        contents.faults.append(error.fault)
    return contents


def _require_all_parts(files: ModelFiles) -> None:
    parts, tensors = (sizes.parse(files.metadata.get(f"split.{key}", 0), int, files.label) for key in _SPLIT)
    if parts > 1 and (parts != len(files.weight_files) or tensors not in (0, len(files.tensors))):
        cause = f"The model is split into {parts} files, and {len(files.weight_files)} are given."
        raise FaultError(Fault("missing-file", files.label, cause, "Give a folder that holds them all and no other."))


def _shape(entry: Entry, files: ModelFiles) -> Shape:
    """ComfyUI-GGUF reshapes some tensors to fit the blocks."""
    stored, given = value_shape(entry), files.metadata.get(f"comfy.gguf.orig_shape.{entry.name}")
    if given is None:
        return stored
    is_shape = isinstance(given, np.ndarray) and given.dtype.kind in "iu" and 0 < given.size <= MAX_AXES
    if not is_shape or given.min() < 1 or math.prod(given.tolist()) != math.prod(stored):
        raise FaultError(Fault("bad-shape", entry.name, f"Its original shape does not fit {list(stored)}.", _AGAIN))
    return tuple(given.tolist())


def _weight(entry: Entry, shape: Shape, rows: dict[str, LayoutRow], rest: dict[str, Entry]) -> Weight:
    if entry.block_type is None:
        return DenseWeight.of(entry._replace(shape=shape))
    row = rows.get(entry.block_type)
    if row is None or len(shape) not in (2, 3) or shape != value_shape(entry):
        if not can_decode(entry.block_type):
            raise unsupported(entry.name, f"the GGUF type {entry.block_type}")
        return Decoded.of(entry, shape)

    stored = [(row.fields[0], entry)]
    for field in row.fields[1:]:
        if scale := rest.pop(entry.name.removesuffix(".weight") + field.suffix, None):
            if scale.dtype != "F32" or math.prod(scale.shape) != math.prod(shape[:-2]):
                raise FaultError(Fault("bad-shape", scale.name, "It is not one float32 for each matrix.", _AGAIN))
            stored.append((field, scale))
    format = FORMATS[row.tag.lower()]
    parts = {*parts_of(format), *(field.part for field, _ in stored)}
    return PackedWeight(
        entry.name,
        shape,
        tuple(stored),
        row,
        scheme=Scheme(format, "static" if "input_scale" in parts else "none"),
        parts=frozenset(parts),
        stored_bytes=sum(tensor.nbytes for _, tensor in stored),
    )


def _restore_model(contents: Contents, files: ModelFiles) -> None:
    name = sizes.parse(files.metadata.get(sizes.ARCHITECTURE_KEY, "unnamed"), str, files.label)
    if name in _OTHER_DENOISERS or any(family.comfy_gguf == name for family in FAMILIES):
        return
    known = ((family.kinds[0], own) for family in FAMILIES if (own := family.llama_cpp) and own.name == name)
    model_type, architecture = next(known, ("", None))
    bare = files.metadata.get(sizes.BARE_KEY) is True
    names = {
        stored: gguf_names.original_name(stored, bare) for stored in contents.weights if stored != sizes.ROPE_FACTORS
    }
    strange = next((stored for stored, original in names.items() if original is None), None)
    if architecture is None or strange:
        cause = f"narrowcast has no map of names for the architecture '{name}'"
        cause += f" with '{strange}'" if model_type else ""
        cause += ", so its tensors keep GGUF's names and row order."
        remedy = "For a model that other runtimes load, start from the original."
        contents.faults.append(Fault("unmapped-names", files.label, cause, remedy, fatal=False))
        files.config = {}
        return

    settings, rope = sizes.from_metadata(files.metadata, name, files.label)
    if sizes.parse(files.metadata.get(f"{name}.rope.dimension_count", settings.head), int, name) != settings.head:
        raise unsupported(files.label, "rotary embeddings on a part of each head")
    if factors := contents.weights.pop(sizes.ROPE_FACTORS, None):
        if factors.dtype != "F32" or factors.shape != (settings.head / 2,) or rope.factor:
            raise unsupported(files.label, f"a {sizes.ROPE_FACTORS} that does not fit its other rotary settings")
        rope = sizes.rope_of_factors(settings, np.asarray(factors.load()), sizes.ROPE_FACTORS)
    if "hidden_size" not in files.config:  # repositories of GGUF files often have a stub
        files.config = {"architectures": [architecture.model_class], "model_type": model_type}
        files.config |= _config(settings, rope, contents.weights, files)
        for key in sizes.unread_rope_keys(files.metadata, name):
            cause, remedy = f"The config rebuilt from it leaves out '{key}'.", "Use the model's own config.json."
            contents.faults.append(Fault("unread-setting", files.label, cause, remedy, fatal=False))

    restored: dict[str, Weight] = {}
    for stored, weight in contents.weights.items():
        original = str(names[stored])
        if settings.require_heads(stored, stored, weight.shape) and architecture.pairs_rows:
            restored[original] = Reordered.of(original, weight, settings.head, to_gguf=False)
        else:
            restored[original] = replace(weight, name=original)
    contents.weights = restored


def _config(
    settings: sizes.Hyperparameters, rope: sizes.Rope, weights: dict[str, Weight], files: ModelFiles
) -> dict[str, Any]:
    config = msgspec.structs.asdict(settings)
    embedding = weights.get(gguf_names.TOKENS)
    more = {
        "num_key_value_heads": settings.num_key_value_heads or settings.num_attention_heads,
        "head_dim": settings.head,
        "vocab_size": embedding.matrix_shape[0] if embedding else settings.vocab_size,
        "rope_scaling": msgspec.to_builtins(rope) or None,
        "tie_word_embeddings": gguf_names.OUTPUT not in weights,
        **{setting: True for setting, name in gguf_names.BIASES.items() if name in weights},
    }
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = files.metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        more[f"{ours}_token_id"] = token if type(token) is int else None
    return {key: value for key, value in (config | more).items() if value is not None}
