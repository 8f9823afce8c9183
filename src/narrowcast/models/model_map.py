"""The loaders' facts, and the tables of `roles` and `families`, applied to one model: what each of its tensors is."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.models import roles
from narrowcast.models.diffusion.encoders import is_clip
from narrowcast.models.diffusion.renaming import DIFFUSERS, Spelled, naming_of, spelled
from narrowcast.models.facts import DENSE, LINEAR, OTHER, TRANSFORMERS, VLLM, Loader
from narrowcast.models.families import FAMILIES, GENERIC, Family
from narrowcast.models.names import DENOISER_PREFIX, IN_BLOCK
from narrowcast.models.projections import (
    any_expert,
    experts_module,
    fused_group,
    looks_like_experts,
    single_expert,
    stacked_experts,
)
from narrowcast.models.roles import Role
from narrowcast.weights.weight import Weight

_DECODER_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_LATER_BLOCK = re.compile(r"(blocks|layers|h)\.[1-9]")
# Where a multimodal model keeps the config of its language model.
_NESTS = ("text_config", "llm_config", "lm_config", "language_config", "thinker_config", "decoder", "decoder_config")
_TABLES = {roles.OUTPUT_HEAD: roles.HEAD, roles.TOKEN_TABLE: roles.EMBEDDING}
_NEVER_QUANTIZED = (
    (TRANSFORMERS, OTHER, roles.OTHER),
    (VLLM, DENSE, roles.BUILT_DENSE),
    (VLLM, OTHER, roles.BUILT_DENSE),
)


class ModelMap:
    def __init__(self, config: Mapping[str, Any], names: Collection[str]) -> None:
        self.config, self._names = config, names
        self.kinds = _kinds(config)  # its model_type or _class_name, then that of the language model inside it
        self.family = _family(config, self.kinds, names)
        self._has_blocks = any(IN_BLOCK.search("." + name.rpartition(".")[0]) for name in names)
        self._blocks = re.compile(rf"\.({self.family.blocks})\.\d+\.") if self.family.blocks else IN_BLOCK
        self.loaders = {runtime: Loader(runtime, self.kinds) for runtime in (TRANSFORMERS, VLLM)}
        self._roles: dict[str, Role | None] = {}
        self._built_as: dict[str, Role] = {}
        self._spellings: dict[str, Spelled] = {}
        self._joins = False

    @property
    def is_diffusion(self) -> bool:
        return bool(self.family.blocks) or "_class_name" in self.config

    @functools.cached_property
    def has_demands(self) -> bool:
        """Whether a runtime may need some of its layers dense, or quantized."""
        return self.is_diffusion or is_clip(self._names)

    @functools.cached_property
    def naming(self) -> str | None:
        """Which of a diffusion model's two sets of names it has; None where the family has only one."""
        return naming_of(self._denoiser_names, self.family)

    def spelled(self, name: str) -> Spelled:
        """One of its tensors or layers, under both sets of names."""
        if name not in self._spellings:
            self._spellings[name] = spelled(name, self.family, self.naming, self._names)
        return self._spellings[name]

    def aliases(self, name: str) -> list[str]:
        """The names of the same tensor or layer, of the fused one that it is part of, or of its pieces."""
        return [self.spelled(name).native, *self.spelled(name).diffusers] if self.family.blocks else []

    def with_native_fusions(self) -> "ModelMap":
        """The same model, for an output in which its layers are joined as the native names have them."""
        joined = copy.copy(self)
        joined._joins = self.naming == DIFFUSERS
        return joined

    def is_bundled(self, name: str) -> bool:
        """Whether it belongs to a text encoder or a VAE that shares the denoiser's file."""
        return bool(self.family.blocks) and name in self._names and name not in self._denoiser_names

    @functools.cached_property
    def _denoiser_names(self) -> Collection[str]:
        return _denoiser_names(self._names)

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
        if self.is_bundled(weight.name):
            is_linear = len(weight.shape) == 2 and IN_BLOCK.search(weight.name) and weight.name.endswith(".weight")
            is_linear = is_linear and not any(role.fits(weight.layer) for role in roles.BY_NAME)
            return roles.BUNDLED_ENCODER if is_linear and roles.BUNDLED_ENCODER.fits(weight.layer) else roles.BUNDLED
        role = self._role_by_name(weight.layer)
        if role and not role.is_optional:
            return role
        if len(weight.shape) > 2 and not looks_like_experts(weight):
            return roles.CONVOLUTION if weight.name.endswith(".weight") else roles.OTHER
        if len(weight.shape) == 2 and not weight.name.endswith(".weight"):
            return roles.OTHER
        if role:
            return role
        if len(weight.shape) > 2 and self.loaders[TRANSFORMERS].is_known and not stacked_experts(weight):
            return roles.ODD_STACK
        if self._has_blocks and not self.is_in_blocks(weight.layer):
            return roles.OUTSIDE_BLOCKS
        return self._role_in_loaders(weight.layer)

    def table_role(self, layer: str) -> Role | None:
        """For a language model's own head and token embedding, under their usual names."""
        role = _TABLES.get(layer.rpartition(".")[2])
        if role is None or self.is_diffusion or IN_BLOCK.search(f".{layer}"):
            return None
        return None if roles.TOWER.fits(layer) or roles.DRAFT.fits(layer) else role

    @functools.cached_property
    def ties_head(self) -> bool:
        has_head = any(name.endswith(f"{roles.OUTPUT_HEAD}.weight") for name in self._names)
        return not has_head or bool(self.config.get("tie_word_embeddings", self.setting("tie_word_embeddings")))

    def may_be_linear(self, weight: Weight) -> bool:
        """Whether a loader could build a linear layer for it. Some are stored under a name without `.weight`."""
        if len(weight.shape) < 2 or weight.name.endswith(".weight"):
            return len(weight.shape) > 1
        place = self.loaders[TRANSFORMERS].place(weight.layer)
        return place is not None and place.kind == LINEAR

    def fused_group(self, layer: str) -> str:
        """A name that is the same for layers that runtimes merge, and that so must share a tensor scale."""
        if self._joins and len(self.spelled(layer).diffusers) > 1:
            return self.spelled(layer).native
        parent, _, member = layer.rpartition(".")
        holder = parent.rpartition(".")[2]
        members = self.loaders[VLLM].partners.get(("*" if holder.isdecimal() else holder, member))
        return f"{parent}.{{{','.join(members)}}}" if members and not single_expert(layer) else fused_group(layer)

    def module_group(self, layer: str) -> str:
        """Likewise for layers that runtimes load as one module: fused ones, and all the routed experts of a block."""
        return experts_module(layer) or self.fused_group(layer)

    def is_in_blocks(self, name: str) -> bool:
        return self._blocks.search(f".{name}") is not None

    def is_draft(self, name: str) -> bool:
        match = _DECODER_LAYER.match(name)
        return match is not None and int(match[1]) in self._draft_layers

    def is_in_any_draft(self, name: str) -> bool:
        """Past the model's depth, or in a module of its own."""
        return self.is_draft(f"{name}.") or roles.DRAFT.fits(name)

    def _role_by_name(self, layer: str) -> Role | None:
        key = any_expert(layer)  # thousands of experts share a few answers
        if key not in self._roles:
            role = next((role for role in (*self.family.roles, *roles.BY_NAME) if role.fits(key)), None)
            if key == self.family.head:
                role = roles.HEAD
            if self.family.linear and re.search(self.family.linear, f".{key}."):
                role = None
            if role is roles.MODULATION and not self.is_in_blocks(key):
                role = roles.OUTSIDE_BLOCKS
            place = self.loaders[TRANSFORMERS].place(key)
            is_in_tower = place is not None and any(map(roles.TOWER.fits, place.modules))
            self._roles[key] = role or (roles.TOWER if is_in_tower else None)
        return self._roles[key]

    def _role_in_loaders(self, layer: str) -> Role:
        key = any_expert(layer)
        if key not in self._built_as:
            self._built_as[key] = roles.LINEAR
            for runtime, kind, role in _NEVER_QUANTIZED:
                if (place := self.loaders[runtime].place(key)) and place.kind == kind:
                    self._built_as[key] = role
                    break
        return self._built_as[key]

    @functools.cached_property
    def _draft_layers(self) -> range:
        """Layers numbered past the model's depth, unless there are more of them than it has draft layers."""
        depth, drafts = self.setting("num_hidden_layers"), self.setting("num_nextn_predict_layers")
        if not isinstance(depth, int):
            return range(0)
        last = max((int(match[1]) for name in self._names if (match := _DECODER_LAYER.match(name))), default=0)
        return range(depth, last + 1) if last < depth + max(drafts if isinstance(drafts, int) else 1, 1) else range(0)


def _kinds(config: Mapping[str, Any]) -> list[str]:
    kinds = [kind for kind in map(config.get, ("model_type", "_class_name")) if isinstance(kind, str)]
    for key in _NESTS:
        if isinstance(config.get(key), Mapping) and "_class_name" not in config:
            kinds += _kinds(config[key])
    return kinds


def _denoiser_names(names: Collection[str]) -> Collection[str]:
    return set(filter(DENOISER_PREFIX.match, names)) or names


def _family(config: Mapping[str, Any], kinds: list[str], names: Collection[str]) -> Family:
    for kind in kinds:
        if named := [family for family in FAMILIES if kind in family.kinds or kind in family.diffusers_classes]:
            return named[0] if len(named) == 1 else _by_signature(named, names) or named[-1]
    if "_class_name" in config or "architectures" in config:
        return GENERIC
    return _by_signature(FAMILIES, names) or GENERIC


def _by_signature(families: list[Family], names: Collection[str]) -> Family | None:
    lines = "\n".join(itertools.filterfalse(_LATER_BLOCK.search, _denoiser_names(names)))
    for family in families:
        if family.signature and re.search(family.signature, lines, re.MULTILINE):
            return family
    return None
