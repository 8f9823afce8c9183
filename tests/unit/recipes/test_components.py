"""Pipelines whose components are missing, untouched by a recipe, or in a container of their own."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import decoded, relative_error, save, weight

Q = "blocks.0.attn1.to_q"


@pytest.fixture
def pipeline(tmp_path):
    root = tmp_path / "pipeline"
    for seed, name in enumerate(("transformer", "transformer_2")):
        tensors = {f"blocks.0.attn1.to_{part}.weight": weight(64, 64, seed=seed) for part in "qkv"}
        save(root / name, tensors, config={"_class_name": "WanModel"})
    save(root / "vae", {"up.0.conv.weight": weight(4, 4, 3, 3)}, config={"_class_name": "AutoencoderKL"})
    listed = {path.name: ["diffusers", "x"] for path in root.iterdir()}
    (root / "model_index.json").write_text(json.dumps(listed | {"unet": [None, None]}))
    return root


def test_a_gguf_component_is_read_back(pipeline, tmp_path):
    nc.quantize_checkpoint(pipeline, tmp_path / "out", {"transformer": "q8_0", "transformer_2": "int8"})
    layouts = {part["name"]: part["layout"] for part in nc.inspect_checkpoint(tmp_path / "out")["components"]}
    assert layouts == {"transformer": "gguf", "transformer_2": "vllm-omni", "vae": "dense"}
    found = decoded(tmp_path / "out")["transformer.blocks.0.self_attn.q.weight"]
    assert relative_error(found, weight(64, 64)) < 0.01


@pytest.mark.parametrize("index", [False, True])
def test_a_denoiser_without_weights_is_refused(pipeline, tmp_path, index):
    (pipeline / "transformer_2/model.safetensors").unlink()
    if index:
        weight_map = {f"{Q}.weight": "model-00001-of-00001.safetensors"}
        (pipeline / "transformer_2/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(nc.NarrowcastError, match=r"transformer_2.*missing"):
        nc.quantize_checkpoint(pipeline, tmp_path / "out", "int8")


def test_another_model_without_weights_is_named(pipeline, tmp_path):
    (pipeline / "vae/model.safetensors").unlink()
    (warning,) = nc.quantize_checkpoint(pipeline, tmp_path / "out", "int8")["warnings"]
    assert "vae: model_index.json lists this component, but its weights are missing" in warning


def test_a_component_that_is_asked_for_and_stays_dense_is_named(pipeline, tmp_path):
    report = nc.quantize_checkpoint(pipeline, tmp_path / "out", {"transformer": "int8", "vae": "int8"})
    assert report["warnings"] == ["vae: None of its layers is quantized (convolution)."]


def test_an_adapter_says_which_of_two_denoisers_it_changed(pipeline, tmp_path):
    def merged(prefix):
        halves = {f"{prefix}{Q}.lora_A.weight": (1, 64), f"{prefix}{Q}.lora_B.weight": (64, 1)}
        adapter = save(tmp_path / "adapter", {name: np.ones(shape, np.float32) for name, shape in halves.items()})
        report = nc.dequantize_checkpoint(pipeline, tmp_path / "out", lora=adapter, overwrite=True)
        return [name for name, values in decoded(tmp_path / "out").items() if values.mean() > 0.9], report["warnings"]

    changed, (warning,) = merged("")
    assert changed == [f"transformer.{Q}.weight"] and "not into transformer_2" in warning
    assert merged("transformer_2.") == ([f"transformer_2.{Q}.weight"], [])
