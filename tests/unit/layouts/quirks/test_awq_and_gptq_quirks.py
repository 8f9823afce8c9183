"""Activation scales, mislabelled zero points and early configs, on layers that are packed here."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import decoded, quantization_config, save, stored

LAYER = "model.layers.0.mlp.c_proj"
WEIGHT, ACTIVATION = f"{LAYER}.weight", "model.layers.0.mlp.act.scales"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}

rng = np.random.default_rng(0)
MIDDLE, VARIED = np.full((256, 1), 8), rng.integers(6, 10, (256, 1))
STEPS = np.rint(rng.normal(0, 2, (256, 128))).clip(-6, 6).astype(int)
SCALES = rng.uniform(0.01, 0.02, (256, 1)).astype(np.float16)
VALUES = (STEPS * SCALES.astype(np.float32)).astype(np.float32)
DIVISORS = rng.uniform(0.3, 3, 128).astype(np.float16)


def words(codes, order=slice(None)):
    nibbles = np.asarray(codes, np.uint32).reshape(len(codes), -1, 8)[:, :, order]
    return np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32)


def awq_layer():
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": words((STEPS + VARIED).T, order), "qzeros": words(VARIED.T, order), "scales": SCALES.T}
    return {f"{LAYER}.{key}": part for key, part in parts.items()}


def gptq_layer(zeros, lowered_by):
    parts = {"qweight": words(STEPS + zeros).T, "qzeros": words(zeros.T - lowered_by), "scales": SCALES.T}
    return {f"{LAYER}.{key}": part for key, part in parts.items()}


def model(folder, tensors, config, kind="starcoder2"):
    return save(folder / "src", tensors, config={"model_type": kind, "quantization_config": config})


def label_findings(source):
    return [own for own in nc.check_checkpoint(source)["findings"] if own["code"] == "mislabelled-zero-points"]


@pytest.mark.parametrize("layer", [awq_layer(), {WEIGHT: VALUES}], ids=["packed", "dense"])
def test_activation_scales_are_folded_into_the_next_layer(tmp_path, layer):
    source = model(tmp_path, layer | {ACTIVATION: DIVISORS}, AWQ)
    nc.dequantize_checkpoint(source, tmp_path / "out", dtype="float32")
    assert stored(tmp_path / "out").keys() == {WEIGHT}
    np.testing.assert_allclose(stored(tmp_path / "out")[WEIGHT], VALUES / DIVISORS, rtol=3e-7)


def test_convert_refuses_activation_scales_unless_they_are_all_one(tmp_path):
    source = model(tmp_path, awq_layer() | {ACTIVATION: DIVISORS}, AWQ)
    with pytest.raises(nc.NarrowcastError, match=r"cannot hold its smoothing scales.*narrowcast quantize"):
        nc.convert_checkpoint(source, tmp_path / "out", "gptq")
    nc.convert_checkpoint(model(tmp_path, awq_layer() | {ACTIVATION: DIVISORS**0}, AWQ), tmp_path / "out", "gptq")
    np.testing.assert_array_equal(decoded(tmp_path / "out")[WEIGHT], VALUES)


def test_activation_scales_before_an_unknown_layer_are_refused(tmp_path):
    source = model(tmp_path, awq_layer() | {"model.layers.0.mixer.act.scales": DIVISORS}, AWQ)
    with pytest.raises(nc.NarrowcastError, match=r"mixer\.act\.scales: It uses activation scales"):
        nc.dequantize_checkpoint(source, tmp_path / "out")


@pytest.mark.parametrize(("label", "lowered_by"), [("gptq", 0), ("gptq_v2", 1)])
def test_symmetric_zero_points_of_the_other_version_are_repaired(tmp_path, label, lowered_by):
    source = model(tmp_path, gptq_layer(MIDDLE, lowered_by), GPTQ | {"checkpoint_format": label})
    np.testing.assert_array_equal(decoded(source)[WEIGHT], VALUES)
    assert "takes the middle" in label_findings(source)[0]["remedy"]
    assert "symmetric" in str(nc.convert_checkpoint(source, tmp_path / "out", "gptq")["warnings"])
    np.testing.assert_array_equal(stored(tmp_path / "out")[f"{LAYER}.qzeros"], 0x77777777)


def test_zero_points_that_vary_under_sym_are_read_and_reported(tmp_path):
    source = model(tmp_path, gptq_layer(VARIED, 1), GPTQ)
    np.testing.assert_array_equal(decoded(source)[WEIGHT], VALUES)
    assert "not all 8" in label_findings(source)[0]["detail"]
    nc.convert_checkpoint(source, tmp_path / "out", "gptq")
    assert quantization_config(tmp_path / "out")["sym"] is False


@pytest.mark.parametrize("lowered_by", [0, 1])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_asymmetric_zero_points_of_the_other_version_are_reported(tmp_path, label, lowered_by):
    source = model(tmp_path, gptq_layer(VARIED, lowered_by), GPTQ | {"sym": False, "checkpoint_format": label})
    assert len(label_findings(source)) == (lowered_by != (label == "gptq"))


@pytest.mark.parametrize(
    ("file", "config", "layout"),
    [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}, "awq"),
        ("quantize_config.json", {"quant_method": "awq", "bits": 4, "format": "gemm"}, "awq"),
        ("quantize_config.json", {"wbits": 4, "groupsize": 128, "sym": False}, "gptq"),
        ("quant_config.json", {"bits": 4, "group_size": 128, "desc_act": False, "sym": False}, "gptq"),
        ("config.json", {"quantization_config": {"bits": 4, "desc_act": False, "sym": False}}, "gptq"),
    ],
)
def test_early_configs(tmp_path, file, config, layout):
    source = save(tmp_path / "src", awq_layer() if layout == "awq" else gptq_layer(VARIED, 1))
    (source / file).write_text(json.dumps(config))
    assert nc.inspect_checkpoint(source)["layout"] == layout
    np.testing.assert_array_equal(decoded(source)[WEIGHT], VALUES)


def test_gpt_2s_layers_are_dense_with_their_inputs_first(tmp_path):
    nc.dequantize_checkpoint(model(tmp_path, gptq_layer(MIDDLE, 1), GPTQ, "gpt2"), tmp_path / "out", dtype="float32")
    np.testing.assert_array_equal(stored(tmp_path / "out")[WEIGHT], VALUES.T)


def test_words_of_64_bits(tmp_path):
    tensors = gptq_layer(VARIED, 1)
    tensors[f"{LAYER}.qweight"] = np.ascontiguousarray(tensors[f"{LAYER}.qweight"].T).view(np.int64).T
    tensors[f"{LAYER}.qzeros"] = tensors[f"{LAYER}.qzeros"].view(np.int64)
    source = model(tmp_path, tensors, GPTQ | {"sym": False, "pack_dtype": "int64"})
    np.testing.assert_array_equal(decoded(source)[WEIGHT], VALUES)


@pytest.mark.parametrize("width", [12, 13])
def test_awq_is_read_at_a_width_that_fills_no_whole_word(tmp_path, width):
    layer = awq_layer()
    layer[f"{LAYER}.qweight"] = layer[f"{LAYER}.qweight"][:width]
    source = model(tmp_path, layer, AWQ | {"group_size": -1})
    assert np.array_equal(decoded(source)[WEIGHT], VALUES[:, :width])
