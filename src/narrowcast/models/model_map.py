"""The tables of `roles` and `families` applied to one model: what each of its tensors is."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.matching.matchers import expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models import roles
from narrowcast.models.families import FAMILIES, GENERIC, Family
from narrowcast.models.names import IN_BLOCK, unwrapped
from narrowcast.models.projections import any_expert, looks_like_experts
from narrowcast.models.roles import Role
from narrowcast.weights.weight import Weight

_DECODER_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_TOWER = re.compile(rf"(?:^|\.)({roles.TOWERS})\.")
# Where a multimodal model keeps the config of its language model.
_NESTS = ("text_config", "llm_config", "lm_config", "language_config", "thinker_config", "decoder", "decoder_config")


class ModelMap:
    def __init__(self, config: Mapping[str, Any], names: Collection[str]) -> None:
        self.config, self._names = config, names
        self.kinds = _kinds(config)  # its model_type or _class_name, then that of the language model inside it
        self.family = _family(config, self.kinds, names)
        self._has_blocks = any(IN_BLOCK.search("." + name.rpartition(".")[0]) for name in names)
        self._blocks = re.compile(rf"\.({self.family.blocks})\.\d+\.") if self.family.blocks else IN_BLOCK
        self._roles: dict[str, Role | None] = {}

    @property
    def is_diffusion(self) -> bool:
        return bool(self.family.blocks) or "_class_name" in self.config

    def setting(self, key: str) -> Any:
        """A value of the language model's config, which a multimodal one nests."""
        text_config = self.config.get("text_config")
        return (text_config if isinstance(text_config, dict) and key in text_config else self.config).get(key)

    def role(self, weight: Weight) -> Role:
        if len(weight.shape) < 2 or weight.size == 0:
            return roles.VECTOR
        if weight.scheme is None and weight.dtype not in DENSE_DTYPES:
            return roles.OTHER_TYPE
        if self.is_draft(weight.name):
            return roles.DRAFT
        if role := self._role_by_name(weight.layer):
            return role
        if len(weight.shape) > 2 and not looks_like_experts(weight):
            return roles.CONVOLUTION if weight.name.endswith(".weight") else roles.OTHER
        if len(weight.shape) == 2 and not weight.name.endswith(".weight"):
            return roles.OTHER
        if self._has_blocks and not self.is_in_blocks(weight.layer):
            return roles.OUTSIDE_BLOCKS
        return roles.LINEAR

    def is_in_blocks(self, name: str) -> bool:
        return self._blocks.search(f".{name}") is not None

    def is_draft(self, name: str) -> bool:
        match = _DECODER_LAYER.match(name)
        return match is not None and int(match[1]) in self._draft_layers

    def _role_by_name(self, layer: str) -> Role | None:
        key = any_expert(layer)  # thousands of experts share a few answers
        if key not in self._roles:
            self._roles[key] = next((role for role in (*self.family.roles, *roles.BY_NAME) if role.fits(key)), None)
        return self._roles[key]

    @functools.cached_property
    def _draft_layers(self) -> range:
        """Layers numbered past the model's depth, unless there are more of them than it has draft layers."""
        depth, drafts = self.setting("num_hidden_layers"), self.setting("num_nextn_predict_layers")
        if not isinstance(depth, int):
            return range(0)
        last = max((int(match[1]) for name in self._names if (match := _DECODER_LAYER.match(name))), default=0)
        return range(depth, last + 1) if last < depth + max(drafts if isinstance(drafts, int) else 1, 1) else range(0)

    def to_declare_dense(self, dense: list[str], quantized: Collection[str]) -> tuple[list[str], list[str]]:
        """The layers to declare dense: by exact name, and as patterns where loaders are known to rename them."""
        architectures = self.config.get("architectures")
        is_causal = isinstance(architectures, list) and all(str(name).endswith("ForCausalLM") for name in architectures)
        towers = towers_of(dense)
        # A tied head has no tensor, but the loader builds a layer for it.
        is_transformers = "model_type" in self.config and not self.is_diffusion
        tied = is_transformers and not any(name.endswith(roles.OUTPUT_HEAD) for name in (*dense, *quantized))
        exact = [*dense, roles.OUTPUT_HEAD] if tied else dense
        if not is_transformers or (is_causal and not towers):
            return exact, []

        patterns = [rf"(.*\.)?{tower}\..*" for tower in towers]
        patterns.append(r"(?!(.*\.)?\d+\.).*")  # all outside the blocks, including heads that the file lacks
        for layer in dense:
            if IN_BLOCK.search(layer) and not _TOWER.search(layer):
                patterns.append(rf"(.*\.)?{re.escape(unwrapped(layer))}$")
        patterns = list(dict.fromkeys(patterns))
        declared = PatternSet(patterns, lambda text: [expression(text)], "The output", "skip list")
        too_wide = set(declared.matching(*quantized))
        return exact, [text for position, text in enumerate(patterns) if position not in too_wide]


def _kinds(config: Mapping[str, Any]) -> list[str]:
    kinds = [kind for kind in map(config.get, ("model_type", "_class_name")) if isinstance(kind, str)]
    for key in _NESTS:
        if isinstance(config.get(key), Mapping) and "_class_name" not in config:
            kinds += _kinds(config[key])
    return kinds


def _family(config: Mapping[str, Any], kinds: list[str], names: Collection[str]) -> Family:
    for kind in kinds:
        for family in FAMILIES:
            if kind in family.kinds or kind in family.diffusers_classes:
                return family
    if "_class_name" in config or "architectures" in config:
        return GENERIC
    sample = [name for name in names if not re.search(r"(blocks|layers|h)\.[1-9]", name)]  # the first block is enough
    for family in FAMILIES:
        if family.signature and any(map(re.compile(family.signature).search, sample)):
            return family
    return GENERIC


def towers_of(layers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for layer in layers if (match := _TOWER.search(layer))))
