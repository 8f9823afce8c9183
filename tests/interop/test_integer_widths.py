"""Integers of every width, as compressed-tensors' own compressors write and decode them."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

import narrowcast as nc
from narrowcast.torch import QuantLinear

from support import DATA, LAYER, decoded, quantization_config, save, save_llama, stored, to_numpy, to_torch, weight

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN = f"{LAYER}mlp.down_proj"


def theirs(folder, format, bits, group, symmetric, **more):
    """Saves one layer and its source, and returns the layer's values."""
    values = to_torch(weight(64, 256, dtype=np.float32))
    arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=group)
    blocks = values.reshape(64, -1, 256 if group == -1 else group)
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress({"weight": values, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    config = {"quant_method": "compressed-tensors", "format": format} | more
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    tensors = {f"{DOWN}.{name}": to_numpy(part.contiguous()) for name, part in parts.items()}
    save(folder / "theirs", tensors, config={"quantization_config": config})
    save(folder / "source", {f"{DOWN}.weight": to_numpy(values)})
    return compressor.decompress(parts, scheme)["weight"].to(torch.float32)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, -1])
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("format", ["pack-quantized", "int-quantized"])
def test_their_values(tmp_path, format, bits, group, symmetric):
    expected = theirs(tmp_path, format, bits, group, symmetric)
    np.testing.assert_array_equal(decoded(tmp_path / "theirs")[f"{DOWN}.weight"], expected)
    layer = QuantLinear(nc.open_checkpoint(tmp_path / "theirs")[f"{DOWN}.weight"])
    for inputs in (torch.eye(256), torch.eye(256)[:1]):  # few tokens take another kernel
        torch.testing.assert_close(layer(inputs), expected.T[: len(inputs)])
    assert nc.diff_checkpoints(tmp_path / "source", tmp_path / "theirs")["ok"]
    assert nc.check_checkpoint(tmp_path / "theirs")["ok"]


def test_seven_bits_in_each_instruction_set(tmp_path, each_kernels):
    test_their_values(tmp_path, "pack-quantized", 7, 32, symmetric=False)


def test_codes_one_to_a_byte_convert_to_words(tmp_path):
    expected = theirs(tmp_path, "int-quantized", 4, 128, True)
    nc.convert_checkpoint(tmp_path / "theirs", tmp_path / "out", "compressed-tensors")
    np.testing.assert_array_equal(decoded(tmp_path / "out")[f"{DOWN}.weight"], expected)


def test_bytes_that_exceed_the_declared_width_are_named(tmp_path):
    theirs(tmp_path, "int-quantized", 8, 128, True)
    config = tmp_path / "theirs/config.json"
    config.write_text(config.read_text().replace('"num_bits": 8', '"num_bits": 4'))
    with pytest.raises(nc.NarrowcastError, match=r"down_proj.*beyond the 4 bits"):
        nc.dequantize_checkpoint(tmp_path / "theirs", tmp_path / "out")


def test_a_folded_transform_is_read_as_it_is(tmp_path):
    folded = {"R1": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_output"}]}}
    expected = theirs(tmp_path, "pack-quantized", 4, 128, True, transform_config={"config_groups": folded})
    np.testing.assert_array_equal(decoded(tmp_path / "theirs")[f"{DOWN}.weight"], expected)


def test_weights_saved_before_rounding_convert_to_the_codes_that_they_run_with(tmp_path):
    source = DATA / "producers/llmcompressor-frozen-w4a16-asym"
    nc.convert_checkpoint(source, tmp_path / "out", "compressed-tensors")
    (name,) = decoded(source)
    assert name + "_packed" in stored(tmp_path / "out")
    np.testing.assert_array_equal(decoded(tmp_path / "out")[name], decoded(source)[name])


def test_attention_scales_for_each_head(tmp_path):
    source, keys = DATA / "producers/llmcompressor-fp8-attention-by-head", f"{LAYER}self_attn.k_scale"
    assert nc.check_checkpoint(source)["findings"] == []
    report = nc.quantize_checkpoint(source, tmp_path / "out", "int8")
    assert any("q_scale, are dropped" in warning for warning in report["warnings"])
    np.testing.assert_array_equal(stored(tmp_path / "out")[keys], stored(source)[keys])
    assert quantization_config(tmp_path / "out")["kv_cache_scheme"]["strategy"] == "attn_head"


@pytest.mark.parametrize("layout", ["compressed-tensors", "awq", "gptq", "auto-round"])
def test_our_zero_points_are_the_same_in_every_layout(tmp_path, layout):
    options = {"zero_point": True, "scale_type": "float16"}
    report = nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "out", "int4", layout=layout, **options)
    assert not any("symmetric." in warning for warning in report["warnings"])
    expected = nc.quantize(stored(tmp_path / "source")[f"{DOWN}.weight"], "int4", **options)
    assert expected.zero_points.any()
    np.testing.assert_array_equal(decoded(tmp_path / "out")[f"{DOWN}.weight"], expected.dequantize())
