"""The tables of `families` applied to one model: what stays dense, and which layers belong together."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.matching.matchers import expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models import families
from narrowcast.weights.weight import Weight

_NUMBERED = re.compile(r"\.\d+\.")
_DECODER_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.([^.]+)")
_EXPERT_NUMBER = re.compile(r"experts\.\d+")
_STACKED_EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up_proj|gate_proj|up_proj|down_proj)")
_FUSED_WITH = {member: group for group in families.FUSED for member in group}
_TOWER = re.compile(rf"(?:^|\.)({families.TOWERS})\.")


class ModelMap:
    def __init__(self, config: Mapping[str, Any], names: Collection[str]) -> None:
        self.config, self._names = config, names
        self.family = _family(config, names)
        self._dense = [(why, re.compile(text)) for why, text in (*self.family.dense, *families.DENSE.items())]
        self._has_blocks = any(_NUMBERED.search("." + name.rpartition(".")[0]) for name in names)
        self._blocks = re.compile(rf"\.({self.family.blocks})\.\d+\.") if self.family.blocks else _NUMBERED
        self._reasons: dict[str, str | None] = {}

    @property
    def is_diffusion(self) -> bool:
        return bool(self.family.blocks) or "_class_name" in self.config

    def setting(self, key: str) -> Any:
        """A value of the language model's config, which a multimodal one nests."""
        text_config = self.config.get("text_config")
        return (text_config if isinstance(text_config, dict) and key in text_config else self.config).get(key)

    def why_dense(self, weight: Weight) -> str | None:
        """Why a weight stays dense by default; None for a linear layer's or a stack of experts."""
        if len(weight.shape) < 2 or weight.size == 0:
            return "norm, bias or other vector"
        if weight.scheme is None and weight.dtype not in DENSE_DTYPES:
            return "not float32, bfloat16 or float16"
        if self.is_draft(weight.name):
            return "draft (MTP) layer"
        if reason := self._named_reason(weight.layer):
            return reason
        if len(weight.shape) > 2 and not looks_like_experts(weight):
            return "convolution" if weight.name.endswith(".weight") else "not a linear layer"
        if len(weight.shape) == 2 and not weight.name.endswith(".weight"):
            return "not a linear layer"
        if self._has_blocks and not self._blocks.search(f".{weight.layer}"):
            return "outside the repeated blocks"
        return None

    def is_draft(self, name: str) -> bool:
        match = _DECODER_LAYER.match(name)
        return match is not None and int(match[1]) in self._draft_layers

    def _named_reason(self, layer: str) -> str | None:
        # Thousands of experts share a few answers.
        key = as_first_expert(layer)
        if key not in self._reasons:
            self._reasons[key] = next((why for why, pattern in self._dense if pattern.search(f".{key}.")), None)
        return self._reasons[key]

    @functools.cached_property
    def _draft_layers(self) -> range:
        """Layers numbered past the model's depth, unless there are more of them than it has draft layers."""
        depth, drafts = self.setting("num_hidden_layers"), self.setting("num_nextn_predict_layers")
        if not isinstance(depth, int):
            return range(0)
        last = max((int(match[1]) for name in self._names if (match := _DECODER_LAYER.match(name))), default=0)
        return range(depth, last + 1) if last < depth + max(drafts if isinstance(drafts, int) else 1, 1) else range(0)

    def dense_declaration(self, dense: list[str], quantized: Collection[str]) -> tuple[list[str], list[str]]:
        """The layers to declare dense: by exact name, and as patterns where loaders are known to rename them."""
        architectures = self.config.get("architectures")
        is_causal = isinstance(architectures, list) and all(str(name).endswith("ForCausalLM") for name in architectures)
        towers = towers_of(dense)
        # A tied head has no tensor, but the loader builds a layer for it.
        is_transformers = "model_type" in self.config and not self.is_diffusion
        tied = is_transformers and not any(name.endswith("lm_head") for name in (*dense, *quantized))
        exact = [*dense, "lm_head"] if tied else dense
        if not is_transformers or (is_causal and not towers):
            return exact, []

        patterns = [rf"(.*\.)?{tower}\..*" for tower in towers]
        patterns.append(r"(?!(.*\.)?\d+\.).*")  # all outside the blocks, including heads that the file lacks
        inside = (layer for layer in dense if _NUMBERED.search(layer) and not _TOWER.search(layer))
        patterns += [rf"(.*\.)?{re.escape(_unwrapped(layer))}$" for layer in inside]
        patterns = list(dict.fromkeys(patterns))
        declared = PatternSet(patterns, lambda text: [expression(text)], "The output", "skip list")
        too_wide = set(declared.matching(*quantized))
        return exact, [text for position, text in enumerate(patterns) if position not in too_wide]


def _family(config: Mapping[str, Any], names: Collection[str]) -> families.Family:
    kinds = [kind for kind in map(config.get, ("model_type", "_class_name")) if isinstance(kind, str)]
    for family in families.FAMILIES:
        if any(kind in family.kinds or kind in family.diffusers_classes for kind in kinds):
            return family
    if "_class_name" in config or "architectures" in config:
        return families.GENERIC
    sample = [name for name in names if not re.search(r"(blocks|layers|h)\.[1-9]", name)]  # the first block is enough
    for family in families.FAMILIES:
        if family.signature and any(map(re.compile(family.signature).search, sample)):
            return family
    return families.GENERIC


def towers_of(layers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for layer in layers if (match := _TOWER.search(layer))))


def _unwrapped(layer: str) -> str:
    segments = layer.split(".")
    while len(segments) > 1 and segments[0] in families.WRAPPERS:
        del segments[0]
    return ".".join(segments)


def looks_like_experts(weight: Weight) -> bool:
    return len(weight.shape) == 3 and re.search(r"experts?\.|moe\.", weight.name) is not None


def stacked_experts(weight: Weight) -> tuple[str, str] | None:
    """The experts module and the projection, for a stack that we know how to take apart."""
    match = _STACKED_EXPERTS.fullmatch(weight.layer) if len(weight.shape) == 3 else None
    return (match[1], match[2]) if match else None


def single_expert(layer: str) -> tuple[str, int, str] | None:
    """The experts module, the expert's number and the projection."""
    match = _EXPERT.fullmatch(layer)
    return (match[1], int(match[2]), match[3]) if match else None


def experts_module(layer: str) -> str | None:
    """The module that holds a single expert or a stack of them."""
    expert = _EXPERT.fullmatch(layer) or _STACKED_EXPERTS.fullmatch(layer)
    return expert[1] if expert else None


def as_first_expert(layer: str) -> str:
    return _EXPERT_NUMBER.sub("experts.0", layer)


def fused_group(layer: str) -> str:
    """A name that is the same for layers that runtimes merge, and that so must share a tensor scale."""
    parent, _, member = layer.rpartition(".")
    if member not in _FUSED_WITH or not set(parent.split(".")).isdisjoint(families.CROSS_ATTENTION):
        return layer
    return f"{parent}.{{{','.join(_FUSED_WITH[member])}}}"


def module_group(layer: str) -> str:
    """Likewise for layers that runtimes load as one module: fused ones, and all the routed experts of a block."""
    return experts_module(layer) or fused_group(layer)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so layer 2 precedes layer 10."""
    return sorted(names, key=lambda name: (".".join(map(_padded, name.split("."))), name))


@functools.lru_cache(maxsize=4096)
def _padded(segment: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), segment)
