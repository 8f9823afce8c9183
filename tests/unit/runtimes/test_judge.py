"""What speaks against a runtime is said by the summary and by `check` alike."""

import pytest

import narrowcast as nc

from support import LAYER, save, save_llama, weight


def codes(out, runtime):
    findings = nc.check_checkpoint(out, runtime=runtime)["findings"]
    return [finding["code"] for finding in findings if finding["code"] != "missing-weight"]


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("runtime", ["vLLM", "SGLang"])
def test_the_servers_do_not_serve_t5(tmp_path, layout, runtime):
    tensors = {f"encoder.block.0.layer.0.SelfAttention.{name}.weight": weight(32, 32) for name in "qkvo"}
    source = save(tmp_path / "src", tensors, config={"model_type": "t5"})
    report = nc.quantize_checkpoint(source, tmp_path / "out", "fp8-channel", layout=layout)
    assert runtime not in report["components"][0]["runtimes"]
    assert codes(tmp_path / "out", runtime) == ["runtime-unsupported"]


@pytest.mark.parametrize(
    ("format", "layout", "runtime", "code"),
    [
        ("mxfp8", "hf-fp8", "vLLM", "runtime-unsupported"),
        ("q8_0", "gguf", "ComfyUI-GGUF", "runtime-unknown"),
        ("fp8-channel", "modelopt", "vllm-omni", "runtime-unknown"),
    ],
)
def test_a_runtime_that_loads_the_layout_but_not_this_model_or_row(tmp_path, format, layout, runtime, code):
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", format, layout=layout)
    assert runtime not in report["components"][0]["runtimes"] and codes(tmp_path / "out", runtime) == [code]


def test_the_entries_for_a_dense_stack_of_experts_are_not_called_dead(tmp_path):
    experts = LAYER + "mlp.experts."
    tensors = {experts + "gate_up_proj": weight(2, 64, 32), experts + "down_proj": weight(2, 32, 32)}
    tensors[LAYER + "self_attn.o_proj.weight"] = weight(32, 32)
    source = save(tmp_path / "src", tensors, config={"model_type": "qwen3_moe"})
    report = nc.quantize_checkpoint(source, tmp_path / "out", "fp8", skip=["experts"])
    assert "transformers" in report["components"][0]["runtimes"] and codes(tmp_path / "out", "transformers") == []
