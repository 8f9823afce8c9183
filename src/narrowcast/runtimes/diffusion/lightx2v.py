"""What LightX2V fails on. It has no list of dense layers: each family's class says which ones have scales."""

from narrowcast.layouts.builtin.lightx2v import stored_name
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import Demand, ExpectsCodes, ModelRule, Runtime, is_linear

_LIGHTX2V = ("lightx2v",)
_BUILT_QUANTIZED = "builds it quantized, and does not notice that it has no scale"
# By family: what it builds quantized beside the attention and feed-forward layers of the blocks.
_ALSO_QUANTIZED = {
    "Qwen-Image": r"\.transformer_blocks\.\d+\.(img|txt)_mod\.",
    "HunyuanVideo 1.5": r"\.double_blocks\.\d+\.(img|txt)_mod\.",
    "Z-Image": r"\.(layers|noise_refiner)\.\d+\.adaLN_modulation\.|\.all_final_layer\.2-1\.",
    "Flux 2": r"_stream_modulation",
    "LTX-2": r"\.transformer_blocks\.\d+\.\w+\.to_gate_logits\.",
}


def _has_other_prefix(subject: Loadable) -> bool:
    return any(layer.weight.name != stored_name(layer.weight.name, subject.model) for layer in subject.kinds)


LIGHTX2V = Runtime(
    "LightX2V",
    [
        ExpectsCodes(_LIGHTX2V, _BUILT_QUANTIZED, is_linear),
        ModelRule(
            _LIGHTX2V,
            "looks for these tensors under another prefix; 'narrowcast convert --layout lightx2v' renames them",
            _has_other_prefix,
        ),
        ModelRule(
            _LIGHTX2V,
            "as it was tested cannot build Flux 2 in any quantized scheme: the constructor of its embedders fails",
            lambda subject: subject.model.family.name == "Flux 2",
            "runtime-caveat",
        ),
    ],
    has_family_table=True,
    demands=tuple(
        Demand(_LIGHTX2V, pattern, _BUILT_QUANTIZED, is_quantized=True, families=(family,), is_required=True)
        for family, pattern in _ALSO_QUANTIZED.items()
    ),
)
