"""What a user asks of each layer: the one config type behind the command line, the Python calls and the loaders."""

import functools
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from narrowcast.codec.scale_rules import Encoding
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.format import BlockSize, Format
from narrowcast.formats.registry import format_names, get_format, meanings
from narrowcast.recipes.patterns import Patterns, with_runtime_names

RECIPE_VERSION = 1
ACTIVATION_MODES = ("none", "dynamic", "static")
DEFAULT = "default"  # in a per-component recipe: everything that no other key covers
DUAL_SCALE_FALLBACK_BLOCKS = 5

_WHOLE_NAME_LAYOUTS = ("compressed-tensors", "vllm-omni", "ascend")  # their runtimes match skip lists exactly
_BLOCK_NUMBER = re.compile(r"(?:^|\.)(?:(?:transformer_|double_)?blocks?|layers?|h)\.(\d{1,9})\.")


@dataclass(frozen=True)
class LayerConfig:
    """How to quantize a layer. What is None is left to the format and the layout."""

    format_name: str  # a short name such as "fp8" stays short: a layout takes the meaning that it holds
    block_size: tuple[int, int] | None = None
    scale_type: str | None = None
    scale_rule: str | None = None
    rounding: str = "rint"
    activations: str | None = None
    zero_point: bool = False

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
        name = parse_choice("format", format, format_names())
        chosen = get_format(name).with_options(block_size, scale_type)
        rule, mode = Encoding.check(chosen, scale_rule, rounding)
        if activations is not None:
            activations = parse_choice("activations", activations, [*ACTIVATION_MODES, *format_names()])
        if zero_point and not chosen.element.integer:
            raise InvalidValueError(f"{name} has no zero points. Leave out zero_point.")
        rows, cols = chosen.block
        return LayerConfig(
            name,
            None if block_size is None or chosen.fixed or rows is None or cols is None else (rows, cols),
            None if scale_type is None or chosen.fixed else chosen.scale_type.name,
            None if scale_rule is None else rule,
            mode,
            activations,
            zero_point,
        )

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
    match: str
    layer: LayerConfig | None


class Decision(NamedTuple):
    layer: LayerConfig | None
    why_dense: str = "left dense by the recipe"
    patterns: tuple[str, ...] = ()  # all those that matched


@dataclass(frozen=True)
class QuantConfig:
    """Made by `narrowcast.build_quant_config`. It either has `components` or describes one model."""

    default: LayerConfig | None = None
    rules: tuple[LayerRule, ...] = ()
    ignored: tuple[str, ...] = ()
    fallback_blocks: int | None = None
    serialized: bool = False  # it describes weights that are already quantized
    layout: str | None = None
    components: tuple[tuple[str, "QuantConfig | None"], ...] = ()
    method: str = field(default="", compare=False)  # the name that it was asked for by
    names_no_format: bool = field(default=False, compare=False)  # only a producer was named

    @property
    def ignored_layers(self) -> list[str]:
        return list(self.ignored)

    @property
    def num_bf16_fallback_layers(self) -> int:
        """How many leading blocks stay dense. In a serialized checkpoint only its skip list counts."""
        if self.serialized or self.fallback_blocks is not None:
            return 0 if self.serialized else self.fallback_blocks or 0
        return DUAL_SCALE_FALLBACK_BLOCKS if self.default and self.default.format_name == "mxfp4-dualscale" else 0

    @property
    def layer_configs(self) -> list[LayerConfig]:
        own = [self.default, *(rule.layer for rule in self.rules)]
        nested = [layer for _, config in self.components if config for layer in config.layer_configs]
        return list(dict.fromkeys(layer for layer in (*own, *nested) if layer))

    @property
    def patterns(self) -> list[str]:
        nested = [pattern for _, config in self.components if config for pattern in config.patterns]
        return [*self.ignored, *(rule.match for rule in self.rules), *nested]

    def for_layer(self, name: str) -> LayerConfig | None:
        """How a layer is quantized, or None. Embeddings, heads and the like stay dense whatever this says."""
        return self.decide(name.removesuffix(".weight")).layer

    def decide(self, layer: str, *other_names: str) -> Decision:
        if self.components:
            prefix, config = self._component_of(layer)
            inner = layer[len(prefix) + 1 :] if prefix else layer
            return config.decide(inner or layer, layer, *other_names) if config else Decision(None)
        ignored_patterns, rule_patterns = self.compiled
        names = with_runtime_names(layer, *other_names) if self.ignored or self.rules else []
        ignored = [self.ignored[index] for index in ignored_patterns.matching(names)]
        if self.serialized and self.layout in _WHOLE_NAME_LAYOUTS:
            # Flux lists its final `proj_out`, and has a quantized one in each single block.
            ignored = [pattern for pattern in ignored if not _is_namesake(pattern, layer)]
        # A fused module's name would let `*up_proj` reach gate_proj, so rules see only the layer's own.
        rules = [self.rules[index] for index in rule_patterns.matching((layer, *other_names))]
        matched = (*ignored, *(rule.match for rule in rules))
        if ignored:
            return Decision(None, "in ignored_layers", matched)
        if self.num_bf16_fallback_layers and _block_number(layer) < self.num_bf16_fallback_layers:
            return Decision(None, "leading block (num_bf16_fallback_layers)", matched)
        return Decision(rules[0].layer if rules else self.default, patterns=matched)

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
        return (
            QuantConfig(components=(*deeper, (DEFAULT, usual)), layout=usual.layout if usual else None)
            if deeper
            else usual
        )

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
        head = {"version": RECIPE_VERSION} | (self.default.to_dict() if self.default else {"method": "none"})
        return head | {key: value for key, value in options.items() if value is not None}


def _is_namesake(pattern: str, layer: str) -> bool:
    """Whether a layer inside a block merely ends in a top-level layer's name."""
    *parents, last = layer.split(".")
    return pattern == last and any(map(str.isdigit, parents))


def _block_number(layer: str) -> float:
    match = _BLOCK_NUMBER.search(layer)
    return int(match[1]) if match else float("inf")


def _rule_dict(layer: LayerConfig | None, default: LayerConfig | None) -> dict[str, Any]:
    if layer is None:
        return {"method": "none"}
    # A rule inherits these two, so it has to say where it differs.
    inherited = [key for key in ("rounding", "scale_rule") if default and getattr(default, key) != getattr(layer, key)]
    return layer.to_dict() | {key: getattr(layer, key) for key in inherited}
