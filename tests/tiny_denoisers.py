"""A tiny diffusers model of each family that has a map to its native names."""

import diffusers
import torch

WIDTH = 256
_HEADS = {"attention_head_dim": 128, "num_attention_heads": 2, "num_layers": 1}
_STREAMS = _HEADS | {"num_single_layers": 1}
_FLUX = _STREAMS | {"joint_attention_dim": 64}
_Z_IMAGE = {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 64}
_SD3 = {"sample_size": 16, "num_layers": 4, "attention_head_dim": 64, "num_attention_heads": 4, "qk_norm": "rms_norm"}
_SD3 |= {"joint_attention_dim": 64, "caption_projection_dim": WIDTH, "pooled_projection_dim": 64}
_SD3 |= {"pos_embed_max_size": 8, "dual_attention_layers": (0,), "out_channels": 16}
_LTX = {"num_attention_heads": 32, "attention_head_dim": 8, "cross_attention_dim": WIDTH, "caption_channels": 64}
_SD1 = {"block_out_channels": (64,) * 4, "cross_attention_dim": 256}
_SDXL = _SD1 | {"block_out_channels": (64, 64, 128), "use_linear_projection": True, "attention_head_dim": (1, 1, 2)}
_SDXL |= {"down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2), "addition_embed_type": "text_time"}
_SDXL |= {"up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"), "addition_time_embed_dim": 8}
_SDXL |= {"projection_class_embeddings_input_dim": 64}
_APPROXIMATOR = {"approximator_hidden_dim": 128}

MAPPED = {
    "Flux": ("FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": 64, "guidance_embeds": True}),
    "Flux 2": ("Flux2Transformer2DModel", _FLUX),
    "Chroma": ("ChromaTransformer2DModel", _FLUX | _APPROXIMATOR),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", _STREAMS | {"text_embed_dim": 64}),
    "Z-Image": ("ZImageTransformer2DModel", _Z_IMAGE),
    "SD3": ("SD3Transformer2DModel", _SD3),
    "LTX-Video": ("LTXVideoTransformer3DModel", _LTX | {"num_layers": 1}),
    "SDXL": ("UNet2DConditionModel", _SDXL),
    "SD 1 and 2": ("UNet2DConditionModel", _SD1),
}


def save_denoiser(family, folder):
    """No two of its rows are alike, norms included."""
    kind, sizes = MAPPED[family]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**sizes).requires_grad_(False)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.copy_(noise / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 1 + noise / 10)
    torch.nn.Module.to(model, torch.bfloat16).save_pretrained(folder)
    return model
