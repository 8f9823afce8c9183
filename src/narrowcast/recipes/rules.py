"""A recipe's `rules`: patterns, each with the method for the layers that it picks."""

from collections.abc import Mapping
from typing import Any

from narrowcast.errors import InvalidValueError
from narrowcast.recipes.config import LayerRule, QuantConfig
from narrowcast.recipes.layer_specs import LAYER_KEYS, TYPE_KEYS, layer_config
from narrowcast.recipes.methods import method_of
from narrowcast.recipes.schema import METHOD_KEYS, Keys, RuleSpec, keys_of


def read_rules(given: list[dict[Any, Any]] | dict[Any, Any], config: QuantConfig, place: str) -> list[LayerRule]:
    """From a list of mappings, or from a mapping of patterns to methods."""
    rules = []
    for number, item in enumerate(given):
        if isinstance(given, dict):
            own = given[item]
            item = {"match": item, **(own if isinstance(own, Mapping) else {"method": own or "none"})}
        rules += _rules(Keys(item, f"{place}[{number}]"), config)
    return rules


def _rules(keys: Keys, config: QuantConfig) -> list[LayerRule]:
    keys.require_known((*keys_of(RuleSpec), *LAYER_KEYS))
    spec, method = keys.parse(RuleSpec), None
    if keys.has_any((*METHOD_KEYS, "format")):
        method = method_of(spec.method or "none", keys, in_rule=True)
    adjusts_default = config.default and keys.has_any(LAYER_KEYS)
    if not spec.match or not (method or adjusts_default or keys.has_any(TYPE_KEYS)):
        raise InvalidValueError(f"{keys.place}: A rule needs 'match' and 'method'. Add what is missing.")
    layer = None if method == "none" else layer_config(method, keys, config.default, config.serialized)
    return [LayerRule(pattern, layer) for pattern in spec.match]
