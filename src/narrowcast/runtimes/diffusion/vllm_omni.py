"""What vllm-omni fails on."""

from narrowcast.layouts.builtin.vllm_omni import is_flagged
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, only_denoisers

_OMNI = ("vllm-omni",)
_OMNI_KEYS = {
    *("quant_method", "activation_scheme", "ignored_layers", "weight_block_size", "num_bf16_fallback_layers"),
    *("w4a8_fallback_steps", "w4a8_fallback_layers", "require_smooth_scale", "mxfp4_scale_alg"),
}


def _has_strange_keys(subject: Loadable) -> bool:
    return any(key not in _OMNI_KEYS and not key.endswith("serialized") for key in subject.config)


_OMNI_RULES: list[Rule | ModelRule] = [
    only_denoisers("modelopt", "auto-round"),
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
]

VLLM_OMNI = Runtime("vllm-omni", _OMNI_RULES, has_family_table=True)
