"""Whole models on a CUDA device, against the same models on the CPU."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import narrowcast as nc
from narrowcast.torch import QuantLinear, WeightChecker, load_model, quantize_model
from narrowcast.transformers import NarrowcastConfig

from support import assert_same_tensors, relative_error, stored, wan_transformer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

TOKENS = torch.arange(1, 25).reshape(2, 12)
SIZES = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 256}
MODELS = {
    "llama": {"attention_bias": True},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 128, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
CASES = [("llama", format, None) for format in ("fp8", "fp8-tensor", "fp8-block", "int8", "int4", "mxfp4", "nvfp4")]
CASES += [("llama", "int4", "gptq"), ("llama", "nvfp4", "modelopt"), ("llama", "mxfp6", None)]
CASES += [("qwen3_moe", "nvfp4", None), ("qwen3_moe", "fp8", None), ("gpt_oss", "mxfp4", None)]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def make(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def logits(model, where="cuda"):
    return model(TOKENS.to(where)).logits.float().cpu()


def typical_error(actual, expected):
    """Of the median token, since rounding may send one to another expert."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@pytest.mark.parametrize(("kind", "format", "layout"), CASES)
def test_a_checkpoint_gives_the_logits_that_it_gives_on_the_cpu(kind, format, layout, tmp_path):
    nc.quantize_checkpoint(make(kind, tmp_path / "source"), tmp_path / "q", format, layout=layout)
    exact = {"dtype": "float32", "quantize_activations": False}
    expected = logits(load_model(tmp_path / "q", **exact), "cpu")
    assert relative_error(logits(load_model(tmp_path / "q", device_map="cuda", **exact)), expected) < 1e-4
    assert relative_error(logits(load_model(tmp_path / "q", **exact).to("cuda")), expected) < 1e-4
    as_declared = load_model(tmp_path / "q", device_map="cuda")
    assert typical_error(logits(as_declared), logits(load_model(tmp_path / "q"), "cpu")) < 0.05
    assert as_declared.generate(TOKENS.cuda(), min_new_tokens=3, max_new_tokens=3, do_sample=False).shape == (2, 15)


@pytest.mark.parametrize(("kind", "format", "layout"), CASES)
def test_quantizing_on_the_device_gives_the_tensors_of_the_command(kind, format, layout, tmp_path):
    source = make(kind, tmp_path / "source")
    nc.quantize_checkpoint(source, tmp_path / "expected", format, layout=layout)
    config = NarrowcastConfig(format, layout=layout)
    models = {
        "loading": AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cuda"),
        "in-place": quantize_model(AutoModelForCausalLM.from_pretrained(source).cuda(), format, layout=layout),
    }
    for name, model in models.items():
        assert all(parameter.is_cuda for parameter in model.parameters())
        model.save_pretrained(tmp_path / name)
        assert_same_tensors(stored(tmp_path / name), stored(tmp_path / "expected"))


@pytest.mark.parametrize("format", ["Q4_K_M", "Q8_0", "IQ4_XS"])
def test_a_gguf_file_runs(format, tmp_path):
    nc.quantize_checkpoint(make("llama", tmp_path / "source"), tmp_path / "q.gguf", format)
    expected = logits(load_model(tmp_path / "q.gguf", dtype="float32"), "cpu")
    assert relative_error(logits(load_model(tmp_path / "q.gguf", dtype="float32", device_map="cuda")), expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
def test_offloading_changes_no_logit(kind, elsewhere, tmp_path):
    nc.quantize_checkpoint(make(kind, tmp_path / "source"), tmp_path / "q", "nvfp4")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"], 0)
    model = load_model(tmp_path / "q", device_map=places | {"model.layers.1": elsewhere}, offload_folder=tmp_path / "o")
    assert typical_error(logits(model), logits(load_model(tmp_path / "q", device_map="cuda"))) < 0.01
    assert not any(layer.codes.is_cuda for layer in model.model.layers[1].modules() if isinstance(layer, QuantLinear))


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_stock_transformers_runs_our_files_on_the_device(format, tmp_path):
    source = make("llama", tmp_path / "source")
    nc.quantize_checkpoint(source, tmp_path / "q", format, layout="compressed-tensors")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "q", device_map="cuda")
    assert typical_error(logits(theirs), logits(load_model(tmp_path / "q"), "cpu")) < 0.05


def test_a_denoiser_runs(tmp_path):
    wan_transformer().save_pretrained(tmp_path / "source")
    nc.quantize_checkpoint(tmp_path / "source", tmp_path / "q", "nvfp4")
    inputs = torch.ones(1, 4, 1, 4, 4).cumsum(3), torch.tensor([500]), torch.ones(1, 4, 32).cumsum(2).sin()
    exact = {"dtype": "float32", "quantize_activations": False}
    expected = load_model(tmp_path / "q", **exact)(*inputs).sample
    actual = load_model(tmp_path / "q", device_map="cuda", **exact)(*(each.cuda() for each in inputs)).sample
    assert relative_error(actual.cpu(), expected) < 2e-3  # convolutions run in TF32


def test_the_weight_checker_finds_the_tensor_that_an_update_missed(tmp_path):
    nc.quantize_checkpoint(make("llama", tmp_path / "source"), tmp_path / "q", "fp8-block")
    model = load_model(tmp_path / "q", device_map="cuda")
    state, checker = copy.deepcopy(model.state_dict()), WeightChecker(model)
    assert checker.checksum() == WeightChecker(load_model(tmp_path / "q")).checksum()
    checker.snapshot()
    checker.scramble()
    model.load_state_dict({name: value for name, value in state.items() if name != "model.norm.weight"}, strict=False)
    assert [tensor["name"] for tensor in checker.compare()["tensors"] if not tensor["ok"]] == ["model.norm.weight"]
