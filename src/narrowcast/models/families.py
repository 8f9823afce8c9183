"""Where a family of models departs from the tables in `roles` and `projections`, as data."""

from dataclasses import dataclass

from narrowcast.models.projections import DOWN, GATE, UP
from narrowcast.models.roles import Role


@dataclass(frozen=True)
class Family:
    name: str
    kinds: tuple[str, ...] = ()  # values of `model_type` or `_class_name` in its config
    signature: str | None = None  # a tensor name that gives it away where there is no config
    roles: tuple[Role, ...] = ()  # more kinds of layer that stay dense
    expert_names: tuple[str, str, str] = (GATE, UP, DOWN)
    stacked_experts: bool = False  # its checkpoints hold experts as stacks of [in, out] matrices
    never_single: bool = False  # and no runtime is known to load them one by one
    turned_by_shape: bool = False  # transformers turns a stack only where the shape shows the need: never a square one
    interleaved: bool = False  # gate and up alternate, row by row
    blocks: str | None = None  # a diffusion model's lists of blocks; nothing outside them is quantized
    diffusers_classes: tuple[str, ...] = ()
    native_signature: str | None = None  # a tensor that only its authors' naming has, where there are two
    names: tuple[tuple[str, str], ...] = ()  # native and diffusers prefixes; * is a block
    comfy_gguf: str | None = None  # ComfyUI-GGUF's name for it; tensors keep their native names there


# They turn the timestep into every block's gains, so an error there reaches all tokens alike.
_MODULATION = Role("modulation", r"\.((img|txt)_mod|modulation|adaLN_modulation|norm1?(_context)?\.linear)\.")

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

FAMILIES = [
    Family("Llama", ("llama",)),
    Family("Mistral", ("mistral",)),
    Family("Qwen2", ("qwen2",)),
    Family("Qwen3", ("qwen3",)),
    Family(
        "Wan",
        ("WanModel", "VaceWanModel"),
        signature=r"(^|\.)(blocks\.0\.(self|cross)_attn\.q\.|condition_embedder\.time_proj\.|head\.modulation$)",
        roles=(Role("joins the control branch to the model", r"\.((before|after)_proj|proj_in|proj_out)\.$"),),
        blocks="(vace_)?blocks",
        diffusers_classes=("WanTransformer3DModel", "WanVACETransformer3DModel"),
        native_signature=r"blocks\.\d+\.(self_attn|cross_attn|ffn\.\d)\.",
        names=_WAN_NAMES,
        comfy_gguf="wan",
    ),
    Family(
        "HunyuanVideo",
        signature=r"(^|\.)(txt_in\.individual_token_refiner|context_embedder\.token_refiner|double_blocks\.0\.img_attn_)",
        roles=(_MODULATION, Role("text refiner", r"token_refiner\.")),
        blocks=_TWO_STREAMS,
        diffusers_classes=("HunyuanVideoTransformer3DModel", "HunyuanVideo15Transformer3DModel"),
        native_signature=r"(^|\.)(double|single)_blocks\.",
        comfy_gguf="hyvid",
    ),
    Family(
        "Flux",
        signature=r"(^|\.)(double_blocks\.0\.img_attn\.|single_blocks\.0\.linear1\.|single_transformer_blocks\.0\.)",
        roles=(_MODULATION,),
        blocks=_TWO_STREAMS,
        diffusers_classes=("FluxTransformer2DModel", "Flux2Transformer2DModel"),
        native_signature=r"(^|\.)(double|single)_blocks\.",
        comfy_gguf="flux",
    ),
    Family(
        "Qwen-Image",
        signature=r"(^|\.)transformer_blocks\.0\.img_mlp\.",
        roles=(_MODULATION,),
        blocks="transformer_blocks",
        diffusers_classes=("QwenImageTransformer2DModel",),
        comfy_gguf="qwen_image",
    ),
    Family(
        "Z-Image",
        signature=r"(^|\.)noise_refiner\.0\.attention\.",
        roles=(_MODULATION,),
        blocks="layers|noise_refiner|context_refiner",
        diffusers_classes=("ZImageTransformer2DModel",),
        native_signature=r"\.attention\.qkv\.",
        comfy_gguf="lumina2",
    ),
    Family(
        "GPT-2",
        ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"),
        signature=r"(^|\.)h\.0\.attn\.c_attn\.weight$",
        roles=(Role("Conv1D layer, stored [in, out], which no loader quantizes", r"\.(c_attn|q_attn|c_proj|c_fc)\.$"),),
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
    Family("Mixtral", ("mixtral", "phimoe", "minimax", "minimax_m2"), expert_names=("w1", "w3", "w2")),
]

GENERIC = Family("generic")
