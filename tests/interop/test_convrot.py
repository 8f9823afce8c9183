"""ComfyUI's rotated INT8, against its own library."""

import json

import numpy as np
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

import narrowcast as nc

from support import decoded, relative_error, save, stored, to_numpy, weight

pytestmark = pytest.mark.filterwarnings("ignore")

LAYER = "blocks.0.self_attn.q"


def with_outliers(rows=64, cols=512):
    values = weight(rows, cols, dtype=np.float32)
    values[:, ::97] *= 30
    return values


def theirs(values, size=256):
    options = {"is_weight": True, "per_channel": True, "convrot": True, "convrot_groupsize": size}
    return QuantizedTensor.from_float(torch.from_numpy(values), "TensorWiseINT8Layout", **options)


def their_file(folder, values, size=256, **marker):
    tensor = theirs(values, size)
    marker = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": size} | marker
    parts = {"weight": to_numpy(tensor._qdata), "weight_scale": to_numpy(tensor._params.scale)}
    parts["comfy_quant"] = np.frombuffer(json.dumps(marker).encode(), np.uint8)
    return save(folder, {f"{LAYER}.{name}": own for name, own in parts.items()})


@pytest.mark.parametrize("size", [16, 64, 256])
def test_their_file_is_read_as_they_decode_it(tmp_path, size):
    values = with_outliers()
    path = their_file(tmp_path / "theirs", values, size)
    np.testing.assert_allclose(decoded(path)[f"{LAYER}.weight"], theirs(values, size).dequantize(), 1e-5, 1e-6)
    assert nc.diff_checkpoints(save(tmp_path / "src", {f"{LAYER}.weight": values}), path)["ok"]


def test_our_codes_are_theirs_and_beat_plain_int8(tmp_path):
    values = with_outliers()
    source, errors = save(tmp_path / "src", {f"{LAYER}.weight": values}), {}
    for format in ("int8-channel", "int8-convrot"):
        out = tmp_path / f"{format}.safetensors"
        assert nc.quantize_checkpoint(source, out, format)["components"][0]["runtimes"] == ["ComfyUI"]
        errors[format] = relative_error(decoded(out)[f"{LAYER}.weight"], values)
    assert errors["int8-convrot"] < errors["int8-channel"] / 2
    assert (stored(out)[f"{LAYER}.weight"] != to_numpy(theirs(values)._qdata)).mean() < 1e-3  # ties


def test_a_width_that_cannot_be_rotated_gets_plain_int8(tmp_path):
    source, out = save(tmp_path / "src", {f"{LAYER}.weight": weight(64, 384)}), tmp_path / "out.safetensors"
    assert "not a multiple of 256" in nc.quantize_checkpoint(source, out, "int8-convrot")["warnings"][0]
    assert "convrot" not in json.loads(stored(out)[f"{LAYER}.comfy_quant"].tobytes())


def test_the_rotation_is_never_dropped(tmp_path):
    values = with_outliers()
    with pytest.raises(nc.NarrowcastError, match="int8-convrot"):
        nc.convert_checkpoint(their_file(tmp_path / "theirs", values), tmp_path / "out", "lightx2v")
    source = save(tmp_path / "src", {f"{LAYER}.weight": values})
    report = nc.diff_checkpoints(source, their_file(tmp_path / "unmarked", values, convrot=False))
    assert not report["ok"]


def test_a_group_that_is_no_power_of_four_is_named(tmp_path):
    with pytest.raises(nc.NarrowcastError, match="convrot_groupsize 128"):
        decoded(their_file(tmp_path / "theirs", with_outliers(), convrot_groupsize=128))
