"""What a runtime's class for one maker's models takes beyond what the layout promises, from that class's source."""

from typing import NamedTuple

from narrowcast.layouts.row import SERVERS
from narrowcast.layouts.skip_syntax import Syntax, contained_or_glob, ending
from narrowcast.models.facts import TRANSFORMERS, VLLM
from narrowcast.models.sglang_names import KIMI_ENTRIES, Renames
from narrowcast.runtimes.loadable import Layer, Loadable

_DEEPSEEK_V4 = ("deepseek_v4", "deepseek_v41")
_MINIMAX_M3 = ("minimax_m3_vl",)


class OwnLoader(NamedTuple):
    runtime: str
    kinds: tuple[str, ...]
    layout: str
    forms: tuple[tuple[str, str], ...] = ()  # formats, each with the suffix of its scales
    syntax: Syntax | None = None  # of the skip list
    entries: Renames = ()  # what it does to the skip list first
    dense: str = "(?!)"  # layers that it builds dense without asking


_LOADERS = (
    OwnLoader(VLLM, _DEEPSEEK_V4, "hf-fp8", (("fp8-block", ".scale"), ("mxfp4", ".scale"), ("nvfp4", ".weight_scale"))),
    OwnLoader(TRANSFORMERS, _DEEPSEEK_V4, "hf-fp8", (("fp8-block", ".scale"), ("mxfp4", ".scale"))),
    OwnLoader(VLLM, _MINIMAX_M3, "hf-fp8", (("mxfp8", ".weight_scale_inv"),), contained_or_glob),
    OwnLoader(VLLM, _MINIMAX_M3, "modelopt", (("mxfp8", ".weight_scale_inv"),)),
    OwnLoader(VLLM, ("mistral3",), "hf-fp8", (("fp8-tensor", ".weight_scale_inv"),)),
    OwnLoader(VLLM, ("bailing_hybrid", "glm5_next"), "hf-fp8", syntax=ending),
    OwnLoader(VLLM, ("kimi_k25",), "compressed-tensors", dense=r"^(vision_tower|mm_projector)\."),
    *(OwnLoader(name, ("kimi_k25",), "modelopt", entries=KIMI_ENTRIES) for name in SERVERS),
)


def own_loader(subject: Loadable, runtime: str) -> OwnLoader:
    """An empty one for most models."""
    kind, layout = next(iter(subject.model.kinds), ""), subject.layout.name if subject.layout else ""
    found = (own for own in _LOADERS if own.runtime == runtime and own.layout == layout and kind in own.kinds)
    return next(found, OwnLoader(runtime, (), layout))


def takes_form(subject: Loadable, runtime: str, layer: Layer) -> bool:
    suffix = next((field.suffix for field in layer.row.fields if field.part == "scales"), "")
    return (layer.format.name, suffix) in own_loader(subject, runtime).forms
