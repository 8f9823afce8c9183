"""A recipe's `rules`: patterns, each with the method for the layers that it picks."""

from collections.abc import Mapping

from narrowcast.errors import InvalidValueError
from narrowcast.recipes.config import LayerRule, QuantConfig
from narrowcast.recipes.layer_specs import LAYER_KEYS, TYPE_KEYS, layer_config
from narrowcast.recipes.methods import METHOD_KEYS, rule_method
from narrowcast.recipes.schema import Options

_NAME_KEYS = (*METHOD_KEYS, "format")


def read_rules(given: object, config: QuantConfig, place: str) -> list[LayerRule]:
    """From a list of mappings, or from a mapping of patterns to methods."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        given = [
            {"match": key, **(own if isinstance(own, Mapping) else {"method": own or "none"})}
            for key, own in given.items()
        ]
    if not isinstance(given, list | tuple) or not all(isinstance(spec, Mapping) for spec in given):
        raise InvalidValueError(f"{place}: It must be a list of mappings, each with 'match' and 'method'.")
    return [rule for number, spec in enumerate(given) for rule in _rules(Options(spec, f"{place}[{number}]"), config)]


def _rules(options: Options, config: QuantConfig) -> list[LayerRule]:
    options.require_known(("match", *_NAME_KEYS, *LAYER_KEYS))
    patterns, method = options.names("match"), None
    if options.has_any(_NAME_KEYS):
        method = rule_method(options.take(str, *_NAME_KEYS) or "none", options.place)
    adjusts_default = config.default and options.has_any(LAYER_KEYS)
    if not patterns or not (method or adjusts_default or options.has_any(TYPE_KEYS)):
        raise InvalidValueError(f"{options.place}: A rule needs 'match' and 'method'. Add what is missing.")
    layer = None if method == "none" else layer_config(method, options, config.default, config.serialized)
    return [LayerRule(pattern, layer) for pattern in patterns]
