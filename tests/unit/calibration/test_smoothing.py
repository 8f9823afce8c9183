"""Smoothing leaves the model's function as transformers computes it, and `diff` explains it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.checkpoint.transforms import folded, folds_of
from narrowcast.io.file_kinds import TRANSFORMS_FILE
from narrowcast.models.smoothing import junctions

from support import LAYER, narrowcast, save, stored, weight
from tiny_language import IDS, load, save_model

W4A4 = {"format": "nvfp4", "activations": "static", "calibration_windows": 8, "calibration_length": 64}
QKV = {"q_proj", "k_proj", "v_proj"}
EVERY = QKV | {"o_proj", "gate_proj", "up_proj", "down_proj"}
NEMOTRON_H = {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3, "chunk_size": 16}
NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
FAMILIES = {
    "llama": ({"num_attention_heads": 4, "attention_bias": True, "mlp_bias": True}, EVERY),
    "qwen3": ({}, EVERY),
    "gemma2": ({}, EVERY),  # its norms add one
    "cohere": ({}, EVERY),  # one norm feeds attention and the feed-forward layers
    "olmo2": ({}, {"o_proj", "down_proj"}),  # its norms have the usual names, and come after
    "phi3": ({"num_attention_heads": 4, "head_dim": 16}, {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
    "mixtral": ({"num_local_experts": 2}, {"q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3", "gate"}),
    "doge": ({}, EVERY - {"o_proj"}),  # its attention's mask is also made from the values
    "gpt_neox": ({}, {"query_key_value", "dense_h_to_4h"}),
    "falcon": ({"head_dim": ..., "new_decoder_architecture": True}, {"query_key_value", "dense_h_to_4h"}),
    "opt": ({"ffn_dim": 128, "word_embed_proj_dim": 64}, QKV | {"out_proj", "fc1"}),
    "gptj": ({"rotary_dim": 16}, QKV | {"out_proj", "fc_in"}),
    "gpt_bigcode": ({}, {"c_attn", "c_fc"}),
    "mpt": ({}, {"Wqkv", "out_proj", "up_proj"}),
    "phi": ({}, QKV | {"dense", "fc1"}),
    "starcoder2": ({}, QKV | {"o_proj", "c_fc"}),
    "apertus": ({}, QKV | {"o_proj", "up_proj"}),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, QKV | {"in_proj", "out_proj", "w1", "w2", "w3"}),
    "nemotron_h": (NEMOTRON_H, QKV | {"o_proj", "in_proj", "out_proj", "up_proj"}),
    "qwen3_5_text": (QWEN3_5, EVERY | {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}),
    "bloom": ({"apply_residual_connection_post_layernorm": True}, set()),  # the stream goes on from its norms
}


def trained_looking(folder, kind, **settings):
    """With uneven gains, and biases that are not zero."""
    tensors = load_file(save_model(folder, kind, **settings) / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            tensors[name] = tensor + (torch.randn(len(tensor)) * (0.02 if "bias" in name else 0.4)).to(tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def smoothed(llama, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("smoothed") / "out"
    nc.quantize_checkpoint(llama, out, calibrate=text, save_stats=out.with_name("stats.safetensors"), **W4A4)
    return out


def readers(out):
    return {name.split(".")[-2] for fold in folds_of(open_source(out)) for name in fold.readers}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_dense_function_is_unchanged(kind, text, tmp_path):
    settings, expected = FAMILIES[kind]
    source, out = trained_looking(tmp_path / "source", kind, **settings), tmp_path / "out"
    nc.quantize_checkpoint(source, out, calibrate=text, **W4A4)
    assert readers(out) == expected and (out / TRANSFORMS_FILE).exists() == bool(expected)
    changed = folded(open_source(source).components[0].weights, folds_of(open_source(out)))
    config = json.loads((source / "config.json").read_text())
    dense = save(
        tmp_path / "dense", stored(source) | {name: own.load() for name, own in changed.items()}, config=config
    )
    with torch.no_grad():
        torch.testing.assert_close(load(dense)(IDS).logits, load(source)(IDS).logits, rtol=0, atol=2e-5)
    assert nc.check_checkpoint(out)["ok"] and nc.diff_checkpoints(source, out, allow_tuned=True)["ok"]


def test_attention_that_magnifies_rounding_is_smoothed_too(text, tmp_path):
    """As in Pythia's last blocks, every score has one huge term in common."""
    source = trained_looking(tmp_path / "source", "starcoder2", rope_parameters={"rope_theta": 1e30})
    tensors = load_file(source / "model.safetensors")
    tensors[f"{LAYER}input_layernorm.weight"][:4], tensors[f"{LAYER}input_layernorm.bias"][:4] = 1e-4, 1
    for name in ("q_proj", "k_proj"):
        tensors[f"{LAYER}self_attn.{name}.weight"][15::16, :4] = 30
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    report = nc.quantize_checkpoint(source, tmp_path / "out", calibrate=text, **W4A4)
    assert report["calibration"]["smoothed_layers"] == 10


def test_a_wrong_guess_at_the_structure_is_not_applied(llama, text, tmp_path, monkeypatch):
    monkeypatch.setattr(junctions, "_GATED", [("down_proj", "gate_proj", "up_proj")])
    monkeypatch.setattr(junctions, "_NORMS", [("input_layernorm", r"self_attn\.[qk]_proj")])
    nc.quantize_checkpoint(llama, tmp_path / "out", calibrate=text, **W4A4)
    assert readers(tmp_path / "out") == {"o_proj"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "int8"}, True),
        ({"format": "int4", "activations": "int8-channel"}, True),
        ({"format": "mxfp4", "activations": "dynamic"}, True),
        ({"format": "int4", "smoothing": "on"}, True),
        ({"format": "int4"}, False),
        ({"format": "fp8"}, False),
        ({"format": "int8", "smoothing": "off"}, False),
        ({"format": "int8", "calibration_level": "search"}, False),
    ],
)
def test_when_it_is_done(options, expected, llama, text, tmp_path):
    sizes = {"calibration_windows": 8, "calibration_length": 64}
    report = nc.quantize_checkpoint(llama, tmp_path / "out", calibrate=text, **sizes, **options)
    assert report["calibration"]["smoothed_layers"] == 14 * expected
    assert (TRANSFORMS_FILE in report["files"]) == expected


def test_diff_applies_the_record_to_either_side(llama, smoothed, tmp_path):
    nc.convert_checkpoint(smoothed, tmp_path / "moved", "modelopt")
    for sides in ((llama, smoothed), (smoothed, llama), (llama, tmp_path / "moved")):
        found = nc.diff_checkpoints(*sides, allow_tuned=True)
        assert found["ok"] and "is smoothed. Its record was applied to 18 tensors" in found["warnings"][0]
    assert nc.diff_checkpoints(smoothed, tmp_path / "moved", exact=True)["ok"]
    (tmp_path / "moved" / TRANSFORMS_FILE).unlink()
    assert not nc.diff_checkpoints(llama, tmp_path / "moved", allow_tuned=True)["ok"]


def test_the_record_hides_no_damage(llama, smoothed, tmp_path):
    name = f"{LAYER}input_layernorm.weight"
    config = json.loads((smoothed / "config.json").read_text())
    damaged = save(tmp_path / "damaged", stored(smoothed) | {name: stored(llama)[name]}, config=config)
    (damaged / TRANSFORMS_FILE).write_bytes((smoothed / TRANSFORMS_FILE).read_bytes())
    assert nc.diff_checkpoints(llama, damaged, allow_tuned=True)["num_failed"] == 1
    for content, message in (("{", "is damaged"), ('{"version": 2}', "version 2. Upgrade")):
        (damaged / TRANSFORMS_FILE).write_text(content)
        with pytest.raises(nc.NarrowcastError, match=f"{TRANSFORMS_FILE}.*{message}"):
            nc.diff_checkpoints(llama, damaged)


def test_saved_statistics_are_the_sources(llama, smoothed, text, tmp_path):
    path = tmp_path / "stats.safetensors"
    nc.quantize_checkpoint(llama, tmp_path / "out", calibrate=text, smoothing="off", save_stats=path, **W4A4)
    expected, actual = load_file(path), load_file(smoothed.with_name(path.name))
    inputs = [name for name in expected if ".input_" in name]
    assert actual.keys() == expected.keys() and len(inputs) == 28
    torch.testing.assert_close(
        [actual[name] for name in inputs], [expected[name] for name in inputs], rtol=0.02, atol=0
    )


def test_overwriting_takes_the_record_along(llama, text, tmp_path):
    nc.quantize_checkpoint(llama, tmp_path / "out", calibrate=text, **W4A4)
    assert TRANSFORMS_FILE in nc.quantize_checkpoint(llama, tmp_path / "out", "fp8", overwrite=True)["replaced"]
    assert not (tmp_path / "out" / TRANSFORMS_FILE).exists()


def test_an_adapter_on_a_smoothed_model_gives_a_warning(smoothed, tmp_path):
    up = f"{LAYER}mlp.up_proj"
    save(tmp_path / "lora", {f"{up}.lora_A.weight": weight(2, 128), f"{up}.lora_B.weight": weight(256, 2)})
    done = narrowcast("dequantize", smoothed, tmp_path / "out", "--lora", tmp_path / "lora/model.safetensors")
    assert "It is smoothed" in done.stderr


def test_one_file_is_not_smoothed(llama, text, tmp_path):
    out = tmp_path / "one.safetensors"
    with pytest.raises(nc.NarrowcastError, match="needs a folder"):
        nc.quantize_checkpoint(llama, out, calibrate=text, smoothing="on", **W4A4)
    nc.quantize_checkpoint(llama, out, calibrate=text, **W4A4)
    name = f"{LAYER}input_layernorm.weight"
    np.testing.assert_array_equal(nc.open_checkpoint(out)[name], stored(llama)[name])
