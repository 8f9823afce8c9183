"""What vllm-omni fails on."""

import re

from narrowcast.layouts.builtin.vllm_omni import is_flagged
from narrowcast.models.roles import MODULATION, SHARED_MODULATION
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import (
    Demand,
    ExpectsCodes,
    ModelRule,
    Rule,
    Runtime,
    is_linear,
    only_denoisers,
    only_diffusers_folders,
)
from narrowcast.weights.weight import Weight

_OMNI, _MODELOPT, _AUTO_ROUND = ("vllm-omni",), ("modelopt",), ("auto-round",)
_OMNI_KEYS = {
    *("quant_method", "activation_scheme", "ignored_layers", "weight_block_size", "num_bf16_fallback_layers"),
    *("w4a8_fallback_steps", "w4a8_fallback_layers", "require_smooth_scale", "mxfp4_scale_alg"),
}
_TWO_STREAMS, _ANY_LAYER = r"^\.transformer_blocks\.", r"\."
_BUILT_DENSE = "it builds this layer unquantized"
_DECODES_FP8 = "it builds this family unquantized. From --layout modelopt it takes FP8, and decodes it as it loads"
_ALSO_IN_MXFP8 = {"Flux": rf"{MODULATION.pattern}|^\.norm_out\.", "Qwen-Image": r"\.txt_mod\."}
_LOSES_SCALES = "it drops this layer's ModelOpt scales, and computes noise. Choose --layout vllm-omni"


def _has_strange_keys(subject: Loadable) -> bool:
    return any(key not in _OMNI_KEYS and not key.endswith("serialized") for key in subject.config)


def _is_mxfp8_whatever_the_config(weight: Weight, subject: Loadable) -> bool:
    if subject.layers[0].format.name != "mxfp8":
        return False
    pattern = _ALSO_IN_MXFP8.get(subject.model.family.name)
    return is_linear(weight, subject) or bool(pattern and re.search(pattern, f".{weight.layer}."))


def _built_dense(family: str, pattern: str, why: str = _BUILT_DENSE, *also: str) -> list[Demand]:
    """ModelOpt's FP8 is spared, since it is decoded for a layer that is built dense."""
    return [
        Demand((*_OMNI, *also), pattern, why, families=(family,)),
        Demand(_MODELOPT, pattern, why, families=(family,), formats=("nvfp4",)),
    ]


_OMNI_RULES: list[Rule | ModelRule | ExpectsCodes | Demand] = [
    only_denoisers("modelopt", "auto-round"),
    only_diffusers_folders(*_OMNI, *_MODELOPT, *_AUTO_ROUND),
    Rule(
        ("modelopt",),
        ("nvfp4",),
        "needs input scales with NVFP4; give --activation-stats",
        lambda layer: layer.scheme.activations == "none",
    ),
    ModelRule(
        _OMNI,
        "quantizes the codes a second time, since the config lacks its is_checkpoint_*serialized flag",
        lambda subject: not is_flagged(subject.config),
    ),
    ModelRule(
        _OMNI, "passes every key of the config to a constructor, and does not know some of these", _has_strange_keys
    ),
    ModelRule(
        _OMNI,
        "converts F8_E8M0 scales by value; it needs them as U8",
        lambda subject: any(layer.scale_dtype == "F8_E8M0" for layer in subject.kinds),
    ),
    ExpectsCodes(_AUTO_ROUND, "ignores the dense layers of AutoRound's MXFP8 config", _is_mxfp8_whatever_the_config),
    Demand(
        _MODELOPT,
        _TWO_STREAMS,
        f"{_BUILT_DENSE}. Give --skip 're:transformer_blocks'",
        families=("Flux",),
        formats=("nvfp4",),
    ),
    Demand(_MODELOPT, r"\.ffn\.", f"{_LOSES_SCALES}, or --skip ffn", families=("Wan",)),
    Demand(_MODELOPT, r"\.to_[qkv]_t\.", "it drops this layer's scales, and computes noise", families=("HiDream",)),
    *_built_dense("SD3", _ANY_LAYER, _DECODES_FP8, *_AUTO_ROUND),
    *_built_dense("HiDream", _ANY_LAYER, "it builds this family unquantized", *_AUTO_ROUND),
    # These are dense unless a rule names them, and such a rule is followed.
    *_built_dense("Flux", MODULATION.pattern),
    *_built_dense("Flux 2", SHARED_MODULATION.pattern, _BUILT_DENSE, *_AUTO_ROUND),
    *_built_dense("Qwen-Image", r"\.txt_mod\."),
    *_built_dense("Qwen-Image", r"\.img_mod\.", _BUILT_DENSE, *_AUTO_ROUND),
    *_built_dense("Z-Image", MODULATION.pattern, _BUILT_DENSE, *_AUTO_ROUND),
    *_built_dense("HunyuanVideo 1.5", MODULATION.pattern, _BUILT_DENSE, *_AUTO_ROUND),
]

VLLM_OMNI = Runtime(
    "vllm-omni",
    _OMNI_RULES,
    has_family_table=True,
    demands=(Demand(_OMNI, _TWO_STREAMS, "vllm-omni builds Flux's two-stream blocks unquantized", families=("Flux",)),),
)
