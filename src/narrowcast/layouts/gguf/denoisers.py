"""A diffusion model as ComfyUI-GGUF takes it, and with the types that its users know by each preset's name."""

from collections.abc import Sequence
from dataclasses import replace

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.layouts.layout import Arrangement
from narrowcast.models.diffusion import gguf_roles as roles
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.weights.weight import Weight

SETTINGS_KEY = "config"  # in a file's header: what ComfyUI cannot tell from the tensors, as JSON
_LONGEST_NAME = 127
_SMALL = 1024  # values; up to this many are always float32
_WIDENED = (roles.VALUES, roles.FUSED_ATTENTION, roles.DOWN)
# For each of those roles, the format where it is not the preset's own.
_WIDER = {
    "Q2_K": ("q3_k", None, None),
    "Q3_K_M": ("q4_k", "q4_k", "q4_k"),
    "Q3_K_L": ("q5_k", "q4_k", "q5_k"),
    "Q4_0": (None, None, "q4_1"),
    "Q4_K_S": (None, None, "q5_k"),
    "Q4_K_M": ("q6_k", "q5_k", "q6_k"),
    "Q5_0": (None, None, "q5_1"),
    "Q5_K_M": ("q6_k", "q6_k", "q6_k"),
}


def preset_format(preset: str, layer: str, model: ModelMap) -> str:
    native = model.spelled(layer).native
    for role, format in zip(_WIDENED, _WIDER.get(preset) or _WIDER.get(f"{preset}_M") or (), strict=False):
        if format and role.fits(native):
            return format
    return PRESETS[preset].format


def arrange(weights: Sequence[Weight]) -> Arrangement:
    arrangement = Arrangement()
    for weight in weights:
        name = DENOISER_PREFIX.sub("", weight.name)
        if len(name.encode()) > _LONGEST_NAME:
            raise InvalidValueError(f"{weight.name}: ComfyUI-GGUF takes names of {_LONGEST_NAME} bytes. Shorten it.")
        if name != weight.name:
            arrangement.views[weight.name] = replace(weight, name=name)
        if not _may_be_narrow(weight) and (weight.was_quantized or weight.dtype in DENSE_DTYPES):
            arrangement.dense_types[weight.name] = "F32"
    return arrangement


def _may_be_narrow(weight: Weight) -> bool:
    """BF16 needs decoding, as blocks of codes do."""
    if not weight.name.endswith(".weight") or weight.size <= _SMALL or roles.COPIED_MATRIX.fits(weight.layer):
        return False
    return len(weight.shape) == 2 or (len(weight.shape) == 4 and roles.DECODED_CONVOLUTION.fits(weight.layer))
