"""The bytes of layouts whose runtimes do not run on a CPU, and the hard cases of converting."""

import json

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

from support import (
    BF16,
    FIXTURES,
    FP8,
    LAYER,
    assert_same_tensors,
    decoded,
    input_maxima,
    needs_shared,
    quantization_config,
    relative_error,
    save,
    save_llama,
    stored,
    weight,
)

E8M0 = ml_dtypes.float8_e8m0fnu
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def config(method, **keys):
    return {"quantization_config": {"quant_method": method, **keys}}


def marker(**settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def nvfp4_source(folder, **global_scales):
    tensors = {}
    for layer, scale in global_scales.items():
        tensors[f"{layer}.weight_packed"] = np.full((32, 16), 0x27, np.uint8)
        tensors[f"{layer}.weight_scale"] = np.full((32, 2), 2, FP8)
        tensors[f"{layer}.weight_global_scale"] = np.float32([scale])
    groups = {"g": {"targets": ["Linear"], "weights": NVFP4}}
    return save(folder, tensors, config=config("compressed-tensors", config_groups=groups))


def test_modelopt_multiplies_and_says_that_it_is_weight_only(tmp_path):
    nc.convert_checkpoint(nvfp4_source(tmp_path / "src", a=4), tmp_path / "out", "modelopt")
    tensors = stored(tmp_path / "out")
    assert (tensors["a.weight_scale_2"], tensors["a.weight_scale_2"].shape) == (0.25, ())
    assert (tensors["a.weight"] == 0x27).all() and decoded(tmp_path / "out")["a.weight"][0, 0] == 3
    nested = json.loads((tmp_path / "out/hf_quant_config.json").read_text())["quantization"]
    assert nested == {"quant_algo": "W4A16_NVFP4", "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": []}
    (tmp_path / "out/config.json").unlink()
    assert decoded(tmp_path / "out")["a.weight"][0, 0] == 3


def test_comfyui_puts_the_first_code_high(tmp_path):
    nc.convert_checkpoint(nvfp4_source(tmp_path / "src", a=4), tmp_path / "out.safetensors", "comfyui")
    assert (stored(tmp_path / "out.safetensors")["a.weight"] == 0x72).all()


def test_unequal_fused_scales_name_the_command_that_would_do(tmp_path):
    source = nvfp4_source(tmp_path / "src", **{"x.q_proj": 4, "x.k_proj": 2})
    with pytest.raises(
        nc.NarrowcastError, match=r"unequal.*narrowcast quantize .*src .*out --format nvfp4 --layout modelopt"
    ):
        nc.convert_checkpoint(source, tmp_path / "out", "modelopt")
    nc.convert_checkpoint(source, tmp_path / "out", "comfyui")


def test_lightx2v_nvfp4_needs_activation_maxima(tmp_path):
    source = nvfp4_source(tmp_path / "src", a=4)
    with pytest.raises(nc.NarrowcastError, match=r"a\.weight.*--activation-stats"):
        nc.convert_checkpoint(source, tmp_path / "out.safetensors", "lightx2v")
    (tmp_path / "calib.json").write_text('{"absmax": {"a.weight": 21}}')
    nc.convert_checkpoint(source, tmp_path / "out.safetensors", "lightx2v", activation_stats=tmp_path / "calib.json")
    tensors = stored(tmp_path / "out.safetensors")
    assert (tensors["a.input_global_scale"], tensors["a.alpha"]) == (128, 1 / 512)

    without = {name: value for name, value in tensors.items() if "weight_global" not in name}
    assert decoded(save(tmp_path / "alpha", without))["a.weight"][0, 0] == 3
    route_a = {name: value for name, value in tensors.items() if ".weight" in name} | {"a.input_absmax": np.float32(21)}
    nc.convert_checkpoint(save(tmp_path / "absmax", route_a), tmp_path / "modelopt", "modelopt")
    assert stored(tmp_path / "modelopt")["a.input_scale"] == 1 / 128


def test_lightx2v_fp6_bytes_swizzle_and_block_files(tmp_path):
    values = np.zeros((128, 128), np.float32)
    values[:, 0], values[0, :4], values[1, 0], values[32, 0] = 28, [1, -2, 28, 0.0625], 56, 112
    source = save(tmp_path / "src", {"blocks.3.fc.weight": values, "head.bias": np.ones(4, BF16)})
    nc.quantize_checkpoint(source, tmp_path / "out", "mxfp6", layout="lightx2v", scale_rule="max")
    assert set(stored(tmp_path / "out/non_block.safetensors")) == {"head.bias"}
    tensors = stored(tmp_path / "out/block_3.safetensors")
    assert tensors["blocks.3.fc.weight"][0, :3].tolist() == [0x0C, 0xFC, 0x05]
    assert tensors["blocks.3.fc.weight_scale"].dtype == E8M0
    assert tensors["blocks.3.fc.weight_scale"].view(np.uint8).ravel()[[0, 16, 4]].tolist() == [127, 128, 129]


@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp4", "mxfp6", "mxfp8"])
def test_lightx2v_is_recognised_by_shapes_alone(tmp_path, format):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", format, layout="lightx2v")
    bare = save(tmp_path / "bare", stored(tmp_path / "out"))
    assert nc.inspect_checkpoint(bare)["layout"] == "lightx2v"
    assert_same_tensors(decoded(bare), decoded(tmp_path / "out"))


def test_shapes_that_two_formats_share_are_refused(tmp_path):
    save(tmp_path, {"a.weight": np.ones((128, 64), np.uint8), "a.weight_scale": np.ones((128, 4), E8M0)})
    with pytest.raises(nc.NarrowcastError, match="more than one reading"):
        nc.open_checkpoint(tmp_path)


def test_a_wide_spread_of_scales_is_never_called_lossless(tmp_path):
    values = np.zeros((128, 128), np.float32)
    values[0, 0], values[1, 0] = 4, 2.0**-18
    nc.quantize_checkpoint(save(tmp_path / "src", {"a.weight": values}), tmp_path / "mx", "mxfp4")
    with pytest.raises(nc.NarrowcastError, match=r"cannot hold mxfp4.*narrowcast quantize"):
        nc.convert_checkpoint(tmp_path / "mx", tmp_path / "out", "hf-fp8")
    nc.convert_checkpoint(tmp_path / "mx", tmp_path / "out", "ascend")
    assert decoded(tmp_path / "out")["a.weight"][1, 0] == 2.0**-18


def test_scales_that_would_be_rounded_are_refused(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "ct", "int4", scale_type="float32", block_size=64)
    with pytest.raises(nc.NarrowcastError, match=r"rounded to float16.*--format int4 --block-size 1x64 --layout gptq"):
        nc.convert_checkpoint(tmp_path / "ct", tmp_path / "out", "gptq")


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [
        ({"a.weight_scale": np.float32(2), "a.comfy_quant": marker(format="float8_e4m3fn")}, None),
        (
            {"a.weight_scale": np.float32(2)},
            {"_quantization_metadata": '{"layers": {"a": {"format": "float8_e4m3fn"}}}'},
        ),
        ({"a.scale_weight": np.array(2, BF16), "scaled_fp8": np.zeros(2, FP8)}, None),
    ],
    ids=["per layer", "header", "legacy"],
)
def test_comfyui_markers(tmp_path, tensors, metadata):
    tensors = tensors | {"a.weight": np.full((2, 2), 3, FP8), "unmarked.weight": np.full((2, 2), 3, FP8)}
    values = decoded(save(tmp_path, tensors, metadata=metadata))
    assert {name: value[0, 0] for name, value in values.items()} == {"a.weight": 6, "unmarked.weight": 3}


@pytest.mark.parametrize(
    ("dtype", "codes", "scale", "expected"),
    [
        (FP8, [0x80, 0x7E, 0x38], 1, [0, 448, 1]),
        (ml_dtypes.float8_e4m3fnuz, [0x00, 0x7E, 0x38], 2, [0, 448, 1]),
        (ml_dtypes.float8_e5m2, [0x3C, 0x7B, 0xC0], 2, [2, 114688, -4]),
    ],
)
def test_other_fp8_types(tmp_path, dtype, codes, scale, expected):
    tensors = {"a.weight": np.uint8([codes]).view(dtype), "a.weight_scale": np.float32(scale)}
    assert decoded(save(tmp_path / "bare", tensors), from_layout="comfyui")["a.weight"].tolist() == [expected]
    assert decoded(save(tmp_path / "vllm", tensors, config=config("fp8")))["a.weight"].tolist() == [expected]


@pytest.mark.parametrize(
    ("tensors", "declared", "name"),
    [
        ({"a.comfy_quant": marker(format="float8_e4m3fn", convrot=True)}, None, "convrot"),
        ({"a.comfy_quant": marker(format="convrot_w4a4")}, None, "convrot_w4a4"),
        ({"a.weight._data": np.ones(1, np.float32)}, None, "quanto"),
        ({}, config("modelopt", quant_algo="NVFP4_SVD"), "NVFP4_SVD"),
        ({}, config("hqq"), "hqq"),
        ({}, config("awq", version="bitblas"), "bitblas"),
        ({}, config("gptq", checkpoint_format="bitblas"), "bitblas"),
        ({}, config("gptq", rotation="hadamard"), "rotation that is applied at run time"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(tmp_path, tensors, declared, name):
    save(tmp_path, tensors | {"a.weight": np.ones((2, 2), np.int8)}, config=declared)
    with pytest.raises(nc.NarrowcastError, match=name):
        nc.inspect_checkpoint(tmp_path)


def gptq_source(folder, zero, bits=4, order=None, **keys):
    """Every code is 1 and the two groups' scales are 1 and 2."""

    def words(value, count):
        stream = np.tile([(value >> bit) & 1 for bit in range(bits)], count)
        return np.packbits(stream, bitorder="little").view(np.int32)

    tensors = {
        "a.qweight": np.tile(words(1, 64)[:, None], 32),
        "a.qzeros": np.tile(words(zero, 32), (2, 1)),
        "a.scales": np.float16([[1] * 32, [2] * 32]),
        "a.g_idx": np.int32(order or [0] * 32 + [1] * 32),
    }
    return save(folder, tensors, config=config("gptq", bits=bits, group_size=32, sym=False, **keys))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("version", "value"), [("gptq", -2), ("gptq_v2", -1)])
def test_gptq_zero_points_and_reordered_groups(tmp_path, bits, version, value):
    source = gptq_source(tmp_path / "src", 2, bits, [1, 0] * 32, checkpoint_format=version, desc_act=True)
    assert decoded(source)["a.weight"].tolist() == [[2 * value, value] * 32] * 32
    nc.convert_checkpoint(source, tmp_path / "out", "gptq")
    assert_same_tensors(decoded(tmp_path / "out"), decoded(source))
    assert quantization_config(tmp_path / "out")["desc_act"] is True


def test_what_an_integer_layout_cannot_hold(tmp_path):
    with pytest.raises(nc.NarrowcastError, match="reordered groups"):
        nc.convert_checkpoint(gptq_source(tmp_path / "a", 7, order=[1, 0] * 32), tmp_path / "out", "awq")
    with pytest.raises(nc.NarrowcastError, match="zero points is 0"):
        nc.convert_checkpoint(gptq_source(tmp_path / "b", 0, checkpoint_format="gptq_v2"), tmp_path / "out", "gptq")


def test_dual_scale_in_vllm_omni_and_ascend(tmp_path):
    values = weight(64, 640)
    values[0, :512] = 8
    source = save(tmp_path / "src", {"a.weight": values, "a.bias": np.ones(64, BF16), "norm.weight": np.ones(4, BF16)})
    nc.quantize_checkpoint(source, tmp_path / "omni", "mxfp4-dualscale", layout="vllm-omni", scale_rule="floor")
    tensors = stored(tmp_path / "omni")
    assert {
        name: (value.dtype, value.shape) for name, value in tensors.items() if "bias" not in name and "a." in name
    } == {
        "a.weight": (FP8, (64, 640)),
        "a.weight_scale": (np.uint8, (64, 20)),
        "a.weight_dual_scale": (np.float32, (64, 2, 1)),
        "a.mul_scale": (np.float32, (640,)),
    }
    assert (tensors["a.weight"][0, 0], tensors["a.weight_scale"][0, 0]) == (6, 127)
    assert tensors["a.weight_dual_scale"][0, 0, 0] == np.float32(8 / 6)
    declared = quantization_config(tmp_path / "omni")
    assert declared == {"quant_method": "mxfp4_dualscale", "is_checkpoint_serialized": True, "ignored_layers": []}

    tensors["a.mul_scale"] = np.linspace(0.5, 2, 640, dtype=np.float32)
    steps = (
        np.exp2(tensors["a.weight_scale"] - 127.0).repeat(32, 1)
        * tensors["a.weight_dual_scale"][..., 0].repeat(512, 1)[:, :640]
    )
    plain = tensors["a.weight"].astype(np.float32) * steps.astype(np.float32)
    assert relative_error(plain, values) < 0.12
    smoothed = save(tmp_path / "smoothed", tensors, config={"quantization_config": declared})
    np.testing.assert_array_equal(decoded(smoothed)["a.weight"], plain * tensors["a.mul_scale"])

    nc.convert_checkpoint(smoothed, tmp_path / "ascend", "ascend")
    labels = json.loads((tmp_path / "ascend/quant_model_description.json").read_text())
    written = stored(tmp_path / "ascend/quant_model_weights.safetensors")
    assert (labels["a.linear.weight"], labels["norm.weight"]) == ("W4A4_MXFP4_DUALSCALE", "FLOAT")
    assert (written["a.linear.bias"].dtype, written["a.linear.weight"].shape) == (np.float32, (64, 320))
    assert set(written) <= set(labels) and "a.div.mul_scale" in written
    assert_same_tensors(decoded(tmp_path / "ascend"), decoded(smoothed))


@pytest.mark.parametrize("scheme", ["W8A8_MXFP8", "W4A4_MXFP4", "W4A8_MXFP"])
def test_ascend_labels(tmp_path, scheme):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", recipe=scheme, layout="ascend")
    labels = json.loads((tmp_path / "out/quant_model_description.json").read_text())
    assert labels["model_quant_type"] == labels[LAYER + "mlp.up_proj.weight_scale"] == scheme
    assert labels["lm_head.weight"] == "FLOAT"
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_unpacked_codes_must_be_codes(tmp_path):
    tensors = {"a.weight": np.full((1, 32), 0.7, BF16), "a.weight_scale": np.uint8([[127]])}
    with pytest.raises(nc.NarrowcastError, match=r"a\.weight.*no e2m1 value"):
        decoded(save(tmp_path, tensors, config=config("mxfp4", is_checkpoint_mxfp4_serialized=True)))


@needs_shared
def test_activation_and_kv_scales_travel_or_the_plan_refuses(tmp_path):
    fixture = FIXTURES / "llama/llmcompressor-fp8-static"
    tensors = stored(fixture) | {LAYER + f"self_attn.{n}_scale": np.array([s], BF16) for n, s in (("k", 2), ("v", 4))}
    source = save(tmp_path / "src", tensors, config=json.loads((fixture / "config.json").read_text()))
    nc.convert_checkpoint(source, tmp_path / "modelopt", "modelopt")
    moved = stored(tmp_path / "modelopt")
    assert (moved[LAYER + "self_attn.v_proj.v_scale"].shape, moved[LAYER + "self_attn.v_proj.v_scale"]) == ((), 4)
    assert moved[LAYER + "mlp.up_proj.input_scale"] == tensors[LAYER + "mlp.up_proj.input_scale"][0]
    assert (
        json.loads((tmp_path / "modelopt/hf_quant_config.json").read_text())["quantization"]["kv_cache_quant_algo"]
        == "FP8"
    )
    nc.convert_checkpoint(tmp_path / "modelopt", tmp_path / "back", "compressed-tensors")
    assert stored(tmp_path / "back")[LAYER + "self_attn.k_scale"].tolist() == [2]
    with pytest.raises(nc.NarrowcastError, match=r"_scale: .*no place for this scale"):
        nc.convert_checkpoint(source, tmp_path / "comfy", "comfyui")


def test_a_substring_match_is_warned_of(tmp_path):
    source = save(tmp_path / "src", {LAYER + f"mlp.{name}.weight": weight(32, 32) for name in ("gate", "gate_proj")})
    report = nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", layout="modelopt")
    assert report["quantized_layers"] == 1 and "makes vLLM take it for dense" in report["warnings"][0]
    assert "vLLM" not in report["components"][0]["runtimes"]


def test_static_scales_come_from_measured_maxima(tmp_path):
    source = save_llama(tmp_path / "src")
    stats = input_maxima(tmp_path / "maxima.json", source, 21)
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", activations="nvfp4", activation_stats=stats)
    assert stored(tmp_path / "out")[LAYER + "mlp.up_proj.input_global_scale"].tolist() == [128]


def test_deepgemm_words():
    scales = np.exp2(np.arange(10, dtype=np.float32).reshape(2, 5) - 3)
    packed = nc.pack_ue8m0(scales, 130)
    assert (packed.dtype, packed.shape) == (np.int32, (130, 2))
    assert packed[[0, 127, 128]].view(np.uint32).tolist() == [[0x7F7E7D7C, 0x80]] * 2 + [[0x84838281, 0x85]]
    np.testing.assert_array_equal(nc.unpack_ue8m0(np.asfortranarray(packed), 5), scales)
    with pytest.raises(nc.NarrowcastError, match="powers of two"):
        nc.pack_ue8m0(scales * np.float32(0.75), 130)
