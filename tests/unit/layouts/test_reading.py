"""Checkpoints put together by hand, with values worked out on paper."""

import numpy as np
import pytest

import narrowcast as nc

from support import BF16, FP8, assert_same_tensors, decoded, quantization_config, save, stored


def fp8_config(**changes):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]} | changes}


def ct_config(weights, **changes):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups} | changes}


def ones(*shape):
    return np.ones(shape, FP8)


def test_the_block_comes_from_the_config(tmp_path):
    tensors = {"a.weight": ones(1000, 128), "a.weight_scale_inv": np.arange(1, 9, dtype=np.float32)[:, None]}
    assert decoded(save(tmp_path, tensors, config=fp8_config()))["a.weight"][126:130, 0].tolist() == [1, 1, 2, 2]


def test_without_a_config_two_readings_are_refused(tmp_path):
    save(tmp_path, {"a.weight": ones(128, 192), "a.weight_scale_inv": np.float32([[1, 2]])})
    with pytest.raises(nc.NarrowcastError, match=r"a\.weight.*more than one reading.*--from-layout"):
        nc.open_checkpoint(tmp_path)
    assert decoded(tmp_path, from_layout="hf-fp8")["a.weight"][0, [96, 127, 128]].tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    "scales",
    [np.float32([[0.5], [4]]), np.float32([0.5, 4]), np.uint8([[126], [129]]), np.array([[0.5], [4]], BF16)],
    ids=["float32", "squeezed", "exponents", "bfloat16"],
)
def test_ways_to_store_a_scale(tmp_path, scales):
    save(tmp_path, {"a.weight": ones(256, 128), "a.weight_scale_inv": scales}, config=fp8_config())
    assert decoded(tmp_path)["a.weight"][[0, 255], 0].tolist() == [0.5, 4]


@pytest.mark.parametrize(
    ("scale", "inputs"), [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_both_per_tensor_namings_are_read_and_vllms_is_written(tmp_path, scale, inputs):
    tensors = {"a.weight": ones(4, 8), f"a.{scale}": np.float32(3), f"a.{inputs}": np.float32(0.25)}
    source = save(tmp_path / "src", tensors, config=fp8_config(weight_block_size=None, activation_scheme="static"))
    assert (decoded(source)["a.weight"] == 3).all()
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8-tensor", layout="hf-fp8")
    written = stored(tmp_path / "out")
    assert {name: tensor.shape for name, tensor in written.items()} == {
        "a.weight": (4, 8),
        "a.weight_scale": (),
        "a.input_scale": (),
    }
    assert written["a.input_scale"] == 0.25
    assert quantization_config(tmp_path / "out")["activation_scheme"] == "static"


def test_stacked_fp8_experts(tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {name: ones(2, 256, 128), name + "_scale_inv": np.float32([[[1], [2]], [[3], [4]]])}
    assert decoded(save(tmp_path, tensors, config=fp8_config()))[name][:, [0, 128], 0].tolist() == [[1, 2], [3, 4]]


def test_an_int8_weight_under_fp8_is_fp4(tmp_path):
    tensors = {"a.weight": np.full((1, 16), 0x21, np.int8), "a.scale": np.uint8([[128]])}
    assert decoded(save(tmp_path, tensors, config=fp8_config()))["a.weight"][0, :2].tolist() == [1, 2]


def test_the_global_scale_of_compressed_tensors_divides(tmp_path):
    tensors = {
        "a.weight_packed": np.full((1, 8), 0x27, np.uint8),
        "a.weight_scale": np.full((1, 1), 2, FP8),
        "a.weight_global_scale": np.float32([4]),
    }
    config = ct_config({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16})
    assert decoded(save(tmp_path, tensors, config=config))["a.weight"][0, :2].tolist() == [3, 0.5]


def test_reordered_groups(tmp_path):
    tensors = {
        "a.weight_packed": np.uint32([[0x99999999, 0x99999999]]).view(np.int32),
        "a.weight_scale": np.float32([[1, 2]]),
        "a.weight_shape": np.int64([1, 16]),
        "a.weight_g_idx": np.int32([1, 0] * 8),
    }
    save(tmp_path, tensors, config=ct_config({"num_bits": 4, "strategy": "group", "group_size": 8}))
    assert decoded(tmp_path)["a.weight"].tolist() == [[2, 1] * 8]


def test_a_padded_last_word(tmp_path):
    tensors = {
        "a.weight_packed": np.int32([[0xBA9]]),
        "a.weight_scale": np.float32([[2]]),
        "a.weight_shape": np.int64([1, 3]),
    }
    save(tmp_path, tensors, config=ct_config({"num_bits": 4, "strategy": "channel"}))
    assert decoded(tmp_path)["a.weight"].tolist() == [[2, 4, 6]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_scale_in_another_shard(tmp_path, order):
    parts = [{"a.weight": ones(4, 8)}, {"norm.weight": np.ones(8, BF16)}, {"a.weight_scale_inv": np.float32([[2]])}]
    save(tmp_path / "one", parts[0] | parts[1] | parts[2], config=fp8_config())
    save(tmp_path / "three", *parts[::order], config=fp8_config())
    for name in ("one", "three"):
        nc.dequantize_checkpoint(tmp_path / name, tmp_path / f"{name}-dense", shard_size=16)
    assert_same_tensors(stored(tmp_path / "three-dense"), stored(tmp_path / "one-dense"))
    assert "scale" not in (tmp_path / "three-dense/model.safetensors.index.json").read_text()


def test_ue8m0_scales_mean_new_codes(tmp_path):
    tensors = {"a.weight": np.full((1, 1), 448, FP8), "a.weight_scale_inv": np.float32([[0.75]])}
    source = save(tmp_path / "src", tensors, config=fp8_config())
    report = nc.quantize_checkpoint(source, tmp_path / "out", "fp8-block", layout="hf-fp8", scale_type="ue8m0")
    written = stored(tmp_path / "out")
    assert (float(written["a.weight"][0, 0]), written["a.weight_scale_inv"].tolist()) == (320, [[1]])
    assert written["a.weight_scale_inv"].dtype == np.float32
    assert quantization_config(tmp_path / "out")["scale_fmt"] == "ue8m0"
    assert any("rounded twice" in warning for warning in report["warnings"])


SCALE = {"a.weight_scale_inv": np.float32([[1]])}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"a.weight": ones(4, 8)}, fp8_config(), r"a\.weight.*scale is missing"),
        ({"a.weight": np.ones((4, 8), BF16), **SCALE}, fp8_config(), r"a\.weight_scale_inv.*no quantized weight"),
        ({"a.weight": ones(256, 8), **SCALE}, fp8_config(), r"a\.weight_scale_inv.*needs \[2, 1\]"),
        ({"a.weight": ones(256, 8), "a.weight_scale_inv": np.float32([[1, 1]])}, fp8_config(), r"needs \[2, 1\]"),
        ({"a.weight": ones(4, 8), **SCALE}, fp8_config(weight_block_size=[0, 1]), "weight_block_size"),
        ({"a.weight": ones(4, 8), "a.scaler": np.float32(2)}, None, r"a\.weight.*no config says how"),
        (
            {"a.weight": np.ones((4, 8), np.uint8)},
            {"quantization_config": {"quant_method": "hqq"}},
            "hqq",
        ),
        (
            {"a.weight": ones(4, 8)},
            ct_config({}, transform_config={"config_groups": {"r": {"apply": [{"location": "input"}]}}}),
            "rotations",
        ),
    ],
)
def test_what_cannot_be_decoded_is_never_passed_on(tmp_path, tensors, config, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.dequantize_checkpoint(save(tmp_path / "src", tensors, config=config), tmp_path / "out")


def test_a_nan_scale_is_not_written_out(tmp_path):
    source = save(tmp_path / "src", {"a.weight": ones(4, 8), "a.weight_scale_inv": np.float32([[np.nan]])})
    with pytest.raises(nc.NarrowcastError, match=r"a\.weight.*NaN"):
        nc.dequantize_checkpoint(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
