"""DeepSeek V2 and V3, and the models that route tokens to their experts as V3 does."""

from dataclasses import replace

from narrowcast.models.gguf import common, rope
from narrowcast.models.gguf.architecture import Architecture, Key, layer, layers, optional, parameter
from narrowcast.models.gguf.common import HEAD_NORMS, NORMS, ROUTER, SILU, USUAL, attention, ends, mlp
from narrowcast.models.gguf.edits import SplitLatent
from narrowcast.models.gguf.settings import AboveZero, Real, Settings, Size

_FEED_FORWARD = optional(*mlp(), *mlp("mlp.shared_experts", "_shexp"), *ROUTER)
_CHOICE_BIAS = optional(parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"))
_DRAFT = optional(*layers(common.DRAFT_NORMS | common.DRAFT_LAYERS))
_ROUTING = (
    *common.EXPERTS,
    *common.GROUPS,
    common.EXPERT_WIDTH,
    Key("leading_dense_block_count", "first_k_dense_replace", Size),
    Key("expert_shared_count", "n_shared_experts", Size),
    Key("expert_weights_scale", "routed_scaling_factor", AboveZero),
    Key("expert_weights_norm", "norm_topk_prob", bool),
)
_UNSTATED = {
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
_LATENT_QUERIES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
}
_LATENT_BLOCK = [
    *layers(NORMS | {"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm"}),
    *layer("self_attn.kv_b_proj", "attn_k_b attn_v_b", SplitLatent()),
    *layer("self_attn.o_proj", "attn_output"),
    *optional(*layers(_LATENT_QUERIES)),
    *_FEED_FORWARD,
]
# llama.cpp runs latent attention as one head of keys and values, as wide as the latent vector.
_LATENT_KEYS = (
    *USUAL,
    *_ROUTING,
    Key("rope.dimension_count", "qk_rope_head_dim"),
    Key("attention.head_count_kv", lambda _: 1),
    Key("attention.key_length", lambda s: s.kv_lora_rank + s.qk_rope_head_dim),
    Key("attention.value_length", lambda s: s.kv_lora_rank),
    Key("attention.kv_lora_rank", "kv_lora_rank"),
    Key(
        "attention.q_lora_rank",
        lambda s: s.given.get("q_lora_rank", 0),
        Size,
        read=lambda rank, _: {"q_lora_rank": rank or None},
    ),
    Key(
        "attention.key_length_mla",
        lambda s: s.qk_nope_head_dim + s.qk_rope_head_dim,
        read=lambda rows, c: {"qk_nope_head_dim": rows - c["qk_rope_head_dim"], "head_dim": c["qk_rope_head_dim"]},
    ),
    Key("attention.value_length_mla", "v_head_dim"),
    Key(
        "rope.scaling.yarn_log_multiplier",
        lambda s: 0.1 * s.mscale_all_dim or None,
        Real,
        read=lambda tenth, _: dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6)),
    ),
)
_LATENT_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_LATENT_ASSUMES = SILU | {
    "moe_layer_freq": 1,
    "rope_interleave": True,
    "mscale": lambda s: s.mscale_all_dim or None,
    # llama.cpp takes a model of these depths for V2 Lite.
    "q_lora_rank": lambda s: None if s.num_hidden_layers in (26, 27) else s.given.get("q_lora_rank"),
    # Without these two, llama.cpp scales attention by YaRN's factor once more than transformers does.
    "rope_type": lambda s: s.rope_type if s.rope_type != "yarn" or (s.mscale_all_dim and "mscale" in s.given) else None,
}


def _has_groups(s: Settings) -> bool:
    return s.n_group > 1 and s.given.get("topk_method") == "group_limited_greedy"


def _other_groups(s: Settings) -> str | None:
    if not _has_groups(s):
        return None
    return "llama.cpp ranks groups of experts by their best two, and this model by their best, so results differ."


DEEPSEEK_2 = Architecture(
    "deepseek2",
    ("deepseek_v2",),
    "DeepseekV2ForCausalLM",
    ends(),
    _LATENT_BLOCK,
    (
        *_LATENT_KEYS,
        common.SOFTMAX,
        Key(
            "expert_group_count",
            lambda s: s.n_group if _has_groups(s) else 1,
            read=lambda count, _: {"n_group": count, "topk_method": "group_limited_greedy" if count > 1 else "greedy"},
        ),
    ),
    defaults=_LATENT_DEFAULTS | _UNSTATED | {"max_position_embeddings": 2048, "n_shared_experts": 2},
    spelling={"num_experts": "n_routed_experts"},
    assumes=_LATENT_ASSUMES | {"scoring_func": "softmax", "norm_topk_prob": False},
    cautions=[_other_groups],
    rebuilt=_UNSTATED | {"q_lora_rank": None},
    scalings=("yarn",),
    follows=("mscale", "mscale_all_dim"),
    experts=("mlp.experts",),
    merges=[common.GATE_AND_UP],
)
_LIKE_V3 = {"n_shared_experts": 1, "norm_topk_prob": True, "num_nextn_predict_layers": 1, "first_k_dense_replace": 1}
DEEPSEEK_3 = replace(
    DEEPSEEK_2,
    kinds=("deepseek_v3",),
    model_class="DeepseekV3ForCausalLM",
    block=[*_LATENT_BLOCK, *_CHOICE_BIAS],
    keys=(*_LATENT_KEYS, common.SIGMOID),
    defaults=_LATENT_DEFAULTS
    | _LIKE_V3
    | {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
    | {"n_group": 8, "topk_group": 4},
    assumes=_LATENT_ASSUMES | {"scoring_func": "sigmoid"},
    cautions=(),
)
GLM_4_MOE_LITE = replace(
    DEEPSEEK_3,
    kinds=("glm4_moe_lite",),
    model_class="Glm4MoeLiteForCausalLM",
    block=[*DEEPSEEK_3.block, *_DRAFT],
    keys=(
        *DEEPSEEK_3.keys,
        Key(
            "leading_dense_block_count",
            lambda s: _dense_layers(s).count("dense"),
            Size,
            read=lambda n, c: {
                "mlp_layer_types": ["dense" if i < n else "sparse" for i in range(c["num_hidden_layers"])]
            },
        ),
    ),
    defaults=_LATENT_DEFAULTS
    | _UNSTATED
    | _LIKE_V3
    | {"rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"routed_scaling_factor": 1.8},
    assumes={**DEEPSEEK_3.assumes, "mlp_layer_types": lambda s: sorted(_dense_layers(s))},
    has_drafts=True,
)


def _dense_layers(s: Settings) -> list[str]:
    return s.mlp_layer_types or ["dense", *["sparse"] * (s.num_hidden_layers - 1)]


GLM_4_MOE = Architecture(
    "glm4moe",
    ("glm4_moe",),
    "Glm4MoeForCausalLM",
    ends(),
    [
        *layers(NORMS | {"post_attention_layernorm": "post_attention_norm"}),
        *attention(biases="qkv"),
        *optional(*layers(HEAD_NORMS)),
        *_FEED_FORWARD,
        *_CHOICE_BIAS,
        *_DRAFT,
    ],
    (*USUAL, *_ROUTING, rope.PARTIAL, common.SIGMOID),
    defaults=_UNSTATED
    | _LIKE_V3
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_key_value_heads": 8},
    spelling={"num_experts": "n_routed_experts"},
    assumes=SILU,
    rebuilt=_UNSTATED,
    flags={"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"},
    follows=("partial_rotary_factor",),
    experts=("mlp.experts",),
    has_drafts=True,
)
MINIMAX_M2 = Architecture(
    "minimax-m2",
    ("minimax_m2",),
    "MiniMaxM2ForCausalLM",
    ends(),
    [
        *layers(NORMS | HEAD_NORMS),
        *attention(),
        *optional(*layer("block_sparse_moe.gate", "ffn_gate_inp"), *ROUTER),
        *optional(
            *(parameter(f"{moe}.e_score_correction_bias", "exp_probs_b.bias") for moe in ("block_sparse_moe", "mlp"))
        ),
    ],
    (*USUAL, *common.EXPERTS, common.EXPERTS_AS_WIDE, rope.PARTIAL, common.SIGMOID),
    defaults={"max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "head_dim": 128},
    spelling={"num_experts": "num_local_experts"},
    assumes=SILU | {"scoring_func": "sigmoid"},
    follows=("partial_rotary_factor",),
    experts=("block_sparse_moe.experts", "mlp.experts"),
    expert_names=("w1", "w3", "w2"),
)

ROWS = (DEEPSEEK_2, DEEPSEEK_3, GLM_4_MOE_LITE, GLM_4_MOE, MINIMAX_M2)
