"""Native and diffusers names, judged by diffusers' own converters."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters

import narrowcast as nc
from narrowcast.torch import load_model

from support import assert_same_tensors, decoded, stored, to_torch
from tiny_denoisers import MAPPED, WIDTH, save_denoiser

pytestmark = pytest.mark.filterwarnings("ignore")

CONVERTERS = {
    "Flux": converters.convert_flux_transformer_checkpoint_to_diffusers,
    "Flux 2": converters.convert_flux2_transformer_checkpoint_to_diffusers,
    "Chroma": converters.convert_chroma_transformer_checkpoint_to_diffusers,
    "HunyuanVideo": converters.convert_hunyuan_video_transformer_to_diffusers,
    "Z-Image": converters.convert_z_image_transformer_checkpoint_to_diffusers,
    "SD3": converters.convert_sd3_transformer_checkpoint_to_diffusers,
    "LTX-Video": converters.convert_ltx_transformer_checkpoint_to_diffusers,
    "SDXL": converters.convert_ldm_unet_checkpoint,
    "SD 1 and 2": converters.convert_ldm_unet_checkpoint,
}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @functools.cache
    def made(family):
        folder = tmp_path_factory.mktemp("denoiser")
        return folder, save_denoiser(family, folder)

    return made


def split_at_our_width(fused, sizes, dim):
    """The converters assume the real model's."""
    return fused.split([WIDTH] * 3 + [len(fused) - 3 * WIDTH], dim)


@pytest.mark.parametrize("family", MAPPED)
def test_diffusers_converts_our_native_file_back(tmp_path, source_of, family):
    source, model = source_of(family)
    report = nc.quantize_checkpoint(source, tmp_path / "out.safetensors", "int8")
    is_built = family not in ("Z-Image", "SDXL", "SD 1 and 2")  # ComfyUI knows those only at their real sizes
    assert report["layout"] == "comfyui" and report["components"][0]["runtimes"] == ["ComfyUI"] * is_built
    assert [warning.split(" only ")[0] for warning in report["warnings"]] == [f"ComfyUI builds {family}"] * (
        not is_built
    )

    prefix = "model.diffusion_model." if "UNet" in MAPPED[family][0] else ""
    native = {prefix + name: to_torch(values) for name, values in decoded(tmp_path / "out.safetensors").items()}
    with mock.patch("torch.split", split_at_our_width):
        theirs = CONVERTERS[family](checkpoint=native, config=model.config)
    assert theirs.keys() == model.state_dict().keys()
    for name, expected in model.state_dict().items():
        assert (theirs[name].float() - expected).norm() < 0.02 * expected.float().norm(), name

    nc.dequantize_checkpoint(tmp_path / "out.safetensors", tmp_path / "back", dtype="float32")
    assert_same_tensors(decoded(tmp_path / "back"), {name: values.float().numpy() for name, values in theirs.items()})
    findings = nc.check_checkpoint(tmp_path / "out.safetensors", runtime="ComfyUI")["findings"]
    assert [finding["code"] for finding in findings] == ["runtime-config"] * (not is_built)
    for sides in ((source, tmp_path / "out.safetensors"), (tmp_path / "out.safetensors", tmp_path / "back")):
        assert nc.diff_checkpoints(*sides)["ok"]


@pytest.mark.parametrize(("format", "out"), [("nvfp4", "out.safetensors"), ("Q4_K_M", "out.gguf")])
def test_a_native_file_runs_packed_in_diffusers(tmp_path, source_of, format, out):
    source, model = source_of("Flux")
    nc.quantize_checkpoint(source, tmp_path / out, format)
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    nc.dequantize_checkpoint(tmp_path, tmp_path.parent / f"dense-{format}", dtype="float32")
    dense = type(model).from_pretrained(tmp_path.parent / f"dense-{format}")
    inputs = {"hidden_states": torch.randn(1, 4, 64), "encoder_hidden_states": torch.randn(1, 3, 64)}
    inputs |= {"pooled_projections": torch.randn(1, 64), "timestep": torch.ones(1), "guidance": torch.ones(1)}
    inputs |= {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(3, 3)}
    packed = load_model(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(packed(**inputs).sample, dense(**inputs).sample, atol=1e-3, rtol=1e-3)


def test_converting_joins_codes_that_share_their_scale(tmp_path, source_of):
    source, _ = source_of("Z-Image")
    nc.quantize_checkpoint(source, tmp_path / "omni", "fp8-tensor", layout="vllm-omni")
    nc.convert_checkpoint(tmp_path / "omni", tmp_path / "out.safetensors", "comfyui")
    pieces = [stored(tmp_path / "omni")[f"layers.0.attention.to_{name}.weight"] for name in "qkv"]
    assert (
        stored(tmp_path / "out.safetensors")["layers.0.attention.qkv.weight"].tobytes() == np.vstack(pieces).tobytes()
    )


def test_converting_refuses_to_join_unequal_scales(tmp_path, source_of):
    source, _ = source_of("Flux")
    nc.quantize_checkpoint(source, tmp_path / "apart", "fp8-tensor", layout="compressed-tensors")
    with pytest.raises(nc.NarrowcastError, match=r"proj_mlp: Its tensor scales are unequal.*linear1.*quantize"):
        nc.convert_checkpoint(tmp_path / "apart", tmp_path / "out.safetensors", "comfyui")


def test_a_skipped_piece_keeps_its_fused_layer_dense(tmp_path, source_of):
    out = tmp_path / "out.safetensors"
    report = nc.quantize_checkpoint(source_of("Flux")[0], out, "fp8", skip=["proj_mlp", "img_attn.qkv"])
    scaled = {name.removesuffix(".weight_scale") for name in stored(out) if name.endswith(".weight_scale")}
    assert "double_blocks.0.txt_attn.qkv" in scaled
    assert not {"single_blocks.0.linear1", "double_blocks.0.img_attn.qkv"} & scaled
    assert "3 more layers stay dense" in report["warnings"][0]
