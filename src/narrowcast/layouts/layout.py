"""What a layout is: a table of rows, what its loaders expect, and how its config is read and written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from narrowcast.containers import safetensors, shards
from narrowcast.containers.entry import Container, Entry, TensorSpec
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, canonical
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel
from narrowcast.layouts.row import LayoutRow
from narrowcast.layouts.skip_syntax import SkipList
from narrowcast.models.diffusion.renaming import Translated
from narrowcast.models.families import Family
from narrowcast.models.model_map import ModelMap
from narrowcast.models.roles import Role
from narrowcast.weights.placed import Placed
from narrowcast.weights.weight import Weight


@dataclass
class Contents:
    weights: dict[str, Weight] = field(default_factory=dict)
    hints: list[Entry] = field(default_factory=list)  # what only the producer's runtime uses, and no output needs
    kv_scales: dict[str, Entry] = field(default_factory=dict)  # by canonical name
    extras: list[Entry] = field(default_factory=list)  # activation settings that no layout of ours can write
    faults: list[Fault] = field(default_factory=list)

    def is_unused(self, extra: Entry) -> bool:
        """Whether it is the input scale of a layer whose config has no use for one."""
        layer = re.sub(r"[._](input_scale|activation_scale|qscale_act)$", "", extra.name)
        weight = self.weights.get(f"{layer}.weight") or self.weights.get(layer)
        return bool(weight and weight.scheme and not weight.scheme.activations.startswith("static"))


@dataclass
class Arrangement:
    """How a layout departs from a model's own tensors. Keys are the names of logical weights."""

    views: dict[str, Weight] = field(default_factory=dict)  # what is stored instead: renamed, reordered or reshaped
    dense_types: dict[str, str] = field(default_factory=dict)  # the type it must have if it is stored dense
    added: list[Weight] = field(default_factory=list)  # dense tensors that its runtime needs beside them
    warnings: list[str] = field(default_factory=list)
    translated: list[Translated] | None = None  # all that is stored, where weights are also joined, cut or left out


@dataclass
class Placement:
    """A model as a runtime with tensors of its own takes it: renamed, stacked, split, edited or added to."""

    weights: list[Placed]
    metadata: dict[str, Any]  # the model's sizes and settings, in that runtime's words
    side_files: dict[str, dict[str, Any]] = field(default_factory=dict)  # the metadata of each
    warnings: list[str] = field(default_factory=list)


class Counterpart(NamedTuple):
    """A checkpoint's weights and another's, under the same names and in the same arrangement."""

    weights: dict[str, Weight]
    others: dict[str, Weight]
    left_out: list[str]  # the other's weights that such a file never holds


class InputConvention(NamedTuple):
    """How a layout's runtimes round a layer's inputs, which its config does not record."""

    mx_rule: str = "max"
    mxfp4_rule: str | None = None
    mxfp4_rounding: str = "rint"
    int8_reach: float = 127.0  # the code that a token's largest magnitude is scaled to
    fp8_scale: float | None = None  # of "dynamic" FP8 inputs, where it does not follow them at all


class Layout:
    name: ClassVar[str]
    rows: ClassVar[tuple[LayoutRow, ...]]
    methods: ClassVar[tuple[str, ...]] = ()  # its values of quant_method
    skip_list: ClassVar[SkipList | None]  # None where it has none
    entries_are_renamed: ClassVar[bool] = True  # transformers renames those of its config as it does the tensors
    rank: ClassVar[int] = 50  # in the order of detection, in which those with the surest marks come first
    is_recipe: ClassVar[bool] = True  # a config that it claims can be a recipe; not so where its methods name formats
    default_format: ClassVar[str | None] = None  # if it has one, its name is a recipe's method
    rebuilds_config: ClassVar[bool] = False  # its files hold some of the model's settings, and no tables made from them
    input_convention: ClassVar[InputConvention] = InputConvention()
    container: ClassVar[Container] = safetensors.CONTAINER
    naming: ClassVar[str | None] = None  # the names that its runtime gives a diffusion model: "native" or "diffusers"
    naming_by_family: ClassVar[Mapping[str, str]] = {}
    config_file: ClassVar[str] = ""  # where its config is, if config.json has none
    config_keys: ClassVar[tuple[str, ...]] = ()  # its own in config.json, beside quantization_config
    stem: ClassVar[str | None] = None  # of its weight files, if not the model's usual one
    stacks_of: ClassVar[str | None] = None  # it holds only this family's experts, stacked
    bias_type: ClassVar[str | None] = None  # of a quantized layer's bias
    narrows_scales_to: ClassVar[str | None] = None  # its loader casts every float scale
    keeps_scale_types: ClassVar[bool] = False  # its loader casts no scale to the model's type
    mixes: ClassVar[bool] = False  # layers may differ in scheme
    mixes_within_experts: ClassVar[bool] = False  # down projections may differ from gate and up
    quantizes_any_tensor: ClassVar[bool] = False  # its loaders go by the file, not by the kind of layer
    fuses: ClassVar[bool] = True  # its runtimes merge q/k/v and gate/up
    orders_by_rank: ClassVar[bool] = False  # vLLM takes a family's `qkv_ranks` to say how fused rows are ordered
    holds_bundles: ClassVar[bool] = False  # a file may have a text encoder and a VAE beside its denoiser
    # Beside linear layers: the roles that a rule may quantize, and in which formats; in any, where none is listed.
    tables: ClassVar[Mapping[Role, tuple[str, ...]]] = {}
    quantizes_tables: ClassVar[bool] = False  # with no rule, and even where they are tied
    fallbacks: ClassVar[Mapping[str, str]] = {}  # by format: the one for a layer whose width does not fit it
    stand_ins: ClassVar[Mapping[str, str]] = {}  # by format: what its users mean by that name, where it has another
    kv_scales: ClassVar[Mapping[str, str]] = {}  # canonical suffix to stored suffix
    may_cast_cache: ClassVar[bool] = False  # its producer declares a KV cache without scales where it means a cast
    kv_scale_shape: ClassVar[tuple[int, ...]] = ()
    has_kv_scales_by_head: ClassVar[bool] = False  # as [heads, 1, 1]
    extras: ClassVar[tuple[str, ...]] = ()  # suffixes of a layer's tensors that do not affect its weight

    @property
    def is_only_read(self) -> bool:
        """Then it is not offered as a target, and no runtime's loader has been tried on it."""
        return not any(row.writes for row in self.rows)

    def naming_for(self, family: Family) -> str | None:
        return self.naming_by_family.get(family.name, self.naming)

    def preset_format(self, preset: str, layer: str, model: ModelMap) -> str:
        """The format or the dense type that a preset gives a layer, where the layout places nothing."""
        raise NotImplementedError

    def claims(self, config: Mapping[str, Any]) -> bool:
        """Whether a quantization config is of this layout's kind."""
        return canonical(str(config.get("quant_method"))) in self.methods

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        """Whether a recipe whose method is a format has keys that only this layout's configs have."""
        return False

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        """The checkpoint's config for this layout; empty if it has none."""
        config = files.quantization_config
        if config and not self.claims(config):
            return {}
        # A file of the layout's own is the older form, and may say more.
        return {**((self.config_file and files.document(self.config_file)) or {}), **config}

    def detects(self, files: ModelFiles) -> bool:
        return bool(self.config_of(files))

    def is_declared(self, files: ModelFiles) -> bool:
        """Whether the checkpoint says that it has this layout, and is not merely found to fit it."""
        return bool(self.config_of(files))

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        """What a config says. An empty one gives the layout's usual schemes."""
        raise NotImplementedError

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        return self.read_config(self.config_of(files), files.label)

    def read(self, files: ModelFiles) -> Contents | None:
        """For a layout whose weights cannot be found from its table alone. It may fill in `files.config`."""
        return None

    def in_pieces(self, files: ModelFiles, stored_config: StoredConfig) -> Iterable[Weight]:
        """The few weights that its table cannot describe. Their tensors are not offered to the table."""
        return ()

    def read_like(
        self, files: ModelFiles, config: Mapping[str, Any], weights: Mapping[str, Weight]
    ) -> Counterpart | None:
        """For a layout whose files could be of several kinds of model: as one with this config and these weights."""
        return None

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        """After the table was searched: take from `rest` what else belongs to layers. What stays there is dense."""

    def why_dense(self, weight: Weight) -> str | None:
        """For a linear layer that its loaders take only dense."""
        return None

    def place(self, weights: Mapping[str, Weight], source: ModelFiles, model: ModelMap) -> Placement | None:
        """For a runtime whose tensors are not the model's own. Formats are then chosen for its tensors."""
        return None

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, model: ModelMap) -> Arrangement:
        """Called before anything is written, so this is also the place to refuse a model."""
        return Arrangement()

    def shard(self, layers: Sequence[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
        """The weight files of an output folder."""
        return shards.by_size(layers, stem, limit)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        """For a layout with a row that is written."""
        raise NotImplementedError
