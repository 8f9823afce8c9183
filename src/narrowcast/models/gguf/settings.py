"""A language model's config, flattened, completed and checked."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from narrowcast.errors import Fault, FaultError, InvalidValueError

Parsed = TypeVar("Parsed")
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**32)]
Few = Annotated[int, msgspec.Meta(ge=0, le=2**16)]  # of layers, or of the rows of a head: lists are made this long
Real = Annotated[float, msgspec.Meta(ge=0, lt=3e38)]
AboveZero = Annotated[float, msgspec.Meta(gt=0, lt=3e38)]

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": RECURRENT}
_LAYER_LETTERS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}
_OLD_ROPE_TYPES = {"mrope": "default", "su": "longrope"}
_NO_TIME_STEP_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])


class Settings(msgspec.Struct, kw_only=True):
    """Those that something is computed from, under transformers' names. Zero stands for absent."""

    given: dict[str, Any]  # all of them, unchecked, and without those that are null
    hidden_size: Count
    num_hidden_layers: Few
    num_attention_heads: Count
    num_key_value_heads: Size = 0
    head_dim: Few = 0
    intermediate_size: Size = 0
    max_position_embeddings: Size = 0
    num_nextn_predict_layers: Few = 0
    layer_types: list[str] = []
    sliding_window: Size = 0
    sliding_window_pattern: Size = 0

    rope_type: str = "default"
    rope_theta: AboveZero = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rotary_dim: Few = 0
    factor: Real = 0.0
    original_max_position_embeddings: Size = 0
    low_freq_factor: AboveZero = 1.0
    high_freq_factor: AboveZero = 4.0
    attention_factor: Real = 0.0
    mscale_all_dim: Real = 0.0
    short_factor: list[AboveZero] = []
    long_factor: list[AboveZero] = []
    mrope_section: list[Few] = []

    num_experts: Size = 0
    shared_intermediate_size: Size = 0
    moe_intermediate_size: Size = 0
    interleave_moe_layer_step: Count = 1
    n_group: Size = 0
    mlp_layer_types: list[str] = []

    kv_lora_rank: Size = 0
    qk_nope_head_dim: Few = 0
    qk_rope_head_dim: Few = 0
    v_head_dim: Few = 0

    linear_num_key_heads: Count = 1
    linear_num_value_heads: Count = 1
    linear_key_head_dim: Few = 0
    linear_value_head_dim: Few = 0
    full_attention_interval: Count = 4
    mamba_n_heads: Count = 1
    mamba_n_groups: Count = 1
    mamba_head_dim: Few = 0
    mamba_expand: Real = 2.0

    full_attn_idxs: list[int] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: AboveZero = 1.0
    block_multiple_of: Count = 256

    global_head_dim: Few = 0
    num_global_key_value_heads: Size = 0
    per_layer_config: dict[str, dict[str, Few]] = {}
    num_kv_shared_layers: Few = 0

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.rotary_dim = self.rotary_dim or int(self.head_dim * self.partial_rotary_factor)
        self.layer_types = [_OLD_LAYER_TYPES.get(kind, kind) for kind in self.layer_types]
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"It lists {len(self.layer_types)} layer types for {self.num_hidden_layers} layers")
        self.given.update(num_key_value_heads=self.num_key_value_heads, head_dim=self.head_dim)
        self.given.update({"layer_types": self.layer_types} if self.layer_types else {})

    def every(self, period: int, usual: Any, last: Any) -> list[Any]:
        """One value for each layer: `last` for every `period`-th, and `usual` for the others."""
        return [usual if (layer + 1) % period else last for layer in range(self.num_hidden_layers)]


class UnfollowedError(InvalidValueError):
    """llama.cpp would not compute what the config describes."""

    def __init__(self, what: str) -> None:
        super().__init__(f"narrowcast cannot describe {what} to llama.cpp. Choose another layout.")


def bad_config(subject: str, cause: object) -> FaultError:
    remedy = "Repair them, or download the model again."
    return FaultError(Fault("bad-config", subject, f"Its settings are not valid: {cause}.", remedy))


def parse(document: object, kind: type[Parsed], subject: str, name: str = "") -> Parsed:
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_config(subject, f"{name}: {error}" if name else error) from None


def flattened(config: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """With RoPE's parameters among the other settings, and each setting in its newest form."""
    flat = dict(config)
    rope = parse(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any], subject, "RoPE")
    if FULL in rope or SLIDING in rope:
        local = parse(rope.get(SLIDING) or {}, dict[str, Any], subject, "RoPE")
        flat |= {f"local_{key}": value for key, value in local.items()}
        rope = parse(rope.get(FULL) or {}, dict[str, Any], subject, "RoPE")
    flat |= {key: value for key, value in rope.items() if value is not None and key != "max_position_embeddings"}
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    flat["rope_type"] = _OLD_ROPE_TYPES.get(kind, kind)
    if config.get("original_max_position_embeddings"):  # transformers prefers this one to RoPE's own
        flat["original_max_position_embeddings"] = config["original_max_position_embeddings"]

    if "rope_local_base_freq" in flat:
        flat.setdefault("local_rope_theta", flat["rope_local_base_freq"])

    if isinstance(letters := flat.get("hybrid_override_pattern"), str):
        flat.setdefault("layers_block_type", [_LAYER_LETTERS.get(letter, letter) for letter in letters])
    if isinstance(kinds := flat.get("layers_block_type"), list):
        flat |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    if flat.get("time_step_limit") in _NO_TIME_STEP_LIMIT:
        del flat["time_step_limit"]
    return flat


def checked(flat: Mapping[str, Any], subject: str) -> Settings:
    given = {key: value for key, value in flat.items() if value is not None}
    return parse(given | {"given": given}, Settings, subject)
