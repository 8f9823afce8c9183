"""The runtimes that serve language models. Their rules come from reading their source."""

from narrowcast.findings import WARNING
from narrowcast.models.projections import fused_group
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks, is_expert
from narrowcast.runtimes.transformers import T5

_FP8, _MODELOPT, _GPTQ = ("hf-fp8",), ("modelopt",), ("gptq",)
_FP8_BLOCKS, _INTEGERS = ("compressed-tensors", "hf-fp8"), ("compressed-tensors", "gptq", "awq", "auto-round")


def _blocks(subject: Loadable) -> list[Layer]:
    return [layer for layer in subject.kinds if layer.format.name == "fp8-block"]


def _has_unusual_groups(layer: Layer) -> bool:
    return layer.format.element.integer and layer.format.block[1] not in (32, 64, 128, None)


def _lacks_nvfp4_keys(subject: Loadable) -> bool:
    own, keys = subject.config.get("quantization"), {"kv_cache_quant_algo", "group_size", "exclude_modules"}
    return isinstance(own, dict) and own.get("quant_algo") == "NVFP4" and not keys <= own.keys()


def _catch_all_wins(subject: Loadable) -> bool:
    usual = subject.stored_config and subject.stored_config.usual
    if not usual:
        return False
    fused = (layer.format for layer in subject.kinds if fused_group(layer.weight.layer) != layer.weight.layer)
    return any((own.element, own.block) != (usual.format.element, usual.format.block) for own in fused)


# Both vLLM's and SGLang's.
_SHARED: list[Rule | ModelRule] = [
    Rule(_FP8_BLOCKS, ("fp8-block",), "may refuse partial blocks", has_partial_blocks, WARNING),
    Rule(
        _FP8_BLOCKS,
        ("fp8-block",),
        "has kernels for 128x128 blocks only",
        lambda layer: layer.format.block != (128, 128),
    ),
    Rule(_GPTQ, (), "may refuse a short last group", has_partial_blocks, WARNING),
    Rule(_INTEGERS, (), "takes groups of 32, 64 or 128 only", _has_unusual_groups),
    ModelRule(_FP8, "needs activation_scheme", lambda subject: "activation_scheme" not in subject.config),
    ModelRule(
        _FP8,
        "expects one scale per tensor, since weight_block_size is absent",
        lambda subject: _blocks(subject) and not subject.config.get("weight_block_size"),
    ),
    ModelRule(
        _FP8,
        "takes blocks only with dynamic activations",
        lambda subject: _blocks(subject) and subject.config.get("activation_scheme") == "static",
    ),
    ModelRule(
        _FP8,
        "copies these exponent bytes into float32 by value",
        lambda subject: _blocks(subject) and any(layer.scale_dtype == "U8" for layer in subject.kinds),
    ),
]
_VLLM: list[Rule | ModelRule] = [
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
_SGLANG: list[Rule | ModelRule] = []

LANGUAGE_RUNTIMES = (
    Runtime("vLLM", _SHARED + _VLLM, serves_diffusion=False, unserved=T5),
    Runtime("SGLang", _SHARED + _SGLANG, serves_diffusion=False, unserved=T5),
    Runtime("llama.cpp", serves_diffusion=False, only_layout="gguf"),
    *(Runtime(name, serves_diffusion=False) for name in ("TensorRT-LLM", "vllm-ascend", "GPTQModel", "AutoAWQ")),
)
