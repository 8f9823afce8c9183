"""What a user asks of each layer: the one config type behind the command line, the Python calls and the loaders."""

import functools
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from narrowcast.codec.scale_rules import Encoding
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.format import BlockSize, Format
from narrowcast.formats.registry import USUAL_FORMATS, format_names, get_format, meanings
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.names import COUNTED_BLOCK, IN_BLOCK
from narrowcast.models.projections import with_runtime_names
from narrowcast.recipes.patterns import Patterns

RECIPE_VERSION = 1
ACTIVATION_MODES = ("none", "dynamic", "static")
_MODES = "Give none, dynamic, static or a format."
DEFAULT = "default"  # in a per-component recipe: everything that no other key covers
DUAL_SCALE_FALLBACK_BLOCKS = 5


@dataclass(frozen=True)
class LayerConfig:
    """How to quantize a layer. What is None is left to the format and the layout."""

    format_name: str  # a short name such as "fp8" stays short: a layout takes the meaning that it holds
    block_size: tuple[int, int] | None = None  # rows and columns under one scale, where the format has a choice
    scale_type: str | None = None  # what block scales are stored as, likewise
    scale_rule: str | None = None  # how they are chosen
    rounding: str = "rint"  # of values to codes: to nearest even, "round" half away from zero, or "floor"
    activations: str | None = None  # one of ACTIVATION_MODES, or the format that inputs are given
    zero_point: bool = False  # it describes asymmetric integers

    @staticmethod
    def of(
        format: str | Format,
        block_size: BlockSize | None = None,
        scale_type: str | None = None,
        scale_rule: str | None = None,
        rounding: str | None = None,
        activations: str | None = None,
        zero_point: bool = False,
    ) -> "LayerConfig":
        """Checked, and with every name in its one spelling."""
        name = parse_choice("format", format, format_names(), USUAL_FORMATS)
        chosen = get_format(name).with_options(block_size, scale_type)
        rule, mode = Encoding.check(chosen, scale_rule, rounding)
        if activations is not None:
            activations = parse_choice("activations", activations, [*ACTIVATION_MODES, *format_names()], _MODES)
        if zero_point and not chosen.element.integer:
            raise InvalidValueError(f"{name} has no zero points. Leave out zero_point.")
        # What was left open, or cannot be chosen, stays None.
        block = None if block_size is None else chosen.chosen_block
        scales = None if scale_type is None or chosen.fixed else chosen.scale_type.name
        return LayerConfig(name, block, scales, None if scale_rule is None else rule, mode, activations, zero_point)

    @property
    def formats(self) -> list[Format]:
        """The formats that the name can mean, preferred first."""
        sized = (format.with_options(self.block_size, self.scale_type) for format in meanings(self.format_name))
        return [replace(format, zero_point=self.zero_point) for format in sized]

    @functools.cached_property
    def format(self) -> Format:
        return self.formats[0]

    def to_dict(self) -> dict[str, Any]:
        options = asdict(self) | {"block_size": self.block_size and list(self.block_size)}
        return {"method": options.pop("format_name")} | {k: v for k, v in options.items() if v and v != "rint"}


class LayerRule(NamedTuple):
    match: str  # a pattern of layer names
    layer: LayerConfig | None  # None leaves them dense


class Decision(NamedTuple):
    layer: LayerConfig | None
    why_dense: str = "left dense by the recipe"
    patterns: tuple[str, ...] = ()  # all those that matched
    rule: str | None = None  # the pattern or the component's key that chose `layer`
    is_excluded: bool = False  # it is dense whatever a rule says
    by_recipe: bool = True  # or else something overruled the recipe


@dataclass(frozen=True)
class QuantConfig:
    """Made by `narrowcast.build_quant_config`. It either has `components` or describes one model."""

    default: LayerConfig | None = None  # for the layers that no rule picks; None leaves them dense
    rules: tuple[LayerRule, ...] = ()  # the first that matches decides
    ignored: tuple[str, ...] = ()  # patterns of layers that stay dense, whatever the rules say
    fallback_blocks: int | None = None  # how many leading blocks stay dense; None for the method's default
    serialized: bool = False  # it describes weights that are already quantized
    layout: str | None = None  # None for the one that the model is usually served from
    components: tuple[tuple[str, "QuantConfig | None"], ...] = ()  # by prefix of layer names; None copies one
    preset: str | None = None  # one of llama.cpp's: in GGUF it, and not `default`, gives each tensor its format
    method: str = field(default="", compare=False)  # the name that it was asked for by
    names_no_format: bool = field(default=False, compare=False)  # only a producer was named

    @property
    def ignored_layers(self) -> list[str]:
        return list(self.ignored)

    @property
    def num_bf16_fallback_layers(self) -> int:
        """How many leading blocks stay dense. In a serialized checkpoint only its skip list counts."""
        if self.serialized:
            return 0
        if self.fallback_blocks is not None:
            return self.fallback_blocks
        return DUAL_SCALE_FALLBACK_BLOCKS if self.default and self.default.format_name == "mxfp4-dualscale" else 0

    @property
    def layer_configs(self) -> list[LayerConfig]:
        layers = [self.default, *(rule.layer for rule in self.rules)]
        for config in self.nested:
            layers += config.layer_configs
        return list(dict.fromkeys(filter(None, layers)))

    @property
    def patterns(self) -> list[str]:
        patterns = [*self.ignored, *(rule.match for rule in self.rules)]
        for config in self.nested:
            patterns += config.patterns
        return patterns

    @property
    def nested(self) -> list["QuantConfig"]:
        return [config for _, config in self.components if config]

    def for_layer(self, name: str) -> LayerConfig | None:
        """How a layer is quantized, or None. Embeddings, heads and the like stay dense whatever this says."""
        return self.decide(name.removesuffix(".weight")).layer

    def decide(self, layer: str, *other_names: str) -> Decision:
        if self.components:
            prefix, config = self._component_of(layer)
            if config is None:
                return Decision(None)
            inner = layer[len(prefix) + 1 :] if prefix else layer
            decision = config.decide(inner or layer, layer, *other_names)
            return decision._replace(rule=decision.rule or prefix or None)
        # A fused module's name would let `*up_proj` reach gate_proj, so rules see only the layer's own.
        rules = [self.rules[index] for index in self.compiled[1].matching((layer, *other_names))]
        ignored = self._ignoring(layer, *other_names)
        matched = (*ignored, *(rule.match for rule in rules))
        if ignored:
            return Decision(None, "in ignored_layers", matched, is_excluded=True)
        block = COUNTED_BLOCK.search(layer) if self.num_bf16_fallback_layers else None
        if block and int(block[1]) < self.num_bf16_fallback_layers:
            return Decision(None, "leading block (num_bf16_fallback_layers)", matched, is_excluded=True)
        if rules:
            return Decision(rules[0].layer, patterns=matched, rule=rules[0].match)
        return Decision(self.default)

    def _ignoring(self, layer: str, *other_names: str) -> list[str]:
        """The entries of the skip list that pick a layer."""
        if not self.ignored:
            return []
        entries = [self.ignored[index] for index in self.compiled[0].matching(with_runtime_names(layer, *other_names))]
        skip_list = LAYOUTS[self.layout].skip_list if self.serialized and self.layout in LAYOUTS else None
        if skip_list and skip_list.whole_names and IN_BLOCK.search(f".{layer}"):
            # Flux lists its final `proj_out`, and has a quantized one in each single block.
            return [entry for entry in entries if entry != layer.rpartition(".")[2]]
        return entries

    @functools.cached_property
    def compiled(self) -> tuple[Patterns, Patterns]:
        matches = [rule.match for rule in self.rules]
        return Patterns(self.ignored, "recipe", "skip list"), Patterns(matches, "recipe", "rules")

    def for_component(self, name: str) -> "QuantConfig | None":
        """The config for the layers below a prefix, such as a pipeline's `transformer`."""
        if not self.components:
            return self
        usual, start = self._component_of(name)[1], name.lower() + "."
        deeper = [(key[len(start) :], config) for key, config in self.components if key.lower().startswith(start)]
        if not deeper:
            return usual
        return QuantConfig(components=(*deeper, (DEFAULT, usual)), layout=usual.layout if usual else None)

    def _component_of(self, name: str) -> tuple[str, "QuantConfig | None"]:
        segments = name.lower().split(".")
        for depth in range(len(segments), 0, -1):
            if covering := self._components_by_prefix.get(".".join(segments[:depth])):
                return covering
        return "", self._default_component

    @functools.cached_property
    def _components_by_prefix(self) -> dict[str, tuple[str, "QuantConfig | None"]]:
        return {key.lower(): (key, config) for key, config in reversed(self.components)}

    @functools.cached_property
    def _default_component(self) -> "QuantConfig | None":
        return dict(self.components).get(DEFAULT)

    def to_dict(self) -> dict[str, Any]:
        """The recipe that builds this config again."""
        if self.components:
            return {name: config and config.to_dict() for name, config in self.components}
        options = {
            "rules": [{"match": match} | _rule_dict(layer, self.default) for match, layer in self.rules] or None,
            "ignored_layers": self.ignored_layers or None,
            "num_bf16_fallback_layers": self.fallback_blocks,
            "serialized": self.serialized or None,
            "layout": self.layout,
        }
        head: dict[str, Any] = {"version": RECIPE_VERSION} | (
            self.default.to_dict() if self.default else {"method": "none"}
        )
        if self.preset and self.preset != head["method"].upper():
            head["method"] = self.preset
        elif head["method"].upper() in PRESETS and not (self.preset or self.serialized):
            options["preset"] = False
        return head | {key: value for key, value in options.items() if value is not None}


def _rule_dict(layer: LayerConfig | None, default: LayerConfig | None) -> dict[str, Any]:
    if layer is None:
        return {"method": "none"}
    # A rule inherits these two, so it has to say where it differs.
    inherited = [key for key in ("rounding", "scale_rule") if default and getattr(default, key) != getattr(layer, key)]
    return layer.to_dict() | {key: getattr(layer, key) for key in inherited}
