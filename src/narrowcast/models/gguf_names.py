"""What llama.cpp calls a language model's tensors."""

import re

TOKENS, FINAL_NORM, OUTPUT = "token_embd.weight", "output_norm.weight", "output.weight"
QUERIES, KEYS, FEED_FORWARD = "attn_q", "attn_k", ".ffn_"
BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}  # by the setting that adds them

_OUTSIDE = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_INSIDE = BLOCK | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_OUTSIDE_BACK, _INSIDE_BACK = ({theirs: ours for ours, theirs in table.items()} for table in (_OUTSIDE, _INSIDE))


def gguf_name(name: str) -> str | None:
    match = re.fullmatch(r"(?:model\.)?(?:layers\.([0-9]+)\.)?(.+)(\.weight|\.bias)", name)
    if not match or not (layer := (_INSIDE if match[1] else _OUTSIDE).get(match[2])):
        return None
    return (f"blk.{match[1]}." if match[1] else "") + layer + match[3]


def original_name(name: str, bare: bool) -> str | None:
    match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?(.+)(\.weight|\.bias)", name)
    if not match or not (layer := (_INSIDE_BACK if match[1] else _OUTSIDE_BACK).get(match[2])):
        return None
    prefix = "" if bare or layer == "lm_head" else "model."
    return prefix + (f"layers.{match[1]}." if match[1] else "") + layer + match[3]
