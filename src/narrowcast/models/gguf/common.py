"""The tensors and keys that most architectures share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array
from narrowcast.models.gguf import rope
from narrowcast.models.gguf.architecture import Config, Key, Link, Merge, layer, layers, maybe, optional, parameter
from narrowcast.models.gguf.edits import Change, Edit, Move, Reshape
from narrowcast.models.gguf.settings import FULL, SLIDING, AboveZero, Count, Few, Settings, Size, UnfollowedError

TOKENS, OUTPUT, TOKEN_TYPES = "token_embd.weight", "output.weight", "token_types.weight"
HEAD = "lm_head.weight"
EXPERT_STACKS = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")
# Besides vectors, and tensors that are no layer's weight.
ALWAYS_F32 = r"(_norm|ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d|shortconv\.conv)\.weight$"

PLUS_ONE = Change("x + 1", "x - 1")  # transformers adds the one as it runs
DECAY = Change("-exp(x)", "log(-x)")
FILTERS = Reshape(lambda shape, _: (shape[0], -1), lambda shape, _: (shape[0], 1, -1))


def _in_pairs(rows: Array, _: Settings) -> list[Array]:
    """transformers rotates row i of a head with row i + half; llama.cpp, in some models, with its neighbour."""
    return [rows.reshape(len(rows), 2, -1).swapaxes(1, 2)]


def _heads(count: Callable[[Settings], int], paired: bool) -> Edit:
    orders = _in_pairs if paired else lambda rows, _: [rows]
    return Move(lambda s: (count(s), s.head_dim), "rotary heads", orders)


def attention(
    module: str = "self_attn", *, paired: bool = False, biases: str = "", output: str = "o_proj"
) -> list[Link]:
    """`biases` has the initials of the projections that may have one."""
    return [
        *layer(f"{module}.q_proj", "attn_q", _heads(lambda s: s.num_attention_heads, paired), bias="q" in biases),
        *layer(f"{module}.k_proj", "attn_k", _heads(lambda s: s.num_key_value_heads, paired), bias="k" in biases),
        *layer(f"{module}.v_proj", "attn_v", bias="v" in biases),
        *layer(f"{module}.{output}", "attn_output", bias="o" in biases),
    ]


def mlp(module: str = "mlp", ending: str = "", *, bias: bool = False) -> list[Link]:
    return layers({f"{module}.{name}_proj": f"ffn_{name}{ending}" for name in ("gate", "up", "down")}, bias=bias)


def ends(*edits: Edit, norm: str = "norm") -> list[Link]:
    """What lies outside the blocks. The edits are those of the final norm."""
    head = optional(parameter(HEAD, OUTPUT))
    return [*layer("embed_tokens", "token_embd"), *layer(norm, "output_norm", *edits), *head]


NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
DRAFT_NORMS = {"enorm": "nextn.enorm", "hnorm": "nextn.hnorm", "shared_head.norm": "nextn.shared_head_norm"}
DRAFT_LAYERS = {
    "eh_proj": "nextn.eh_proj",
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.head": "nextn.shared_head_head",
}
ROUTER = layer("mlp.gate", "ffn_gate_inp")
BIAS_FLAGS = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
TIED, TIED_HEAD = {"tie_word_embeddings": True}, r"^lm_head\.weight$"  # where llama.cpp has no other head
CAUSAL = {"is_causal": True}  # without it, llama.cpp and transformers disagree on windows and convolutions
SILU = {"hidden_act": "silu"}
GATE_AND_UP = Merge("ffn_gate_up_exps.weight", EXPERT_STACKS[:2])


def _read_drafts(drafts: int, config: Config) -> Config:
    return {"num_hidden_layers": config["num_hidden_layers"] - drafts, "num_nextn_predict_layers": drafts}


def _is_causal(settings: Settings) -> bool | None:
    is_off = settings.given.get("is_causal") is False or settings.given.get("use_bidirectional_attention") is True
    return False if is_off else None


SIZES = (
    Key(
        "block_count",
        lambda s: s.num_hidden_layers + s.num_nextn_predict_layers,
        Few,
        read=lambda count, _: {"num_hidden_layers": count},
    ),
    Key("nextn_predict_layers", lambda s: s.num_nextn_predict_layers or None, Few, read=_read_drafts),
    maybe("context_length", "max_position_embeddings"),
    maybe("vocab_size", "vocab_size"),
    Key("embedding_length", "hidden_size"),
    Key("feed_forward_length", "intermediate_size"),
    Key(
        "attention.head_count",
        "num_attention_heads",
        read=lambda heads, config: {"num_attention_heads": heads, "head_dim": config["hidden_size"] // heads or 1},
    ),
    Key("attention.head_count_kv", "num_key_value_heads"),
    Key("attention.key_length", "head_dim"),
    Key("attention.value_length", lambda s: s.head_dim),
    Key("attention.causal", _is_causal, bool, read=lambda is_causal, _: {} if is_causal else {"is_causal": False}),
)
USUAL = (*SIZES, *rope.KEYS, Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", AboveZero))
EXPERTS = (Key("expert_count", "num_experts", Size), Key("expert_used_count", "num_experts_per_tok", Size))
EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
EXPERTS_AS_WIDE = Key("expert_feed_forward_length", lambda s: s.intermediate_size)
GROUPS = (maybe("expert_group_count", "n_group"), maybe("expert_group_used_count", "topk_group"))
SOFTMAX, SIGMOID = Key("expert_gating_func", lambda _: 1), Key("expert_gating_func", lambda _: 2)
WINDOW = Key("attention.sliding_window", "sliding_window")


def for_each_layer(value: Any, config: Config) -> list[Any]:
    """llama.cpp takes one value as that of every layer. Draft layers are left out."""
    depth = config["num_hidden_layers"]
    return value[:depth] if isinstance(value, list) else [value] * depth


def heads_by_layer(kinds: Callable[[Settings], list[str]], other: str) -> Key:
    """Layers without attention have no heads. On reading, they get the type `other`."""

    def write(s: Settings) -> Array:
        own = [*kinds(s), *[FULL] * s.num_nextn_predict_layers]
        return np.array([s.num_key_value_heads * (kind == FULL) for kind in own], np.int32)

    def read(value: Any, config: Config) -> Config:
        heads = for_each_layer(value, config)
        return {
            "num_key_value_heads": max(heads, default=0) or None,
            "layer_types": [FULL if n else other for n in heads],
        }

    return Key("attention.head_count_kv", write, Few | list[Few], read=read)


def sliding_layers(settings: Settings, usual: int) -> list[bool]:
    """`usual` is the period of the architecture's layers of full attention."""
    kinds = settings.layer_types or settings.every(settings.sliding_window_pattern or usual, SLIDING, FULL)
    if strange := set(kinds) - {SLIDING, FULL}:
        raise UnfollowedError(f"layers of the type '{min(strange)}'")
    return [kind == SLIDING for kind in kinds]


def read_sliding(value: Any, config: Config) -> Config:
    if not isinstance(value, list):
        value = [(number + 1) % value for number in range(config["num_hidden_layers"])]
    return {"layer_types": [SLIDING if slides else FULL for slides in value]}


def sliding_period(usual: int, *, may_have_none: bool = False) -> Key:
    """As a period, since older builds read no list, and only where it is not the one that llama.cpp assumes."""

    def write(s: Settings) -> int | None:
        own = sliding_layers(s, usual)
        if not any(own) and not may_have_none:
            raise UnfollowedError("this model without a layer of sliding attention")
        if not any(own):
            return None
        for period in (usual, *range(2, len(own) + 2)):
            if own == s.every(period, True, False):
                return None if period == usual else period
        raise UnfollowedError("layer_types whose layers of full attention are not evenly spaced")

    return Key("attention.sliding_window_pattern", write, Count | list[bool], read=read_sliding)


def ignored_window(settings: Settings) -> str | None:
    if settings.given.get("use_sliding_window") and 0 < settings.sliding_window < settings.max_position_embeddings:
        return (
            f"llama.cpp ignores this model's sliding window, so results differ beyond {settings.sliding_window} tokens."
        )
    return None
