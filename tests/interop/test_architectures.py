"""Models that depart from Llama: what is written for them, and what is said of it, as transformers saves them."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc

import tiny_models
from judges import transformers_judge, trials
from support import quantization_config, quantized_names, save, stored


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")

    @functools.cache
    def published(architecture):
        saved = tiny_models.save(architecture, root / architecture)
        return tiny_models.as_published(architecture, saved, root / f"{architecture}-published")

    return published


def runtimes(report):
    return report["components"][0]["runtimes"]


def errors(folder, runtime):
    findings = nc.check_checkpoint(folder, runtime=runtime)["findings"]
    return {finding["code"] for finding in findings if finding["severity"] == "error"}


def with_config(source, folder, change):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("architecture", "layer"), [("gpt_neox", "lm_head"), ("gemma3n_text", "unembed_projections")])
def test_a_linear_layer_that_is_named_as_an_embedding_must_be_skipped(tiny, tmp_path, architecture, layer):
    def forget(config):
        skipped = config["quantization_config"]["ignore"]
        skipped[:] = [entry for entry in skipped if layer not in entry]

    nc.quantize_checkpoint(tiny(architecture), tmp_path / "out", "fp8")
    spoiled = with_config(tmp_path / "out", tmp_path / "spoiled", forget)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(spoiled, output_loading_info=True)
    assert any(layer in name for name in loading["missing_keys"])
    assert not errors(tmp_path / "out", "transformers") and errors(spoiled, "transformers") == {"undeclared-dense"}
    assert layer in str(nc.check_checkpoint(spoiled, runtime="transformers")["findings"])


@pytest.mark.parametrize("architecture", ["granitemoe", "mistral4", "muse_spark", "step3p7"])
def test_stacks_are_quantized_and_come_back_as_stacks(tiny, tmp_path, architecture):
    report = nc.quantize_checkpoint(tiny(architecture), tmp_path / "out", "fp8")
    assert any(".experts.0." in name for name in quantized_names(tmp_path / "out"))
    assert "transformers" not in runtimes(report) and errors(tmp_path / "out", "transformers") == {"runtime-caveat"}
    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    shapes = [
        {name: value.shape for name, value in stored(f).items()} for f in (tiny(architecture), tmp_path / "dense")
    ]
    assert shapes[0] == shapes[1]


def test_the_way_out_for_stacks_loads_and_is_listed(tiny):
    recipe = {"method": "nvfp4", "skip": ["experts"]}
    assert trials.run(transformers_judge, tiny("granitemoe"), recipe) == ("right", "", True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("forgotten", ["dtype", "nothing"])
def test_nvfp4_of_another_type_runs_in_transformers(tmp_path, dtype, forgotten):
    tiny_models.build("llama").to(dtype).save_pretrained(tmp_path / "saved")
    with_config(tmp_path / "saved", tmp_path / "src", lambda config: config.pop(forgotten, None))
    report = nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", "nvfp4")
    assert "transformers" in runtimes(report) and "now names bfloat16" in report["warnings"][0]
    assert ("--dtype float16" in report["warnings"][0]) == (dtype == torch.float16)
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.arange(8)[None]).logits
    assert logits.isfinite().all()
    np.testing.assert_array_equal(*(stored(tmp_path / name)["lm_head.weight"] for name in ("src", "out")), strict=True)


@pytest.mark.parametrize(
    ("architecture", "gained", "way_back"),
    [("qwen3_moe", "transformers", "--layout chooses"), ("llama4_text", "vLLM", "For transformers, give --layout")],
)
def test_the_default_layout_is_one_that_loads(tiny, tmp_path, architecture, gained, way_back):
    report = nc.quantize_checkpoint(tiny(architecture), tmp_path / "out", "fp8-block")
    assert report["layout"] == "hf-fp8" and {gained, "vLLM"} <= set(runtimes(report))
    assert any(f"because {gained} cannot" in text and way_back in text for text in report["warnings"])
    asked = nc.quantize_checkpoint(tiny(architecture), tmp_path / "asked", "fp8-block", layout="compressed-tensors")
    assert asked["layout"] == "compressed-tensors" and gained not in runtimes(asked)


def test_the_layout_stays_where_this_models_sizes_fail_in_the_other_too(tmp_path):
    config = tiny_models.build("qwen3_moe").config
    config.moe_intermediate_size = 192
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "src")
    assert nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", "fp8-block")["layout"] == "compressed-tensors"


def test_all_that_vllm_fuses_shares_a_tensor_scale(tiny, tmp_path):
    nc.quantize_checkpoint(tiny("olmo_hybrid"), tmp_path / "out", "nvfp4")
    weights = nc.open_checkpoint(tmp_path / "out")
    scales = {name: weights[f"model.layers.0.linear_attn.{name}_proj.weight"].outer_scale.item() for name in "qkvgo"}
    assert scales["q"] == scales["k"] == scales["v"] == scales["g"] != scales["o"]


def test_a_layer_that_vllm_builds_dense_stays_so(tiny, tmp_path):
    report = nc.quantize_checkpoint(tiny("glm_moe_dsa"), tmp_path / "out", "nvfp4")
    indexer = {name.split(".")[-2] for name in quantized_names(tmp_path / "out") if ".indexer." in name}
    assert indexer == {"wq_b"} and "vLLM" in runtimes(report)


@pytest.mark.parametrize("architecture", ["mixtral", "mistral3", "qwen2_5_vl", "qwen3_vl", "gemma4+moe", "nemotron_h"])
def test_a_mix_has_the_names_that_sglang_looks_up(tiny, tmp_path, architecture):
    recipe = {"method": "nvfp4", "rules": {"o_proj": "fp8"}}
    assert "SGLang" in runtimes(nc.quantize_checkpoint(tiny(architecture), tmp_path / "out", recipe))


def test_targets_under_the_stored_names_alone_are_an_error(tiny, tmp_path):
    def keep_stored_names(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [name for name in group["targets"] if name.startswith("language_model.")]

    nc.quantize_checkpoint(tiny("gemma3"), tmp_path / "out", {"method": "int4", "rules": {"down_proj": "fp8"}})
    assert errors(tmp_path / "out", "transformers") == set()
    spoilt = with_config(tmp_path / "out", tmp_path / "spoilt", keep_stored_names)
    assert errors(spoilt, "transformers") == {"undeclared-quantized"}


def test_dense_stacks_must_be_skipped_for_vllm(tiny, tmp_path):
    def forget_experts(config):
        settings = config["quantization_config"]
        settings["ignore"] = [name for name in settings["ignore"] if "experts" not in name]

    nc.quantize_checkpoint(tiny("granitemoe"), tmp_path / "out", "fp8", skip="experts")
    assert errors(tmp_path / "out", "vllm") == set()
    assert errors(with_config(tmp_path / "out", tmp_path / "spoilt", forget_experts), "vllm") == {"undeclared-dense"}


def test_a_quantized_router_is_an_error_in_transformers(tiny, tmp_path):
    nc.quantize_checkpoint(tiny("qwen3_moe"), tmp_path / "out", "fp8")
    config, tensors = json.loads((tmp_path / "out/config.json").read_text()), stored(tmp_path / "out")
    router, other = "model.layers.0.mlp.gate", "model.layers.0.self_attn.o_proj"
    config["quantization_config"]["ignore"].remove(router)
    tensors |= {router + suffix: tensors[other + suffix][:4] for suffix in (".weight", ".weight_scale")}
    assert errors(save(tmp_path / "spoilt", tensors, config=config), "transformers") == {"runtime-caveat"}


def test_mixtrals_experts_under_llmcompressors_names(tiny, tmp_path):
    nc.quantize_checkpoint(tiny("mixtral"), tmp_path / "out", "fp8")
    tensors = stored(tmp_path / "out")
    for old, new in ((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")):
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    theirs = save(tmp_path / "theirs", tensors, config=json.loads((tmp_path / "out/config.json").read_text()))
    assert (errors(theirs, "transformers"), errors(theirs, "vllm")) == ({"runtime-caveat"}, set())
    nc.dequantize_checkpoint(theirs, tmp_path / "dense")
    assert stored(tmp_path / "dense").keys() == stored(tiny("mixtral")).keys()


def test_stacks_that_are_published_turned_are_sound_and_never_left_beside_single_experts(tiny, tmp_path):
    assert nc.check_checkpoint(tiny("qwen3_vl_moe"))["findings"] == []
    report = nc.quantize_checkpoint(tiny("qwen3_vl_moe"), tmp_path / "out", "fp8", skip="*.layers.0.*")
    assert {"vLLM", "SGLang"} <= set(runtimes(report))
    assert "model.language_model.layers.0.mlp.experts.3.up_proj.weight" in stored(tmp_path / "out")


def test_gptq_lists_the_members_of_a_layer_that_is_stored_fused(tiny, tmp_path):
    nc.quantize_checkpoint(tiny("glm4"), tmp_path / "out", "int4", layout="gptq")
    (listed,) = quantization_config(tmp_path / "out")["modules_in_block_to_quantize"]
    assert {f"model.layers.1.mlp.{name}_proj" for name in ("gate_up", "gate", "up")} <= set(listed)


def test_single_experts_that_were_cut_the_wrong_way_round_have_the_wrong_size(tiny, tmp_path):
    nc.quantize_checkpoint(tiny("llama4_text"), tmp_path / "out", "fp8-tensor")
    tensors = stored(tmp_path / "out")
    tensors |= {name: value.T.copy() for name, value in tensors.items() if ".experts." in name and value.ndim == 2}
    turned = save(tmp_path / "turned", tensors, config=json.loads((tmp_path / "out/config.json").read_text()))
    assert (errors(tmp_path / "out", None), errors(turned, None)) == (set(), {"wrong-size"})


def test_a_linear_layer_that_is_stored_without_weight_in_its_name_is_declared_dense(tiny):
    assert trials.run(transformers_judge, tiny("ergo"), {"method": "fp8"}) == ("right", "", True)
