"""From a GGUF file's tensors and metadata to the weights and the config that the model was made from."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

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
from narrowcast.layouts.gguf.blocks import Decoded, can_decode
from narrowcast.layouts.gguf.placing import linked
from narrowcast.layouts.gguf.restoring import Interpretation, architecture_name, best_reading, restored
from narrowcast.layouts.layout import Contents, Counterpart
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.diffusion.encoder_files import TOKENIZERS, implied_config
from narrowcast.models.diffusion.encoders import recognize
from narrowcast.models.families import FAMILIES
from narrowcast.models.gguf.naming import Naming, Spot
from narrowcast.models.gguf.settings import parse
from narrowcast.models.gguf.table import is_wrapper, language_config
from narrowcast.weights.placed import Placed
from narrowcast.weights.weight import DenseWeight, Weight

_AGAIN = "Download the model again."
_DEPTH = "num_hidden_layers"
_SPLIT = ("count", "tensors.count")


def read(files: ModelFiles, rows: Sequence[LayoutRow]) -> Contents:
    contents = Contents()
    if files.faults:
        return contents
    try:
        _require_all_parts(files)
        contents.weights = stored_weights(files, rows)
        contents.faults += _undecodable(contents.weights.values())
        _restore_model(contents, files)
    except FaultError as error:
        contents.faults.append(error.fault)
    return contents


def stored_weights(files: ModelFiles, rows: Sequence[LayoutRow]) -> dict[str, Weight]:
    """Under GGUF's names, and in the file's order."""
    weights, rest, by_type = {}, dict(files.tensors), {row.tag: row for row in rows}
    # Blocks come first, so that they can claim the scales beside them.
    for entry in sorted(files.tensors.values(), key=lambda entry: entry.block_type is None):
        if rest.pop(entry.name, None):
            weights[entry.name] = _weight(entry, _shape(entry, files), by_type, rest)
    return {name: weights[name] for name in files.tensors if name in weights}


def _undecodable(weights: Iterable[Weight]) -> Iterator[Fault]:
    firsts = {weight.entry.block_type: weight for weight in reversed(list(weights)) if isinstance(weight, Decoded)}
    for kind, weight in firsts.items():
        if not can_decode(str(kind)):
            fault = unsupported(weight.name, f"the GGUF type {str(kind).removeprefix('GGUF-TYPE-')}").fault
            yield replace(fault, spares_headers=True)


def _require_all_parts(files: ModelFiles) -> None:
    parts, tensors = (parse(files.metadata.get(f"split.{key}", 0), int, files.label) for key in _SPLIT)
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
    name = architecture_name(files)
    if any(family.comfy_gguf == name for family in FAMILIES):
        return
    kind = language_config(files.config).get("model_type")
    reading = best_reading(contents.weights, files, kind)
    if isinstance(reading, str):
        cause = f"{reading}, so its tensors keep GGUF's names and row order."
        remedy = "For a model that other runtimes load, start from the original."
        contents.faults.append(Fault("unmapped-names", files.label, cause, remedy, fatal=False))
        files.config = {}
        return

    row = reading.naming.row
    # Repositories of GGUF files often have a stub. A multimodal model's config asks for a tower that is not here.
    if "hidden_size" not in files.config or is_wrapper(files.config) or kind not in row.kinds:
        files.config = reading.config
        for key in reading.unread:
            cause, remedy = f"The config rebuilt from it leaves out '{key}'.", "Use the model's own config.json."
            contents.faults.append(Fault("unread-setting", files.label, cause, remedy, fatal=False))
    elif not row.prefix:  # an encoder, whose heads are left out
        files.config = files.config | {"architectures": [row.model_class]}
    contents.weights = restored(contents.weights, reading.naming, reading.settings)


def read_like(
    files: ModelFiles, rows: Sequence[LayoutRow], config: Mapping[str, Any], weights: Mapping[str, Weight]
) -> Counterpart | None:
    has_other_parts = is_wrapper(config) or (not config and recognize(weights) is not None)
    config = config or implied_config(weights)
    stored, kind = stored_weights(files, rows), language_config(config).get("model_type")
    reading = best_reading(stored, files, kind)
    if isinstance(reading, str) or not (kind in reading.naming.row.kinds or is_wrapper(config)):
        return None
    row, depth, _ = reading.naming
    naming = Naming.found_in(weights, row, depth)
    spelled = {naming.name(spot): name for name in weights if (spot := naming.spot(name))}
    own = {spelled.get(name, name): weight for name, weight in restored(stored, naming, reading.settings).items()}
    found = Counterpart(own, {}, [])
    is_as_deep = language_config(config).get(_DEPTH, depth) == depth
    for name, weight in weights.items():
        spot = naming.spot(name)
        is_draft = spot is not None and spot.block >= depth + reading.settings.num_nextn_predict_layers
        is_unused = name in TOKENIZERS or re.search(row.left_out, name)
        if (spot is None and has_other_parts) or is_unused or (is_draft and is_as_deep):
            found.left_out.append(name)
        elif spot and name in own and (tensors := _as_stored(weight, own[name], spot, reading, stored)):
            del own[name]
            own |= {tensor.name: stored[tensor.name] for tensor in tensors}
            found.others.update({tensor.name: tensor.base for tensor in tensors})
        else:
            found.others[name] = weight
    return found


def _as_stored(
    other: Weight, own: Weight, spot: Spot, reading: Interpretation, stored: Mapping[str, Weight]
) -> list[Placed]:
    """Where restoring a weight decodes it, the other one is placed instead, so that the codes can still be judged."""
    link = next((link for link in reading.naming.row.block if link.ours == spot.own), None)
    if not (link and link.edits and own.decoded and own.shape == other.shape):
        return []
    tensors = list(linked(link, spot.block, other, reading.settings))
    return tensors if all(tensor.name in stored for tensor in tensors) else []
