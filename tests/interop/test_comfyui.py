"""Denoisers for ComfyUI and ComfyUI-GGUF: what is written, what is promised, and how large it is."""

import json
import os
import subprocess
import sys

import diffusers
import gguf
import pytest
import torch

import narrowcast as nc

from support import ROOT, decoded, quantized_names, save, sparse_checkpoint, stored, wan_transformer, weight
from tiny_denoisers import save_denoiser

pytestmark = pytest.mark.filterwarnings("ignore")


def matrices(*names):
    return {f"{name}.weight": weight(256, 256, seed=seed) for seed, name in enumerate(names)}


def loads_in(report):
    return report["components"][0]["runtimes"]


QWEN_IMAGE = matrices("transformer_blocks.0.img_mlp.net.2", "transformer_blocks.0.img_mod.1")
MODULATION = "transformer_blocks.0.img_mod.1.weight"
WAN = matrices("blocks.0.self_attn.q", "blocks.0.ffn.0")
LONE_FILES = {
    "sd3": matrices("joint_blocks.0.context_block.attn.qkv", "joint_blocks.0.x_block.mlp.fc1"),
    "ltx-video": matrices("patchify_proj", "transformer_blocks.0.attn1.to_q"),
    "hidream": matrices("caption_projection.0.linear", "double_stream_blocks.0.block.attn1.to_q"),
    "sdxl": matrices("label_emb.0.0", "input_blocks.4.1.transformer_blocks.0.attn1.to_q"),
    "auraflow": matrices("double_layers.0.attn.w1q"),
}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("family", LONE_FILES)
def test_a_lone_denoiser_goes_to_comfyui(tmp_path, family, prefix):
    source = save(tmp_path / "src", {prefix + name: values for name, values in LONE_FILES[family].items()})
    report = nc.quantize_checkpoint(source, tmp_path / "out.safetensors", "fp8")
    assert (report["layout"], loads_in(report)) == ("comfyui", ["ComfyUI"])
    for format in ("Q4_K_M", "Q4_0", "Q8_0"):
        report = nc.quantize_checkpoint(source, tmp_path / f"{format}.gguf", format)
        assert set(loads_in(report)) - {"diffusers"} == {"ComfyUI-GGUF"}
    listed = {cell["runtime"]: cell for cell in nc.list_models(family)[0]["runtimes"]}
    assert listed["ComfyUI"]["how"] == "run" and "gguf q4_k" in listed["ComfyUI-GGUF"]["loads"]


@pytest.mark.parametrize(
    "tensors",
    [matrices("stages.0.mixer.fc", "stages.1.mixer.fc"), WAN | matrices("new_adapter.fc")],
    ids=["unknown", "only-like-wan"],
)
def test_a_stranger_is_promised_to_no_one(tmp_path, tensors):
    out = tmp_path / "out.safetensors"
    assert loads_in(nc.quantize_checkpoint(save(tmp_path / "src", tensors), out, "fp8", layout="comfyui")) == []
    assert "runtime-unverified" in [found["code"] for found in nc.check_checkpoint(out, runtime="ComfyUI")["findings"]]


def test_fp8_inputs_are_clipped_only_when_asked_for(tmp_path):
    source, marker = save(tmp_path / "src", QWEN_IMAGE), "transformer_blocks.0.img_mlp.net.2.comfy_quant"
    assert nc.quantize_checkpoint(source, tmp_path / "plain.safetensors", "fp8-tensor")["warnings"] == []
    assert json.loads(stored(tmp_path / "plain.safetensors")[marker].tobytes())["full_precision_matrix_mult"]
    report = nc.quantize_checkpoint(source, tmp_path / "cast.safetensors", "fp8-tensor", activations="dynamic")
    assert "clips them at 448" in report["warnings"][0]


@pytest.mark.parametrize(
    ("options", "is_quantized"),
    [
        ({"recipe": {"method": "fp8"}}, True),
        ({"recipe": {"method": "fp8"}, "skip": ["img_mod"]}, False),
        ({"recipe": {"method": "nvfp4"}}, True),
        ({"recipe": {"method": "nvfp4"}, "layout": "modelopt"}, False),
        ({"recipe": {"method": "nvfp4", "rules": {"img_mod": "nvfp4"}}, "layout": "modelopt"}, True),
    ],
)
def test_modulation_follows_the_custom_unless_the_user_decides(tmp_path, options, is_quantized):
    out = tmp_path / ("out" if "layout" in options else "out.safetensors")
    nc.quantize_checkpoint(save(tmp_path / "src", QWEN_IMAGE), out, **options)
    assert (MODULATION in quantized_names(out)) == is_quantized


@pytest.mark.parametrize(
    ("out", "format", "options", "words"),
    [("out.safetensors", "int8", {"activations": "none"}, "rounds the inputs"), ("out.gguf", "mxfp4", {}, "slowly")],
)
def test_what_does_not_run_as_asked_is_a_warning(tmp_path, out, format, options, words):
    report = nc.quantize_checkpoint(save(tmp_path / "src", QWEN_IMAGE), tmp_path / out, format, **options)
    assert loads_in(report) and words in " ".join(report["warnings"])


def test_a_dense_file_keeps_its_native_names_and_a_folder_gets_its_configs(tmp_path):
    save_denoiser("HunyuanVideo", tmp_path / "src")
    nc.quantize_checkpoint(tmp_path / "src", tmp_path / "fp8.safetensors", "fp8")
    for out, names in (
        ("dense.safetensors", decoded(tmp_path / "fp8.safetensors")),
        ("dense", stored(tmp_path / "src")),
    ):
        nc.dequantize_checkpoint(tmp_path / "fp8.safetensors", tmp_path / out)
        assert stored(tmp_path / out).keys() == names.keys()


@pytest.mark.parametrize("out", ["out.safetensors", "out.gguf"])
def test_heads_that_comfyui_would_cut_otherwise_are_not_promised(tmp_path, out):
    wan_transformer(num_attention_heads=4, attention_head_dim=32).save_pretrained(tmp_path / "src")
    report = nc.quantize_checkpoint(tmp_path / "src", tmp_path / out, "q8_0" if "gguf" in out else "int8")
    assert not [name for name in loads_in(report) if "ComfyUI" in name]
    assert "only with attention_head_dim 128" in " ".join(report["warnings"])


def test_a_size_target_reaches_modulation(tmp_path):
    out = tmp_path / "out"
    nc.quantize_checkpoint(save(tmp_path / "src", QWEN_IMAGE), out, "nvfp4", layout="modelopt", target_bits=7)
    assert MODULATION in quantized_names(out)


def test_gguf_is_float32_where_the_loader_only_copies(tmp_path):
    copied = {"audio.conv.weight": weight(32, 64, 3), "motion_encoder.enc.convs.1.weight": weight(32, 32, 3, 3)}
    copied |= matrices("motion_encoder.enc.fc.0") | {"blocks.0.modulation": weight(1, 6, 256)}
    nc.quantize_checkpoint(save(tmp_path / "src", WAN | copied), tmp_path / "out.gguf", "q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert types == dict.fromkeys(WAN, "Q8_0") | dict.fromkeys(copied, "F32")


def test_one_command_makes_a_pipeline_a_comfyui_file(tmp_path):
    save_denoiser("Flux", tmp_path / "pipeline/transformer")
    index = {"_class_name": "FluxPipeline", "transformer": ["diffusers", "FluxTransformer2DModel"]}
    (tmp_path / "pipeline/model_index.json").write_text(json.dumps(index))
    assert loads_in(nc.quantize_checkpoint(tmp_path / "pipeline", tmp_path / "out.safetensors", "fp8")) == ["ComfyUI"]
    assert "single_blocks.0.linear1.weight" in quantized_names(tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    ("kind", "settings", "published"),
    [
        ("FluxTransformer2DModel", {"guidance_embeds": True}, {"Q4_K_M": 6.93e9, "fp8": 11.9e9}),
        ("QwenImageTransformer2DModel", {}, {"Q4_K_M": 13.1e9, "fp8": 20.4e9}),
    ],
)
def test_real_models_come_to_the_sizes_that_people_download(tmp_path, kind, settings, published):
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**settings)
    source = sparse_checkpoint(tmp_path / "src", [{name: list(own.shape) for name, own in model.state_dict().items()}])
    model.save_config(source)
    for format, out in (("Q4_K_M", "out.gguf"), ("fp8", "out.safetensors")):
        report = nc.quantize_checkpoint(source, tmp_path / out, format, dry_run=True)
        assert report["output_bytes"] == pytest.approx(published[format], rel=0.05)


@pytest.mark.skipif("NARROWCAST_COMFYUI" not in os.environ, reason="needs NARROWCAST_COMFYUI")
def test_comfyui_computes_what_the_tables_promise():
    command = [sys.executable, "-m", "judges.comfyui.sweep", "Flux", "Qwen-Image", "Wan"]
    command += ["--formats", "fp8-tensor", "nvfp4", "q4_k"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0 and "Flux in ComfyUI: 6 cases pass" in done.stdout, done.stdout + done.stderr
