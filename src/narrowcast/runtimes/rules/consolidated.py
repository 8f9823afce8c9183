"""What vLLM makes of Mistral's own form. `tests/interop/test_consolidated.py` has its loader show this."""

from narrowcast.layouts.consolidated import WEIGHT_SCALE
from narrowcast.models.facts import VLLM
from narrowcast.models.families import ROTATED_IN_PAIRS
from narrowcast.runtimes.loadable import Layer, Loadable

VERSION = "0.35.0"
# By layout: the formats and activations in which it loaded a model.
PASSED = {
    "compressed-tensors": {
        *((format, mode) for format in ("fp8-channel", "fp8-tensor") for mode in ("dynamic", "static", "none")),
        ("fp8-block", "dynamic"),
        ("int8-channel", "dynamic"),
        ("int8-channel", "static"),
    },
    "hf-fp8": {("fp8-tensor", "dynamic"), ("fp8-tensor", "static"), ("fp8-block", "dynamic")},
}
# Keys of params.json for which it builds another class than the one that was judged.
_OTHER_CLASSES = ("moe", "qk_nope_head_dim", "vision_encoder", "multimodal", "model_type")


def was_judged(subject: Loadable) -> bool:
    passed = PASSED.get(subject.layout.name, set()) if subject.layout else set()
    kinds = {(layer.format.name, layer.scheme.activations) for layer in subject.kinds}
    is_plain = not any(map(subject.model.config.get, _OTHER_CLASSES))
    return is_plain and len(kinds) == 1 and kinds <= passed and subject.has_config_file


def misorders_rows(subject: Loadable) -> bool:
    if not subject.is_consolidated or subject.model.config.get("qk_nope_head_dim"):
        return False
    turned = [layer for layer in subject.kinds if layer.weight.layer.rpartition(".")[2] in ROTATED_IN_PAIRS]
    return not all(
        _survives(layer, subject.model.config.get("head_dim")) for layer in turned if VLLM in layer.row.runtimes
    )


def _survives(layer: Layer, head_size: object) -> bool:
    """It reorders each head's rows in `weight` and `qscale_weight`, and leaves all other tensors as they are."""
    codes, scales, *_ = (field.suffix for field in layer.row.fields)
    height, width = layer.format.block
    if codes != ".weight" or layer.format.element.bits != 8:
        return False
    if scales == WEIGHT_SCALE:
        return width is None
    return height is None or (type(head_size) is int and head_size > 0 and height % head_size == 0)
