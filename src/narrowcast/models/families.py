"""The families of models that depart from the usual names and roles, as data."""

from narrowcast.models.diffusion.denoisers import DENOISER_FAMILIES
from narrowcast.models.diffusion.other_denoisers import OTHER_DENOISERS
from narrowcast.models.family import Family
from narrowcast.models.roles import TOKEN_TABLE, TOWER, Role

__all__ = ["CONSOLIDATED", "FAMILIES", "GENERIC", "ROTATED_IN_PAIRS", "Family"]

ROTATED_IN_PAIRS = ("wq", "wk")  # in Mistral's own form
CONSOLIDATED = Family(
    "Mistral, consolidated",
    signature=r"^layers\.0\.attention\.(wq|wq_a|wkv_b)\.weight$",
    roles=(Role(TOWER.description, r"^\.(vision_encoder|mm_\w+_embeddings)\.", is_built_dense=True),),
    head="output",
    expert_names=("w1", "w3", "w2"),
    usual_names=(
        (r"^(layers|norm)\.", r"model.\1."),
        (r"^tok_embeddings\b", "model.embed_tokens"),
        (r"^output\b", "lm_head"),
        (r"\.attention\.w([qkvo])\b", r".self_attn.\1_proj"),
        (r"\.attention\.w(q_a|q_b|kv_b)\b", r".self_attn.\1_proj"),
        (r"\.attention\.wkv_a_with_mqa\b", ".self_attn.kv_a_proj_with_mqa"),
        (r"(layers\.\d+)\.(gate|experts|shared_experts)\b", r"\1.mlp.\2"),
        (r"\.feed_forward\.", ".mlp."),
        (r"\.w1\b", ".gate_proj"),
        (r"\.w2\b", ".down_proj"),
        (r"\.w3\b", ".up_proj"),
        (r"\.attention_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
    ),
)

_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = Role("Conv1D layer, stored [in, out], which no loader quantizes", r"\.(c_attn|q_attn|c_proj|c_fc)\.$")
_TOKEN_TABLES = (TOKEN_TABLE, "wte", "word_embeddings", "embed_in", "tok_embeddings")

FAMILIES = [
    Family("Llama", ("llama",)),
    Family("Mistral", ("mistral",)),
    Family("Qwen2", ("qwen2",)),
    Family("Qwen3", ("qwen3",)),
    CONSOLIDATED,
    *OTHER_DENOISERS,
    *DENOISER_FAMILIES,
    Family(
        "GPT-2",
        _WITH_CONV1D,
        signature=r"(^|\.)h\.0\.attn\.c_attn\.weight$",
        roles=(_CONV1D,),
    ),
    Family(
        "GPT-OSS",
        ("gpt_oss", "openai_privacy_filter"),
        signature=r"\.experts\.gate_up_proj_bias$",
        stacked_experts=True,
        never_single=True,
        interleaved=True,
    ),
    Family("Llama 4", ("llama4", "llama4_text"), stacked_experts=True),
    Family("Qwen3-VL-MoE", ("qwen3_vl_moe", "qwen3_vl_moe_text"), stacked_experts=True, turned_by_shape=True),
    Family(
        "DeepSeek-V4",
        ("deepseek_v4", "deepseek_v41", "deepseek_ref"),
        roles=(
            Role(
                "loaders always build it dense",
                r"\.compressor\.(indexer\.)?(wkv|wgate|kv_proj|gate_proj)\.$|\.(weights_proj|indexer\.wk)\.$",
                is_built_dense=True,
            ),
        ),
        head="head",
        in_some_blocks=r"\.compressor\.",
    ),
    Family("MiMo-V2", ("mimo_v2", "mimo_v2_flash", "mimo_v2_pro"), qkv_ranks="num_key_value_heads"),
    Family("Mixtral", ("mixtral", "phimoe", "minimax", "minimax_m2"), expert_names=("w1", "w3", "w2")),
]

GENERIC = Family("generic")


def is_in_by_out(layer: str, kind: object) -> bool:
    """Whether a layer's dense weight has its inputs first, in a model of this `model_type`."""
    return layer.rpartition(".")[2] in _TOKEN_TABLES or is_conv1d(layer, kind)


def is_conv1d(layer: str, kind: object) -> bool:
    return kind in _WITH_CONV1D and _CONV1D.fits(layer)
