"""Diffusion families, with tensor names from diffusers' own models and converters."""

import json
import re

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

import narrowcast as nc

from support import (
    ROOT,
    assert_same_tensors,
    decoded,
    file_bytes,
    quantization_config,
    quantized_names,
    save,
    stored,
    to_torch,
    wan_transformer,
    weight,
)

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
MODELS = {
    "FluxTransformer2DModel": (
        SMALL | {"num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32},
        5,  # vllm-omni takes the two-stream blocks only dense
    ),
    "QwenImageTransformer2DModel": (SMALL | {"joint_attention_dim": 32}, 12),
    "HunyuanVideoTransformer3DModel": (
        SMALL | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 32, "pooled_projection_dim": 32},
        17,
    ),
    "ZImageTransformer2DModel": (
        {"dim": 96, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [8, 12, 12]},
        21,
    ),
}


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_only_attention_and_feed_forward_layers_of_the_blocks(tmp_path, kind, with_config):
    options, count = MODELS[kind]
    getattr(diffusers, kind)(**options).save_pretrained(tmp_path / "src")
    if not with_config:
        (tmp_path / "src/config.json").unlink()
    assert nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", "int8")["layout"] == "vllm-omni"
    names = quantized_names(tmp_path / "out")
    assert len(names) == count
    assert not [name for name in names if re.search("embed|norm|_mod|modulation|token_refiner|^proj_out|final", name)]


@pytest.mark.parametrize(
    ("quantized", "dense"),
    [
        (
            "double_blocks.0.img_attn.qkv single_blocks.0.linear1 double_blocks.0.img_mod.lin",
            "img_in final_layer.linear",
        ),
        (
            "double_blocks.0.img_attn_qkv single_blocks.0.modulation.linear",
            "txt_in.individual_token_refiner.blocks.0.mlp.fc1",
        ),
        ("noise_refiner.0.attention.qkv layers.0.feed_forward.w1 layers.0.adaLN_modulation.0", "cap_embedder.1"),
        ("blocks.0.self_attn.q blocks.0.ffn.0", "time_projection.1 head.head text_embedding.0 img_emb.proj.1"),
    ],
    ids=["Flux", "HunyuanVideo", "Z-Image", "Wan"],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_native_names(tmp_path, quantized, dense, prefix):
    source = save(
        tmp_path / "src", {f"{prefix}{name}.weight": weight(32, 32) for name in f"{quantized} {dense}".split()}
    )
    assert nc.quantize_checkpoint(source, tmp_path / "out.safetensors", "nvfp4")["layout"] == "comfyui"
    assert quantized_names(tmp_path / "out.safetensors") == {f"{prefix}{name}.weight" for name in quantized.split()}


def test_wan_goes_to_native_names_and_back(tmp_path):
    model = wan_transformer(image_dim=32, added_kv_proj_dim=128, pos_embed_seq_len=4)
    model.save_pretrained(tmp_path / "src")
    nc.quantize_checkpoint(tmp_path / "src", tmp_path / "omni", "mxfp8", skip=["attn1.to_q", "ffn.net.2"])
    nc.convert_checkpoint(tmp_path / "omni", tmp_path / "comfy.safetensors", "comfyui")
    native, ours = decoded(tmp_path / "comfy.safetensors"), decoded(tmp_path / "omni")
    assert {
        "blocks.0.modulation",
        "blocks.0.norm3.weight",
        "head.head.weight",
        "blocks.0.cross_attn.k_img.weight",
    } <= set(native)
    theirs = convert_wan_transformer_to_diffusers(dict(native))
    theirs["condition_embedder.image_embedder.pos_embed"] = theirs.pop(
        "img_emb.emb_pos", ours["condition_embedder.image_embedder.pos_embed"]
    )
    assert_same_tensors(theirs, ours)

    nc.convert_checkpoint(tmp_path / "comfy.safetensors", tmp_path / "back", "vllm-omni")
    assert_same_tensors(stored(tmp_path / "back"), stored(tmp_path / "omni"))
    declared = quantization_config(tmp_path / "back")
    assert set(declared) == {"quant_method", "is_checkpoint_mxfp8_serialized", "ignored_layers"}
    assert sorted(name for name in declared["ignored_layers"] if "blocks" in name) == [
        "blocks.0.attn1.to_qkv",
        "blocks.0.ffn.net_2",
    ]

    nc.dequantize_checkpoint(tmp_path / "comfy.safetensors", tmp_path / "dense")
    for name, held in type(model).from_pretrained(tmp_path / "dense").state_dict().items():
        np.testing.assert_array_equal(held.float(), ours[name])


@pytest.fixture
def pipeline(tmp_path):
    root = tmp_path / "pipeline"
    for seed, name in enumerate(("transformer", "transformer_2")):
        wan_transformer(seed, num_layers=2, num_attention_heads=1, attention_head_dim=128).save_pretrained(root / name)
    encoder = transformers.UMT5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    transformers.UMT5EncoderModel(encoder).save_pretrained(root / "text_encoder")
    diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).save_pretrained(
        root / "vae"
    )
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(root / "scheduler")
    index = {"_class_name": "WanPipeline"} | {path.name: ["diffusers", "x"] for path in root.iterdir()}
    (root / "model_index.json").write_text(json.dumps(index))
    return root


def components(path):
    found = nc.inspect_checkpoint(path)["components"]
    return {c["name"]: (c["layout"], {f["format"]: f["count"] for f in c["formats"] if f["quantized"]}) for c in found}


def test_by_default_only_denoisers_change(pipeline, tmp_path):
    nc.quantize_checkpoint(pipeline, tmp_path / "out", "int8")
    assert components(tmp_path / "out") == {
        **dict.fromkeys(("text_encoder", "vae"), ("dense", {})),
        **dict.fromkeys(("transformer", "transformer_2"), ("vllm-omni", {"int8-channel": 20})),
    }
    before, after = file_bytes(pipeline), file_bytes(tmp_path / "out")
    assert before.keys() == after.keys()
    assert all(before[name] == after[name] for name in before if not name.startswith("transformer"))


def test_one_recipe_with_a_format_and_a_skip_list_per_component(pipeline, tmp_path):
    recipe = {
        "transformer": {"method": "mxfp8", "ignored_layers": ["blocks.0.attn1.to_qkv"]},
        "transformer_2": {"method": "mxfp4_dualscale", "num_bf16_fallback_layers": 1, "ignored_layers": ["ffn.net_2"]},
        "vae": None,
        "default": "int8",
    }
    report = nc.quantize_checkpoint(pipeline, tmp_path / "out", recipe=json.dumps(recipe))
    assert report["warnings"] == []
    assert components(tmp_path / "out") == {
        "text_encoder": ("compressed-tensors", {"int8-channel": 7}),
        "transformer": ("vllm-omni", {"mxfp8": 17}),
        "transformer_2": ("vllm-omni", {"mxfp4-dualscale": 9}),
        "vae": ("dense", {}),
    }
    second = nc.build_quant_config(quantization_config(tmp_path / "out/transformer_2"))
    assert second.serialized and second.for_layer("blocks.0.attn1.to_k") is None
    assert second.for_layer("blocks.1.attn1.to_k").format.name == "mxfp4-dualscale"

    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    held = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "dense/transformer", torch_dtype=torch.bfloat16)
    name = "blocks.1.ffn.net.2.weight"
    assert torch.equal(
        held.state_dict()[name],
        to_torch(nc.open_checkpoint(tmp_path / "out")[f"transformer.{name}"].dequantize("bfloat16")),
    )


def test_a_misspelt_component(pipeline, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"recipe\.transfomer.*Did you mean 'transformer'"):
        nc.quantize_checkpoint(pipeline, tmp_path / "out", {"transfomer": "fp8"})


def test_the_example_recipe(pipeline, tmp_path):
    nc.quantize_checkpoint(pipeline, tmp_path / "out", recipe=ROOT / "examples/wan-pipeline.yaml")
    assert [formats for _, formats in components(tmp_path / "out").values()] == [
        {"int8-channel": 7},
        {"mxfp8": 20},
        {"mxfp4-dualscale": 10},
        {},
    ]


def test_the_dense_parts_of_a_pipeline_are_nothing_against_a_gguf_runtime(pipeline, tmp_path):
    nc.quantize_checkpoint(pipeline, tmp_path / "out", "q8_0")
    findings = nc.check_checkpoint(tmp_path / "out", runtime="ComfyUI-GGUF")["findings"]
    assert [finding for finding in findings if finding["code"].startswith("runtime")] == []
