"""The valid checkpoints that vLLM fails on."""

from narrowcast.findings import WARNING
from narrowcast.models.projections import fused_group
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, is_expert
from narrowcast.runtimes.servers import SHARED_RULES
from narrowcast.runtimes.transformers import T5

_MODELOPT, _GPTQ = ("modelopt",), ("gptq",)


def _lacks_nvfp4_keys(subject: Loadable) -> bool:
    own, keys = subject.config.get("quantization"), {"kv_cache_quant_algo", "group_size", "exclude_modules"}
    return isinstance(own, dict) and own.get("quant_algo") == "NVFP4" and not keys <= own.keys()


def _catch_all_wins(subject: Loadable) -> bool:
    usual = subject.stored_config and subject.stored_config.usual
    if not usual:
        return False
    fused = (layer.format for layer in subject.kinds if fused_group(layer.weight.layer) != layer.weight.layer)
    return any((own.element, own.block) != (usual.format.element, usual.format.block) for own in fused)


_RULES: list[Rule | ModelRule] = [
    Rule(_GPTQ, (), "takes only symmetric GPTQ; convert to awq instead", lambda layer: layer.format.zero_point),
    Rule(_GPTQ, (), "refuses reordered groups (desc_act)", lambda layer: layer.is_reordered),
    Rule(_GPTQ, (), "takes GPTQ in 4 or 8 bits only", lambda layer: layer.format.element.bits < 4),
    Rule(_MODELOPT, ("fp8-channel",), "has no per-channel FP8 for experts in this layout", is_expert),
    Rule(
        _MODELOPT,
        ("fp8-block",),
        "may refuse FP8 blocks for experts in this layout",
        is_expert,
        WARNING,
    ),
    Rule(_MODELOPT, ("mxfp4",), "has no MXFP4 in this layout; use compressed-tensors"),
    ModelRule(
        _MODELOPT,
        "needs kv_cache_quant_algo, group_size and exclude_modules in hf_quant_config.json, even where null",
        _lacks_nvfp4_keys,
    ),
    ModelRule(("compressed-tensors",), "gives fused layers the catch-all group's scheme", _catch_all_wins),
]
VLLM = Runtime("vLLM", SHARED_RULES + _RULES, is_judged=True, serves_diffusion=False, unserved=T5)
