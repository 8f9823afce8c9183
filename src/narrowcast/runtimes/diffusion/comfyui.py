"""What ComfyUI and its ComfyUI-GGUF node need of a file, and what their users expect of one."""

from narrowcast.findings import WARNING
from narrowcast.layouts.gguf.denoisers import SETTINGS_KEY
from narrowcast.models.diffusion.renaming import DIFFUSERS
from narrowcast.models.roles import MODULATION
from narrowcast.runtimes.diffusion import encoders
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import Demand, ModelRule, Rule, Runtime

_COMFYUI, _GGUF = ("comfyui",), ("gguf",)
_CUSTOM = "modulation, which is up to a third of a model"
_WIDTH_IS_READ = "ComfyUI takes the model's sizes from this layer, whose codes would be half as wide"
_LOST_SETTINGS = (
    "as it was tested ignores the settings in a file's header, without which ComfyUI may build another model. "
    "Use a version that reads them, or --layout comfyui"
)


def _has_diffusers_names(subject: Loadable) -> bool:
    return subject.model.is_diffusion and subject.as_stored.naming == DIFFUSERS


COMFYUI = Runtime(
    "ComfyUI",
    [
        ModelRule(_COMFYUI, "drops the scales of a model that has diffusers' tensor names", _has_diffusers_names),
        *encoders.COMFYUI_RULES,
        Rule(
            _COMFYUI,
            ("int8-channel", "int8-tensor", "int8-convrot"),
            "rounds the inputs of INT8 layers although the file asks it not to. FP8 keeps them as they are",
            lambda layer: layer.scheme.activations == "none",
            WARNING,
        ),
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
        Rule(_GGUF, ("mxfp4",), "decodes MXFP4 slowly, on the CPU. Choose IQ4_XS or Q4_0", severity=WARNING),
    ],
    only_layout="gguf",
    has_family_table=True,
    demands=(Demand(_GGUF, MODULATION.pattern, _CUSTOM, is_quantized=True),),
)
