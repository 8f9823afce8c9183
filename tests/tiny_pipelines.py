"""Whole diffusers pipelines with random weights, small enough to run many times."""

import diffusers
import tokenizers
import torch
import transformers

from support import wan_transformer

TEXT_WIDTH = 32
_CLIP_TOKENS = 16


def _tokenizer(**options):
    alphabet = ["<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token="<pad>", eos_token="</s>", **options
    )


def _clip():
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 258, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **tokens))
    return {"text_encoder": model, "tokenizer": _tokenizer(model_max_length=_CLIP_TOKENS)}


def _t5(kind):
    return kind(kind.config_class(vocab_size=258, d_model=TEXT_WIDTH, d_ff=64, d_kv=16, num_layers=1, num_heads=1))


def _vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.0, scaling_factor=1.0)


def _flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": TEXT_WIDTH, "pooled_projection_dim": TEXT_WIDTH, "axes_dims_rope": (8, 12, 12)}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(),
        text_encoder_2=_t5(transformers.T5EncoderModel),
        tokenizer_2=_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(in_channels=16, **sizes).bfloat16(),
        **_clip(),
    )


def _wan():
    """With one denoiser for the noisier half of the steps, and one for the rest."""
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=_t5(transformers.UMT5EncoderModel),
        vae=diffusers.AutoencoderKLWan(latents_mean=[0.0] * 4, latents_std=[1.0] * 4, **sizes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=wan_transformer(0, num_attention_heads=1),
        transformer_2=wan_transformer(1, num_attention_heads=1),
        boundary_ratio=0.5,
    )


def _unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "layers_per_block": 1}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "block_out_channels": (32, 32)}
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        unet=diffusers.UNet2DConditionModel(sample_size=8, cross_attention_dim=TEXT_WIDTH, **blocks).half(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_clip(),
    )


PIPELINES = {"flux": _flux, "wan": _wan, "unet": _unet}
SIZES = {"flux": "16x16", "wan": "32x32x5", "unet": "8x8"}


def save_pipeline(name, folder):
    torch.manual_seed(0)
    PIPELINES[name]().save_pretrained(folder)
    return folder
