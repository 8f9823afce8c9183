"""All that narrowcast knows about models, as data. Patterns are searched for in `.layer.name.`, dots included."""

from dataclasses import dataclass

TOWERS = (
    "visual|vision|vision_tower|vision_model|vision_encoder|vision_backbone|image_encoder|vpm|audio_tower|audio_model"
    "|audio_encoder|multi_modal_projector|mm_projector|vision_projector|vision_adapter|connector|resampler"
)

# What stays dense in every model, and why. The first match gives the reason.
DENSE = {
    "vision or audio tower": rf"\.({TOWERS})\.",
    "draft (MTP) layer": r"\.(mtp|mtp_layers|mtp_block|nextn|eh_proj)\.",
    "output head": r"\.(lm_head|shared_head|embed_out|classifier|score|cls|lm_heads)\.",
    "embedding": (
        r"\.[^.]*(embed|_emb\.|time_emb|rel_pos|pos_bias|position_bias|codebook)"
        r"|\.(wte|wpe|emb|relative_attention_bias)\.|^\.([^.]+\.)?shared\.$"
    ),
    "norm": r"\.([^.]*norm[^.]*|ln|ln_[^.]+)\.$",
    "router": r"\.(gate|router|shared_expert_gate|coefficient|gate\.wg|router\.[^.]+|router_gate)\.$",
    "convolution": r"\.[^.]*conv[^.]*\.$",
    "small gate of a recurrent or sparse layer": r"\.(in_proj_(a|b|ba)|dt_proj|x_proj|indexer\.weights_proj)\.$",
    "adapter": r"\.lora_(A|B|up|down)\.",
}

# Those of the above that loaders build as something other than a linear layer, whatever a config says.
NOT_LINEAR = ("embedding", "norm", "router", "convolution")

# Layers that are often made as zeros, so that a new block or branch at first changes nothing.
STARTS_AT_ZERO = (
    r"\.(o_proj|out_proj|proj_out|to_out(\.0)?|to_add_out|down_proj|c_proj|proj|dense|dense_4h_to_h|o|wo|w2|fc2|linear2"
    r"|net\.2|ffn\.2|mlp\.2|conv[23]|out_layers\.3|bn[23]|(before|after)_proj|(add_)?[kv]_(img|proj_img)|add_[kv]_proj"
    r"|to_[kv]_ip(\.\d+)?|gate|router)\.$|lora|adapter|zero|controlnet|modulation|adaLN|_mod\.|norm\w*\.linear"
    r"|final_layer|conv_out|\.out\.2\.|head\.head|hint_block|middle_block_out|pos_emb|position"
)
TABLES = r"embed|_emb\.|\.(wte|wpe|lm_head|shared|output|head|decoder|token_embd)\.$"  # often padded with rows of zeros
NEVER_ZERO = (
    r"\.([qkv]_proj|(to_)?(q|k|v|qkv)|w[qkv13]|query|key|value|qkv_proj|query_key_value|c_attn|(gate|up|gate_up)_proj"
    r"|fc1|c_fc|embed_tokens|word_embeddings|tok_embeddings|wte|shared|lm_head"
    r"|net\.0\.proj|ffn\.0|(intermediate|pooler)\.dense|patch_embedding|context_embedder)\.$"
)

# What only some blocks of a sound model have.
ONLY_SOME_BLOCKS = r"sampl|shortcut|skip|relative_attention_bias|pre_ln|attn_norm|inv_freq|_scale$|time_conv"

# Siblings that runtimes merge into one matrix.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q", "k", "v"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_b", "in_proj_a"),
    ("in_proj_qkv", "in_proj_z"),
)

# Here queries and keys have different inputs, so nothing is merged.
CROSS_ATTENTION = ("attn2", "cross_attn", "encoder_attn", "cross_attention", "crossattention", "EncDecAttention")

# What loaders put before, or take from, the names in a checkpoint.
WRAPPERS = ("model", "language_model", "text_model", "transformer", "thinker", "bert", "roberta", "distilbert", "vit")


# The components of a pipeline that are quantized unless a recipe says otherwise.
DENOISERS = ("transformer", "transformer_2", "unet")


@dataclass(frozen=True)
class Family:
    """Where a model departs from the above. `kinds` are values of `model_type` or `_class_name` in its config."""

    name: str
    kinds: tuple[str, ...] = ()
    signature: str | None = None  # a tensor name that gives it away where there is no config
    dense: tuple[tuple[str, str], ...] = ()  # reason and pattern
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked_experts: bool = False  # transformers loads its experts only as stacks of [in, out] matrices
    turned_by_shape: bool = False  # but it turns a stack only where the shape shows the need, so never a square one
    interleaved: bool = False  # gate and up alternate, row by row
    unserved_experts: bool = False  # no runtime is known to load its experts one by one
    reads_weight: bool = False  # transformers touches `.weight` while loading, which packed codes do not have
    transformers_only: bool = False  # no other runtime serves it
    blocks: str | None = None  # a diffusion model's lists of blocks; nothing outside them is quantized
    diffusers_classes: tuple[str, ...] = ()
    native_signature: str | None = None  # a tensor that only its authors' naming has, where there are two
    names: tuple[tuple[str, str], ...] = ()  # native and diffusers prefixes; * is a block


# They turn the timestep into every block's gains, so an error there reaches all tokens alike.
_MODULATION = (("modulation", r"\.((img|txt)_mod|modulation|adaLN_modulation|norm1?(_context)?\.linear)\."),)

_WAN_NAMES = (
    *(
        (f"*.{native}.{old}", f"*.{diffusers}.{new}")
        for native, diffusers in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for old, new in {
            "q": "to_q",
            "k": "to_k",
            "v": "to_v",
            "o": "to_out.0",
            "norm_q": "norm_q",
            "norm_k": "norm_k",
            "k_img": "add_k_proj",
            "v_img": "add_v_proj",
            "norm_k_img": "norm_added_k",
        }.items()
    ),
    ("*.ffn.0", "*.ffn.net.0.proj"),
    ("*.ffn.2", "*.ffn.net.2"),
    ("*.norm3", "*.norm2"),
    ("*.modulation", "*.scale_shift_table"),
    ("*.before_proj", "*.proj_in"),
    ("*.after_proj", "*.proj_out"),
    ("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
    ("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
    ("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
    ("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
    ("time_projection.1", "condition_embedder.time_proj"),
    ("img_emb.proj.0", "condition_embedder.image_embedder.norm1"),
    ("img_emb.proj.1", "condition_embedder.image_embedder.ff.net.0.proj"),
    ("img_emb.proj.3", "condition_embedder.image_embedder.ff.net.2"),
    ("img_emb.proj.4", "condition_embedder.image_embedder.norm2"),
    ("img_emb.emb_pos", "condition_embedder.image_embedder.pos_embed"),
    ("head.head", "proj_out"),
    ("head.modulation", "scale_shift_table"),
)
_TWO_STREAMS = "(double|single)_blocks|(single_)?transformer_blocks"

FAMILIES = (
    Family(
        "Wan",
        ("WanModel", "VaceWanModel"),
        signature=r"(^|\.)(blocks\.0\.(self|cross)_attn\.q\.|condition_embedder\.time_proj\.|head\.modulation$)",
        dense=(("joins the control branch to the model", r"\.((before|after)_proj|proj_in|proj_out)\.$"),),
        blocks="(vace_)?blocks",
        diffusers_classes=("WanTransformer3DModel", "WanVACETransformer3DModel"),
        native_signature=r"blocks\.\d+\.(self_attn|cross_attn|ffn\.\d)\.",
        names=_WAN_NAMES,
    ),
    Family(
        "HunyuanVideo",
        signature=r"(^|\.)(txt_in\.individual_token_refiner|context_embedder\.token_refiner|double_blocks\.0\.img_attn_)",
        dense=(*_MODULATION, ("text refiner", r"token_refiner\.")),
        blocks=_TWO_STREAMS,
        diffusers_classes=("HunyuanVideoTransformer3DModel", "HunyuanVideo15Transformer3DModel"),
        native_signature=r"(^|\.)(double|single)_blocks\.",
    ),
    Family(
        "Flux",
        signature=r"(^|\.)(double_blocks\.0\.img_attn\.|single_blocks\.0\.linear1\.|single_transformer_blocks\.0\.)",
        dense=_MODULATION,
        blocks=_TWO_STREAMS,
        diffusers_classes=("FluxTransformer2DModel", "Flux2Transformer2DModel"),
        native_signature=r"(^|\.)(double|single)_blocks\.",
    ),
    Family(
        "Qwen-Image",
        signature=r"(^|\.)transformer_blocks\.0\.img_mlp\.",
        dense=_MODULATION,
        blocks="transformer_blocks",
        diffusers_classes=("QwenImageTransformer2DModel",),
    ),
    Family(
        "Z-Image",
        signature=r"(^|\.)noise_refiner\.0\.attention\.",
        dense=_MODULATION,
        blocks="layers|noise_refiner|context_refiner",
        diffusers_classes=("ZImageTransformer2DModel",),
        native_signature=r"\.attention\.qkv\.",
    ),
    Family(
        "GPT-2",
        ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"),
        signature=r"(^|\.)h\.0\.attn\.c_attn\.weight$",
        dense=(("Conv1D layer, stored [in, out], which no loader quantizes", r"\.(c_attn|q_attn|c_proj|c_fc)\.$"),),
    ),
    Family(
        "gpt-oss",
        ("gpt_oss", "openai_privacy_filter"),
        signature=r"\.experts\.gate_up_proj_bias$",
        stacked_experts=True,
        interleaved=True,
        unserved_experts=True,
    ),
    Family("T5", ("t5", "mt5", "umt5", "longt5", "switch_transformers"), reads_weight=True, transformers_only=True),
    Family("Mamba", ("mamba", "mamba2", "falcon_mamba"), reads_weight=True),
    Family("Falcon", ("falcon",), reads_weight=True),
    Family("StarCoder", ("gpt_bigcode",), reads_weight=True),
    Family("nanochat", ("nanochat",), reads_weight=True),
    Family("Llama 4", ("llama4", "llama4_text"), stacked_experts=True),
    Family("Qwen3-VL-MoE", ("qwen3_vl_moe", "qwen3_vl_moe_text"), stacked_experts=True, turned_by_shape=True),
    Family("Mixtral", ("mixtral", "phimoe", "minimax", "minimax_m2"), expert_names=("w1", "w3", "w2")),
)

GENERIC = Family("generic")
