"""The names, row order, dense types and metadata that llama.cpp and ComfyUI-GGUF expect."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.containers.gguf import stored_metadata, value_shape
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.config import WrittenModel
from narrowcast.layouts.gguf import metadata as sizes
from narrowcast.layouts.gguf.tokenizer import has_tokenizer, tokenizer_metadata
from narrowcast.layouts.layout import Arrangement
from narrowcast.models import gguf_names, roles
from narrowcast.models.families import FAMILIES, Family, GgufArchitecture
from narrowcast.models.projections import MLP
from narrowcast.weights.views import Renamed, Reordered
from narrowcast.weights.weight import ArrayWeight, Weight

_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "BF16": 32, "MXFP4": 38, "NVFP4": 39}
# Keys that say how one file holds its tensors, or how those were rounded.
_OF_ONE_FILE = ("split.", "general.alignment", "comfy.gguf.orig_shape.", "quantize.", "general.quantized_by")
_LONGEST_NAME = 127  # ComfyUI-GGUF's limit


def arrange(weights: Sequence[Weight], source: ModelFiles, family: Family) -> Arrangement:
    return _arrange_diffusion(weights) if family.comfy_gguf else _arrange_language(weights, source)


def _arrange_diffusion(weights: Sequence[Weight]) -> Arrangement:
    arrangement = Arrangement()
    for weight in weights:
        if len(weight.name.encode()) > _LONGEST_NAME:
            raise InvalidValueError(f"{weight.name}: ComfyUI-GGUF takes names of {_LONGEST_NAME} bytes. Shorten it.")
        # ComfyUI-GGUF decodes the weights of linear and 2-D convolution layers only, and BF16 needs decoding.
        is_layer = weight.name.endswith(".weight") and 2 <= len(weight.shape) <= 4 and weight.size > 1024
        if not is_layer and (weight.was_quantized or weight.dtype in DENSE_DTYPES):
            arrangement.dense_types[weight.name] = "F32"
    return arrangement


def _architecture(source: ModelFiles) -> GgufArchitecture:
    kind = source.config.get("model_type") or source.config.get("_class_name")
    for family in FAMILIES:
        if family.llama_cpp and kind in family.kinds:  # not one inside a multimodal model
            return family.llama_cpp
    if kind is None and sizes.ARCHITECTURE_KEY in source.metadata:
        kind = f"{source.metadata[sizes.ARCHITECTURE_KEY]} (with tensors that have no known names)"
    what = "a model with no config.json" if kind is None else f"the architecture '{kind}'"
    supported = ", ".join(family.name for family in FAMILIES if family.llama_cpp or family.comfy_gguf)
    raise InvalidValueError(
        f"{source.label}: narrowcast cannot write GGUF for {what}, only for {supported}. "
        "Choose another layout, or use llama.cpp's converter."
    )


def _arrange_language(weights: Sequence[Weight], source: ModelFiles) -> Arrangement:
    architecture, arrangement = _architecture(source), Arrangement()
    settings, rope = sizes.from_config(source.config, architecture, source.label)
    for weight in weights:
        if weight.name.endswith(roles.ROTARY_TABLE):  # follows from the metadata
            arrangement.dropped.add(weight.name)
            continue
        name = gguf_names.gguf_name(weight.name)
        if name is None or len(weight.shape) not in (1, 2):
            raise InvalidValueError(
                f"{weight.name}: llama.cpp's {architecture.name} model has no such tensor. Choose another layout."
            )
        if settings.require_heads(weight.name, name, weight.shape) and architecture.pairs_rows:
            arrangement.views[weight.name] = Reordered.of(name, weight, settings.head, to_gguf=True)
        else:
            arrangement.views[weight.name] = Renamed.of(name, weight)
        if len(weight.shape) == 1:
            arrangement.dense_types[weight.name] = "F32"
    if (factors := sizes.rope_factors(settings, rope, source.label)) is not None:
        arrangement.added.append(ArrayWeight.of(sizes.ROPE_FACTORS, factors))
    names = {view.name for view in arrangement.views.values()}
    arrangement.warnings += _warnings(source, architecture, settings, names)
    return arrangement


def _warnings(
    source: ModelFiles, architecture: GgufArchitecture, settings: sizes.Hyperparameters, names: set[str]
) -> Iterator[str]:
    config = source.config
    if not has_tokenizer(source):
        yield (
            "The source has no tokenizer, so llama.cpp can be given token ids but no text. "
            "Give a folder with the model's tokenizer.json or tokenizer.model."
        )
    window = (
        config.get("sliding_window", 4096) if architecture.always_slides or config.get("use_sliding_window") else None
    )
    if isinstance(window, int) and window < (settings.max_position_embeddings or 0):
        yield f"llama.cpp ignores this model's sliding window, so results differ beyond {window} tokens."
    needed = [gguf_names.TOKENS, gguf_names.FINAL_NORM]
    if config.get("tie_word_embeddings") is False:
        needed.append(gguf_names.OUTPUT)
    blocks = range(min(settings.num_hidden_layers, len(names) + 1))
    needed += [f"blk.{number}.{layer}.weight" for number in blocks for layer in gguf_names.BLOCK.values()]
    if missing := [name for name in needed if name not in names]:
        yield f"The source has no {gguf_names.original_name(missing[0], False)}, so llama.cpp cannot run it rightly."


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
    file_type = next((_FILE_TYPES[kind] for kind, _ in kinds.most_common() if kind in _FILE_TYPES), 0)
    general = {"general.type": "model", "general.file_type": file_type, "general.quantization_version": 2}
    source = written.source

    if written.model.family.comfy_gguf:
        if "NVFP4" in kinds:
            raise InvalidValueError(
                f"{source.label}: ComfyUI-GGUF would ignore NVFP4's tensor scales and compute noise. "
                "Choose q4_0, or --layout comfyui."
            )
        return {sizes.ARCHITECTURE_KEY: written.model.family.comfy_gguf} | general

    architecture = _architecture(source)
    _require_scales_applied(written, architecture)
    settings, rope = sizes.from_config(source.config, architecture, source.label)
    for tensor in written.tensors:
        if tensor.name == gguf_names.TOKENS:
            settings.vocab_size = value_shape(tensor)[0]
    if f"{roles.TOKEN_TABLE}.weight" in source.tensors or source.metadata.get(sizes.BARE_KEY) is True:
        general[sizes.BARE_KEY] = True
    described = sizes.to_metadata(settings, rope, architecture.name) | tokenizer_metadata(source, settings.vocab_size)
    return {sizes.ARCHITECTURE_KEY: architecture.name} | general | described


def _require_scales_applied(written: WrittenModel, architecture: GgufArchitecture) -> None:
    """llama.cpp loads these files without a word, and computes something else."""
    names = {tensor.name for tensor in written.tensors}
    for layer, (scheme, _) in written.quantized.items():
        is_scaled_mlp = scheme.format.outer and gguf_names.FEED_FORWARD in layer
        if is_scaled_mlp and (f"{layer}.bias" in names or not architecture.scales_mlp):
            fault = "applies to the bias too" if architecture.scales_mlp else f"ignores in {architecture.name} models"
            raise InvalidValueError(
                f"{gguf_names.original_name(layer + '.weight', False)}: In NVFP4 this MLP layer has a tensor scale "
                f"that llama.cpp {fault}. Use 'narrowcast quantize' with --format q4_0 or mxfp4, or with "
                f"--skip '*.{MLP}.*'."
            )
