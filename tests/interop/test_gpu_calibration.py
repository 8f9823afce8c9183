"""`--calibrate` and `eval` on a CUDA device, against the same commands on the CPU."""

import json
from unittest import mock

import pytest
import torch
import transformers
from tiny_pipelines import SIZES, save_pipeline

import narrowcast as nc

from support import stored

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

WINDOWS = {"calibration_windows": 8, "calibration_length": 64}
COMMON = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {"llama": {}, "mixtral": {"num_local_experts": 3}}


def on_cpu(command, *arguments, **options):
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        return command(*arguments, **options)


def on_gpu(command, *arguments, **options):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    result = command(*arguments, **options)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    return result


def make(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    ids = torch.randint(64, (8, 64), generator=torch.Generator().manual_seed(0))
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return tmp_path / "ids.jsonl"


@pytest.mark.parametrize(
    ("kind", "format", "layout"),
    [
        ("llama", "nvfp4", None),
        ("llama", "int4", "gptq"),
        ("llama", "fp8-tensor", None),
        ("llama", "int8-convrot", "comfyui"),
        ("llama", "Q4_K_M", "gguf"),
        ("mixtral", "mxfp4", None),
    ],
)
def test_calibrating_gains_what_it_gains_on_the_cpu(kind, format, layout, text, tmp_path):
    def kl(name, run=on_gpu):
        return run(nc.evaluate_checkpoint, source, tmp_path / name, text=text, length=64)["kl"]["value"]

    source, options = make(kind, tmp_path / "source"), {"layout": layout, "calibrate": text, **WINDOWS}
    nc.quantize_checkpoint(source, tmp_path / "plain", format, layout=layout)
    on_cpu(nc.quantize_checkpoint, source, tmp_path / "cpu", format, **options)
    report = on_gpu(nc.quantize_checkpoint, source, tmp_path / "gpu", format, **options)
    assert not any("gradients" in warning for warning in report["warnings"])
    assert kl("plain") == pytest.approx(kl("plain", on_cpu), rel=0.01)
    assert kl("gpu") < min(0.8 * kl("plain"), 1.25 * kl("cpu"))


def test_static_and_cache_scales_are_those_of_the_cpu(text, tmp_path):
    source = make("llama", tmp_path / "source")
    options = {"activations": "static", "kv_cache": "fp8", "calibrate": text, **WINDOWS}
    on_cpu(nc.quantize_checkpoint, source, tmp_path / "cpu", "fp8", **options)
    on_gpu(nc.quantize_checkpoint, source, tmp_path / "gpu", "fp8", **options)
    expected, actual = stored(tmp_path / "cpu"), stored(tmp_path / "gpu")
    measured = [name for name in expected if name.endswith(("input_scale", "k_scale", "v_scale"))]
    assert len(measured) == 18
    for name in measured:
        assert float(actual[name].item()) == pytest.approx(float(expected[name].item()), rel=0.03), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "format", "layout"), [("flux", "nvfp4", "comfyui"), ("unet", "Q4_0", "gguf"), ("wan", "nvfp4", "comfyui")]
)
def test_a_pipeline_is_calibrated_and_scored(name, format, layout, tmp_path):
    def error(out, run=on_gpu):
        sampling = {"text": tmp_path / "others.txt", "steps": 2, "size": SIZES[name], "seed": 100}
        return run(nc.evaluate_checkpoint, source, tmp_path / out, **sampling)["output_error"]["value"]

    save_pipeline(name, source := tmp_path / "source")
    (tmp_path / "prompts.txt").write_text("a red cat\ntwo ships at sea")
    (tmp_path / "others.txt").write_text("a house in the snow")
    sampling = {"calibrate": tmp_path / "prompts.txt", "calibration_steps": 2, "calibration_size": SIZES[name]}
    nc.quantize_checkpoint(source, tmp_path / "plain", format, layout=layout)
    on_gpu(nc.quantize_checkpoint, source, tmp_path / "tuned", format, layout=layout, **sampling)
    assert error("plain") == pytest.approx(error("plain", on_cpu), rel=0.05)
    assert 0 < error("tuned") < 0.8 * error("plain")
