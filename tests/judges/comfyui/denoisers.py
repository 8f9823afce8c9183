"""A tiny model of each family and variant, as ComfyUI's configs describe it."""

from dataclasses import dataclass, field

import torch


@dataclass
class Tiny:
    family: str
    config: dict
    forced: dict = field(default_factory=dict)  # where detection assumes the real size
    as_if: dict = field(default_factory=dict)  # the real sizes, where ComfyUI tells models apart by them
    header: dict | None = None  # saved in the file as `config`
    inputs: dict | None = None  # the shape of each, or its value; with none, only the weights are compared
    variant: str = ""
    prefix: str = ""  # of its published files' names
    spelling: dict = field(default_factory=dict)  # from ComfyUI's names to theirs
    extras: dict = field(default_factory=dict)  # tensors beside the denoiser, which make it a whole checkpoint

    def arguments(self):
        generator, given = torch.Generator().manual_seed(1), {"timestep": torch.tensor([0.5])} | self.inputs

        def made(value):
            if isinstance(value, list):
                return list(map(made, value))
            return torch.randn(value, generator=generator) if isinstance(value, tuple) else value

        options = {name: made(value) for name, value in given.items()}
        return (options.pop("x"), options.pop("timestep")), options


_IMAGE, _VIDEO, _TEXT = (1, 16, 4, 4), (1, 16, 1, 4, 4), (1, 5, 64)
_GUIDED = {"x": _IMAGE, "context": _TEXT, "y": (1, 64), "guidance": torch.tensor([3.0])}

_WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 256, "ffn_dim": 256, "num_heads": 2, "num_layers": 1}
_WAN |= {"in_dim": 16, "out_dim": 16}
_WAN_TEXT = {"text_dim": 64}


def _wan(variant, inputs=None, **sizes):
    inputs = inputs and {"x": (1, sizes.get("in_dim", 16), 1, 4, 4), "context": _TEXT} | inputs
    return Tiny("Wan", _WAN | {"model_type": variant} | sizes, _WAN_TEXT, inputs=inputs, variant=variant)


_STREAMS = {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]}
_STREAMS |= {"mlp_ratio": 4, "in_channels": 16, "out_channels": 16, "context_in_dim": 64, "qkv_bias": True}
_FLUX = _STREAMS | {"image_model": "flux", "theta": 10000, "patch_size": 2, "vec_in_dim": 64, "txt_ids_dims": []}
_FLUX_2 = _FLUX | {"image_model": "flux2", "axes_dim": [32] * 4, "mlp_ratio": 3, "theta": 2000, "patch_size": 1}
_FLUX_2 |= {"in_channels": 128, "out_channels": 128, "global_modulation": True, "mlp_silu_act": True}
_FLUX_2 |= {"qkv_bias": False, "ops_bias": False, "txt_ids_dims": [3], "vec_in_dim": None, "guidance_embed": True}
_OVIS = _FLUX | {"guidance_embed": False, "vec_in_dim": None, "yak_mlp": True, "txt_norm": True, "txt_ids_dims": [1, 2]}
_CHROMA = _FLUX | {"image_model": "chroma", "in_channels": 64, "out_channels": 64, "in_dim": 64, "n_layers": 5}
_RADIANCE = {"image_model": "chroma_radiance", "in_channels": 3, "out_channels": 3, "nerf_hidden_size": 16}
_RADIANCE |= {"nerf_mlp_ratio": 1, "nerf_depth": 1, "nerf_max_freqs": 8, "nerf_tile_size": 512, "vec_in_dim": None}
_RADIANCE |= {"nerf_final_head_type": "conv", "nerf_embedder_dtype": torch.float32, "use_x0": False}
_RADIANCE |= {"use_sequential_txt_ids": False}
_HUNYUAN = _STREAMS | {"image_model": "hunyuan_video", "patch_size": [1, 2, 2], "theta": 256, "vec_in_dim": 768}
_HUNYUAN |= dict.fromkeys(("meanflow", "meanflow_sum", "byt5", "use_cond_type_embedding"), False)
_HUNYUAN |= {"vision_in_dim": None, "guidance_embed": True}
_HUNYUAN_IMAGE = {"patch_size": [1, 1], "axes_dim": [64, 64], "vec_in_dim": None, "byt5": True, "meanflow": True}
_HUNYUAN_15 = _HUNYUAN | {"depth_single_blocks": 0, "vec_in_dim": None, "guidance_embed": False, "byt5": True}
_HUNYUAN_15 |= {"use_cond_type_embedding": True, "vision_in_dim": 1152, "meanflow_sum": True}

_TENCENT = {"_attn.qkv": "_attn_qkv", "_attn.proj": "_attn_proj", "_mod.lin.": "_mod.linear."}
_TENCENT |= {"_mlp.0.": "_mlp.fc1.", "_mlp.2.": "_mlp.fc2."}

_LUMINA = {"image_model": "lumina2", "dim": 256, "n_layers": 2, "cap_feat_dim": 64, "in_channels": 16}
_LUMINA |= {"patch_size": 2, "qk_norm": True}
_LUMINA_HEADS = {"n_heads": 2, "n_kv_heads": 2, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512]}
_Z_IMAGE = _LUMINA_HEADS | {"rope_theta": 256, "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True}
_Z_IMAGE |= {"time_scale": 1000, "pad_tokens_multiple": 32}
_COUNTED = {"x": _IMAGE, "context": _TEXT, "num_tokens": 5}

_LTX_2 = {"num_attention_heads": 32, "audio_num_attention_heads": 4, "attention_head_dim": 8}
_LTX_2 |= {"audio_attention_head_dim": 64, "cross_attention_dim": 256, "audio_cross_attention_dim": 256}
_LTX_2 |= {"caption_channels": 128, "rope_type": "split", "use_middle_indices_grid": True}
_LTX_2 |= {"causal_temporal_positioning": True, "connector_num_attention_heads": 2}
_LTX_2 |= {"connector_attention_head_dim": 64, "connector_num_layers": 1}

_SD3 = {"depth": 4, "in_channels": 16, "out_channels": 16, "patch_size": 2, "input_size": None, "adm_in_channels": 64}
_SD3 |= {"num_patches": 64, "pos_embed_max_size": 8, "pos_embed_scaling_factor": None, "qk_norm": "rms"}
_SD3 |= {"x_block_self_attn_layers": [0]}
_SD3["context_embedder_config"] = {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 256}}

_HIDREAM = {"image_model": "hidream", "attention_head_dim": 128, "axes_dims_rope": [64, 32, 32], "in_channels": 16}
_HIDREAM |= {"out_channels": 16, "patch_size": 2, "num_routed_experts": 4, "num_activated_experts": 2}
_HIDREAM_SIZES = {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 1, "caption_channels": [64, 64]}
_HIDREAM_SIZES |= {"llama_layers": [0, 1], "text_emb_dim": 64}

_UNET = {"use_checkpoint": False, "image_size": 32, "use_spatial_transformer": True, "legacy": False}
_UNET |= {"in_channels": 4, "out_channels": 4, "model_channels": 64, "context_dim": 256}
_UNET |= {"use_temporal_resblock": False, "use_temporal_attention": False, "transformer_depth_middle": 1}
_SDXL = _UNET | {"num_classes": "sequential", "adm_in_channels": 64, "use_linear_in_transformer": True}
_SDXL |= {"num_res_blocks": [2] * 3, "channel_mult": [1, 1, 2], "transformer_depth": [0, 0, 1, 1, 1, 1]}
_SDXL |= {"transformer_depth_output": [0] * 3 + [1] * 6}
_REAL_SDXL = {"model_channels": 320, "context_dim": 2048, "adm_in_channels": 2816}
_REAL_SDXL |= {"transformer_depth": [0, 0, 2, 2, 10, 10]}
_SD1 = _UNET | {"adm_in_channels": None, "use_linear_in_transformer": False, "num_res_blocks": [2] * 4}
_SD1 |= {"channel_mult": [1] * 4, "transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
_LATENT = {"x": (1, 4, 8, 8), "context": (1, 5, 256)}

DENOISERS = [
    _wan("t2v", {"clip_fea": None}),
    _wan("i2v", {"clip_fea": (1, 257, 1280)}, in_dim=36),
    _wan("vace", {"vace_context": (1, 1, 96, 1, 4, 4), "vace_strength": [1.0]}, vace_in_dim=96, vace_layers=1),
    _wan("camera", in_dim=32),
    _wan("s2v"),
    _wan("humo", in_dim=36),
    _wan("animate", in_dim=36, num_layers=5),
    _wan("scail", in_dim=20),
    Tiny("Flux", _OVIS, inputs=_GUIDED | {"y": None}, variant="Ovis"),
    Tiny("Flux", _FLUX | {"guidance_embed": True}, inputs=_GUIDED),
    Tiny("Flux 2", _FLUX_2, inputs=_GUIDED | {"x": (1, 128, 2, 2), "y": None}),
    Tiny("Chroma", _CHROMA | _RADIANCE, {"out_dim": 256, "hidden_dim": 128} | _RADIANCE, variant="Radiance"),
    Tiny("Chroma", _CHROMA | {"vec_in_dim": None}, {"out_dim": 256, "hidden_dim": 128}, inputs=_GUIDED),
    Tiny("HunyuanVideo", _HUNYUAN | _HUNYUAN_IMAGE, variant="HunyuanImage 2.1"),
    Tiny("HunyuanVideo", _HUNYUAN, inputs=_GUIDED | {"x": _VIDEO, "y": (1, 768)}),
    Tiny("HunyuanVideo 1.5", _HUNYUAN_15 | {"meanflow": True}, variant="distilled", spelling=_TENCENT),
    Tiny("HunyuanVideo 1.5", _HUNYUAN_15, inputs={"x": _VIDEO, "context": _TEXT}),
    Tiny(
        "Qwen-Image",
        {"image_model": "qwen_image", "in_channels": 64, "num_layers": 2},
        {"num_attention_heads": 2, "joint_attention_dim": 64},
        inputs={"x": _VIDEO, "context": _TEXT},
    ),
    Tiny("Z-Image", _LUMINA, _Z_IMAGE, inputs=_COUNTED),
    Tiny("Lumina 2", _LUMINA, _LUMINA_HEADS | {"n_kv_heads": 1}, inputs=_COUNTED),
    Tiny(
        "LTX-Video",
        {"image_model": "ltxv", "num_layers": 1, "attention_head_dim": 8, "cross_attention_dim": 256},
        {"caption_channels": 64},
        inputs={"x": (1, 128, 1, 2, 2), "context": _TEXT, "attention_mask": None},
    ),
    Tiny(
        "LTX-2",
        {"image_model": "ltxav", "num_layers": 1},
        _LTX_2,
        header={"transformer": _LTX_2},
        inputs={"x": [(1, 128, 1, 2, 2), (1, 8, 4, 16)], "context": (1, 5, 256), "attention_mask": None},
    ),
    Tiny("SD3", _SD3, inputs={"x": _IMAGE, "context": _TEXT, "y": (1, 64)}),
    Tiny(
        "HiDream",
        _HIDREAM,
        _HIDREAM_SIZES,
        inputs={"x": _IMAGE, "context": _TEXT, "y": (1, 64), "encoder_hidden_states_llama3": (1, 2, 5, 64)},
    ),
    Tiny("SDXL", _SDXL, as_if=_REAL_SDXL, inputs=_LATENT | {"y": (1, 64)}),
    Tiny("SD 1 and 2", _SD1, as_if={"model_channels": 320, "context_dim": 768}, inputs=_LATENT),
]
