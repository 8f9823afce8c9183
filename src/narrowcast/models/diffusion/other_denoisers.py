"""The rest of ComfyUI's list, under the names that it loads. Each is known by a tensor that its loader looks for."""

import re

from narrowcast.models.family import Family

_START = r"^((model\.)?diffusion_model\.|model\.model\.|model\.|net\.)?"


def _known_by(name: str, tensor: str, blocks: str, comfy_gguf: str | None = None) -> Family:
    return Family(name, signature=_START + re.escape(tensor), blocks=blocks, comfy_gguf=comfy_gguf)


_REFINED = "layers|noise_refiner|context_refiner|ref_image_refiner"
_PIXELS = "patch_blocks"

OTHER_DENOISERS = (
    _known_by("ACE-Step", "genre_embedder.", "transformer_blocks"),
    _known_by("ACE-Step 1.5", "encoder.lyric_encoder.layers.0.", "layers"),
    _known_by("Anima", "llm_adapter.blocks.0.", "blocks", "cosmos"),
    _known_by("AuraFlow", "double_layers.0.attn.w1q.", "(double|single)_layers", "aura"),
    _known_by("Boogu", "double_stream_layers.0.img_instruct_attn.", rf"(double|single)_stream_layers|{_REFINED}"),
    _known_by("CogVideoX", "blocks.0.norm1.linear.", "blocks"),
    _known_by("Cosmos", "blocks.block0.blocks.0.", "blocks"),
    _known_by("Cosmos Predict2", "blocks.0.mlp.layer1.", "blocks", "cosmos"),
    _known_by("ERNIE-Image", "layers.0.mlp.linear_fc2.", "layers"),
    _known_by("HiDream-O1", "t_embedder1.mlp.0.", "layers"),
    _known_by("Hunyuan3D 2", "latent_in.", "(double|single)_blocks"),
    _known_by("HunyuanDiT", "mlp_t5.0.", "blocks"),
    _known_by("Hunyuan3D 2.1", "blocks.0.attn1.k_norm.", "blocks"),
    _known_by("Ideogram 4", "embed_image_indicator.", "layers"),
    _known_by("JoyImage", "double_blocks.0.attn.img_attn_qkv.", "double_blocks"),
    _known_by(
        "Kandinsky 5", "visual_transformer_blocks.0.cross_attention.key_norm.", "(visual|text)_transformer_blocks"
    ),
    Family("Krea 2", signature=_START + r"txtfusion\.projector\.", blocks="blocks", linear=r"\.(attn|mlp)\.gate\.$"),
    _known_by("Lens", "transformer_blocks.0.img_mlp.w1.", "transformer_blocks"),
    _known_by("Mochi", "t5_yproj.", "blocks"),
    _known_by("OmniGen2", "time_caption_embed.timestep_embedder.", _REFINED),
    _known_by("PiD", "lq_proj.latent_proj.0.", _PIXELS),
    _known_by("PixArt", "t_block.1.", "blocks"),
    _known_by("PixelDiT", "core.pixel_embedder.", _PIXELS),
    _known_by("Qwen-Image 2.1", "txt_in.text_norm.", "transformer_blocks"),
    _known_by("SeedVR2", "blocks.0.mlp.vid.proj_in", "blocks"),
    _known_by("Stable Audio", "transformer.rotary_pos_emb.inv_freq", "layers"),
    _known_by("Stable Cascade", "clf.1.", "(down|up)_blocks"),
    _known_by("TripoSplat", "cam_out_layer.", "blocks"),
)
