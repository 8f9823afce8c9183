"""Tiny denoisers in diffusers' own classes. Every layer in a block is a multiple of 128 on both sides."""

from typing import NamedTuple

import diffusers
import torch


class Tiny(NamedTuple):
    family: str
    kind: str  # diffusers' class
    config: dict
    inputs: dict  # a tuple is the shape of a random tensor
    variant: str = ""

    def save(self, folder):
        """With random weights, of a size at which each layer shows in the output."""
        torch.manual_seed(0)
        model = getattr(diffusers, self.kind)(**self.config)
        for name, parameter in model.named_parameters():
            parameter.data = random_values(name, parameter.shape)
        model.save_pretrained(folder)

    def arguments(self, dtype):
        torch.manual_seed(1)
        return _filled(self.inputs, dtype)


def random_values(name, shape):
    values = torch.randn(shape)
    if len(shape) > 1:
        return (values / values[0].numel() ** 0.5).bfloat16()
    return (values / 10 + (not name.endswith("bias"))).bfloat16()


def _filled(value, dtype):
    if isinstance(value, tuple):
        return torch.randn(value).bfloat16().to(dtype)
    if isinstance(value, dict):
        return {name: _filled(item, dtype) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, dtype) for item in value]
    return value.to(dtype) if torch.is_tensor(value) else value


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}
_BLOCKS = _HEADS | {"num_layers": 2}
_STREAMS = _BLOCKS | {"num_single_layers": 2, "joint_attention_dim": 128}
_WAN = _BLOCKS | {"ffn_dim": 256, "text_dim": 128, "freq_dim": 32, "rope_max_seq_len": 32}
_LTX = _BLOCKS | {"cross_attention_dim": 256, "caption_channels": 128}
_UNET = {
    "block_out_channels": (32, 128),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 128,
}
_SDXL = {
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
}

_STEP, _MASK = torch.tensor([0.5]), torch.ones(1, 5)
_TEXT = {"timestep": _STEP, "encoder_hidden_states": (1, 5, 128)}
_VIDEO = _TEXT | {"hidden_states": (1, 16, 1, 4, 4)}
_TOKENS = _TEXT | {"hidden_states": (1, 4, 64), "img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(5, 3)}
_POOLED = {"pooled_projections": (1, 128)}
_GRID = {"hidden_states": (1, 4, 128), "num_frames": 1, "height": 2, "width": 2}
_LATENT = _TEXT | {"sample": (1, 4, 4, 4)}

DENOISERS = (
    Tiny("Wan", "WanTransformer3DModel", _WAN, _VIDEO),
    Tiny(
        "Wan",
        "WanTransformer3DModel",
        _WAN | {"image_dim": 128, "added_kv_proj_dim": 256},
        _VIDEO | {"encoder_hidden_states": (1, 512, 128), "encoder_hidden_states_image": (1, 3, 128)},
        "i2v",
    ),
    Tiny(
        "Wan",
        "WanVACETransformer3DModel",
        _WAN | {"vace_layers": [0, 1]},
        _VIDEO | {"control_hidden_states": (1, 96, 1, 4, 4)},
        "vace",
    ),
    Tiny(
        "Flux",
        "FluxTransformer2DModel",
        _STREAMS | {"pooled_projection_dim": 128, "guidance_embeds": True},
        _TOKENS | _POOLED | {"guidance": _STEP},
    ),
    Tiny(
        "Flux 2",
        "Flux2Transformer2DModel",
        _STREAMS,
        _TEXT
        | {"hidden_states": (1, 4, 128), "img_ids": torch.zeros(4, 4), "txt_ids": torch.zeros(5, 4), "guidance": _STEP},
    ),
    Tiny(
        "Flux 2",
        "Flux2Transformer2DModel",
        _STREAMS | {"guidance_embeds": False},
        _TEXT | {"hidden_states": (1, 4, 128), "img_ids": torch.zeros(4, 4), "txt_ids": torch.zeros(5, 4)},
        "klein",
    ),
    Tiny(
        "Chroma",
        "ChromaTransformer2DModel",
        _STREAMS | {"approximator_hidden_dim": 128, "approximator_layers": 1},
        _TOKENS,
    ),
    Tiny(
        "Qwen-Image",
        "QwenImageTransformer2DModel",
        _BLOCKS | {"joint_attention_dim": 128},
        _TEXT | {"hidden_states": (1, 4, 64), "img_shapes": [[[1, 2, 2]]]},
    ),
    Tiny(
        "Z-Image",
        "ZImageTransformer2DModel",
        {"dim": 384, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 128},
        {"x": [(16, 1, 4, 4)], "t": _STEP, "cap_feats": [(5, 128)]},
    ),
    Tiny(
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        _BLOCKS
        | {"num_single_layers": 2, "num_refiner_layers": 1, "text_embed_dim": 128, "pooled_projection_dim": 128},
        _VIDEO | _POOLED | {"encoder_attention_mask": _MASK, "guidance": _STEP},
    ),
    Tiny(
        "HunyuanVideo 1.5",
        "HunyuanVideo15Transformer3DModel",
        _BLOCKS | {"num_refiner_layers": 1, "text_embed_dim": 128, "text_embed_2_dim": 128, "image_embed_dim": 128},
        _TEXT
        | {"hidden_states": (1, 65, 1, 2, 2), "encoder_attention_mask": _MASK, "image_embeds": (1, 3, 128)}
        | {"encoder_hidden_states_2": (1, 5, 128), "encoder_attention_mask_2": _MASK},
    ),
    Tiny(
        "SD3",
        "SD3Transformer2DModel",
        _BLOCKS
        | {"joint_attention_dim": 128, "caption_projection_dim": 256, "pooled_projection_dim": 128, "sample_size": 8}
        | {"pos_embed_max_size": 8, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        _TEXT | _POOLED | {"hidden_states": (1, 16, 4, 4)},
    ),
    Tiny("LTX-Video", "LTXVideoTransformer3DModel", _LTX, _TEXT | _GRID | {"encoder_attention_mask": _MASK}),
    Tiny(
        "LTX-2",
        "LTX2VideoTransformer3DModel",
        _LTX | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 128},
        _TEXT
        | _GRID
        | {"audio_hidden_states": (1, 4, 128), "audio_encoder_hidden_states": (1, 5, 128), "audio_num_frames": 4},
    ),
    Tiny(
        "HiDream",
        "HiDreamImageTransformer2DModel",
        _BLOCKS
        | {"num_single_layers": 1, "caption_channels": [128, 128], "text_emb_dim": 128, "llama_layers": [0, 1, 2]}
        | {"patch_size": 2, "in_channels": 16, "axes_dims_rope": (64, 32, 32), "max_resolution": (4, 4)}
        | {"num_routed_experts": 2},
        {"hidden_states": (1, 16, 4, 4), "timesteps": _STEP, "pooled_embeds": (1, 128)}
        | {"encoder_hidden_states_t5": (1, 5, 128), "encoder_hidden_states_llama3": (3, 1, 5, 128)},
    ),
    Tiny(
        "SDXL",
        "UNet2DConditionModel",
        _UNET | _SDXL,
        _LATENT | {"added_cond_kwargs": {"text_embeds": (1, 32), "time_ids": (1, 6)}},
    ),
    Tiny("SD 1 and 2", "UNet2DConditionModel", _UNET, _LATENT),
)
