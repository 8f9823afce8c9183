"""The names, row order, dense types and metadata that llama.cpp and ComfyUI-GGUF expect."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.containers.gguf import stored_metadata, value_shape
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import TENSOR
from narrowcast.layouts.config import WrittenModel
from narrowcast.layouts.gguf import metadata as sizes
from narrowcast.layouts.gguf import presets
from narrowcast.layouts.gguf.tokenizer import has_tokenizer, tokenizer_metadata
from narrowcast.layouts.layout import Arrangement, Placement
from narrowcast.models import gguf_names, roles
from narrowcast.models.families import FAMILIES, GgufArchitecture
from narrowcast.models.projections import MLP
from narrowcast.weights.placed import Placed
from narrowcast.weights.views import Reordered
from narrowcast.weights.weight import ArrayWeight, Weight

# Keys that say how one file holds its tensors, or how those were rounded.
_OF_ONE_FILE = ("split.", "general.alignment", "comfy.gguf.orig_shape.", "quantize.", "general.quantized_by")
_LONGEST_NAME = 127  # ComfyUI-GGUF's limit


def arrange_diffusion(weights: Sequence[Weight]) -> Arrangement:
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


def place(weights: Mapping[str, Weight], source: ModelFiles) -> Placement:
    architecture, placed = _architecture(source), []
    settings, rope = sizes.from_config(source.config, architecture, source.label)
    for weight in weights.values():
        if weight.name.endswith(roles.ROTARY_TABLE):  # follows from the metadata
            continue
        name = gguf_names.gguf_name(weight.name)
        if name is None or len(weight.shape) not in (1, 2):
            raise InvalidValueError(
                f"{weight.name}: llama.cpp's {architecture.name} model has no such tensor. Choose another layout."
            )
        view = weight
        if settings.require_heads(weight.name, name, weight.shape) and architecture.pairs_rows:
            view = Reordered.of(name, weight, settings.head, to_gguf=True)
        placed.append(Placed.of(name, view, [weight], dense_type="F32" if len(weight.shape) == 1 else None))
        if name == gguf_names.TOKENS:
            settings.vocab_size = weight.shape[0]
    if (factors := sizes.rope_factors(settings, rope, source.label)) is not None:
        placed.append(Placed.of(sizes.ROPE_FACTORS, ArrayWeight.of(sizes.ROPE_FACTORS, factors), [], dense_type="F32"))
    described = {sizes.ARCHITECTURE_KEY: architecture.name} | sizes.to_metadata(settings, rope, architecture.name)
    if f"{roles.TOKEN_TABLE}.weight" in source.tensors or source.metadata.get(sizes.BARE_KEY) is True:
        described[sizes.BARE_KEY] = True
    warnings = _warnings(source, architecture, settings, {weight.name for weight in placed})
    return Placement(placed, described, warnings=list(warnings))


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
    file_type = presets.file_type(written.preset, kinds)
    general = {"general.type": "model", "general.file_type": file_type, "general.quantization_version": 2}
    source = written.source

    if written.model.family.comfy_gguf:
        if "NVFP4" in kinds:
            raise InvalidValueError(
                f"{source.label}: ComfyUI-GGUF would ignore NVFP4's tensor scales and compute noise. "
                "Choose q4_0, or --layout comfyui."
            )
        return {sizes.ARCHITECTURE_KEY: written.model.family.comfy_gguf} | general

    assert written.placement is not None
    _require_scales_applied(written, _architecture(source))
    size = next((value_shape(tensor)[0] for tensor in written.tensors if tensor.name == gguf_names.TOKENS), None)
    return written.placement.metadata | general | tokenizer_metadata(source, size)


def _require_scales_applied(written: WrittenModel, architecture: GgufArchitecture) -> None:
    """llama.cpp loads these files without a word, and computes something else."""
    names = {tensor.name for tensor in written.tensors}
    for layer, (scheme, _) in written.quantized.items():
        is_scaled_mlp = scheme.format.outer == TENSOR and gguf_names.FEED_FORWARD in layer
        if is_scaled_mlp and (f"{layer}.bias" in names or not architecture.scales_mlp):
            fault = "applies to the bias too" if architecture.scales_mlp else f"ignores in {architecture.name} models"
            raise InvalidValueError(
                f"{gguf_names.original_name(layer + '.weight', False)}: In NVFP4 this MLP layer has a tensor scale "
                f"that llama.cpp {fault}. Use 'narrowcast quantize' with --format q4_0 or mxfp4, or with "
                f"--skip '*.{MLP}.*'."
            )
