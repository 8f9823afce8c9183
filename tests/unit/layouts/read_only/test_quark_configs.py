"""Forms that Quark's configs allow, and that its exporter does not write on a CPU."""

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

from support import FP8, decoded, save, weight

CODES = weight(256, 128, dtype=FP8, scale=20)
BY_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}


def quark_layer(folder, tensors, spec, **keys):
    config = {"quant_method": "quark", "global_quant_config": {"weight": spec}} | keys
    return save(folder, {f"a.{key}": part for key, part in tensors.items()}, config={"quantization_config": config})


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
def test_fp8_blocks(tmp_path, name):
    spec = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
    values = decoded(quark_layer(tmp_path, {"weight": CODES, name: np.float32([[1], [4]])}, spec))["a.weight"]
    np.testing.assert_array_equal(values, CODES.astype(np.float32) * np.repeat([[1], [4]], 128, 0))


def test_mxfp8(tmp_path):
    spec = {"dtype": "fp8_e4m3", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
    source = quark_layer(tmp_path, {"weight": CODES, "weight_scale": np.full((256, 4), 125, np.uint8)}, spec)
    assert nc.inspect_checkpoint(source)["tensors"][0]["format"] == "mxfp8"
    np.testing.assert_array_equal(decoded(source)["a.weight"], CODES.astype(np.float32) / 4)


def test_the_codes_say_which_e4m3_they_are(tmp_path):
    codes = CODES.astype(np.float32).astype(ml_dtypes.float8_e4m3fnuz)
    source = quark_layer(tmp_path, {"weight": codes, "weight_scale": np.float32(2)}, BY_TENSOR)
    np.testing.assert_array_equal(decoded(source)["a.weight"], codes.astype(np.float32) * 2)


@pytest.mark.parametrize(
    ("spec", "keys", "named"),
    [
        ({"dtype": "mx", "qscheme": "per_group", "ch_axis": -1, "group_size": 32}, {}, "Quark's mx per_group"),
        ({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}, {}, "fp8_e4m3 per_channel"),
        (BY_TENSOR, {"algo_config": [{"name": "rotation", "r4": True}]}, "rotation that is applied at run time"),
        (BY_TENSOR, {"algo_config": [{"name": "svdquant"}]}, "SVDQuant"),
    ],
)
def test_the_rest_is_named_as_unsupported(tmp_path, spec, keys, named):
    source = quark_layer(tmp_path, {"weight": CODES, "weight_scale": np.float32(1)}, spec, **keys)
    with pytest.raises(nc.NarrowcastError, match=f"{named}.*cannot read") as refusal:
        nc.inspect_checkpoint(source)
    assert "ownload" not in str(refusal.value)
