"""The keys that mlx-lm reads from a config. Where one is absent it takes a default of its own, without a word."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from narrowcast.models.mlx.architectures import Setting, architecture_of
from narrowcast.models.model_map import ModelMap

TIE = "tie_word_embeddings"
_OUTSIDE = ("vocab_size", TIE)


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def settings_for(model: ModelMap) -> dict[str, Any]:
    """What to put into config.json."""
    config, row = model.config, architecture_of(model.config)
    language = language_config(config)
    rope = _older_rope(language.get("rope_parameters"), row.has_older_nested_rope)
    wanted = _derived(row.settings, language) | rope
    added = {key: value for key, value in wanted.items() if language.get(key) is None}
    if "rope_theta" in rope and not language.get("rope_scaling"):  # transformers then prefers the newer key
        added["rope_theta"] = rope["rope_theta"]
    added |= _derived(row.corrections, language) | {TIE: model.ties_head}
    if language is config:
        return added
    # Of a multimodal model, some of its classes read these from outside.
    outside = {key: own[key] for own in (language, added) for key in _OUTSIDE if key in own}
    return outside | {"text_config": {**language, **added}}


def _derived(settings: Mapping[str, Setting], config: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, setting in settings.items():
        with suppress(KeyError, TypeError, ValueError):
            found[key] = setting(config)
    return found


def _older_rope(parameters: object, even_if_nested: bool) -> dict[str, Any]:
    """Rotary settings as transformers spelled them before its fifth version."""
    if not isinstance(parameters, Mapping) or ("full_attention" in parameters and not even_if_nested):
        return {}
    older = {}
    if isinstance(sliding := parameters.get("sliding_attention"), Mapping) and "rope_theta" in sliding:
        older["rope_local_base_freq"] = sliding["rope_theta"]
    if isinstance(parameters.get("full_attention"), Mapping):
        parameters = parameters["full_attention"]
    older |= {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    if (kind := parameters.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {"type": kind, **parameters}
    return older
