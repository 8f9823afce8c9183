"""Rotary embeddings, between a config's parameters and GGUF's keys and tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array
from narrowcast.models.gguf.architecture import Architecture, Config, Key
from narrowcast.models.gguf.settings import FULL, SLIDING, AboveZero, Real, Settings, Size, UnfollowedError, parse

FACTORS = "rope_freqs.weight"  # what each rotary frequency is divided by
LONG, SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = (FACTORS, LONG, SHORT)
_STILL = 1e30  # the factor of a pair that does not turn

# llama.cpp has no key for these, or ignores it.
_ASSUMED = {
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": None,
    "mscale_all_dim": None,
    "mrope_section": None,
    "llama_4_scaling_beta": None,
    "local_rope_type": "default",
    "local_partial_rotary_factor": 1,
}
_PARAMETERS = (
    *("rope_type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "short_factor", "long_factor", "beta_fast", "beta_slow", "truncate", "mscale"),
    *("mscale_all_dim", "llama_4_scaling_beta"),
)


def of_yarn(name: str, setting: str, kind: Any) -> Key:
    return Key(
        name,
        lambda s: s.given.get(setting) if s.rope_type == "yarn" else None,
        kind,
        read=lambda value, config: {setting: value} if config.get("rope_type") == "yarn" else {},
    )


def _read_factor(factor: float, config: Config) -> Config:
    """llama.cpp takes a factor with no type as linear, and a factor of zero as none."""
    kind = config.get("stored_rope_type", "linear")
    return {"rope_type": kind, "factor": factor} if factor and kind != "none" else {}


def _is_keyed(settings: Settings) -> bool:
    return settings.rope_type in ("linear", "yarn")


KEYS = (
    Key("rope.freq_base", lambda s: s.rope_theta, AboveZero, read=lambda value, _: {"rope_theta": value}),
    Key("rope.dimension_count", lambda s: s.rotary_dim),
    Key(
        "rope.scaling.type",
        lambda s: s.rope_type if _is_keyed(s) else None,
        str,
        read=lambda value, _: {"stored_rope_type": value},
    ),
    Key("rope.scale_linear", lambda _: None, Real, read=_read_factor),
    Key("rope.scaling.factor", lambda s: s.factor if _is_keyed(s) else None, Real, read=_read_factor),
    of_yarn("rope.scaling.original_context_length", "original_max_position_embeddings", Size),
    of_yarn("rope.scaling.yarn_truncate", "truncate", bool),
    of_yarn("rope.scaling.yarn_attn_factor", "attention_factor", Real),
    of_yarn("rope.scaling.yarn_beta_fast", "beta_fast", Real),
    of_yarn("rope.scaling.yarn_beta_slow", "beta_slow", Real),
)
PARTIAL = Key(
    "rope.dimension_count",
    lambda s: s.rotary_dim,
    read=lambda rows, config: {"partial_rotary_factor": rows / config["head_dim"]},
)
SECTIONS = Key(
    "rope.dimension_sections",
    lambda s: np.array([*s.mrope_section, 0, 0, 0, 0][:4], np.int32),
    list[Size],
    read=lambda sections, _: {"mrope_section": sections},
)


def long_attention_factor(settings: Settings) -> float:
    """What longrope multiplies queries and keys by."""
    original = max(settings.original_max_position_embeddings, 2)
    stretch = settings.factor or settings.max_position_embeddings / original
    return settings.attention_factor or math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))


def require_followed(row: Architecture, settings: Settings) -> None:
    for name, assumed in _ASSUMED.items():
        if name not in row.follows and settings.given.get(name, assumed) != assumed:
            raise UnfollowedError(f"{name} = {settings.given[name]!r}")
    if settings.rope_type == "yarn" and settings.attention_factor and settings.factor:
        usual = 1 if settings.mscale_all_dim else 1 + 0.1 * math.log(max(settings.factor, 1))
        if not math.isclose(settings.attention_factor, usual, rel_tol=1e-4):
            raise UnfollowedError(f"attention_factor = {settings.attention_factor}")


def tensors(row: Architecture, settings: Settings) -> dict[str, Array]:
    """Those that stand for this scaling; none where keys do."""
    kind, short, long = settings.rope_type, settings.short_factor, settings.long_factor
    if kind == "default":
        return {}
    if kind in row.scalings and _is_keyed(settings) and settings.factor:
        return {}
    is_ordered = settings.low_freq_factor <= settings.high_freq_factor
    if kind == "llama3" and kind in row.scalings and settings.factor and is_ordered:
        return {FACTORS: _llama3_factors(settings)}
    if kind == "proportional" and kind in row.scalings and settings.factor in (0, 1):
        pairs = row.scaled_rows(settings) // 2
        return {
            FACTORS: np.where(np.arange(pairs) < int(pairs * settings.partial_rotary_factor), 1, _STILL).astype("f4")
        }
    if kind == "longrope" and 2 * len(short) == 2 * len(long) == settings.rotary_dim:
        if kind in row.scalings:
            return {LONG: np.array(long, np.float32), SHORT: np.array(short, np.float32)}
        if "llama3" in row.scalings and short == long and settings.attention_factor == 1:
            return {FACTORS: np.array(short, np.float32)}
    raise UnfollowedError(f"this '{kind}' RoPE scaling")


def _llama3_factors(settings: Settings) -> Array:
    """Pairs that turn often within the original context keep their speed; those that hardly turn are slowed."""
    speeds = settings.rope_theta ** -(np.arange(0, settings.head_dim, 2) / settings.head_dim)
    turns = speeds * (settings.original_max_position_embeddings or 8192) / (2 * math.pi)
    low, high = settings.low_freq_factor, settings.high_freq_factor
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(float)
    return np.asarray(1 / (kept + (1 - kept) / settings.factor), np.float32)


def of_tensors(row: Architecture, config: Config, stored: Mapping[str, Array], subject: str) -> Config | None:
    """The settings that these tensors of factors stand for; None if there are none."""
    if not stored:
        return {}
    settings = row.settings(nested(row, config), subject)
    listed = {name: parse(values.tolist(), list[AboveZero], subject, name) for name, values in stored.items()}
    pairs = row.scaled_rows(settings) / 2
    if settings.factor or any(len(factors) != pairs for factors in listed.values()):
        return None
    if listed.keys() == {LONG, SHORT} and "longrope" in row.scalings:
        return {"rope_type": "longrope", "long_factor": listed[LONG], "short_factor": listed[SHORT]}
    if listed.keys() != {FACTORS}:
        return None
    factors = listed[FACTORS]
    guesses: list[Config] = [{"rope_type": "proportional", "partial_rotary_factor": factors.count(1) / pairs}]
    llama3 = {"rope_type": "llama3", "factor": max(factors), "original_max_position_embeddings": 8192}
    guesses += [llama3 | {"low_freq_factor": 1.0, "high_freq_factor": high} for high in (4.0, 1.0)]
    for guess in guesses:
        if guess["rope_type"] in row.scalings:
            made = tensors(row, row.settings(nested(row, config | guess), subject))
            if np.allclose(made[FACTORS], factors, rtol=1e-5):
                return guess
    if "llama3" not in row.scalings:
        return None
    # longrope can hold any factors.
    fixed = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
    context = {"original_max_position_embeddings": config.get("max_position_embeddings")}
    return fixed | context | {"short_factor": factors, "long_factor": factors}


def nested(row: Architecture, flat: Config) -> Config:
    """A config with RoPE's parameters where transformers looks for them."""
    config = {key: value for key, value in flat.items() if key not in (*_PARAMETERS, "stored_rope_type")}
    scaling = {key: flat[key] for key in _PARAMETERS if flat.get(key) is not None}
    if "longrope" in row.scalings and "original_max_position_embeddings" in scaling:
        config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    if row.has_local_rope:
        own = {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in config}
        local = {"rope_type": "default", "rope_theta": config.pop("local_rope_theta", own["rope_theta"])}
        return config | {"rope_parameters": {FULL: {"rope_type": "default"} | own | scaling, SLIDING: local}}
    return config | {"rope_scaling": scaling} if "rope_type" in scaling else config
