"""One row for each vision tower that llama.cpp runs: its tensors' names there, and the settings that configs omit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

PATCHES, POSITIONS, WIDENING = "v.patch_embd.weight", "v.position_embd.weight", "v.blk.0.ffn_up.weight"
FUSED, SEPARATE = "attn_qkv", ("attn_q", "attn_k", "attn_v")
BLOCK, DEEP_MERGER = "v.blk.", "v.deepstack."
# Gemma 3's: a norm that is stored less one, and a matrix that llama.cpp transposes, which it cannot do in BF16.
SHIFTED_NORM, TRANSPOSED = "mm.soft_emb_norm.weight", "mm.input_projection.weight"

_HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Tower:
    projector: str  # llama.cpp's name for it
    prefix: str  # a pattern for the start of its tensors' names
    layers: Mapping[str, str]  # from the rest of a layer's name to llama.cpp's, with `*` for a number
    last: str  # the matrix that gives the language model its input
    heads: int
    activation: str = "gelu_pytorch_tanh"
    mean: tuple[float, ...] = _HALF  # of the pixels, in the published models
    deviation: tuple[float, ...] = _HALF
    separates_attention: bool = False
    fixed: Mapping[str, object] = field(default_factory=dict)  # settings for which llama.cpp has one value only

    def holds(self, name: str) -> bool:
        return re.match(self.prefix, name) is not None and not _UNUSED.search(name)

    def gguf_name(self, name: str) -> str | None:
        match = re.fullmatch(rf"(?:{self.prefix})(.+)[._](weight|bias)", name)
        if not match:
            return None
        if match[1] in self.layers:
            return f"{self.layers[match[1]]}.{match[2]}"
        number = re.search(r"(?<=\.)\d+(?=\.)", match[1])
        layer = number and self.layers.get(match[1].replace(number[0], "*", 1))
        return f"{layer.replace('*', number[0])}.{match[2]}" if number and layer else None


# SigLIP's pooling head, and tables that follow from the settings.
_UNUSED = re.compile(r"\.head\.|\.position_ids$|\.inv_freq$")

_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "encoder.layers.*.layer_norm1": "v.blk.*.ln1",
    "encoder.layers.*.self_attn.q_proj": "v.blk.*.attn_q",
    "encoder.layers.*.self_attn.k_proj": "v.blk.*.attn_k",
    "encoder.layers.*.self_attn.v_proj": "v.blk.*.attn_v",
    "encoder.layers.*.self_attn.out_proj": "v.blk.*.attn_out",
    "encoder.layers.*.layer_norm2": "v.blk.*.ln2",
    "encoder.layers.*.mlp.fc1": "v.blk.*.ffn_up",
    "encoder.layers.*.mlp.fc2": "v.blk.*.ffn_down",
    "post_layernorm": "v.post_ln",
}
_QWEN = {
    "patch_embed.proj": "v.patch_embd",
    "blocks.*.norm1": "v.blk.*.ln1",
    "blocks.*.attn.qkv": "v.blk.*.attn_qkv",
    "blocks.*.attn.proj": "v.blk.*.attn_out",
    "blocks.*.norm2": "v.blk.*.ln2",
}
_QWEN2_MERGER = {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}
_QWEN2_MLP = {"blocks.*.mlp.fc1": "v.blk.*.ffn_up", "blocks.*.mlp.fc2": "v.blk.*.ffn_down"}
_QWEN25_MLP = {f"blocks.*.mlp.{name}_proj": f"v.blk.*.ffn_{name}" for name in ("gate", "up", "down")}
_QWEN3_OWN = {
    "pos_embed": "v.position_embd",
    "blocks.*.mlp.linear_fc1": "v.blk.*.ffn_up",
    "blocks.*.mlp.linear_fc2": "v.blk.*.ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "deepstack_merger_list.*.norm": "v.deepstack.*.norm",
    "deepstack_merger_list.*.linear_fc1": "v.deepstack.*.fc1",
    "deepstack_merger_list.*.linear_fc2": "v.deepstack.*.fc2",
}
_QWEN_PREFIX = r"(?:model\.)?visual\."
_QWEN_FIXED = {"spatial_merge_size": 2, "temporal_patch_size": 2, "rope_theta": 10000.0}

GEMMA3 = Tower(
    "gemma3",
    r"(?:model\.)?(?:vision_tower\.(?:vision_model\.)?|multi_modal_projector\.)",
    _SIGLIP | {"mm_input_projection": "mm.input_projection", "mm_soft_emb_norm": "mm.soft_emb_norm"},
    TRANSPOSED,
    heads=12,
)
IDEFICS3 = Tower(
    "idefics3",
    r"(?:model\.)?(?:vision_model|connector)\.",
    _SIGLIP | {"modality_projection.proj": "mm.model.fc"},
    "mm.model.fc.weight",
    heads=16,
)
QWEN2 = Tower(
    "qwen2vl_merger",
    _QWEN_PREFIX,
    _QWEN | _QWEN2_MLP | _QWEN2_MERGER,
    "mm.2.weight",
    heads=16,
    activation="quick_gelu",
    mean=(0.48145466, 0.4578275, 0.40821073),
    deviation=(0.26862954, 0.26130258, 0.27577711),
    separates_attention=True,
    fixed=_QWEN_FIXED,
)
QWEN25 = replace(
    QWEN2,
    projector="qwen2.5vl_merger",
    layers=_QWEN | _QWEN25_MLP | _QWEN2_MERGER,
    activation="silu",
    fixed=_QWEN_FIXED | {"window_size": 112},
)
QWEN3 = Tower("qwen3vl_merger", _QWEN_PREFIX, _QWEN | _QWEN3_OWN, "mm.2.weight", heads=16, fixed=_QWEN_FIXED)

# By the whole model's `model_type`.
TOWERS = {
    "gemma3": GEMMA3,
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "qwen2_vl": QWEN2,
    "qwen2_5_vl": QWEN25,
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3,
    "qwen3_5": QWEN3,
    "qwen3_5_moe": QWEN3,
}
