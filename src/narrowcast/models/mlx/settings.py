"""The keys that mlx-lm reads from a config. Where one is absent it takes a default of its own, without a word."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from narrowcast.models.mlx.architectures import Setting, architecture_of
from narrowcast.models.model_map import ModelMap

_OUTSIDE = ("vocab_size", "tie_word_embeddings")


def settings_for(model: ModelMap) -> dict[str, Any]:
    """What to put into config.json."""
    config, row = model.config, architecture_of(model.config)
    nested = config.get("text_config")
    language = nested if isinstance(nested, dict) else config
    wanted = _derived(row.settings, language) | _older_rope(language.get("rope_parameters"), row.has_older_nested_rope)
    added = {key: value for key, value in wanted.items() if language.get(key) is None}
    added |= _derived(row.corrections, language) | {"tie_word_embeddings": model.ties_head}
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
