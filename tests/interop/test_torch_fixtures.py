"""Other tools' checkpoints through load_model, judged by dense models and by compressed-tensors' own simulation."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

import narrowcast as nc
from narrowcast.torch import QuantExperts, QuantLinear, load_model, set_activation_quantization

from support import FIXTURES, decoded, needs_shared, relative_error, save

pytestmark = [needs_shared, pytest.mark.filterwarnings("error:.*have no place in")]

QUANTIZED = sorted(path.name.split(".")[0] for path in FIXTURES.glob("llama/*.expected.safetensors"))
FEW, MANY = torch.tensor([[3, 9, 27]]), torch.arange(48).reshape(2, 24)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def dense_twin(checkpoint, source, folder):
    """What transformers loads from the decoded weights."""
    nc.dequantize_checkpoint(checkpoint, folder, dtype="float32")
    shutil.copyfile(source / "config.json", folder / "config.json")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(model, twin):
    for tokens in (FEW, MANY):
        assert relative_error(model(tokens).logits, twin(tokens).logits) < 2e-5


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("name", QUANTIZED)
def test_llama_fixture_gives_the_logits_of_its_decoded_weights(name, tmp_path):
    checkpoint, source = FIXTURES / "llama" / name, FIXTURES / "llama/source"
    config = source if name.startswith("comfy") else None
    model = load_model(checkpoint, dtype=torch.float32, config=config, quantize_activations=False)
    assert count(model, QuantLinear) == 7
    save(tmp_path, decoded(checkpoint), config=json.loads((source / "config.json").read_text()))
    assert_same_logits(model, transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    for key, expected in load_file(FIXTURES / f"llama/{name}.expected.safetensors").items():
        layer = model.get_submodule(key.removesuffix(".weight"))
        np.testing.assert_allclose(layer(torch.eye(layer.in_features)).T, expected, rtol=2**-6, atol=1e-9)


def test_gpt_oss_fixture(tmp_path):
    checkpoint = FIXTURES / "gpt-oss/torchao-mxfp4"
    model = load_model(checkpoint, dtype=torch.float32)
    assert count(model, QuantExperts) == 2
    twin = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "gpt-oss/source", dtype=torch.float32)
    twin.load_state_dict(load_file(FIXTURES / "gpt-oss/torchao-mxfp4.expected.safetensors"), strict=False)
    assert_same_logits(model, twin)


@pytest.mark.parametrize(
    ("family", "format", "layout"),
    [
        ("qwen3-moe", "nvfp4", None),
        ("qwen3-moe", "int8", None),
        ("qwen3-moe", "fp8-block", "hf-fp8"),
        ("qwen3-moe", "int4", "awq"),
        ("gpt-oss", "fp8", "compressed-tensors"),
    ],
)
def test_experts_once_quantized(family, format, layout, tmp_path):
    source = FIXTURES / family / "source"
    nc.quantize_checkpoint(source, tmp_path / "q", format, layout=layout)
    model = load_model(tmp_path / "q", dtype=torch.float32, quantize_activations=False)
    assert count(model, QuantExperts) == 2
    assert_same_logits(model, dense_twin(tmp_path / "q", source, tmp_path / "dense"))


@pytest.mark.parametrize(
    ("format", "layout", "out"),
    [
        ("mxfp8", None, "q"),
        ("mxfp4-dualscale", "vllm-omni", "q"),
        ("mxfp4", "ascend", "q"),
        ("nvfp4", "comfyui", "q.safetensors"),
        ("int8", "lightx2v", "q"),
        ("q8_0", "gguf", "q.gguf"),
    ],
)
def test_wan_once_quantized(format, layout, out, tmp_path):
    source = FIXTURES / "wan/source"
    nc.quantize_checkpoint(source, tmp_path / out, format, layout=layout)
    model = load_model(tmp_path / out, dtype=torch.float32, config=source, quantize_activations=False)
    assert count(model, QuantLinear) == 10

    twin = WanTransformer3DModel.from_pretrained(source, torch_dtype=torch.float32)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            original = twin.get_submodule(name).weight
            assert relative_error(layer.quantized.dequantize(), original) < 0.2, name
            original.copy_(torch.from_numpy(layer.quantized.dequantize()))
    generator = torch.Generator().manual_seed(0)
    latents, text = torch.randn(1, 4, 1, 8, 8, generator=generator), torch.randn(1, 4, 32, generator=generator)
    outputs = [each(latents, torch.tensor([500]), text).sample for each in (model, twin)]
    assert relative_error(*outputs) < 2e-5


@pytest.mark.parametrize(
    "name", ["w8a8-int8", "fp8-dynamic", "fp8-static", "fp8-block", "nvfp4", "mixed", "mxfp8", "mxfp4"]
)
def test_activations_agree_with_the_simulation_of_compressed_tensors(name):
    checkpoint = FIXTURES / f"llama/llmcompressor-{name}"
    model = load_model(checkpoint, dtype=torch.float32)
    judge = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    judge.hf_quantizer.compressor.decompress_model(judge)
    # compressed-tensors decodes through bfloat16. With equal weights, only the activations are on trial.
    for path, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            judge.get_submodule(path).weight.data = layer.dequantize(torch.float32)
    expected, simulated = judge(MANY).logits, model(MANY).logits
    set_activation_quantization(model, False)
    errors = relative_error(simulated, expected), relative_error(model(MANY).logits, expected)
    assert errors[0] < errors[1] / 100
