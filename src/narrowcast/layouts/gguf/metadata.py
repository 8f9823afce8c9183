"""A language model's sizes, between config.json and GGUF's metadata."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from narrowcast.errors import Fault, FaultError, InvalidValueError
from narrowcast.formats.bits import Array, Shape
from narrowcast.models import gguf_names
from narrowcast.models.families import GgufArchitecture

Parsed = TypeVar("Parsed")
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**32)]
AboveZero = Annotated[float, msgspec.Meta(gt=0, lt=3e38)]

ARCHITECTURE_KEY = "general.architecture"
BARE_KEY = "narrowcast.v1.bare_names"  # the source's names had no "model." before them
ROPE_FACTORS = "rope_freqs.weight"  # what each rotary frequency is divided by


class Rope(msgspec.Struct, omit_defaults=True):
    rope_type: str = "default"
    factor: AboveZero | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: AboveZero | None = None
    high_freq_factor: AboveZero | None = None
    attention_factor: AboveZero | None = None
    short_factor: list[AboveZero] | None = None
    long_factor: list[AboveZero] | None = None


class Hyperparameters(msgspec.Struct):
    """Under transformers' names."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    vocab_size: Count | None = None
    max_position_embeddings: Count | None = None
    rms_norm_eps: AboveZero = 1e-6
    rope_theta: AboveZero = 10000.0

    @property
    def head(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def require_heads(self, name: str, stored_name: str, shape: Shape) -> bool:
        """Whether a tensor holds queries or keys, after checking that its rows are the heads it should have."""
        heads = {
            gguf_names.QUERIES: self.num_attention_heads,
            gguf_names.KEYS: self.num_key_value_heads or self.num_attention_heads,
        }
        count = heads.get(stored_name.split(".")[-2])
        if count and (len(shape) not in (1, 2) or 0 in shape or shape[0] != count * self.head or self.head % 2):
            cause = f"Its shape is {list(shape)}, but the model declares {count} rotary heads of {self.head} rows."
            raise FaultError(Fault("config-mismatch", name, cause, "Repair the config, or download the model again."))
        return count is not None


_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
# Settings that llama.cpp has no key for, or ignores in these models, and the value that it assumes.
_ASSUMED = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": None,
    "mscale_all_dim": None,
    "mrope_section": None,
}


def parse(document: object, kind: type[Parsed], subject: str) -> Parsed:
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = f"Its settings are not valid: {error}."
        raise FaultError(Fault("bad-config", subject, cause, "Repair them, or download the model again.")) from None


def inexpressible(subject: str, what: str) -> InvalidValueError:
    return InvalidValueError(f"{subject}: narrowcast cannot describe {what} to llama.cpp. Choose another layout.")


def from_config(
    config: Mapping[str, Any], architecture: GgufArchitecture, subject: str
) -> tuple[Hyperparameters, Rope]:
    rope = parse(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any], subject)
    given = {key: value for key, value in {**config, **rope}.items() if value is not None}
    for key, assumed in _ASSUMED.items():
        if given.get(key, assumed) != assumed:
            raise inexpressible(subject, f"{key} = {given[key]!r}")
    defaults = {"head_dim": architecture.head_size, "max_position_embeddings": architecture.context}
    settings = parse(defaults | given, Hyperparameters, subject)
    return settings, parse({"rope_type": rope.get("type", "default")} | rope, Rope, subject)


def to_metadata(settings: Hyperparameters, rope: Rope, name: str) -> dict[str, Any]:
    values = {key: getattr(settings, ours) for ours, key in _KEYS.items()}
    values["attention.head_count_kv"] = settings.num_key_value_heads or settings.num_attention_heads
    values |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), settings.head)
    if rope.rope_type in ("linear", "yarn"):
        values |= {key: getattr(rope, ours) for ours, key in _ROPE_KEYS.items()}
    return {f"{name}.{key}": value for key, value in values.items() if value is not None}


def rope_factors(settings: Hyperparameters, rope: Rope, subject: str) -> Array | None:
    """The tensor that stands for this scaling, or None where metadata does."""
    if rope.rope_type == "default" or (
        rope.rope_type in ("linear", "yarn") and rope.factor and not rope.attention_factor
    ):
        return None
    if rope.rope_type == "llama3" and rope.factor and (rope.low_freq_factor or 1) < (rope.high_freq_factor or 4):
        return _llama3_factors(settings, rope)
    is_fixed = rope.rope_type == "longrope" and rope.short_factor == rope.long_factor and rope.attention_factor == 1
    if is_fixed and 2 * len(rope.short_factor or ()) == settings.head:
        return np.array(rope.short_factor, np.float32)
    raise inexpressible(subject, f"this '{rope.rope_type}' RoPE scaling")


def _llama3_factors(settings: Hyperparameters, rope: Rope) -> Array:
    """Pairs that turn often within the original context keep their speed; those that hardly turn are slowed."""
    speeds = settings.rope_theta ** -(np.arange(0, settings.head, 2) / settings.head)
    turns = speeds * (rope.original_max_position_embeddings or 8192) / (2 * math.pi)
    low, high = rope.low_freq_factor or 1, rope.high_freq_factor or 4
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / (rope.factor or 1)), np.float32)


def from_metadata(metadata: Mapping[str, Any], name: str, subject: str) -> tuple[Hyperparameters, Rope]:
    def pick(keys: Mapping[str, str]) -> dict[str, Any]:
        return {ours: metadata[f"{name}.{key}"] for ours, key in keys.items() if f"{name}.{key}" in metadata}

    settings = parse(pick(_KEYS), Hyperparameters, subject)
    # llama.cpp takes a factor with no type as linear, and a factor of zero as none.
    scaling = pick({"factor": "rope.scale_linear"}) | pick(_ROPE_KEYS)
    scaling = {key: value for key, value in scaling.items() if not (isinstance(value, int | float) and value == 0)}
    rope = parse({"rope_type": "linear"} | scaling, Rope, subject)
    return settings, rope if rope.factor and rope.rope_type != "none" else Rope()


def unread_rope_keys(metadata: Mapping[str, Any], name: str) -> list[str]:
    read = {f"{name}.{key}" for key in (*_ROPE_KEYS.values(), "rope.scaling.finetuned")}
    return [key for key in metadata if key.startswith(f"{name}.rope.scaling.") and key not in read]


def rope_of_factors(settings: Hyperparameters, factors: Array, subject: str) -> Rope:
    """Llama 3's scaling if that is what they are; else longrope, which can hold any."""
    listed = parse(factors.tolist(), list[AboveZero], subject)
    llama3 = Rope("llama3", max(listed), 8192, 1.0, 4.0)
    if np.allclose(_llama3_factors(settings, llama3), factors, rtol=1e-5):
        return llama3
    return Rope("longrope", 1.0, settings.max_position_embeddings, None, None, 1.0, listed, listed)
