"""The models that GGUF runtimes know, and what they call their tensors."""

import re
from typing import NamedTuple


class Architecture(NamedTuple):
    name: str  # general.architecture
    model_class: str
    context: int  # transformers' default
    pairs_rows: bool = False  # llama.cpp wants each rotated pair of q and k rows side by side
    head_size: int | None = None  # transformers' default, where it does not follow from the width
    scales_mlp: bool = True  # llama.cpp applies NVFP4's tensor scales in its MLP


# By model_type. A file that does not say otherwise is read as the first that has its name.
LANGUAGE_MODELS = {
    "llama": Architecture("llama", "LlamaForCausalLM", 2048, pairs_rows=True),
    "mistral": Architecture("llama", "MistralForCausalLM", 131072, pairs_rows=True),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", 32768, scales_mlp=False),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", 32768, head_size=128),
}

# ComfyUI-GGUF's name for each family. It keeps the tensors' native names.
DIFFUSION_MODELS = {
    "Wan": "wan",
    "Flux": "flux",
    "Qwen-Image": "qwen_image",
    "HunyuanVideo": "hyvid",
    "Z-Image": "lumina2",
}
NATIVELY_NAMED = (*DIFFUSION_MODELS.values(), "sd1", "sdxl", "sd3", "aura", "hidream", "cosmos", "ltxv")

ARCHITECTURE_KEY = "general.architecture"
BARE_KEY = "narrowcast.v1.bare_names"  # the source's names had no "model." before them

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
