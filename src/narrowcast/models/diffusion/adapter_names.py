"""The names by which trainers' adapters know a model's tensors."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from narrowcast.errors import InvalidValueError
from narrowcast.models.diffusion.adapter_maps import ADAPTER_MAPS, GROUPED_QUERIES, TRAINED_PARTS
from narrowcast.models.diffusion.renaming import NATIVE, Spelled, name_pattern, piece_rows, spelled
from narrowcast.models.family import Family, Renaming
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import BUNDLED_DENOISER
from narrowcast.weights.weight import Weight

FIRST, SECOND, THIRD = "text_encoder", "text_encoder_2", "text_encoder_3"
ONLY, PRIORS = "the only text encoder", "Stable Cascade's text encoder"

# What trainers put before a layer's name, and the component that each means; None for the main model.
ADAPTER_PREFIXES = {
    "base_model.model.": None,
    "unet.base_model.model.": None,
    BUNDLED_DENOISER: None,
    "diffusion_model.": None,
    "transformer.": None,
    "unet.": None,
    "model.": None,
    "lora_unet_": None,
    "lora_unet__": None,  # Wan-Fun
    "lora_prior_unet_": None,
    "lora_transformer_": None,
    "lycoris_": None,
    "lora_te_": ONLY,
    "lora_prior_te_": PRIORS,
    "lora_te1_": FIRST,
    "lora_te2_": SECOND,
    "lora_te3_": THIRD,
    "text_encoder.": FIRST,
    "text_encoder_2.": SECOND,
    "text_encoder_3.": THIRD,
    "text_encoders.clip_l.transformer.": FIRST,
    "text_encoders.clip_h.transformer.": FIRST,
    "text_encoders.clip_g.transformer.": SECOND,
    "text_encoders.transformer.": THIRD,
}
# ComfyUI's prefix for a text encoder that is no CLIP.
OTHER_ENCODER = re.compile(r"^text_encoders\.(?!clip_)\w+\.transformer\.")

# XLabs and USO name the attention processor's own modules.
_PROCESSOR_KEY = re.compile(r"\.processor\.((?:qkv|proj)_lora[12]?)\.(up|down)\.weight$")
_PROCESSOR_LAYERS = {
    "qkv_lora1": "img_attn.qkv",
    "qkv_lora2": "txt_attn.qkv",
    "proj_lora1": "img_attn.proj",
    "proj_lora2": "txt_attn.proj",
    "qkv_lora": "linear1_qkv",
    "proj_lora": "linear2",
}
# Black Forest Labs' control adapters bring whole norms, and an input layer that also takes the control image.
_CONTROL_INPUT = "img_in"
_CONTROL_MARKS = {f"{_CONTROL_INPUT}.lora_A.weight", "single_blocks.0.norm.key_norm.scale"}

_BUNDLED_ENCODER = re.compile(
    r"(?:text_encoders\.[^.]+\.transformer|(?:cond_stage_model|conditioner\.embedders\.\d+)\.(?:transformer|model))\."
)
_ENCODER_WRAPPERS = ("model.", "bert.")  # kohya leaves them out
_CLIP_LAYER = re.compile(r"(?:(?:text_model\.)?encoder\.layers|transformer\.resblocks)\.(\d{1,6})\.")
_CLIP_G_DEPTH = 32
_OPEN_CLIP_BLOCK = re.compile(r"transformer\.resblocks\.(\d+)\.(.+)[._](weight|bias)")
_OPEN_CLIP_LAYERS = {
    "attn.in_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.out_proj": ("self_attn.out_proj",),
    "mlp.c_fc": ("mlp.fc1",),
    "mlp.c_proj": ("mlp.fc2",),
    "ln_1": ("layer_norm1",),
    "ln_2": ("layer_norm2",),
}
_OPEN_CLIP_ENDS = {
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "ln_final.weight": "text_model.final_layer_norm.weight",
    "ln_final.bias": "text_model.final_layer_norm.bias",
    "text_projection": "text_projection.weight",
}


def usual_keys(keys: Collection[str]) -> dict[str, str]:
    """Each key of an adapter, as most trainers would have written it."""
    is_control, usual = widened_layer(keys) is not None, {}
    for key in keys:
        if found := _PROCESSOR_KEY.search(key):
            usual[key] = f"{key[: found.start()]}.{_PROCESSOR_LAYERS[found[1]]}.lora_{found[2]}.weight"
        elif is_control and key.endswith("_norm.scale"):
            usual[key] = key.removesuffix("scale") + "set_weight"
        else:
            usual[key] = key
    return usual


def widened_layer(keys: Collection[str]) -> str | None:
    """The layer to which an adapter adds inputs without saying so."""
    return _CONTROL_INPUT if _CONTROL_MARKS.issubset(keys) else None


class Known(NamedTuple):
    """A denoiser's tensor, or the fused one that it is part of, under every name."""

    natives: list[str]
    spellings: list[Spelled]


def denoiser_names(model: ModelMap, name: str) -> Known:
    own, others = model.spelled(name), ADAPTER_MAPS.get(model.family.name, [])
    spellings = [own, *(spelled(own.native, family, NATIVE) for family in others)]
    natives = [own.native, own.native.removeprefix(TRAINED_PARTS.get(model.family.name, ""))]
    for family, both in zip([model.family, *others], spellings, strict=True):
        for row, pattern in _first_pieces(family):
            if found := pattern.fullmatch(both.diffusers[0]):
                natives.append(row.native.replace("*", found.groupdict().get("number") or "") + found["rest"])
    return Known(list(dict.fromkeys(natives)), list(dict.fromkeys(spellings)))


def rows_of_pieces(fused: Weight, weights: Mapping[str, Weight], count: int, family: Family) -> list[range]:
    """Empty where its rows are not that many layers, so that keys for them match nothing."""
    height = fused.shape[0]
    if count == 2 or (count == 3 and family.name in GROUPED_QUERIES):  # keys and values, after any square queries
        queries = fused.shape[-1] if count == 3 else 0
        each, left = divmod(height - queries, 2)
        pieces = [range(queries), range(queries, queries + each), range(queries + each, height)]
        return pieces[-count:] if each > 0 and not left else []
    try:
        return piece_rows(fused, weights, count)
    except InvalidValueError:
        return []


@functools.cache
def _first_pieces(family: Family) -> list[tuple[Renaming, re.Pattern[str]]]:
    return [(row, name_pattern(row.diffusers[0])) for row in family.names]


def attention_rows_name(native: str) -> str | None:
    """For a layer that holds q, k, v and then the feed-forward's input: what the first three are called alone."""
    return native.removesuffix(".weight") + "_qkv.weight" if native.endswith(".linear1.weight") else None


class EncoderTensor(NamedTuple):
    name: str  # in the checkpoint
    slots: tuple[str, ...]  # the values of ADAPTER_PREFIXES that mean its encoder
    pieces: tuple[str, ...]  # its rows, under transformers' names
    transposed: bool = False


def encoder_tensors(names: Collection[str], model: ModelMap, folder: str) -> Iterator[EncoderTensor]:
    """Those of an all-in-one file's text encoders, of a pipeline's, or of a model that may serve as one."""
    encoders: dict[str, list[str]] = {}
    for name in names:
        if found := _BUNDLED_ENCODER.match(name):
            encoders.setdefault(found[0], []).append(name[found.end() :])
    if not encoders and not model.is_diffusion and folder in ("", FIRST, SECOND, THIRD):
        encoders[""] = list(names)

    depths = {prefix: _clip_depth(own) for prefix, own in encoders.items()}
    for prefix, own in encoders.items():
        slots = _slots(prefix, depths, folder)
        for name in own:
            pieces = _clip_names(name) if depths[prefix] else (name,)
            yield EncoderTensor(prefix + name, slots, pieces, transposed=name == "text_projection")
            if name.startswith(_ENCODER_WRAPPERS):
                yield EncoderTensor(prefix + name, slots, (name.partition(".")[2],))


def _clip_depth(names: Collection[str]) -> int:
    """0 for another kind of encoder."""
    return max((int(found[1]) + 1 for name in names if (found := _CLIP_LAYER.match(name))), default=0)


def _slots(prefix: str, depths: dict[str, int], folder: str) -> tuple[str, ...]:
    """Trainers agree on how CLIPs are counted. Any other encoder has any number: its layers' names tell it apart."""
    if not depths[prefix]:
        return (ONLY, FIRST, SECOND, THIRD)
    if folder:
        return (ONLY, FIRST, PRIORS) if folder == FIRST else (folder,)
    if not (".clip_g." in prefix or ".embedders.1." in prefix or depths[prefix] >= _CLIP_G_DEPTH):
        return (ONLY, FIRST)
    return (SECOND, PRIORS) if sum(map(bool, depths.values())) > 1 else (ONLY, SECOND, PRIORS)


def _clip_names(name: str) -> tuple[str, ...]:
    if (found := _OPEN_CLIP_BLOCK.fullmatch(name)) and found[2] in _OPEN_CLIP_LAYERS:
        return tuple(f"text_model.encoder.layers.{found[1]}.{own}.{found[3]}" for own in _OPEN_CLIP_LAYERS[found[2]])
    if name.startswith(("encoder.", "embeddings.", "final_layer_norm.")):
        return (f"text_model.{name}",)
    return (_OPEN_CLIP_ENDS.get(name, name),)
