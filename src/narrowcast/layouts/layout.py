"""What a layout is: a table of rows, and the config that tells a runtime about them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec

from narrowcast.containers import safetensors, shards
from narrowcast.containers.entry import Container, Entry, TensorSpec
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError, canonical
from narrowcast.formats.format import Scheme
from narrowcast.layouts.row import LayoutRow
from narrowcast.layouts.skip_syntax import SkipList
from narrowcast.matching.matchers import Matcher, expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.families import Family
from narrowcast.weights.weight import Weight

Config = TypeVar("Config")
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]  # a size in a config

_CHOICES = ("quant_method", "activation_scheme", "scale_fmt", "strategy", "type", "format", "scale_dtype")


@dataclass(frozen=True)
class StoredConfig:
    """What a checkpoint's config says about its layers."""

    schemes: Callable[[str], Sequence[Scheme]]  # what a quantized layer of this name may be, likeliest first
    ignored: Sequence[str] = ()  # the skip list, as written
    power_of_two_scales: bool = False  # claimed of scales that are stored as floats
    guessed: bool = False  # there was no config, and the schemes are the layout's usual ones
    rules: Sequence[tuple[str, Scheme]] = ()  # exact names, and patterns after "re:"
    usual: Scheme | None = None  # for layers that no rule names; None where those are dense
    within: Sequence[str] = ()  # if given, only layers that start with one of these are quantized
    tags: Sequence[str] = ()  # if given, only these rows of the table apply
    consumed: Sequence[str] = ()  # tensors that were read as config
    way_to_choose: str = "Put the model's config.json beside it, or pass --from-layout to take the usual blocks."
    assumed: str | None = None  # what was taken for granted for want of a config, though it decides the values
    unscaled_fp8: bool = False  # an FP8 tensor with no scale is meant as it is

    @staticmethod
    def of(
        subject: str,
        usual: Sequence[Scheme],
        rules: Sequence[tuple[str, Scheme]] = (),
        ignored: Sequence[str] = (),
        **options: Any,
    ) -> "StoredConfig":
        exact = dict(reversed(rules))
        patterns = rule_patterns(rules, subject)
        # Rules name modules, which a wrapper may have renamed; then the tensors must decide.
        fallback = usual or list(dict.fromkeys(scheme for _, scheme in rules))

        def schemes(layer: str) -> Sequence[Scheme]:
            if layer in exact:
                return [exact[layer]]
            positions = patterns.matching(layer)
            return [rules[positions[0]][1]] if positions else fallback

        return StoredConfig(schemes, ignored, rules=rules, usual=next(iter(usual), None), **options)


@dataclass
class Contents:
    weights: dict[str, Weight] = field(default_factory=dict)
    kv_scales: dict[str, Entry] = field(default_factory=dict)  # by canonical name
    extras: list[Entry] = field(default_factory=list)  # activation settings that no layout of ours can write
    faults: list[Fault] = field(default_factory=list)


@dataclass
class Arrangement:
    """How a layout departs from a model's own tensors. Keys are the names of logical weights."""

    views: dict[str, Weight] = field(default_factory=dict)  # what is stored instead: renamed, reordered or reshaped
    dense_types: dict[str, str] = field(default_factory=dict)  # the type it must have if it is stored dense
    dropped: set[str] = field(default_factory=set)
    added: list[Weight] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WrittenModel:
    """What a plan writes. The output's config is derived from it, so the two cannot disagree."""

    source: ModelFiles
    family: Family
    tensors: Sequence[TensorSpec]
    quantized: Mapping[str, tuple[Scheme, LayoutRow]]  # by layer
    dense: Sequence[str]  # layers that a loader could take for quantized ones
    dense_patterns: Sequence[str] = ()  # regular expressions for the same, under the names loaders may give them
    kv_cache: bool = False
    towers: Sequence[str] = ()  # dense sub-models, whose inner names differ between runtimes
    reordered: bool = False  # some weight has a group index

    @property
    def groups(self) -> dict[tuple[Scheme, LayoutRow], list[str]]:
        groups: dict[tuple[Scheme, LayoutRow], list[str]] = {}
        for layer, kind in self.quantized.items():
            groups.setdefault(kind, []).append(layer)
        return groups


@dataclass(frozen=True)
class OutputConfig:
    quantization_config: dict[str, Any] | None = None  # goes into config.json
    documents: Mapping[str, Any] = field(default_factory=dict)  # JSON files of the layout's own
    metadata: Mapping[str, Any] = field(default_factory=dict)  # for the header of each weight file


class InputConvention(NamedTuple):
    """How a layout's runtimes round a layer's inputs, which its config does not record."""

    mx_rule: str = "max"
    mxfp4_rule: str | None = None
    mxfp4_rounding: str = "rint"
    int8_reach: float = 127.0  # the code that a token's largest magnitude is scaled to


class Layout(ABC):
    name: ClassVar[str]
    rows: ClassVar[tuple[LayoutRow, ...]]
    methods: ClassVar[tuple[str, ...]] = ()  # its values of quant_method
    skip_list: ClassVar[SkipList | None]  # None where it has none
    rank: ClassVar[int] = 50  # in the order of detection, in which those with the surest marks come first
    is_recipe: ClassVar[bool] = True  # a config that it claims can be a recipe; not so where its methods name formats
    default_format: ClassVar[str | None] = None  # if it has one, its name is a recipe's method
    rebuilds_config: ClassVar[bool] = False  # its files hold some of the model's settings, and no tables made from them
    input_convention: ClassVar[InputConvention] = InputConvention()
    container: ClassVar[Container] = safetensors.CONTAINER
    naming: ClassVar[str | None] = None  # the names that its runtime gives a diffusion model: "native" or "diffusers"
    naming_by_family: ClassVar[Mapping[str, str]] = {}
    config_file: ClassVar[str] = ""  # where its config is, if config.json has none
    stem: ClassVar[str | None] = None  # of its weight files, if not the model's usual one
    stacks_of: ClassVar[str | None] = None  # it holds only this family's experts, stacked
    bias_type: ClassVar[str | None] = None  # of a quantized layer's bias
    narrows_scales_to: ClassVar[str | None] = None  # its loader casts every float scale
    mixes: ClassVar[bool] = False  # layers may differ in scheme
    mixes_within_experts: ClassVar[bool] = False  # down projections may differ from gate and up
    quantizes_any_tensor: ClassVar[bool] = False  # its loaders go by the file, not by the kind of layer
    fuses: ClassVar[bool] = True  # its runtimes merge q/k/v and gate/up
    kv_scales: ClassVar[Mapping[str, str]] = {}  # canonical suffix to stored suffix
    kv_scale_shape: ClassVar[tuple[int, ...]] = ()
    extras: ClassVar[tuple[str, ...]] = ()  # suffixes of a layer's tensors that do not affect its weight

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

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, family: Family) -> Arrangement:
        """Called before anything is written, so this is also the place to refuse a model."""
        return Arrangement()

    def shard(self, layers: Sequence[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
        """The weight files of an output folder."""
        return shards.by_size(layers, stem, limit)

    @abstractmethod
    def write_config(self, written: WrittenModel) -> OutputConfig: ...


def rule_patterns(rules: Sequence[tuple[str, Scheme]], subject: str) -> PatternSet:
    """A stored config's rules, of which only the regular expressions match anything."""
    return PatternSet([name for name, _ in rules], _if_expression, subject, "quantization config")


def _if_expression(target: str) -> list[Matcher]:
    return [expression(target.removeprefix("re:"))] if target.startswith("re:") else []


def _lowered(document: object) -> object:
    """The config with the values that name a choice in lower case."""
    if not isinstance(document, Mapping):
        return document
    return {k: v.lower() if k in _CHOICES and isinstance(v, str) else _lowered(v) for k, v in document.items()}


def parse_config(document: object, kind: type[Config], subject: str) -> Config:
    try:
        return msgspec.convert(_lowered(document), kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_config(subject, f"{error}") from None


def bad_config(subject: str, cause: str) -> FaultError:
    remedy = "Repair the config, or download the model again."
    return FaultError(Fault("bad-config", subject, f"Its quantization config is not valid: {cause}.", remedy))


def unsupported(subject: str, what: str) -> FaultError:
    remedy = "Start from the unquantized model, or dequantize this one with the tool that made it."
    return FaultError(Fault("unsupported", subject, f"It uses {what}, which narrowcast cannot read.", remedy))
