"""What llama.cpp's quantizer makes of a tensor, by the name that it has in GGUF."""

import re

from narrowcast.models.roles import Role

HEAD = Role("output head", r"^\.output\.$")
EMBEDDING = Role("embedding", r"^\.(per_layer_)?token_embd\.$")
VALUES = Role("attention's values", r"attn_(v|qkv|qkv_gate|kv_b)\.$")
KEYS = Role("attention's keys", r"attn_k\.$")
ATTENTION_OUTPUT = Role("attention's output", r"attn_output\.$")
DOWN = Role("down projection", "ffn_down")
EXPERTS = Role("experts", r"_(ch)?exps\.$")

NEVER_QUANTIZED = Role(
    "llama.cpp keeps it dense",
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|shortconv\.conv|conv2d_spatial|indexer\.[kq]_proj|attn_rel_b"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused))\.$|^\.(position_embd|token_types)\.$"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|conv_dw|^\.a\.(conv1d|gen\.wav\.quant|rvq\.codebook)"
    r"|.\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)|mm\.a\.code_embd",
)
# More of them, by architecture.
NEVER_QUANTIZED_IN = {
    "limite": r"attn_(ve_)?gate\.$|mudd_",
    **dict.fromkeys(("inkling2", "inkling2-loop"), r"(_conv|_clip|_res_query|attn_rel_bias)\.$|\.loop_"),
    "zaya1": "ffn_router_|cca_conv_grp",
    "metis16": r"^\.(depth_mem_|cont_)|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "kimi-k31": r"indexer\.(attn_q_b|attn_k|proj)",
    "glm5-next": r"hc_|indexer(\.(attn_q_b|attn_k|proj)|_compressor_)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.$",
    "xing4_0": "hc_",
    "vllm-decision2": r"^\.decision\.",
}
HEAD_NAMES = ("output", "lm_head")  # which the embedding answers to as well, where it is also the head


def block_of(layer: str) -> int:
    """-1 outside the blocks."""
    match = re.match(r"blk\.([0-9]+)\.", layer)
    return int(match[1]) if match else -1
