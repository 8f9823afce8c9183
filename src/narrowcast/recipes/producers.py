"""Other tools' quantization configs as recipes. Each layout reads its own; this turns what it declares into rules."""

import re
from collections.abc import Mapping
from typing import Any

from narrowcast.errors import canonical
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import format_names
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.recipes.config import LayerConfig, LayerRule, QuantConfig
from narrowcast.recipes.schema import key_of

# Keys that say which number format is meant.
_FORMAT_KEYS = {"bits", "weight_bits", "w_bit", "data_type", "quant_algo", "quantization", "config_groups", "layers"}
_FORMAT_KEYS |= {"model_quant_type"}


def producer_methods() -> list[str]:
    return [method for layout in LAYOUTS.values() if layout.is_recipe for method in layout.methods]


def producer_of(config: Mapping[str, Any]) -> Layout | None:
    """The one that its method names, or else one whose keys it has."""
    found = None
    for layout in LAYOUTS.values():
        if layout.is_recipe and layout.claims(config):
            found = layout
            if canonical(str(config.get("quant_method"))) in layout.methods:
                break
    return found


def from_producer(layout: Layout, config: Mapping[str, Any], place: str) -> QuantConfig:
    """Keys that only a producer's bookkeeping needs are passed over."""
    declared = layout.read_config(config, place)
    method = (*layout.methods, layout.name)[0]
    bare = _FORMAT_KEYS.isdisjoint(map(key_of, config))
    rules = [LayerRule(name, _layer(scheme, declared.power_of_two_scales, place)) for name, scheme in declared.rules]
    if declared.within:
        rules.insert(0, LayerRule(f"re:(?!(.*\\.)?({'|'.join(map(re.escape, declared.within))}))", None))
    return QuantConfig(
        declared.usual and _layer(declared.usual, declared.power_of_two_scales, place),
        tuple(rules),
        tuple(declared.ignored),
        serialized=True,
        layout=layout.name,
        method=method,
        names_no_format=bare and canonical(str(config.get("quant_method"))) in (layout.name, method),
    )


def _layer(scheme: Scheme, powers_of_two: bool, place: str) -> LayerConfig:
    format, activations = scheme
    if format.name not in format_names():
        raise unsupported(place, f"the format {format.label} as a recipe")
    if activations not in ("none", *format_names()):
        activations = "static" if activations.startswith("static") else "dynamic"
    scale_type = "ue8m0" if powers_of_two or format.scale_type.powers_of_two else None
    return LayerConfig.of(
        format.name, format.chosen_block, scale_type, activations=activations, zero_point=format.zero_point
    )
