"""Adapters of diffusion models: every kind against its formula, and keys that mean part of a fused layer."""

import os
import subprocess
import sys

import numpy as np
import pytest
from tiny_adapters import CONVOLUTION, LINEAR, adapter_layer

import narrowcast as nc

from support import ROOT, save, stored, weight
from tiny_denoisers import save_denoiser

pytestmark = pytest.mark.filterwarnings("ignore")

STRENGTH = 0.7
QKV = "double_blocks.0.img_attn.qkv"
FLUX = {f"{QKV}.weight": weight(384, 128, dtype=np.float32), "img_in.weight": weight(128, 64, dtype=np.float32)}


def merge(tmp_path, source, adapter, **options):
    adapter = save(tmp_path / "adapter", adapter) / "model.safetensors"
    report = nc.dequantize_checkpoint(source, tmp_path / "out", dtype="float32", lora=(adapter, STRENGTH), **options)
    return stored(tmp_path / "out"), report["warnings"]


@pytest.mark.parametrize(
    ("kind", "shape"), [*((kind, (1024, 256)) for kind in LINEAR), *((kind, (64, 32, 3, 3)) for kind in CONVOLUTION)]
)
def test_each_kind_gives_its_formula_slab_by_slab(tmp_path, kind, shape):
    base = weight(*shape, dtype=np.float32, scale=0.3)
    tensors, expected = adapter_layer(kind, "lora_unet_blocks_0_inner", shape)
    source = save(tmp_path / "src", {"blocks.0.inner.weight": base})
    merged, _ = merge(tmp_path, source, tensors, max_memory="1MB")
    np.testing.assert_allclose(merged["blocks.0.inner.weight"], expected(np.float64(base), STRENGTH), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("key", "rows"),
    [
        (f"diffusion_model.{QKV}", slice(0, 384)),
        ("lora_unet_double_blocks_0_img_attn_qkv", slice(0, 384)),
        ("transformer.transformer_blocks.0.attn.to_k", slice(128, 256)),
        ("lycoris_transformer_blocks_0_attn_to_v", slice(256, 384)),
        ("lora_transformer_transformer_blocks_0_attn_to_q", slice(0, 128)),
    ],
)
def test_a_key_reaches_its_rows_of_a_fused_layer(tmp_path, key, rows):
    expected = FLUX[f"{QKV}.weight"].copy()
    tensors, change = adapter_layer("lokr", key, expected[rows].shape)
    expected[rows] = change(expected[rows], STRENGTH)
    merged, _ = merge(tmp_path, save(tmp_path / "src", FLUX), tensors)
    np.testing.assert_allclose(merged[f"{QKV}.weight"], expected, atol=1e-6)


def test_a_fused_key_is_spread_over_diffusers_layers(tmp_path):
    save_denoiser("Flux", tmp_path / "src")
    names = [f"transformer_blocks.0.attn.to_{letter}.weight" for letter in "qkv"]
    before = np.concatenate([stored(tmp_path / "src")[name] for name in names]).astype(np.float64)
    tensors, expected = adapter_layer("loha", f"diffusion_model.{QKV}", before.shape)
    merged, _ = merge(tmp_path, tmp_path / "src", tensors)
    np.testing.assert_allclose(np.concatenate([merged[name] for name in names]), expected(before, STRENGTH), atol=1e-6)


def test_spare_keys_are_reported_and_the_rest_is_merged(tmp_path):
    tensors, expected = adapter_layer("lora", f"diffusion_model.{QKV}", (384, 128))
    tensors |= adapter_layer("lora", "lora_te1_text_model_encoder_layers_0_mlp_fc1", (8, 8))[0]
    spare = {"emb_params": weight(2, 8), "half.lora_A.weight": weight(2, 8)}
    merged, warnings = merge(tmp_path, save(tmp_path / "src", FLUX), tensors | spare)
    np.testing.assert_allclose(merged[f"{QKV}.weight"], expected(FLUX[f"{QKV}.weight"], STRENGTH), atol=1e-6)
    assert len(warnings) == 2 and "lora_te1_text_model" in warnings[0] and "2 keys" in warnings[1]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"hada_w1_a": (384, 4), "hada_w1_b": (4, 128)}, "lacks its hada_w2_a"),
        ({"lokr_w1": (2, 2), "lokr_w2": (64, 64)}, r"\[128, 128\] tensor.*\[384, 128\]"),
        ({"lokr_w1": (3, 2), "lokr_w2": (128, 64), "lora_up.weight": (384, 1)}, "two kinds"),
        ({"ia3_l": (384, 1)}, "IA3"),
    ],
)
def test_a_damaged_or_unknown_kind_is_refused(tmp_path, tensors, message):
    adapter = {f"{QKV}.{end}": weight(*own) for end, own in tensors.items()} | {"img_in.diff": weight(128, 64)}
    with pytest.raises(nc.NarrowcastError, match=message):
        merge(tmp_path, save(tmp_path / "src", FLUX), adapter)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif("NARROWCAST_COMFYUI" not in os.environ, reason="needs NARROWCAST_COMFYUI")
def test_comfyui_merges_alike():
    command = [sys.executable, "-m", "judges.comfyui.adapters", "kinds", "Flux"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0 and "Flux from diffusers" in done.stdout, done.stdout + done.stderr
