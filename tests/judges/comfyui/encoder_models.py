"""Each text encoder as ComfyUI builds it and as transformers does, and the loaders that ComfyUI has for it."""

import contextlib
import importlib
import json
import re
import zlib
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import transformers
from tiny_encoders import BY_NAME, SIZES

from narrowcast.models.diffusion.encoders import TEKKEN

from judges.comfyui import runtime
from judges.comfyui.denoisers import DENOISERS

sd, sd1_clip = runtime.sd, importlib.import_module("comfy.sd1_clip")
CLIP_L, CLIP_G = "sd1_clip.SDClipModel", "sdxl_clip.SDXLClipG"


@dataclass
class Bundle:
    """An all-in-one file."""

    family: str
    holder: str  # the encoder's name in it
    clips: dict = field(default_factory=dict)
    as_if: dict = field(default_factory=dict)  # what tells the family from one that has another encoder

    @property
    def denoiser(self):
        tiny = [tiny for tiny in DENOISERS if tiny.family == self.family][-1]
        return replace(tiny, prefix="model.diffusion_model.", extras={})


@dataclass
class TinyEncoder:
    name: str
    model: str  # ComfyUI's class
    types: str  # of CLIPLoader; with a plus, of DualCLIPLoader, beside CLIP-L. All cases are run in the first
    hub: str = ""  # transformers' class
    bundles: tuple = ()
    options: dict = field(default_factory=dict)  # of ComfyUI's class
    hub_in_gguf: bool = True  # or else its folder gets an architecture that ComfyUI-GGUF refuses
    heads: dict = field(default_factory=dict)  # where transformers needs them to fit the width
    spelling: dict = field(default_factory=dict)  # from the starts of ComfyUI's names to those in its published files

    @property
    def known(self):
        return BY_NAME[self.name]


_L, _LG = {"clip_l": CLIP_L}, {"clip_l": CLIP_L, "clip_g": CLIP_G}
_T5_BUNDLES = (Bundle("Flux", "t5xxl", _L), Bundle("SD3", "t5xxl", _LG))
_T5_BUNDLES += (Bundle("LTX-Video", "t5xxl"),)
_HEAD = {"model.lm_head.": "lm_head."}
_VL = _HEAD | {"visual.": "model.visual."}
_VL_MODEL, _VL_HUB = "text_encoders.qwen3vl.Qwen3VLClipModel", "Qwen3VLForConditionalGeneration"
_LLAMA, _MISTRAL = "text_encoders.hunyuan_video.LLAMAModel", "text_encoders.flux.Mistral3_24BModel"

ENCODERS = [
    TinyEncoder(
        "T5-XXL",
        "text_encoders.sd3_clip.T5XXLModel",
        "sd3 flux+ chroma pixart ltxv mochi hidream cogvideox",
        "T5EncoderModel",
        _T5_BUNDLES,
    ),
    TinyEncoder("UMT5-XXL", "text_encoders.wan.UMT5XXlModel", "wan", "UMT5EncoderModel", (Bundle("Wan", "umt5xxl"),)),
    TinyEncoder(
        "Qwen2.5-VL 7B",
        "text_encoders.qwen_image.Qwen25_7BVLIModel",
        "qwen_image hunyuan_image longcat_image kandinsky5+",
        "Qwen2_5_VLForConditionalGeneration",
        (Bundle("Qwen-Image", "qwen25_7b"),),
        heads={"num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    TinyEncoder("Qwen3-VL 4B", _VL_MODEL, "krea2 mage", _VL_HUB, options={"model_type": "qwen3vl_4b"}, spelling=_VL),
    TinyEncoder("Qwen3-VL 8B", _VL_MODEL, "ideogram4 boogu", _VL_HUB, spelling=_VL),
    TinyEncoder("Qwen3 0.6B", "text_encoders.anima.Qwen3_06BModel", "stable_diffusion", "Qwen3Model"),
    TinyEncoder("Qwen3 1.7B", "text_encoders.ovis.Ovis25_2BModel", "ovis", "Qwen3Model"),
    TinyEncoder(
        "Qwen3 4B",
        "text_encoders.z_image.Qwen3_4BModel",
        "lumina2 flux2",
        "Qwen3ForCausalLM",
        (Bundle("Z-Image", "qwen3_4b", as_if={"dim": 3840}), Bundle("Flux 2", "qwen3_4b")),
    ),
    TinyEncoder(
        "Qwen3 8B",
        "text_encoders.flux.Qwen3_8BModel",
        "flux2",
        "Qwen3ForCausalLM",
        (Bundle("Flux 2", "qwen3_8b"),),
        spelling=_HEAD,
    ),
    TinyEncoder(
        "Llama 3.1 8B", _LLAMA, "hidream", "LlamaForCausalLM", options={"model_options": {"vocab_size": 128256}}
    ),
    TinyEncoder("LLaVA Llama 3 8B", _LLAMA, "hunyuan_video+", "LlamaModel", (Bundle("HunyuanVideo", "llama", _L),)),
    TinyEncoder("Mistral Small 24B", _MISTRAL, "flux2", "Mistral3ForConditionalGeneration", hub_in_gguf=False),
    TinyEncoder("Mistral Small 24B pruned", _MISTRAL, "flux2", options={"model_options": {"num_layers": 30}}),
    TinyEncoder(
        "Gemma 2 2B",
        "text_encoders.lumina2.Gemma2_2BModel",
        "lumina2",
        "Gemma2Model",
        (Bundle("Lumina 2", "gemma2_2b"),),
    ),
    TinyEncoder("Gemma 3 12B", "text_encoders.lt.Gemma3_12BModel", "ltxv", "Gemma3ForConditionalGeneration"),
]

_T5_SIZES = dict(zip(("num_layers", "d_model", "d_ff", "vocab_size"), SIZES, strict=True)) | {"num_heads": 4}
_SIZES = dict(zip(("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"), SIZES, strict=True))
_CLIP_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_TOWER = {"hidden_size": 128, "intermediate_size": 128}
_QWEN3_TOWER = _TOWER | {"depth": 2, "deepstack_visual_indexes": [1]}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 2, "image_size": 224}


def _comfy(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"comfy.{module}"), name)


@contextlib.contextmanager
def tiny_models(tiny):
    """Within it, ComfyUI builds every encoder tiny, and reads none of the tokenizers that it ships."""
    construct, tower = sd1_clip.SDClipModel.__init__, _comfy("text_encoders.qwen_vl.Qwen2VLVisionTransformer")

    def shrinking(self, *others, model_class=_comfy("clip_model.CLIPTextModel"), **options):  # noqa: B008
        def build(config, *rest):
            sizes = _T5_SIZES if "d_ff" in config else _CLIP_SIZES if "projection_dim" in config else _SIZES
            return model_class(config | sizes | (tiny.heads if sizes is _SIZES else {}), *rest)

        # Some take their output from a block that a tiny model lacks.
        construct(self, *others, model_class=build, **options | {"layer": "last", "layer_idx": None})

    towers = dict.fromkeys(("qwen3vl_4b", "qwen3vl_8b"), _QWEN3_TOWER)
    with (
        mock.patch.object(sd1_clip.SDClipModel, "__init__", shrinking),
        mock.patch(f"{tower.__module__}.{tower.__name__}", lambda **given: tower(**given | _TOWER, num_layers=2)),
        mock.patch.dict(_comfy("text_encoders.qwen3vl.QWEN3VL_VISION"), towers),
        mock.patch.dict(_comfy("text_encoders.llama.GEMMA3_VISION_CONFIG"), _GEMMA_TOWER),
        mock.patch.object(transformers.PreTrainedTokenizerBase, "from_pretrained", lambda *_, **__: _Words()),
        # ComfyUI's reader of this file needs an older transformers, so the pieces that it would get are compared.
        mock.patch("comfy.text_encoders.flux.load_mistral_tokenizer", _tekken_pieces),
        mock.patch("comfy.text_encoders.flux.LlamaTokenizerFast", _Words),
    ):
        yield


def _tekken_pieces(held):
    document = json.loads(held.numpy().tobytes())
    special = [(token["rank"], token["token_str"]) for token in document["special_tokens"]]
    pieces = [(piece["rank"], piece["token_bytes"]) for piece in document["vocab"]]
    return {"ids": [zlib.crc32(repr((special, pieces)).encode())]}


class _Words:
    def __init__(self, ids=(1, 2)):
        self.ids = ids

    def __call__(self, *_, **__):
        return {"input_ids": list(self.ids)}

    def get_vocab(self):
        return {}


def build(path, **options):
    """With shapes and no values."""
    return _comfy(path)(device="meta", dtype=torch.float32, **options).transformer.to("meta")


def as_published(tiny, tensors):
    def spelled(name):
        start = next((start for start in tiny.spelling if name.startswith(start)), None)
        return name.replace(start, tiny.spelling[start], 1) if start else name

    return {spelled(name): values for name, values in tensors.items()}


@contextlib.contextmanager
def detected_as_if(real):
    """ComfyUI tells encoders apart by their last block and some sizes, so it is shown the file's tensors at those."""

    def grown(tensors):
        held = {name: own for name, own in real.items() if re.sub(r"\.\d+\.", ".0.", name, count=1) in tensors}
        return tensors | held | {name: own for name, own in real.items() if name in tensors}

    class Deeper(dict):
        def __contains__(self, name):
            return name in grown(dict(self))

    detect, detect_t5, fill = sd.detect_te_model, sd.t5xxl_detect, sd.CLIP.load_sd
    with (
        mock.patch.object(sd, "detect_te_model", lambda tensors: detect(grown(tensors))),
        mock.patch.object(sd, "t5xxl_detect", lambda files: detect_t5([grown(own) | own for own in files])),
        mock.patch.object(sd.CLIP, "load_sd", lambda clip, tensors, **given: fill(clip, Deeper(tensors), **given)),
    ):
        yield


def _field(reader, key, kind):
    """The node's own takes an array of one item for a number, which the newest NumPy refuses."""
    return kind(reader.fields[key].contents())


def load(paths, kind, tiny):
    clip_type = sd.CLIPType[kind.upper()]
    if paths[0].suffix != ".gguf":
        return sd.load_clip(list(map(str, paths)), clip_type=clip_type)
    loader = runtime.gguf_node("loader")
    tensors = loader.gguf_clip_loader(str(paths[0]))
    if tensor := tiny.known.tokenizer:  # it does this itself for an embedding of the real size
        _, width, _, vocabulary = tiny.known.sizes
        rebuild = loader.gguf_tekken_tokenizer_loader if tensor == TEKKEN else loader.gguf_tokenizer_loader
        with mock.patch.object(loader, "get_field", _field):
            tensors[tensor] = rebuild(str(paths[0]), (vocabulary, width))
    files = [tensors, *(_comfy("utils.load_torch_file")(str(path)) for path in paths[1:])]
    options = {"custom_operations": runtime.gguf_node("ops").GGMLOps}
    return sd.load_text_encoder_state_dicts(files, clip_type=clip_type, model_options=options)


def load_bundle(path, bundle):
    detect, as_if = runtime.detection.model_config_from_unet_config, bundle.denoiser.as_if | bundle.as_if
    with mock.patch.object(
        runtime.detection, "model_config_from_unet_config", lambda found, *rest, **given: detect(found | as_if, *rest)
    ):
        return sd.load_checkpoint_guess_config(str(path), output_vae=False, output_model=False)[1]


def in_transformers(tiny, built):
    """The same model in transformers, from the settings of ComfyUI's."""
    model_class = getattr(transformers, tiny.hub)
    if "T5" in tiny.hub:
        return model_class(model_class.config_class(**_T5_SIZES, feed_forward_proj="gated-gelu"))
    own = built.model.config
    text = _SIZES | {key: getattr(own, key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim")}
    text |= {"rms_norm_eps": own.rms_norm_eps, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if "Gemma3" not in tiny.hub:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": own.rope_theta}
    if own.rope_dims:
        text["rope_parameters"]["mrope_section"] = own.rope_dims
    towers = {
        "Qwen2_5_VL": _TOWER | {"depth": 2, "out_hidden_size": SIZES.width},
        "Qwen3VL": _QWEN3_TOWER | {"out_hidden_size": SIZES.width},
        "Mistral3": _TOWER | {"num_hidden_layers": 1},
        "Gemma3": _GEMMA_TOWER | {"num_attention_heads": 16, "patch_size": 14, "vision_use_head": False},
    }
    if tower := towers.get(tiny.hub.partition("For")[0]):
        return model_class(model_class.config_class(text_config=text, vision_config=tower))
    return model_class(model_class.config_class(**text))
