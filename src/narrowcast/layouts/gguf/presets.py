"""llama.cpp's presets: which type each tensor gets. The facts are those of its `src/llama-quant.cpp`."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from narrowcast.layouts.layout import Placement
from narrowcast.models import gguf_roles as roles
from narrowcast.models.roles import Role
from narrowcast.weights.placed import Placed

# The type for a tensor whose rows are not whole blocks of 256.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}
LAST_FALLBACK = "F16"  # nor of 32


class Position(NamedTuple):
    """Where a tensor lies, and in what kind of model."""

    number: int  # among those of its role
    total: int  # of those
    queries_per_key: int
    has_importance: bool

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third between them."""
        eighth = self.total // 8
        return self.number < eighth or self.number >= 7 * self.total // 8 or (self.number - eighth) % 3 == 2


class Wider(NamedTuple):
    """Some tensors that get another type than their preset's."""

    role: Role
    format: str
    where: Callable[[Position], bool] = lambda _: True


class Preset(NamedTuple):
    file_type: int  # general.file_type
    format: str  # of most tensors: a format's name, or a dense type
    wider: tuple[Wider, ...] = ()  # the first that applies decides
    head: str = "q6_k"
    widens_eight_experts: bool = False  # attention's output is q5_k in a model with eight experts

    @property
    def is_dense(self) -> bool:
        return self.format.isupper()


def _first_eighth(at: Position) -> bool:
    return at.number < at.total // 8


def _shares_keys(at: Position) -> bool:
    return at.queries_per_key >= 4


def _first_eighth_with(importance: bool) -> Callable[[Position], bool]:
    return lambda at: _first_eighth(at) and at.has_importance == importance


_V, _OUT, _DOWN = roles.VALUES, roles.ATTENTION_OUTPUT, roles.DOWN
_MEDIUM = tuple(Wider(role, "q6_k", lambda at: at.is_favoured) for role in (_V, _DOWN))
_IQ4 = (Wider(_V, "q5_k", _shares_keys), Wider(_DOWN, "q5_k", _first_eighth_with(importance=False)))
_Q2 = (Wider(_V, "q4_k", _shares_keys), *(Wider(role, "q3_k") for role in (_V, _DOWN, _OUT)))
_Q3_MEDIUM = (
    Wider(_V, "q5_k", lambda at: at.number < 2),
    Wider(_DOWN, "q5_k", lambda at: at.number < at.total // 16),
    *(Wider(role, "q4_k") for role in (_V, _DOWN, _OUT)),
)
_Q4_SMALL = (Wider(_V, "q5_k", lambda at: at.number < 4), Wider(_DOWN, "q5_k", _first_eighth))

PRESETS = {
    "Q2_K": Preset(10, "q2_k", _Q2, widens_eight_experts=True),
    "Q2_K_S": Preset(21, "q2_k", (Wider(_V, "q4_k", _shares_keys), Wider(_DOWN, "q4_k", _first_eighth))),
    "Q3_K_S": Preset(11, "q3_k", widens_eight_experts=True),
    "Q3_K_M": Preset(12, "q3_k", _Q3_MEDIUM, widens_eight_experts=True),
    "Q3_K_L": Preset(13, "q3_k", tuple(Wider(role, "q5_k") for role in (_V, _DOWN, _OUT))),
    "IQ4_XS": Preset(30, "iq4_xs", _IQ4, widens_eight_experts=True),
    "IQ4_NL": Preset(25, "iq4_nl", _IQ4, widens_eight_experts=True),
    "Q4_0": Preset(2, "q4_0", (Wider(_DOWN, "q4_1", _first_eighth_with(importance=True)),)),
    "Q4_1": Preset(3, "q4_1"),
    "Q4_K_S": Preset(14, "q4_k", _Q4_SMALL, widens_eight_experts=True),
    "Q4_K_M": Preset(15, "q4_k", _MEDIUM, widens_eight_experts=True),
    "Q5_0": Preset(8, "q5_0", (Wider(_DOWN, "q5_1", _first_eighth_with(importance=True)),)),
    "Q5_1": Preset(9, "q5_1"),
    "Q5_K_S": Preset(16, "q5_k"),
    "Q5_K_M": Preset(17, "q5_k", _MEDIUM),
    "Q6_K": Preset(18, "q6_k"),
    "Q8_0": Preset(7, "q8_0", head="q8_0"),
    "MXFP4_MOE": Preset(38, "q8_0", (Wider(roles.EXPERTS, "mxfp4"),), head="q8_0"),
    "F16": Preset(1, "F16"),
    "BF16": Preset(32, "BF16"),
    "F32": Preset(0, "F32"),
}
PRESETS |= {name: PRESETS[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}

# Falcon's own choices, in place of the preset's for these two roles.
_FALCON = {
    12: (_Q3_MEDIUM[1], Wider(_DOWN, "q4_k", lambda at: at.is_favoured)),
    13: (Wider(_DOWN, "q4_k"), Wider(_OUT, "q4_k")),
    14: (),
    15: (Wider(_DOWN, "q6_k", _Q3_MEDIUM[1].where), Wider(_DOWN, "q5_k", lambda at: at.is_favoured)),
}
# The depth at which llama.cpp takes an architecture for a 70B model, whose values are cheap to widen.
_DEPTH_OF_70B = {"llama": 80, "qwen2": 80, "olmo": 80, "deci": 80, "jais2": 68}


def why_never_quantized(weight: Placed, placement: Placement) -> str | None:
    if weight.side_file:
        return "in the projector file"
    if len(weight.shape) < 2 or math.prod(weight.shape[:-1]) == 1:
        return "norm, bias or other vector"
    own = roles.NEVER_QUANTIZED_IN.get(_architecture(placement.metadata), "(?!)")
    is_listed = roles.NEVER_QUANTIZED.fits(weight.layer) or re.search(own, f".{weight.layer}.")
    if is_listed or weight.dense_type or not weight.name.endswith(".weight"):
        return roles.NEVER_QUANTIZED.description
    return None


def is_tied(placement: Placement) -> bool:
    return not any(roles.HEAD.fits(weight.layer) for weight in placement.weights)


def formats_of(preset: Preset, placement: Placement, has_importance: bool) -> dict[Placed, str]:
    """For every tensor, whatever its width, and whether or not it may be quantized."""
    if preset.is_dense:
        return dict.fromkeys(placement.weights, preset.format)
    model, tied = _Sizes.of(placement.metadata), is_tied(placement)
    in_order = sorted(placement.weights, key=lambda weight: (roles.block_of(weight.layer), weight.name))
    in_order = [weight for weight in in_order if weight.name.endswith(".weight") and not weight.side_file]
    positions = {}
    for role in (_V, _DOWN):
        own = [weight for weight in in_order if role.fits(weight.layer)]
        for number, weight in enumerate(own):
            if role is _V:
                positions[weight] = number, len(own)
            else:
                positions[weight] = roles.block_of(weight.layer) if model.experts > 1 else number, model.depth

    formats = {}
    for weight in in_order:
        at = Position(*positions.get(weight, (0, 0)), model.queries_per_key, has_importance)
        if roles.HEAD.fits(weight.layer) or (tied and roles.EMBEDDING.fits(weight.layer)):
            formats[weight] = "q8_0" if model.architecture == "falcon" else preset.head
        else:
            formats[weight] = _format(preset, weight.layer, at, model)
    return formats


class _Sizes(NamedTuple):
    architecture: str
    depth: int
    experts: int
    queries_per_key: int

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> "_Sizes":
        name = _architecture(metadata)

        def first(key: str, default: int = 0) -> int:
            """A size may be given for each block, and llama.cpp asks the first."""
            values = np.ravel(metadata.get(f"{name}.{key}", default))
            return int(values[0]) if values.size and values.dtype.kind in "iu" else default

        heads = first("attention.head_count")
        key_heads = first("attention.head_count_kv", heads)
        return _Sizes(name, first("block_count"), first("expert_count"), heads // key_heads if key_heads else 0)

    @property
    def is_70b(self) -> bool:
        is_llama_65b = self.architecture == "llama" and (self.queries_per_key == 1 or self.experts == 8)
        return _DEPTH_OF_70B.get(self.architecture) == self.depth and not is_llama_65b


def _architecture(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get("general.architecture"))


def _format(preset: Preset, layer: str, at: Position, model: _Sizes) -> str:
    wider = preset.wider
    if model.architecture == "falcon":
        replaced = (_OUT, _DOWN) if preset.file_type in _FALCON else (_OUT,)
        wider = (*(own for own in wider if own.role not in replaced), *_FALCON.get(preset.file_type, ()))
    elif model.experts == 8 and _OUT.fits(layer):
        return "q5_k" if preset.widens_eight_experts else preset.format
    if model.experts == 8 and (_V.fits(layer) or roles.KEYS.fits(layer)):
        return "q8_0"
    format = next((own.format for own in wider if own.role.fits(layer) and own.where(at)), preset.format)
    return "q5_k" if model.is_70b and _V.fits(layer) and format in ("q3_k", "q4_k") else format


def file_type(preset: str | None, bytes_by_type: Mapping[str, int]) -> int:
    """The preset's; else that of the type which takes most room."""
    if preset:
        return PRESETS[preset].file_type
    known = {name: own.file_type for name, own in PRESETS.items()} | {"MXFP4": 38, "NVFP4": 39}
    return known.get(max(bytes_by_type, key=bytes_by_type.__getitem__, default=""), 0)
