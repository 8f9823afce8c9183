"""The names that a recipe may give as its method."""

from narrowcast.errors import InvalidValueError, canonical, naming_errors, parse_choice
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.recipes.layer_specs import layer_methods
from narrowcast.recipes.producers import producer_methods
from narrowcast.recipes.schema import Keys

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
    return list(dict.fromkeys(["none", *layer_methods(), *container_methods(), *producer_methods(), *_ALIASES]))


def container_methods() -> list[str]:
    """Layouts whose name is a method, with `format` beside it."""
    return [layout.name for layout in LAYOUTS.values() if layout.default_format]


def method_of(name: str, keys: Keys, in_rule: bool = False) -> str:
    """A method in its one spelling. A rule cannot name a layout."""
    valid = ["none", *layer_methods(), *_ALIASES] if in_rule else supported_methods()
    with naming_errors(keys.at("method")):
        if canonical(name) in _ONLY_IN_VLLM:
            raise InvalidValueError(
                f"vLLM has the method '{name}', but narrowcast does not support it. Choose from: {', '.join(valid)}."
            )
        known = parse_choice("quantization method" if keys.place else "format", name, valid)
    return _ALIASES.get(known, known)
