"""Phi, GLM-4, gpt-oss, OLMo, Cohere and BERT."""

from dataclasses import replace

import numpy as np

from narrowcast.models.gguf import common, rope
from narrowcast.models.gguf.architecture import Architecture, Key, layer, layers, maybe, optional, parameter
from narrowcast.models.gguf.common import HEAD_NORMS, NORMS, ROUTER, SILU, USUAL, attention, ends, mlp
from narrowcast.models.gguf.edits import Move
from narrowcast.models.gguf.settings import FULL, SLIDING, AboveZero, Count, Settings, Size

_FUSED_MLP = layers({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})  # llama.cpp halves the result


def _long_factors(s: Settings) -> str | None:
    if s.rope_type != "longrope" or s.short_factor == s.long_factor:
        return None
    return (
        f"llama.cpp uses RoPE's long factors whenever its context is above {s.original_max_position_embeddings} "
        "tokens, and transformers only once the text is. For shorter texts, give llama.cpp that context."
    )


PHI_3 = Architecture(
    "phi3",
    ("phi3",),
    "Phi3ForCausalLM",
    ends(),
    [*layers(NORMS | {"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"}), *_FUSED_MLP],
    (
        *USUAL,
        rope.PARTIAL,
        Key("rope.scaling.original_context_length", "original_max_position_embeddings"),
        Key(
            "rope.scaling.attn_factor",
            lambda s: rope.long_attention_factor(s) if s.rope_type == "longrope" else None,
            AboveZero,
            read=lambda factor, _: {"attention_factor": factor},
        ),
        Key(
            "attention.sliding_window",
            lambda s: s.sliding_window,
            Size,
            read=lambda n, _: {"sliding_window": n or None},
        ),
    ),
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    | {"use_sliding_window": True},
    assumes=SILU,
    cautions=[common.ignored_window, _long_factors],
    scalings=("longrope",),
    follows=("partial_rotary_factor",),
)
GLM_4 = Architecture(
    "glm4",
    ("glm4",),
    "Glm4ForCausalLM",
    ends(),
    [
        *layers(NORMS | {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}),
        *attention(biases="qkv"),
        *_FUSED_MLP,
    ],
    (*USUAL, rope.PARTIAL),
    defaults={"max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5}
    | {"head_dim": 128, "num_key_value_heads": 2},
    assumes=SILU,
    flags={"attention_bias": "attn_q.bias"},
    follows=("partial_rotary_factor",),
)


def _untruncated(s: Settings) -> str | None:
    if s.rope_type != "yarn" or s.given.get("truncate", True):
        return None
    return "llama.cpp ignores truncate = false in YaRN, so a few rotary frequencies differ a little."


_IN_TURNS = Move(lambda s: (s.intermediate_size, 2), "pairs", lambda pairs, _: list(pairs.T), along_columns=True)
GPT_OSS = Architecture(
    "gpt-oss",
    ("gpt_oss",),
    "GptOssForCausalLM",
    ends(),
    [
        *layers(NORMS | {"post_attention_layernorm": "post_attention_norm"}),
        *attention(biases="qkvo"),
        *layer("mlp.router", "ffn_gate_inp", bias=True),
        parameter("self_attn.sinks", "attn_sinks.weight"),
        parameter("mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias ffn_up_exps.bias", _IN_TURNS),
        parameter("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ],
    (*USUAL, *common.EXPERTS, common.EXPERTS_AS_WIDE, common.WINDOW, common.sliding_period(2)),
    defaults={"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "head_dim": 64}
    | {"sliding_window": 128, "num_experts_per_tok": 4},
    spelling={"num_experts": "num_local_experts"},
    assumes=common.CAUSAL | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "rope_type": "yarn"},
    cautions=[_untruncated],
    follows=("truncate",),
    experts=("mlp.experts",),
)

_OLMO_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
OLMO = Architecture(
    "olmo",
    ("olmo",),
    "OlmoForCausalLM",
    [link for link in ends() if link.ours != "norm.weight"],  # its norms have no weights
    [*attention(paired=True), *mlp()],
    (
        *common.SIZES,
        *rope.KEYS,
        Key("attention.layer_norm_epsilon", lambda _: 1e-5, AboveZero),
        maybe("attention.clamp_kqv", "clip_qkv", AboveZero),
    ),
    defaults=_OLMO_DEFAULTS,
    assumes=SILU,
)
_NORMS_AFTER = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
OLMO_2 = Architecture(
    "olmo2",
    ("olmo2",),
    "Olmo2ForCausalLM",
    ends(),
    [*layers(_NORMS_AFTER | HEAD_NORMS), *attention(), *mlp()],
    USUAL,
    defaults=_OLMO_DEFAULTS,
    assumes=SILU,
)
OLMO_3 = replace(
    OLMO_2,
    kinds=("olmo3",),
    model_class="Olmo3ForCausalLM",
    keys=(
        *USUAL,
        common.WINDOW,
        Key(
            "attention.sliding_window_pattern",
            lambda s: np.array(common.sliding_layers(s, 4)),
            Count | list[bool],
            read=common.read_sliding,
        ),
        Key(
            "rope.freq_base_swa",
            lambda s: s.given.get("local_rope_theta", s.rope_theta),
            AboveZero,
            read=lambda theta, _: {"local_rope_theta": theta},
        ),
    ),
    defaults=_OLMO_DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096},
    assumes={
        **SILU,
        **common.CAUSAL,
        "layer_types": lambda s: s.every(4, SLIDING, FULL),  # older builds take no other order from the file
        "local_rope_theta": lambda s: s.rope_theta,
    },
    scalings=("yarn",),
    has_local_rope=True,
)
OLMOE = replace(
    OLMO_2,
    name="olmoe",
    kinds=("olmoe",),
    model_class="OlmoeForCausalLM",
    block=[*layers(NORMS | HEAD_NORMS), *attention(), *ROUTER],
    keys=(*USUAL, *common.EXPERTS),
    defaults=_OLMO_DEFAULTS | {"max_position_embeddings": 4096},
    assumes=SILU | {"norm_topk_prob": False, "clip_qkv": None},
    experts=("mlp.experts",),
)

_COHERE_KEYS = (
    *common.SIZES,
    *rope.KEYS,
    Key("attention.layer_norm_epsilon", "layer_norm_eps", AboveZero),
    Key("logit_scale", "logit_scale", AboveZero),
    Key("rope.scaling.type", lambda _: "none", str),
)
_COHERE_DEFAULTS = {"max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625}
_PARALLEL_BLOCK = [*layer("input_layernorm", "attn_norm"), *attention(), *mlp()]
COHERE = Architecture(
    "command-r",
    ("cohere",),
    "CohereForCausalLM",
    ends(),
    [*_PARALLEL_BLOCK, *optional(*layers(HEAD_NORMS))],
    (
        *_COHERE_KEYS,
        Key(
            "context_length",
            lambda s: s.given.get("model_max_length", s.max_position_embeddings),
            read=lambda length, _: {"max_position_embeddings": length},
        ),
    ),
    defaults=_COHERE_DEFAULTS | {"rope_theta": 5e5, "use_qk_norm": False},
    # llama.cpp knows Command R+, which has these norms, by its depth.
    assumes=SILU | common.TIED | {"use_qk_norm": lambda s: s.num_hidden_layers >= 64},
    scalings=(),
    left_out=common.TIED_HEAD,
)
COHERE_2 = replace(
    COHERE,
    name="cohere2",
    kinds=("cohere2",),
    model_class="Cohere2ForCausalLM",
    block=_PARALLEL_BLOCK,
    keys=(*_COHERE_KEYS, common.WINDOW, common.sliding_period(4)),
    defaults=_COHERE_DEFAULTS | {"sliding_window": 4096},
    assumes=SILU | common.TIED | common.CAUSAL | {"attention_bias": False},
    left_out=rf"{common.TIED_HEAD}|\.bias$",  # some checkpoints have biases that transformers does not load either
)

_BERT_BLOCK = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
BERT = Architecture(
    "bert",
    ("bert",),
    "BertModel",
    [
        *layer("embeddings.word_embeddings", "token_embd"),
        *layer("embeddings.position_embeddings", "position_embd"),
        *layer("embeddings.token_type_embeddings", "token_types"),
        *layer("embeddings.LayerNorm", "token_embd_norm", bias=True),
    ],
    layers(_BERT_BLOCK, bias=True),
    (
        *common.SIZES,
        Key("attention.layer_norm_epsilon", "layer_norm_eps", AboveZero),
        Key("attention.causal", lambda _: False),
    ),
    defaults={"max_position_embeddings": 512, "layer_norm_eps": 1e-12},
    assumes={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
    heights={"type_vocab_size": "token_types.weight"},
    scalings=(),
    prefix="",
    blocks="encoder.layer",
    left_out=r"^cls\.|(^|\.)(pooler\.|position_ids$)",
)

ROWS = (PHI_3, GLM_4, GPT_OSS, OLMO, OLMO_2, OLMO_3, OLMOE, COHERE, COHERE_2, BERT)
