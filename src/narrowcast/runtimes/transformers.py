"""The valid checkpoints that transformers fails on."""

from collections.abc import Iterable

from narrowcast.errors import InvalidValueError
from narrowcast.findings import WARNING
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.model_map import ModelMap
from narrowcast.runtimes.loadable import Layer
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks, is_expert

DEQUANTIZE_ON_LOAD = "quantization_config=CompressedTensorsConfig(dequantize=True)"
T5 = ("t5", "mt5", "umt5", "longt5", "switch_transformers")

_COMPRESSED, _FP8 = ("compressed-tensors",), ("hf-fp8",)
_BAD_FOR_EXPERTS = ("int8-channel", "int8-tensor", "mxfp8", "fp8-block")
# While these load, transformers touches each layer's `.weight`, which packed codes do not have.
_READ_WEIGHT = {*T5, "mamba", "mamba2", "falcon_mamba", "falcon", "gpt_bigcode", "nanochat"}


def _lacks_plain_weights(model: ModelMap, rows: Iterable[LayoutRow]) -> bool:
    return not _READ_WEIGHT.isdisjoint(model.kinds) and any(row.fields[0].suffix == ".weight_packed" for row in rows)


def require_some_loader(label: str, model: ModelMap, rows: Iterable[LayoutRow]) -> None:
    """For a layout that the user did not choose. No other runtime serves T5."""
    if _lacks_plain_weights(model, rows) and any(kind in T5 for kind in model.kinds):
        raise InvalidValueError(
            f"{label}: transformers fails to load T5 with packed codes. Choose an 8-bit format, "
            f"or pass --layout compressed-tensors and load the result with {DEQUANTIZE_ON_LOAD}."
        )


def _is_asymmetric_expert(layer: Layer) -> bool:
    return is_expert(layer) and layer.format.zero_point


def _rounds_partial_inputs(layer: Layer) -> bool:
    return layer.scheme.activations != "none" and layer.is_partial(1)


_RULES: list[Rule | ModelRule] = [
    Rule(_COMPRESSED, ("nvfp4",), "drops the experts' tensor scale without an error, and computes noise", is_expert),
    Rule(_COMPRESSED, _BAD_FOR_EXPERTS, "fails on, or misreads, experts in this format", is_expert),
    Rule(_COMPRESSED, ("int4",), "fails on experts with zero points", _is_asymmetric_expert),
    Rule(_COMPRESSED, ("fp8-block",), "fails in the forward pass", _rounds_partial_inputs),
    Rule(_FP8, ("fp8-tensor",), "ignores these scales without an error, and computes noise"),
    Rule(_FP8, ("fp8-block",), "fails on partial blocks, or misreads them silently", has_partial_blocks),
    Rule(("gguf",), ("nvfp4",), "ignores the tensor scales in GGUF, and computes noise"),
    ModelRule(
        (),
        f"loads this model with packed codes only when given {DEQUANTIZE_ON_LOAD}",
        lambda subject: _lacks_plain_weights(subject.model, (layer.row for layer in subject.kinds)),
        "runtime-caveat",
        WARNING,
    ),
]
TRANSFORMERS = Runtime("transformers", _RULES, serves_diffusion=False, wants_stacks=True)
