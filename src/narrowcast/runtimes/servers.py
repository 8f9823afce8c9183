"""The rules that vLLM and SGLang share, and the runtimes of language models that have none of their own."""

from narrowcast.findings import WARNING
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks

_FP8, _GPTQ = ("hf-fp8",), ("gptq",)
_FP8_BLOCKS, _INTEGERS = ("compressed-tensors", "hf-fp8"), ("compressed-tensors", "gptq", "awq", "auto-round")


def _blocks(subject: Loadable) -> list[Layer]:
    return [layer for layer in subject.kinds if layer.format.name == "fp8-block"]


def _has_unusual_groups(layer: Layer) -> bool:
    return layer.format.element.integer and layer.format.block[1] not in (32, 64, 128, None)


SHARED_RULES: list[Rule | ModelRule] = [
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

OTHER_SERVERS = (
    Runtime("llama.cpp", serves_diffusion=False, only_layout="gguf", runs_every_family=True),
    *(Runtime(name, serves_diffusion=False) for name in ("TensorRT-LLM", "vllm-ascend", "GPTQModel", "AutoAWQ")),
)
