"""What vLLM and SGLang fail on alike."""

from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule

_FP8 = ("hf-fp8",)


def block_layers(subject: Loadable) -> list[Layer]:
    return [layer for layer in subject.kinds if layer.format.name == "fp8-block"]


def has_unusual_groups(layer: Layer) -> bool:
    return layer.format.element.integer and layer.format.block[1] not in (32, 64, 128, None)


FP8_CONFIG_RULES = (
    ModelRule(_FP8, "needs activation_scheme", lambda subject: "activation_scheme" not in subject.config),
    ModelRule(
        _FP8,
        "expects one scale per tensor, since weight_block_size is absent",
        lambda subject: block_layers(subject) and not subject.config.get("weight_block_size"),
    ),
    ModelRule(
        _FP8,
        "takes blocks only with dynamic activations",
        lambda subject: block_layers(subject) and subject.config.get("activation_scheme") == "static",
    ),
)
