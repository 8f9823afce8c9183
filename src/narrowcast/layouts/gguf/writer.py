"""The names, row order, dense types and metadata that llama.cpp and ComfyUI-GGUF expect."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from narrowcast.containers.gguf import ARCHITECTURE_KEY, TOKENIZER_KEY, stored_metadata, value_shape
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.formats.format import TENSOR
from narrowcast.io.listing import PROJECTOR
from narrowcast.layouts.config import WrittenModel
from narrowcast.layouts.gguf import metadata as sizes
from narrowcast.layouts.gguf import placing, presets
from narrowcast.layouts.gguf.blocks import Decoded
from narrowcast.layouts.gguf.projectors import place_projector
from narrowcast.layouts.gguf.reader import stored_weights
from narrowcast.layouts.gguf.restoring import architecture_name, best_reading
from narrowcast.layouts.gguf.tokenizer import (
    has_tokenizer,
    t5_tokenizer,
    tekken_tokenizer,
    tokenizer_metadata,
)
from narrowcast.layouts.layout import Placement
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.diffusion.encoder_files import TOKENIZERS, implied_config
from narrowcast.models.diffusion.encoders import TEKKEN, is_clip, recognize
from narrowcast.models.gguf import rope
from narrowcast.models.gguf.architecture import Architecture
from narrowcast.models.gguf.common import TOKEN_TYPES, TOKENS
from narrowcast.models.gguf.naming import Naming
from narrowcast.models.gguf.settings import Settings
from narrowcast.models.gguf.t5 import T5_ENCODER
from narrowcast.models.gguf.table import is_wrapper, language_config, row_for
from narrowcast.models.gguf.verified import WITH_BIAS, scale_kind, unscaled_in
from narrowcast.models.model_map import ModelMap
from narrowcast.weights.placed import Placed, origin
from narrowcast.weights.rearranged import Combined, Recomputed
from narrowcast.weights.views import Rows, Transposed
from narrowcast.weights.weight import ArrayWeight, DenseWeight, Weight

# Keys that say how one file holds its tensors.
_OF_ONE_FILE = ("split.", "general.alignment", "comfy.gguf.orig_shape.")
_NO_TOKENIZER = (
    "The source has no tokenizer, so llama.cpp can be given token ids but no text. "
    "Give a folder with the model's tokenizer.json or tokenizer.model."
)
_OF_READING = (DenseWeight, PackedWeight, Decoded, Combined, Recomputed, Rows, Transposed)


def place(weights: Mapping[str, Weight], source: ModelFiles, model: ModelMap, rows: Sequence[LayoutRow]) -> Placement:
    if source.is_gguf:
        return _place_again(weights, source, model, rows)
    weights = {name: weight for name, weight in weights.items() if name not in TOKENIZERS}
    known = None if source.config else recognize(weights)
    if not source.config:
        source = replace(source, config=implied_config(weights))
    row = _row(source, weights)
    settings = row.settings(language_config(source.config), source.label)
    naming = Naming.found_in(weights, row, settings.num_hidden_layers)
    found = placing.sort_weights(weights, naming, settings)
    if found.others and not (known or is_wrapper(source.config)):
        raise placing.no_such_tensor(next(iter(found.others)), naming)
    settings.num_nextn_predict_layers = found.drafts(naming.depth)
    with naming_errors(source.label):
        sizes.require_followed(row, settings)
        factors = rope.tensors(row, settings)
        described = {ARCHITECTURE_KEY: row.name} | sizes.to_metadata(row, settings, source.label)

    tensors = placing.place_language(found.language, naming, settings, model)
    for merge in row.merges:
        if merge.written_for and any(merge.written_for in name for name in source.tensors):
            tensors = placing.with_merge(tensors, merge)
    for name, values in factors.items():
        tensors[name] = Placed.of(name, ArrayWeight.of(name, values), [], dense_type="F32")
    if TOKENS in tensors:
        described[f"{row.name}.vocab_size"] = tensors[TOKENS].shape[0]
    if TOKEN_TYPES in tensors:  # llama.cpp sizes that table by this key
        described["tokenizer.ggml.token_type_count"] = tensors[TOKEN_TYPES].shape[0]
    if row.prefix and not naming.prefix:
        described[sizes.BARE_KEY] = True

    warnings: list[str] = []
    if row.name == T5_ENCODER and TOKENS in tensors:
        tokenizer, warnings = t5_tokenizer(source, tensors[TOKENS].shape[0])
        described |= tokenizer
    if known and known.encoder.tokenizer == TEKKEN and not has_tokenizer(source):
        described |= tekken_tokenizer(source, known.encoder.sizes.vocabulary)
    if known and known.encoder.settings:
        warnings.append(f"It has no config.json, so it gets the settings of {known.encoder.name}, whose sizes it has.")
    if TOKENIZER_KEY not in described and not has_tokenizer(source):
        warnings.append(_NO_TOKENIZER)
    warnings += _warnings(naming, settings, tensors, found.unused)
    placement = Placement(list(tensors.values()), described, warnings=warnings)
    _add_projector(placement, found.others, source)
    return placement


def _add_projector(placement: Placement, weights: Mapping[str, Weight], source: ModelFiles) -> None:
    left_out = dict(weights)
    if projector := place_projector(weights, source):
        tensors, placement.side_files[PROJECTOR] = projector
        placement.weights += tensors
        for tensor in tensors:
            for weight in tensor.sources:
                left_out.pop(weight.name, None)
    if left_out:
        result = "" if projector else ", so llama.cpp can be given only text"
        placement.warnings.append(
            f"{len(left_out)} tensors that are not the language model's, such as {next(iter(left_out))}, "
            f"are left out{result}."
        )


def _row(source: ModelFiles, names: Collection[str]) -> Architecture:
    if row := row_for(source.config, source.label):
        return row
    if is_clip(names):
        raise InvalidValueError(f"{source.label}: ComfyUI-GGUF loads no CLIP from GGUF. Use the file as it is.")
    kind = source.config.get("model_type") or source.config.get("_class_name")
    what = "a model with no config.json" if kind is None else f"the architecture '{kind}'"
    if is_wrapper(source.config):
        what += f" around '{language_config(source.config).get('model_type')}'"
    raise InvalidValueError(
        f"{source.label}: narrowcast cannot write GGUF for {what}, only for the models that 'narrowcast models' "
        "lists for llama.cpp or ComfyUI-GGUF. Choose another layout, or make a BF16 file with llama.cpp's "
        "converter and give that as the source."
    )


def _warnings(
    naming: Naming, settings: Settings, tensors: Mapping[str, Placed], unused: Sequence[str]
) -> Iterator[str]:
    yield from filter(None, (caution(settings) for caution in naming.row.cautions))
    if missing := placing.first_missing(tensors, naming, settings):
        yield f"The source has no {missing}, so llama.cpp cannot run it rightly."
    if unused:
        yield f"{len(unused)} tensors that llama.cpp has no use for, such as {unused[0]}, are left out."


def _place_again(
    weights: Mapping[str, Weight], source: ModelFiles, model: ModelMap, rows: Sequence[LayoutRow]
) -> Placement:
    """A GGUF file keeps its own tensors and keys. Only a tensor whose weights have been changed is made anew."""
    stored = stored_weights(source, rows)
    reading = best_reading(stored, source, source.config.get("model_type"))
    if isinstance(reading, str):
        made = {name: Placed.of(name, weight) for name, weight in weights.items()}
    else:
        naming, settings = reading.naming, reading.settings
        language = {spot: weight for name, weight in weights.items() if (spot := naming.spot(name))}
        made = placing.place_language(language, naming, settings, model)
        for merge in naming.row.merges:
            if any(name.endswith(f".{merge.name}") for name in stored):
                made |= placing.with_merge(made, merge)

    placed = []
    for name, tensor in stored.items():
        own = made.get(name) or Placed.of(name, tensor, [])
        base = tensor if all(_is_as_read(weight, source) for weight in own.sources) else own.base
        dense_type = "F32" if tensor.dtype == "F32" and placing.needs_f32(name, tensor) else None
        options = {"dense_type": dense_type, "keeps_rows": own.keeps_rows, "columns": own.columns}
        placed.append(Placed.of(name, base, own.sources, **options))
    name = architecture_name(source)
    own_keys = {key: value for key, value in source.metadata.items() if key.startswith((sizes.BARE_KEY, f"{name}."))}
    if name == T5_ENCODER and TOKENIZER_KEY in source.metadata:  # ComfyUI-GGUF may need it
        own_keys[TOKENIZER_KEY] = source.metadata[TOKENIZER_KEY]
    return Placement(placed, {ARCHITECTURE_KEY: name} | own_keys)


def _is_as_read(weight: Weight, source: ModelFiles) -> bool:
    """Whether it is still what reading the file gave, with no adapter merged into it and no new codes."""
    for own in weight.lineage():
        if not isinstance(own, _OF_READING):
            return False
    return all(source.tensors.get(entry.name) == entry for entry in weight.entries)


def metadata(written: WrittenModel) -> dict[str, Any]:
    """What we derive, and whatever else a GGUF source says."""
    derived, source = _derived_metadata(written), written.source
    for name in source.weight_files:
        inherited = stored_metadata(source.by_name[name]) if name.lower().endswith(".gguf") else {}
        for key, value in inherited.items():
            # A value that we only read and would write again keeps its exact type.
            is_unchanged = key in derived and derived[key] is source.metadata.get(key)
            if is_unchanged or not (key in derived or key.startswith(_OF_ONE_FILE)):
                derived[key] = value
    return derived


def _derived_metadata(written: WrittenModel) -> dict[str, Any]:
    kinds: Counter[str] = Counter()
    for tensor in [tensor for tensor in written.tensors if tensor.block_type] or written.tensors:
        kinds[tensor.block_type or tensor.dtype] += tensor.nbytes
    file_type = presets.file_type(written.preset, kinds)
    general = {"general.type": "model", "general.file_type": file_type, "general.quantization_version": 2}
    source = written.source

    if written.model.family.comfy_gguf:
        if "NVFP4" in kinds:
            raise InvalidValueError(
                f"{source.label}: ComfyUI-GGUF would ignore NVFP4's tensor scales and compute noise. "
                "Choose q4_0, or --layout comfyui."
            )
        return {ARCHITECTURE_KEY: written.model.family.comfy_gguf} | general

    assert written.placement is not None
    _require_scales_applied(written, written.placement)
    size = next((value_shape(tensor)[0] for tensor in written.tensors if tensor.name == TOKENS), None)
    if source.is_gguf:  # which may be a projector or an adapter
        general["general.type"] = source.metadata.get("general.type", "model")
    is_settled = not has_tokenizer(source) if source.is_gguf else TOKENIZER_KEY in written.placement.metadata
    if is_settled:
        return written.placement.metadata | general
    return written.placement.metadata | general | tokenizer_metadata(source, size)


def _require_scales_applied(written: WrittenModel, placement: Placement) -> None:
    """llama.cpp loads most of these files without a word, and computes something else."""
    architecture, names = placement.metadata[ARCHITECTURE_KEY], {tensor.name for tensor in written.tensors}
    unscaled, found = unscaled_in(architecture), {}
    for layer, (scheme, _) in written.quantized.items():
        if scheme.format.outer == TENSOR and (kind := scale_kind(layer, names)) in unscaled:
            found[layer] = kind
    if not found:
        return
    layer, kind = next(iter(found.items()))
    name = next(origin(weight).name for weight in placement.weights if weight.layer == layer)
    fault = "ignores or applies to the bias too" if kind.endswith(WITH_BIAS) else "rejects or ignores"
    skips = " ".join(dict.fromkeys(f"--skip {kind.removesuffix(WITH_BIAS)}" for kind in found.values()))
    raise InvalidValueError(
        f"{name}: In NVFP4 this layer has a tensor scale that a tested build of llama.cpp {fault} in {architecture} "
        f"models. Use 'narrowcast quantize' with --format Q4_K_M or mxfp4, or with {skips}."
    )
