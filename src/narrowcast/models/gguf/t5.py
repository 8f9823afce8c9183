"""The encoders of T5 and UMT5."""

from collections.abc import Collection
from dataclasses import replace

from narrowcast.models.gguf.architecture import Architecture, Config, Key, Link, layer, layers, optional
from narrowcast.models.gguf.settings import AboveZero, Settings

T5_ENCODER = "t5encoder"

_GATED, _PLAIN = "gated-gelu", "relu"  # llama.cpp takes the one where a block has a gate, and else the other
_POSITIONS = layer("layer.0.SelfAttention.relative_attention_bias", "enc.attn_rel_b")
_NORMS = {"layer.0.layer_norm": "enc.attn_norm", "layer.1.layer_norm": "enc.ffn_norm"}
_ATTENTION = layers({f"layer.0.SelfAttention.{name}": f"enc.attn_{name}" for name in "qkvo"} | _NORMS)


def _feed_forward(**names: str) -> list[Link]:
    return layers({f"layer.1.DenseReluDense.{ours}": f"enc.ffn_{theirs}" for ours, theirs in names.items()})


def _implied(names: Collection[str], _: Settings) -> Config:
    """T5 has one table of positions for all blocks, and UMT5 one in each."""
    return {
        "model_type": "umt5" if "enc.blk.1.attn_rel_b.weight" in names else "t5",
        "feed_forward_proj": _GATED if "enc.blk.0.ffn_gate.weight" in names else _PLAIN,
    }


def _no_decoder(settings: Settings) -> str | None:
    if "ConditionalGeneration" not in str(settings.given.get("architectures")):
        return None
    return "Only the encoder is written, so the file embeds text and generates none."


_DEFAULTS = {"max_position_embeddings": 512, "rms_norm_eps": 1e-6, "relative_attention_num_buckets": 32, "head_dim": 64}
_GATED_MLP = _feed_forward(wi_0="gate", wi_1="up", wo="down")

T5 = Architecture(
    T5_ENCODER,
    ("t5",),
    "T5EncoderModel",
    [*layer("shared", "token_embd"), *layer("encoder.final_layer_norm", "enc.output_norm")],
    [*_ATTENTION, *optional(*_POSITIONS), *_GATED_MLP],
    (
        Key("block_count", "num_hidden_layers"),
        Key("context_length", "max_position_embeddings"),
        Key("embedding_length", "hidden_size"),
        Key("feed_forward_length", "intermediate_size"),
        Key("attention.head_count", "num_attention_heads"),
        Key("attention.key_length", "head_dim"),
        Key("attention.value_length", lambda s: s.head_dim),
        Key("attention.layer_norm_epsilon", lambda s: s.given["rms_norm_eps"], AboveZero),
        Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", AboveZero),
        Key("attention.relative_buckets_count", "relative_attention_num_buckets"),
        Key("attention.causal", lambda _: False),  # without it, llama-embedding lets no token see those after it
    ),
    when=lambda s: s.given.get("model_type") == "t5" and s.given["feed_forward_proj"] != _PLAIN,
    defaults=_DEFAULTS | {"feed_forward_proj": _PLAIN},
    spelling={
        "num_hidden_layers": "num_layers",
        "max_position_embeddings": "n_positions",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "num_heads",
        "head_dim": "d_kv",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    assumes={"feed_forward_proj": _GATED, "relative_attention_max_distance": 128},
    cautions=[_no_decoder],
    implied=_implied,
    scalings=(),
    prefix="",
    blocks="encoder.block",
    left_out=r"^(decoder|lm_head|encoder\.embed_tokens)\.",  # the last is a copy of `shared`
)
FIRST_T5 = replace(
    T5,
    block=[*_ATTENTION, *optional(*_POSITIONS), *_feed_forward(wi="up", wo="down")],
    when=lambda s: s.given.get("model_type") == "t5" and s.given["feed_forward_proj"] == _PLAIN,
    assumes={**T5.assumes, "feed_forward_proj": _PLAIN},
)
UMT5 = replace(
    T5,
    kinds=("umt5",),
    model_class="UMT5EncoderModel",
    block=[*_ATTENTION, *_POSITIONS, *_GATED_MLP],
    when=lambda s: s.given.get("model_type") == "umt5",
    defaults=_DEFAULTS | {"feed_forward_proj": _GATED},
)

ROWS = (T5, FIRST_T5, UMT5)
