"""The families of denoisers. Signatures are tried in this order, so a family comes before the one that it grew from."""

from narrowcast.models.diffusion import name_maps
from narrowcast.models.family import Family
from narrowcast.models.roles import MODULATION, SHARED_MODULATION, Role

_TWO_STREAMS = "(double|single)_blocks|(single_)?transformer_blocks"
_NATIVE_STREAMS = r"(^|\.)(double|single)_blocks\."
_TEXT_REFINER = Role("text refiner", r"token_refiner\.")
_HUNYUAN = r"txt_in\.individual_token_refiner|context_embedder\.token_refiner|double_blocks\.0\.img_attn_"


def _unet(name: str, signature: str, comfy_gguf: str) -> Family:
    return Family(
        name,
        signature=signature,
        blocks="transformer_blocks",
        diffusers_classes=("UNet2DConditionModel",),
        native_signature=r"(^|\.)(input|middle|output)_blocks?\.",
        names=name_maps.UNET,
        comfy_gguf=comfy_gguf,
    )


DENOISER_FAMILIES = (
    Family(
        "Wan",
        ("WanModel", "VaceWanModel"),
        signature=r"(^|\.)(blocks\.0\.(self|cross)_attn\.q\.|condition_embedder\.time_proj\.|head\.modulation$)",
        roles=(Role("joins the control branch to the model", r"\.((before|after)_proj|proj_in|proj_out)\.$"),),
        blocks="(vace_)?blocks",
        diffusers_classes=("WanTransformer3DModel", "WanVACETransformer3DModel"),
        native_signature=r"blocks\.\d+\.(self_attn|cross_attn|ffn\.\d)\.",
        names=name_maps.WAN,
        comfy_gguf="wan",
    ),
    Family(
        "HunyuanVideo 1.5",
        signature=r"(^|\.)(double_blocks\.0\.img_attn_q\.|cond_type_embed(ding)?\.weight$)",
        roles=(MODULATION, _TEXT_REFINER),
        blocks=_TWO_STREAMS,
        diffusers_classes=("HunyuanVideo15Transformer3DModel",),
        native_signature=_NATIVE_STREAMS,
        comfy_gguf="hyvid",
    ),
    Family(
        "HunyuanVideo",
        signature=rf"(^|\.)({_HUNYUAN})",
        roles=(MODULATION, _TEXT_REFINER),
        blocks=_TWO_STREAMS,
        diffusers_classes=("HunyuanVideoTransformer3DModel",),
        native_signature=_NATIVE_STREAMS,
        names=name_maps.HUNYUAN_VIDEO,
        comfy_gguf="hyvid",
    ),
    Family(
        "Flux 2",
        signature=r"(^|\.)double_stream_modulation_img\.",
        roles=(SHARED_MODULATION,),
        blocks=_TWO_STREAMS,
        diffusers_classes=("Flux2Transformer2DModel",),
        native_signature=_NATIVE_STREAMS,
        names=name_maps.FLUX_2,
        comfy_gguf="flux",
    ),
    Family(
        "Chroma",
        signature=r"(^|\.)distilled_guidance_layer\.",
        blocks=_TWO_STREAMS,
        diffusers_classes=("ChromaTransformer2DModel",),
        native_signature=_NATIVE_STREAMS,
        names=name_maps.CHROMA,
        comfy_gguf="flux",
    ),
    Family(
        "Flux",
        signature=r"(^|\.)(double_blocks\.0\.img_attn\.|single_blocks\.0\.linear1\.|single_transformer_blocks\.0\.)",
        roles=(MODULATION,),
        blocks=_TWO_STREAMS,
        diffusers_classes=("FluxTransformer2DModel",),
        native_signature=_NATIVE_STREAMS,
        names=name_maps.FLUX,
        comfy_gguf="flux",
    ),
    Family(
        "Qwen-Image",
        signature=r"(^|\.)transformer_blocks\.0\.img_mlp\.",
        roles=(MODULATION,),
        blocks="transformer_blocks",
        diffusers_classes=("QwenImageTransformer2DModel",),
        comfy_gguf="qwen_image",
    ),
    Family(
        "Lumina 2",
        signature=r"(^|\.)noise_refiner\.0\.adaLN_modulation\.1\.",
        roles=(MODULATION,),
        blocks="layers|noise_refiner|context_refiner",
        comfy_gguf="lumina2",
    ),
    Family(
        "Z-Image",
        signature=r"(^|\.)noise_refiner\.0\.attention\.",
        roles=(MODULATION,),
        blocks="layers|noise_refiner|context_refiner",
        diffusers_classes=("ZImageTransformer2DModel",),
        native_signature=r"\.attention\.(qkv|out)\.",
        names=name_maps.Z_IMAGE,
        comfy_gguf="lumina2",
    ),
    Family(
        "SD3",
        signature=r"(^|\.)(joint_blocks\.0\.(x|context)_block\.|time_text_embed\.text_embedder\.)",
        roles=(MODULATION,),
        blocks="(joint|transformer)_blocks",
        diffusers_classes=("SD3Transformer2DModel",),
        native_signature=r"(^|\.)joint_blocks\.",
        names=name_maps.SD3,
        comfy_gguf="sd3",
    ),
    Family(
        "LTX-2",
        signature=r"(^|\.)(audio_adaln_single\.|transformer_blocks\.0\.audio_attn1\.)",
        roles=(Role("text connector", r"_embeddings_connector\."), Role("gate of the heads", r"\.to_gate_logits\.$")),
        blocks="transformer_blocks",
        diffusers_classes=("LTX2VideoTransformer3DModel",),
        native_signature=r"(^|\.)(patchify_proj|adaln_single)\.|\.q_norm\.",
        comfy_gguf="ltxv",
    ),
    Family(
        "LTX-Video",
        signature=r"(^|\.)(patchify_proj\.|time_embed\.emb\.timestep_embedder\.)",
        blocks="transformer_blocks",
        diffusers_classes=("LTXVideoTransformer3DModel",),
        native_signature=r"(^|\.)(patchify_proj|adaln_single)\.|\.q_norm\.",
        names=name_maps.LTX_VIDEO,
        comfy_gguf="ltxv",
    ),
    Family(
        "HiDream",
        signature=r"(^|\.)(caption_projection\.0\.linear\.|double_stream_blocks\.0\.block\.)",
        roles=(MODULATION,),
        blocks="(double|single)_stream_blocks",
        diffusers_classes=("HiDreamImageTransformer2DModel",),
        comfy_gguf="hidream",
    ),
    _unet("SDXL", r"(^|\.)(label_emb\.0\.0|add_embedding\.linear_1)\.weight$", "sdxl"),
    _unet("SD 1 and 2", r"(^|\.)(input_blocks\.0\.0|down_blocks\.0\.attentions\.0\.proj_in)\.weight$", "sd1"),
)
