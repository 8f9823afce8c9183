import copy
import io
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import narrowcast as nc
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.torch import QuantLinear, quantize_model, set_activation_quantization
from narrowcast.torch.layers import matmul

from support import relative_error, to_torch, weight, whole_blocks


def inputs(*shape, dtype=torch.float32):
    return to_torch(weight(*shape, seed=5, dtype=np.float32, scale=1)).to(dtype)


def assert_multiplies(q, dtype=torch.float32, tolerance=1e-6):
    bias = inputs(q.shape[0], dtype=dtype) / 10
    layer, dense = QuantLinear(q, bias), torch.from_numpy(q.dequantize()).double()
    for shape in [(), (1,), (2, 3), (2, 20)]:
        x = inputs(*shape, q.shape[1], dtype=dtype)
        out = layer(x)
        assert (out.dtype, out.shape) == (dtype, (*shape, q.shape[0]))
        assert relative_error(out.double(), x.double() @ dense.T + bias) < tolerance
    assert torch.equal(layer.dequantize(torch.float32).double(), dense)


@pytest.mark.parametrize("format", FORMATS)
def test_few_and_many_tokens_give_the_product_of_the_decoded_weights(format, each_kernels, monkeypatch):
    monkeypatch.setattr(matmul, "_TILE_VALUES", 1)
    assert_multiplies(nc.quantize(weight(150, whole_blocks(format, 600)), format, scale_rule="max"))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 5e-3), (torch.float16, 1e-3), (torch.float64, 1e-12)]
)
def test_other_input_types(dtype, tolerance):
    assert_multiplies(nc.quantize(weight(40, 96), "nvfp4"), dtype, tolerance)


def test_weights_that_only_other_tools_make():
    random, q = np.random.default_rng(0), nc.quantize(weight(24, 128), "int4", block_size=32)
    asymmetric = replace(
        q, format=replace(q.format, zero_point=True), zero_points=random.integers(-8, 8, (24, 4), "i1")
    )
    assert_multiplies(asymmetric)
    assert_multiplies(replace(asymmetric, group_index=random.permutation(128)[None] // 32))
    assert_multiplies(nc.quantize(weight(24, 128), "int4", block_size=8))
    assert_multiplies(replace(q, format=format_of("int3", (1, 32), "float32"), codes=q.codes[:, :48]))
    smoothing = random.uniform(0.5, 2, (1, 1024)).astype(np.float32)
    assert_multiplies(replace(nc.quantize(weight(24, 1024), "mxfp4-dualscale"), smoothing=smoothing))


def test_odd_inputs():
    layer = QuantLinear(nc.quantize(weight(8, 32), "int8"))
    assert layer(torch.zeros(2, 0, 32)).shape == (2, 0, 8)
    strided = inputs(32, 3).T
    assert torch.equal(layer(strided), layer(strided.contiguous()))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(strided).dtype == torch.bfloat16
    for bad in (torch.zeros(2, 16), torch.zeros(2, 32, dtype=torch.int32)):
        with pytest.raises(nc.NarrowcastError, match="floats with 32 features"):
            layer(bad)
    with pytest.raises(nc.NarrowcastError, match="8 rows"):
        QuantLinear(layer.quantized, torch.zeros(3))
    with pytest.raises(nc.NarrowcastError, match="one quantized"):
        QuantLinear(torch.zeros(8, 32))


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4", "q8_0"])
def test_casts_copies_and_moves_leave_codes_and_scales_alone(format):
    q = nc.quantize(weight(16, 64), format)
    layer, x = QuantLinear(q, torch.ones(16)), inputs(2, 64)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer.state_dict(), file)
    emptied = copy.deepcopy(layer).to("meta")
    assert emptied(x.to("meta")).shape == (2, 16)
    emptied.to_empty(device="cpu").load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    cast = copy.deepcopy(layer).half().to(torch.bfloat16)
    assert cast.bias.dtype == cast.weight.dtype == torch.bfloat16
    for other in (emptied, cast.float(), pickle.loads(pickle.dumps(layer))):
        assert {k: v.tobytes() for k, v in other.quantized.parts.items()} == {
            k: v.tobytes() for k, v in q.parts.items()
        }
        assert torch.equal(other(x), expected)
    with pytest.raises(nc.NarrowcastError, match="would cast packed codes"):
        layer.type(torch.float32)


def test_a_state_dict_of_another_format_is_refused():
    fp8, int8 = (QuantLinear(nc.quantize(weight(8, 32), name)) for name in ("fp8", "int8"))
    with pytest.raises(nc.NarrowcastError, match="not in this layer's fp8-channel"):
        fp8.load_state_dict(int8.state_dict())
    with pytest.raises(nc.NarrowcastError, match="is dense"):
        fp8.load_state_dict(nn.Linear(32, 8).state_dict(), strict=False)


def test_the_weights_cannot_be_trained_but_gradients_pass():
    layer = QuantLinear.from_linear(nn.Linear(32, 8), "mxfp8", activations="dynamic")
    attempts = [
        layer.requires_grad_,
        nn.Sequential(layer).requires_grad_,
        layer.weight.requires_grad_,
        lambda: layer.weight.add_(1),
        lambda: layer.weight.data.normal_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: setattr(layer.weight, "data", torch.zeros(8, 32)),
    ]
    for attempt in attempts:
        with pytest.raises(nc.NarrowcastError, match="inference only"):
            attempt()
    x = inputs(3, 32).requires_grad_()
    layer(x).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * layer.dequantize().sum(0).expand(3, 32))
    assert layer.bias.grad.tolist() == [6] * 8


def test_a_model_that_reads_weights_itself_gets_their_values():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(block).eval()
    twin = copy.deepcopy(model)
    assert quantize_model(model, "int8", activations="none") is model
    for name in ("self_attn.out_proj", "linear1", "linear2"):
        twin[0].get_submodule(name).weight.data = block.get_submodule(name).dequantize()
    with torch.no_grad():
        torch.testing.assert_close(model(inputs(2, 5, 32)), twin(inputs(2, 5, 32)))


def test_quantize_model_leaves_what_it_must():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(*(kind(32, 32) for kind in (nn.Linear, nn.Linear, nn.Linear, Doubling, nn.Linear)))
    model[2].weight, seen = model[1].weight, []
    model[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    quantize_model(model, "nvfp4", skip="4")(inputs(1, 32))
    assert [type(layer) for layer in model] == [QuantLinear, nn.Linear, nn.Linear, Doubling, nn.Linear]
    assert seen == [QuantLinear]
    for module, message in [
        (nn.Sequential(nn.ReLU()), "Nothing is left"),
        (nn.Linear(32, 32), "from_linear"),
        (nn.Sequential(nn.Linear(32, 32, device="meta")), "not loaded"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            quantize_model(module, "nvfp4")


def test_a_bad_weight_is_named_and_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 4] = torch.nan
    with pytest.raises(nc.NarrowcastError, match=r"1\.weight: The value at \[3, 4\] is NaN"):
        quantize_model(model, "fp8")
    assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_one_switch_turns_activation_quantization_off():
    q, x = nc.quantize(weight(8, 64), "mxfp4"), inputs(2, 64)
    model = nn.Sequential(QuantLinear(q, activations="dynamic"))
    assert relative_error(model(x), QuantLinear(q)(x)) > 0.05
    set_activation_quantization(model, False)
    assert torch.equal(model(x), QuantLinear(q)(x))
    with pytest.raises(nc.NarrowcastError, match="measured input scale"):
        QuantLinear(nc.quantize(weight(8, 64), "nvfp4"), activations="static")


def test_a_missing_library_is_named_with_its_extra():
    script = """
import importlib, sys
for library, module in [("diffusers", "diffusers"), ("transformers", "transformers"), ("torch", "torch")]:
    sys.modules[library] = None
    sys.modules.pop("narrowcast.torch", None)
    try:
        importlib.import_module(f"narrowcast.{module}")
    except ImportError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert [(line.split()[2], line.split()[-1]) for line in lines] == [
        ("diffusers,", "'narrowcast[diffusers]'"),
        ("transformers,", "'narrowcast[torch]'"),
        ("torch,", "'narrowcast[torch]'"),
    ]


def test_a_layers_arguments_are_checked():
    q = nc.quantize(weight(8, 64), "fp8")
    assert QuantLinear(q, activations="MXFP8").activations == "mxfp8"
    assert torch.equal(
        QuantLinear(q, torch.ones(8).double())(inputs(1, 64)), QuantLinear(q, torch.ones(8))(inputs(1, 64))
    )
    assert QuantLinear.from_linear(nn.Linear(64, 8, bias=False).half(), "fp8").weight.dtype == torch.float16
    for call, message in [
        (lambda: QuantLinear(q, activations="dinamic"), "Did you mean 'dynamic'"),
        (lambda: QuantLinear(q, np.zeros(8)), "torch tensor of 8 floats"),
        (lambda: QuantLinear.from_linear(nn.Embedding(8, 64), "fp8"), "not Embedding"),
        (lambda: quantize_model("a/path", "fp8"), "no torch module"),
        (lambda: quantize_model(nn.Sequential(nn.LazyLinear(8)), "fp8"), "0.weight.*not loaded"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            call()
