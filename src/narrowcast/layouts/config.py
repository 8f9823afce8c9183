"""A layout's config: what one that is stored says, and what is needed to write one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from narrowcast.containers.entry import TensorSpec
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.format import Scheme
from narrowcast.layouts.row import LayoutRow
from narrowcast.matching.matchers import Matcher, expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.model_map import ModelMap

if TYPE_CHECKING:
    from narrowcast.layouts.layout import Placement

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


@dataclass(frozen=True)
class WrittenModel:
    """What a plan writes. The output's config is derived from it, so the two cannot disagree."""

    source: ModelFiles
    model: ModelMap
    tensors: Sequence[TensorSpec]
    quantized: Mapping[str, tuple[Scheme, LayoutRow]]  # by layer
    dense: Sequence[str]  # layers that a loader could take for quantized ones
    dense_patterns: Sequence[str] = ()  # regular expressions for the same, under the names loaders may give them
    kv_cache: bool = False
    towers: Sequence[str] = ()  # dense sub-models, whose inner names differ between runtimes
    reordered: bool = False  # some weight has a group index
    placement: "Placement | None" = None
    preset: str | None = None  # that chose the formats

    @property
    def groups(self) -> dict[tuple[Scheme, LayoutRow], list[str]]:
        groups: dict[tuple[Scheme, LayoutRow], list[str]] = {}
        for layer, kind in self.quantized.items():
            groups.setdefault(kind, []).append(layer)
        return groups


@dataclass(frozen=True)
class OutputConfig:
    """What a layout writes about its tensors."""

    quantization_config: dict[str, Any] | None = None  # goes into config.json
    documents: Mapping[str, Any] = field(default_factory=dict)  # JSON files of the layout's own
    metadata: Mapping[str, Any] = field(default_factory=dict)  # for the header of each weight file
    side_files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the metadata of each, by its kind
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # more keys for config.json
    may_split: bool = False  # in GGUF: its runtime loads a model from several files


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
