"""Each layout's own library decodes what we write to the values that we decode."""

import json

import numpy as np
import pytest
import torch

import narrowcast as nc

from support import (
    FIXTURES,
    LAYER,
    decoded,
    input_maxima,
    needs_shared,
    quantization_config,
    save_llama,
    stored,
    to_numpy,
    to_torch,
    weight,
)

DOWN = LAYER + "mlp.down_proj"

pytestmark = pytest.mark.filterwarnings("ignore")


def written(tmp_path, format, layout, hidden=128, inner=256, **options):
    """One layer's tensors as torch holds them, by suffix, and our values for it."""
    source = save_llama(tmp_path / "src", hidden=hidden, inner=inner)
    if options.pop("static", False):
        options["activation_stats"] = input_maxima(tmp_path / "maxima.json", source)
    nc.quantize_checkpoint(source, tmp_path / "out", format, layout=layout, **options)
    return layer_of(tmp_path / "out")


def layer_of(folder):
    tensors = {name[len(DOWN) + 1 :]: to_torch(value) for name, value in stored(folder).items() if DOWN in name}
    return tensors, torch.from_numpy(decoded(folder)[DOWN + ".weight"])


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8-block", "nvfp4", "mxfp8", "mxfp4"])
def test_modelopt(tmp_path, format):
    from modelopt.torch.quantization import qtensor

    tensors, ours = written(tmp_path, format, "modelopt", static=format == "fp8-tensor")
    kind, scale = format.split("-")[0].upper(), tensors["weight_scale"]
    options = {
        "fp8-tensor": {"scale": scale},
        "fp8-channel": {"scale": scale.reshape(-1, 1)},
        "fp8-block": {"scale": scale.reshape(1, -1), "block_sizes": {-1: 128, -2: 128}},
        "nvfp4": {"scale": scale, "double_scale": tensors.get("weight_scale_2"), "block_sizes": {-1: 16}},
        "mxfp8": {"scale": scale},
        "mxfp4": {"scale": scale.reshape(-1, 1), "block_sizes": {-1: 32}},
    }[format]
    theirs = getattr(qtensor, f"{kind}QTensor")(ours.shape, torch.float32, tensors["weight"])
    assert torch.equal(theirs.dequantize(dtype=torch.float32, **options), ours)


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("fp8-tensor", "TensorCoreFP8Layout"),
        ("int8-tensor", "TensorWiseINT8Layout"),
        ("int8-channel", "TensorWiseINT8Layout"),
        ("nvfp4", "TensorCoreNVFP4Layout"),
        ("mxfp8", "TensorCoreMXFP8Layout"),
    ],
)
def test_comfy_kitchen(tmp_path, format, kind):
    import comfy_kitchen
    from comfy_kitchen import tensor

    tensors, ours = written(tmp_path, format, "comfyui", hidden=160, inner=224)  # the swizzle pads both
    layout = getattr(tensor, kind)
    scales = {"scale": tensors["weight_scale"]}
    if format == "nvfp4":
        scales = {"scale": tensors["weight_scale_2"], "block_scale": tensors["weight_scale"]}
    with comfy_kitchen.registry.use_backend("eager"):
        theirs = layout.dequantize(
            tensors["weight"], layout.Params(**scales, orig_dtype=torch.float32, orig_shape=ours.shape)
        )
    assert torch.equal(theirs, ours)
    assert json.loads(bytes(tensors["comfy_quant"].tolist()))["format"].split("_")[0] in (
        format.split("-")[0],
        "float8",
    )


def gptq_forward(tensors, ours, bits, group_size):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layer = QuantLinear(bits, group_size, ours.shape[1], ours.shape[0], bias=False)
    layer.qweight, layer.qzeros, layer.scales = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
    if "g_idx" in tensors:
        layer.g_idx = tensors["g_idx"]
    return layer(torch.eye(ours.shape[1])).T


def awq_values(tensors, group_size):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, group_size).T


@pytest.mark.parametrize("layout", ["gptq", "auto-round"])
@pytest.mark.parametrize(("format", "bits"), [("int4", 4), ("int8-group", 8)])
def test_gptq_packing(tmp_path, layout, format, bits):
    tensors, ours = written(tmp_path, format, layout, block_size=64)
    assert torch.equal(gptq_forward(tensors, ours, bits, 64), ours)


@pytest.mark.parametrize("layout", ["gptq", "auto-round"])
def test_gptq_packing_with_a_scale_per_row(tmp_path, layout):
    tensors, ours = written(tmp_path, "int8-channel", layout)
    assert quantization_config(tmp_path / "out")["group_size"] == -1
    assert torch.equal(gptq_forward(tensors, ours, 8, -1), ours)


def test_awq_packing(tmp_path):
    tensors, ours = written(tmp_path, "int4", "awq", block_size=32)
    assert torch.equal(awq_values(tensors, 32), ours)


@needs_shared
@pytest.mark.parametrize("layout", ["gptq", "awq", "auto-round"])
def test_zero_points_arrive_in_each_convention(tmp_path, layout):
    nc.convert_checkpoint(FIXTURES / "llama/llmcompressor-w4a16-asym", tmp_path / "out", layout)
    tensors, _ = layer_of(tmp_path / "out")
    _, original = layer_of(FIXTURES / "llama/llmcompressor-w4a16-asym")
    assert torch.equal(
        gptq_forward(tensors, original, 4, 128) if layout == "gptq" else awq_values(tensors, 128), original
    )


@pytest.mark.parametrize("format", ["int4", "mxfp4", "mxfp8"])
def test_transformers_loads_auto_round(tmp_path, format):
    from transformers import AutoModelForCausalLM

    _, ours = written(tmp_path, format, "auto-round", skip="o_proj")
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"] and type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    layer = model.get_submodule(DOWN)
    if format == "int4":
        theirs = layer(torch.eye(256, dtype=torch.bfloat16)).T
        torch.testing.assert_close(theirs.float(), ours, rtol=2**-7, atol=0)  # it computes in bfloat16
    else:
        assert torch.equal(layer.dequant_weight_online().float(), ours)


@needs_shared
def test_transformers_loads_gpt_oss(tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    report = nc.quantize_checkpoint(FIXTURES / "gpt-oss/source", tmp_path / "out", "mxfp4")
    assert (report["layout"], report["quantized_layers"]) == ("gpt-oss", 2)
    assert quantization_config(tmp_path / "out")["quant_method"] == "mxfp4"
    held = AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=Mxfp4Config(dequantize=True))
    for name, ours in decoded(tmp_path / "out").items():
        assert torch.equal(held.state_dict()[name].float(), torch.from_numpy(ours)), name


@pytest.mark.parametrize("shape", [(128, 4), (130, 3), (200, 7)])
def test_the_swizzle_is_torchaos(shape):
    from torchao.prototype.mx_formats.utils import to_blocked

    scales = np.random.default_rng(0).integers(1, 255, shape, np.uint8)
    swizzled = nc.swizzle(scales)
    np.testing.assert_array_equal(swizzled.ravel(), to_blocked(torch.from_numpy(scales)).ravel().numpy())
    np.testing.assert_array_equal(nc.unswizzle(swizzled, *shape), scales)


@pytest.mark.parametrize(("rule", "theirs"), [("floor", "FLOOR"), ("ceil", "CEIL"), ("max", "RCEIL"), ("even", "EVEN")])
@pytest.mark.parametrize(("format", "element"), [("mxfp8", "float8_e4m3fn"), ("mxfp4", "float4_e2m1fn_x2")])
def test_mx_bytes_are_torchaos(format, element, rule, theirs):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    values = weight(64, 256)
    scales, codes = to_mx(to_torch(values), getattr(torch, element), 32, getattr(ScaleCalculationMode, theirs))
    ours = nc.quantize(values, format, scale_rule=rule)
    assert (ours.scales.tobytes(), ours.codes.tobytes()) == (to_numpy(scales).tobytes(), to_numpy(codes).tobytes())
