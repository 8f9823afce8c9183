"""The plain-torch path, against the NumPy definition: on the CPU always, and on a GPU where there is one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import narrowcast as nc
from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.scale_rules import Encoding
from narrowcast.formats.registry import FORMATS, get_format
from narrowcast.torch import QuantLinear, device_codec, measure_error, quantize_model
from narrowcast.torch.layers import matmul
from narrowcast.torch.layers.input_rounding import InputRounding
from narrowcast.torch.loading import encoding
from narrowcast.torch.loading.parallel import take
from narrowcast.torch.packed import Packed

from support import relative_error, to_torch, weight

GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])
everywhere = pytest.mark.parametrize("where", ["cpu", GPU])


def awkward():
    """Ragged, with a zero block, ties, and rows of very different sizes."""
    values = weight(133, 590, dtype=np.float32)
    values[1], values[2], values[3], values[5] = 0, values[2] * 1e-36, values[3] * 1e3, values[5] * 1e-5
    values[4, :16] = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -2.5, -5, -0.0, 0.5, -0.1, 0]
    return values


def same_bytes(actual, expected):
    return {k: v.tobytes() for k, v in actual.parts.items()} == {k: v.tobytes() for k, v in expected.parts.items()}


FITTED = [name for name, format in FORMATS.items() if format.is_fitted]  # which only the CPU encodes
CASES = [(name, {"scale_rule": rule}) for name in FORMATS if name not in FITTED for rule in ("max", "search")]
CASES += [("mxfp4", {"scale_rule": rule}) for rule in ("floor", "ceil", "even")]
CASES += [(name, {"rounding": mode}) for name in ("mxfp4", "int8") for mode in ("round", "floor")]
CASES += [("fp8-block", {"scale_type": kind}) for kind in ("bfloat16", "float16", "ue8m0")]


@everywhere
@pytest.mark.parametrize(("name", "options"), CASES)
def test_quantizing_and_decoding_give_the_bytes_of_the_definition(name, options, where, monkeypatch):
    monkeypatch.setenv("NARROWCAST_KERNELS", "reference")
    monkeypatch.setattr(device_codec, "_SLAB_VALUES", 1 << 16)
    values = awkward()[:, :512].copy() if get_format(name).rotation else awkward()
    expected = nc.quantize(values, name, **options)
    how = Encoding.of(expected.format, options.get("scale_rule"), options.get("rounding"))
    scale = None
    if how.format.has_tensor_scale:
        (scale,) = tensor_scales([0], lambda _: how, lambda groups, measure: [[measure(0, values)] for _ in groups])
    packed = device_codec.quantize(to_torch(values).to(where), how, scale)
    assert packed.parts["codes"].device.type == where
    assert same_bytes(packed.numpy(), expected)
    assert device_codec.decode(packed).cpu().numpy().tobytes() == expected.dequantize().tobytes()


@everywhere
@pytest.mark.parametrize("name", FITTED)
def test_fitted_grids_decode_to_the_bytes_of_the_definition(name, where):
    expected = nc.quantize(weight(9, 512), name)
    assert device_codec.decode(Packed.of(expected).to(where)).cpu().numpy().tobytes() == expected.dequantize().tobytes()


@everywhere
@pytest.mark.parametrize("spec", ["nvfp4", "fp8-tensor", "int4"])
def test_a_model_is_quantized_where_it_lies(spec, where, monkeypatch):
    layers = nn.ModuleDict({name: nn.Linear(128, 32) for name in ("q_proj", "k_proj", "v_proj")})
    expected = quantize_model(copy.deepcopy(layers), spec)
    monkeypatch.setattr(encoding, "is_accelerated", lambda _: True)
    monkeypatch.delattr(encoding, "_encode")
    x = torch.randn(3, 128)
    for name, layer in quantize_model(layers.to(where), spec).items():
        assert same_bytes(layer.quantized, expected[name].quantized)
        assert relative_error(layer(x.to(where)).detach().cpu(), expected[name](x).detach()) < 1e-3


@everywhere
def test_comparing_agrees_with_numpy(where, monkeypatch):
    values = awkward()
    q = nc.quantize(values, "fp8-block")
    dense, layer, errors = to_torch(values).to(where), QuantLinear(q).to(where), np.abs(values - q.dequantize())
    monkeypatch.setattr(device_codec, "_SLAB_VALUES", 1)
    assert measure_error(dense, layer) == (errors.max(), pytest.approx(errors.mean(), rel=1e-5))
    assert measure_error(layer, layer) == (0, 0)
    dense[-1, 0] = np.nan
    assert np.isnan(measure_error(dense, layer)).all()
    with pytest.raises(nc.NarrowcastError, match="one shape"):
        measure_error(dense[:1], layer)


@everywhere
@pytest.mark.parametrize(("format", "activations"), [("fp8", "dynamic"), ("fp8-tensor", "static")])
def test_the_scaled_matmul_gives_what_is_simulated(format, activations, where, monkeypatch):
    if where != "cpu" and not matmul.has_scaled_matmul(torch.device(where)):
        pytest.skip("this GPU has no FP8 matmul")
    q = replace(nc.quantize(weight(48, 64), format), input_scale=np.full((1, 1), 0.01, np.float32))
    layer, x = QuantLinear(q, torch.ones(48), activations=activations), torch.randn(5, 64)
    expected = layer(x)
    monkeypatch.setattr(matmul, "has_scaled_matmul", lambda _: True)
    monkeypatch.delattr(matmul, "fused")
    monkeypatch.delattr(matmul, "tiled")
    assert relative_error(layer.to(where)(x.to(where)).cpu(), expected) < (1e-6 if where == "cpu" else 1e-3)


@everywhere
@pytest.mark.parametrize(
    ("weights", "activations", "element"),
    [("mxfp8", "dynamic", torch.float8_e4m3fn), ("mxfp4", "mxfp8", torch.float8_e4m3fn), ("mxfp4", "dynamic", None)],
)
def test_mx_inputs_agree_with_torchao(weights, activations, element, where):
    x, element = to_torch(weight(6, 128, dtype=np.float32, scale=3)), element or torch.float4_e2m1fn_x2
    for layout, mode in [("vllm-omni", ScaleCalculationMode.FLOOR), ("modelopt", ScaleCalculationMode.RCEIL)]:
        scales, codes = to_mx(x, element, 32, mode)
        simulated = InputRounding.of(FORMATS[weights], activations, layout).simulate(x.to(where), None, False)
        assert torch.equal(simulated.cpu(), to_dtype(codes, scales, element, 32, torch.float32))


def test_ascend_rounds_four_bit_inputs_away_from_zero():
    x = torch.tensor([[6, 0.25, 2.5, -2.5, 5] + [0] * 27])
    rounded = [
        InputRounding.of(FORMATS["mxfp4"], "dynamic", name).simulate(x, None, False) for name in ("ascend", None)
    ]
    assert [each[0, :5].tolist() for each in rounded] == [[6, 0.5, 3, -3, 6], [6, 0, 2, -2, 4]]


def test_dual_scale_smooths_its_inputs_before_rounding_them():
    smoothing = np.random.default_rng(0).uniform(0.2, 5, (1, 1024)).astype(np.float32)
    q, x = nc.quantize(weight(8, 1024), "mxfp4-dualscale"), weight(3, 1024, dtype=np.float32, scale=1)
    layer = QuantLinear(replace(q, smoothing=smoothing), activations="dynamic")
    expected = nc.quantize(x * smoothing, "mxfp4-dualscale", scale_rule="max").dequantize() @ q.dequantize().T
    assert relative_error(layer(to_torch(x)), expected) < 1e-6


def test_a_broken_token_spoils_only_its_own_output():
    layer, x = QuantLinear(nc.quantize(weight(8, 64), "fp8"), activations="dynamic"), torch.randn(2, 64)
    x[1, 3] = torch.nan
    assert torch.equal(layer(x)[0], layer(x[0])) and layer(x)[1].isnan().all()


def test_a_share_takes_its_scales_along():
    scales = np.array([[127, 130]], np.uint8).view(FORMATS["mxfp8"].scale_type.dtype)
    packed = Packed.of(nc.QuantizedTensor(FORMATS["mxfp8"], (1, 64), np.arange(64, dtype=np.uint8)[None], scales))
    share = take(packed, np.arange(1), np.arange(32, 64))
    assert (share.parts["codes"].tolist(), share.parts["scales"].tolist()) == ([list(range(32, 64))], [[130]])
    for columns in (np.arange(16), np.arange(16, 48), np.arange(48, 64)):
        with pytest.raises(nc.NarrowcastError, match="cuts through a block of 32"):
            take(packed, np.arange(1), columns)
