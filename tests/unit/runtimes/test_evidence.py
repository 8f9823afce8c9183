"""A runtime is promised only for what was run or read, and on the GPUs that it has kernels for."""

import json

import pytest

import narrowcast as nc
from narrowcast import cli

from support import LAYER, llama_config, llama_tensors, save, save_llama, weight


def component(source, out, *arguments, **options):
    return nc.quantize_checkpoint(source, out, *arguments, **options)["components"][0]


def found(out, **options):
    return [(finding["severity"], finding["code"]) for finding in nc.check_checkpoint(out, **options)["findings"]]


def test_running_and_reading_are_told_apart_with_versions(tmp_path):
    verified = component(save_llama(tmp_path / "src"), tmp_path / "out", "fp8")["verified"]
    assert {entry["runtime"]: entry["how"] for entry in verified} == {
        "transformers": "run",
        "vLLM": "run",
        "SGLang": "read",
    }
    assert all(entry["version"][0].isdigit() for entry in verified)


def test_an_unknown_architecture_is_promised_to_none(tmp_path, capsys):
    source = save(tmp_path / "src", llama_tensors(), config=llama_config(model_type="not_yet_known"))
    planned = component(source, tmp_path / "out", "fp8")
    assert planned["runtimes"] == []
    assert [entry["runtime"] for entry in planned["not_verified"]] == ["transformers", "vLLM", "SGLang"]
    assert found(tmp_path / "out", runtime="vllm") == [("warning", "runtime-unverified")]
    assert cli.run(["quantize", str(source), str(tmp_path / "again"), "--format", "fp8"]) == 0
    assert "check --load" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpu", "listed"),
    [
        ("NVIDIA H100 80GB HBM3", ["vLLM", "SGLang"]),
        ("sm87", ["vLLM", "SGLang"]),
        ("RTX 4090", ["vLLM", "SGLang"]),
        ("sm75", ["vLLM"]),
        ("7.0", []),
    ],
)
def test_a_gpu_rules_out_the_servers_that_have_no_kernel_for_it(tmp_path, gpu, listed):
    out = tmp_path / "out"
    assert component(save_llama(tmp_path / "src"), out, "nvfp4", gpu=gpu)["runtimes"] == ["transformers", *listed]
    for server in ("vLLM", "SGLang"):
        assert found(out, runtime=server, gpu=gpu) == ([] if server in listed else [("error", "runtime-hardware")])
    assert found(out, gpu=gpu) == [("warning" if listed else "error", "runtime-hardware")] * (2 - len(listed))


def test_an_unknown_gpu_is_refused_with_examples(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"Unknown GPU 'mi300'.*sm90"):
        nc.check_checkpoint(save_llama(tmp_path / "src"), gpu="mi300")


def test_the_table_gives_a_reason_for_each_failure(capsys):
    cells = [cell for model in nc.list_models() for cell in model["runtimes"]]
    assert all(failure["detail"] for cell in cells for failure in cell["fails"])
    assert all(cell["detail"] for cell in cells if cell["how"] is None)
    judged = [cell for cell in cells if cell["runtime"] == "transformers" and cell["how"]]
    assert sum("compressed-tensors fp8-channel" in cell["loads"] for cell in judged) >= 0.9 * len(judged)
    assert cli.run(["models", "Qwen3-MoE", "--json"]) == 0
    assert [model["model_type"] for model in json.loads(capsys.readouterr().out)["models"]] == ["qwen3_moe"]


def test_a_type_that_the_table_lacks_gets_the_nearest_and_a_way_to_find_out():
    with pytest.raises(nc.NarrowcastError, match=r"Did you mean llama\b.{,150}check --load"):
        nc.list_models("lama")


def test_w4a8_in_other_groups_is_not_promised_to_vllm(tmp_path):
    options = {"activations": "fp8", "block_size": 64}
    assert "vLLM" not in component(save_llama(tmp_path / "src"), tmp_path / "out", "int4", **options)["runtimes"]
    assert found(tmp_path / "out", runtime="vllm") == [("error", "runtime-caveat")]


def test_activations_that_were_not_tried_are_not_promised(tmp_path):
    source = save(tmp_path / "src", llama_tensors(), config=llama_config(model_type="arcee"))
    assert "vLLM" in component(source, tmp_path / "usual", "int8")["runtimes"]
    assert "vLLM" not in component(source, tmp_path / "out", "int8", activations="none")["runtimes"]
    assert ("warning", "runtime-unverified") in found(tmp_path / "out", runtime="vllm")


def test_a_verdict_without_experts_does_not_cover_a_model_with_them(tmp_path):
    experts = {f"{LAYER}mlp.experts.0.{name}_proj.weight": weight(128, 128) for name in ("gate", "up", "down")}
    source = save(tmp_path / "src", llama_tensors() | experts, config=llama_config())
    assert {"transformers", "vLLM"}.isdisjoint(component(source, tmp_path / "out", "fp8")["runtimes"])


def test_a_mix_under_names_that_no_judge_has_seen_is_not_promised(tmp_path):
    tensors = {name.replace("model.", "model.model.", 1): value for name, value in llama_tensors().items()}
    source, mix = save(tmp_path / "src", tensors, config=llama_config()), {"method": "int4", "rules": {"o_proj": "fp8"}}
    assert {"transformers", "vLLM"}.isdisjoint(component(source, tmp_path / "out", mix)["runtimes"])
