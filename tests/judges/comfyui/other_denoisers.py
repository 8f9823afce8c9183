"""The rest of ComfyUI's list. Their weights are compared as ComfyUI holds them, and they are not run."""

import torch

from judges.comfyui.denoisers import Tiny


def _tiny(family, kind, prefix="", extras=None, **sizes):
    config = {"image_model": kind} if isinstance(kind, str) else kind
    return Tiny(family, config, sizes, prefix=prefix, extras=extras or {})


_COSMOS = {"max_img_h": 8, "max_img_w": 8, "max_frames": 4, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1}
_COSMOS |= {"model_channels": 256, "num_blocks": 1, "num_heads": 2, "pos_emb_cls": "rope3d", "use_adaln_lora": True}
_COSMOS |= {"crossattn_emb_channels": 256, "in_channels": 16, "extra_per_block_abs_pos_emb": False}
_OMNIGEN = {"hidden_size": 256, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
_OMNIGEN |= {"axes_dim_rope": [32, 48, 48]}
_PIXELS = {"hidden_size": 128, "num_groups": 2, "patch_depth": 2, "pixel_depth": 1, "pixel_attn_hidden_size": 64}
_PIXELS |= {"pixel_num_groups": 1, "txt_embed_dim": 64, "patch_size": 4}
_SMALL_LLM = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
_SMALL_LLM |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_SMALL_TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 1, "out_hidden_size": 128}
_SMALL_TOWER |= {"deepstack_visual_indexes": []}
_SECONDS = {"0.weights": (128,), "1.weight": (768, 257), "1.bias": (768,)}
_CONDITIONERS = {
    f"conditioner.conditioners.seconds_{kind}.embedder.embedding.{name}": torch.zeros(shape)
    for kind in ("start", "total")
    for name, shape in _SECONDS.items()
}
_CASCADE = {"c_cond": 128, "c_hidden": [128, 128], "nhead": [2, 2], "blocks": [[1, 1], [1, 1]]}

OTHERS = [
    _tiny(
        "ACE-Step",
        {"audio_model": "ace"},
        num_layers=1,
        inner_dim=128,
        mlp_ratio=2.5,
        attention_head_dim=64,
        num_attention_heads=2,
        ssl_names=[],
        ssl_latent_dims=[],
        ssl_encoder_depths=[],
        lyric_encoder_vocab_size=8,
    ),
    _tiny(
        "ACE-Step 1.5",
        {"audio_model": "ace1.5"},
        hidden_size=128,
        encoder_hidden_size=128,
        intermediate_size=128,
        encoder_intermediate_size=128,
        num_heads=1,
        num_kv_heads=1,
        encoder_num_heads=1,
        fsq_dim=128,
        num_dit_layers=1,
        num_lyric_layers=1,
        num_timbre_layers=1,
        num_tokenizer_layers=1,
    ),
    _tiny("Anima", "anima", "net.", **_COSMOS),
    _tiny("AuraFlow", {"cond_seq_dim": 2048}, dim=256, n_layers=3, n_double_layers=2, n_heads=2, global_conddim=256),
    _tiny("Boogu", "boogu", **_OMNIGEN, num_double_stream_layers=1, instruction_feat_dim=64),
    _tiny(
        "CogVideoX",
        "cogvideox",
        num_attention_heads=2,
        num_layers=1,
        text_embed_dim=64,
        in_channels=16,
        time_embed_dim=128,
        use_rotary_positional_embeddings=True,
    ),
    _tiny("Cosmos", {"image_model": "cosmos", "in_channels": 16}, "net.", **_COSMOS, affline_emb_norm=True),
    _tiny("Cosmos Predict2", {"image_model": "cosmos_predict2", "in_channels": 16}, "net.", **_COSMOS),
    _tiny("ERNIE-Image", "ernie", hidden_size=128, num_attention_heads=1, num_layers=1, ffn_hidden_size=128),
    _tiny("HiDream-O1", "hidream_o1", text_config_overrides=_SMALL_LLM, vision_config_overrides=_SMALL_TOWER),
    _tiny(
        "Hunyuan3D 2", "hunyuan3d2", hidden_size=128, num_heads=2, depth=1, depth_single_blocks=1, guidance_embed=True
    ),
    _tiny(
        "Hunyuan3D 2.1",
        "hunyuan3d2_1",
        hidden_size=128,
        num_heads=2,
        depth=4,
        num_moe_layers=1,
        num_experts=2,
        guidance_cond_proj_dim=None,
    ),
    _tiny("HunyuanDiT", "hydit", hidden_size=128, num_heads=2, depth=4, text_states_dim=128, text_states_dim_t5=64),
    _tiny("Ideogram 4", "ideogram4", num_layers=1, num_attention_heads=1, intermediate_size=128, llm_features_dim=64),
    _tiny("JoyImage", "joyimage", hidden_size=128, num_attention_heads=1, num_layers=1, text_dim=64),
    _tiny("Kandinsky 5", "kandinsky5", model_dim=128, ff_dim=128, num_text_blocks=1, num_visual_blocks=1),
    _tiny("Krea 2", "krea2", features=128, heads=1, kvheads=1, layers=1, txtdim=128, txtheads=1, txtkvheads=1),
    _tiny("Lens", "lens", num_layers=1, num_attention_heads=3, enc_hidden_dim=64),
    _tiny(
        "Mochi",
        "mochi_preview",
        depth=2,
        num_heads=2,
        hidden_size_x=256,
        hidden_size_y=256,
        use_t5=True,
        t5_feat_dim=64,
        in_channels=12,
        qk_norm=True,
        qkv_bias=False,
        learn_sigma=False,
        mlp_ratio_x=48,
    ),
    _tiny("OmniGen2", "omnigen2", **_OMNIGEN, text_feat_dim=64),
    _tiny("PiD", "pid", **_PIXELS, lq_hidden_dim=32, lq_num_res_blocks=1, lq_interval=2),
    _tiny("PixArt", "pixart_sigma", hidden_size=128, num_heads=2, depth=1, caption_channels=64, micro_condition=False),
    _tiny("PixelDiT", "pixeldit_t2i", "core.", **_PIXELS),
    _tiny(
        "SeedVR2",
        "seedvr2",
        norm_eps=1e-5,
        num_layers=32,
        mlp_type="swiglu",
        vid_dim=64,
        heads=1,
        vid_out_norm=True,
    ),
    _tiny(
        "Stable Audio",
        {"audio_model": "dit1.0"},
        "model.model.",
        _CONDITIONERS,
        embed_dim=128,
        num_heads=2,
        depth=1,
        cond_token_dim=128,
    ),
    _tiny("Stable Cascade", {"stable_cascade_stage": "c"}, **_CASCADE),
    _tiny("TripoSplat", "triposplat", model_channels=128, num_blocks=1, num_refiner_blocks=1, q_token_length=8),
]
