"""The names that a recipe may give as its method."""

from collections.abc import Sequence

from narrowcast.errors import InvalidValueError, canonical, naming_errors, parse_choice
from narrowcast.recipes.layer_specs import layer_methods
from narrowcast.recipes.producers import producer_methods

METHOD_KEYS = ("method", "quant_method")

_ALIASES = {
    "fp8-per-tensor": "fp8-tensor",
    "fp8-per-block": "fp8-block",
    "fp8-per-channel": "fp8-channel",
    "gpt-oss-mxfp4": "mxfp4",
}
_ONLY_IN_VLLM = (
    *("bitsandbytes", "torchao", "quark", "fbgemm-fp8", "ptpc-fp8", "w4afp8", "modelopt-int8", "experts-int8", "hqq"),
    *("moe-wna16", "humming", "deepspeedfp", "tpu-int8", "bitblas", "gptq-bitblas", "gptq-marlin-24", "marlin", "ipex"),
    *("rtn", "petit-nvfp4", "fp-quant", "cpu-awq", "online", "lut-b-moe", "mxfp4-hadamard32", "nvfp4-per-token"),
    *("nvfp4-weight-only", "int8-per-channel-weight-only", "deepseek-v4-fp8", "inkling2"),
)


def supported_methods() -> list[str]:
    """Every name that `build_quant_config` takes as a method. Letter case and -/_ never matter."""
    return list(dict.fromkeys(["none", *layer_methods(), "gguf", *producer_methods(), *_ALIASES]))


def model_method(name: str | None, place: str) -> str | None:
    """A whole model's method, in its one spelling."""
    return None if name is None else _choose(name, place, supported_methods())


def rule_method(name: str, place: str) -> str:
    """Likewise for a rule, which cannot name a layout."""
    return _choose(name, place, ["none", *layer_methods(), *_ALIASES])


def _choose(name: str, place: str, valid: Sequence[str]) -> str:
    with naming_errors(f"{place}.method"):
        if canonical(name) in _ONLY_IN_VLLM:
            raise InvalidValueError(
                f"vLLM has the method '{name}', but narrowcast does not support it. Choose from: {', '.join(valid)}."
            )
        known = parse_choice("quantization method", name, valid)
    return _ALIASES.get(known, known)
