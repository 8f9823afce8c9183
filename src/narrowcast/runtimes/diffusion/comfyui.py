"""What ComfyUI and its ComfyUI-GGUF node need of a file, and what their users expect of one."""

import functools
from collections.abc import Iterator

from narrowcast.findings import WARNING
from narrowcast.layouts.gguf.denoisers import SETTINGS_KEY
from narrowcast.models.diffusion.renaming import DIFFUSERS
from narrowcast.models.roles import MODULATION
from narrowcast.runtimes.diffusion import encoders
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import Demand, ModelRule, Runtime

_COMFYUI, _GGUF = ("comfyui",), ("gguf",)
_CUSTOM = "modulation, which is up to a third of a model"
_WIDTH_IS_READ = "ComfyUI takes the model's sizes from this layer, whose codes would be half as wide"
_LOST_SETTINGS = (
    "as it was tested ignores the settings in a file's header, without which ComfyUI may build another model. "
    "Use a version that reads them, or --layout comfyui"
)
# By family: settings of diffusers' config that ComfyUI takes for granted, since it reads no config.
_ASSUMED: dict[str, dict[str, tuple[object, ...]]] = {
    **{name: {"attention_head_dim": (128,)} for name in ("Wan", "Flux", "Flux 2", "Chroma", "HunyuanVideo")},
    "Qwen-Image": {"attention_head_dim": (128,), "num_attention_heads": (24,)},
    "HiDream": {"num_attention_heads": (20,), "num_layers": (16,), "num_single_layers": (32,)},
    "Z-Image": {"dim": (3840,)},
    "SD3": {"attention_head_dim": (64,)},
    "LTX-Video": {"num_attention_heads": (32,)},
    "SDXL": {"block_out_channels": ([320, 640, 1280], [384, 768, 1536, 1536])},
    "SD 1 and 2": {"block_out_channels": ([320, 640, 1280, 1280],)},
}


def _rules_of_size(layouts: tuple[str, ...]) -> Iterator[ModelRule]:
    for family, settings in _ASSUMED.items():
        for key, values in settings.items():
            text = f"builds {family} only with {key} {' or '.join(map(str, values))}, and the config gives another"
            yield ModelRule(layouts, text, functools.partial(_is_another_size, family, key, values))


def _is_another_size(family: str, key: str, values: tuple[object, ...], subject: Loadable) -> bool:
    return subject.model.family.name == family and subject.model.config.get(key, values[0]) not in values


def _has_diffusers_names(subject: Loadable) -> bool:
    return subject.model.is_diffusion and subject.as_stored.naming == DIFFUSERS


COMFYUI = Runtime(
    "ComfyUI",
    [
        ModelRule(_COMFYUI, "drops the scales of a model that has diffusers' tensor names", _has_diffusers_names),
        *encoders.COMFYUI_RULES,
        *_rules_of_size(_COMFYUI),
    ],
    has_family_table=True,
    demands=(
        encoders.DENSE_CLIP,
        Demand(_COMFYUI, MODULATION.pattern, _CUSTOM, is_quantized=True),
        Demand(
            _COMFYUI,
            r"^\.transformer_blocks\.0\.attn2\.to_k\.$",
            _WIDTH_IS_READ,
            families=("LTX-Video", "LTX-2"),
            formats=("nvfp4",),
        ),
        Demand(
            _COMFYUI,
            r"^\.input_blocks\.[14]\.1\.transformer_blocks\.0\.attn2\.to_k\.$",
            _WIDTH_IS_READ,
            families=("SDXL", "SD 1 and 2"),
            formats=("nvfp4",),
        ),
        Demand(
            _COMFYUI, r"^\.blocks\.0\.norm1\.linear\.$", _WIDTH_IS_READ, families=("CogVideoX",), formats=("nvfp4",)
        ),
    ),
)
COMFYUI_GGUF = Runtime(
    "ComfyUI-GGUF",
    [
        *encoders.GGUF_RULES,
        ModelRule(_GGUF, "takes only a model's native tensor names", _has_diffusers_names),
        ModelRule(_GGUF, _LOST_SETTINGS, lambda subject: SETTINGS_KEY in subject.metadata, severity=WARNING),
        *_rules_of_size(_GGUF),
    ],
    only_layout="gguf",
    has_family_table=True,
    demands=(Demand(_GGUF, MODULATION.pattern, _CUSTOM, is_quantized=True),),
)
