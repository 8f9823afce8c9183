"""Sources that are valid as they are, and that another layout's loaders would misread."""

import json
from fnmatch import fnmatch

import numpy as np
import pytest

import narrowcast as nc

from support import (
    FP8,
    LAYER,
    assert_same_tensors,
    decoded,
    llama_tensors,
    quantization_config,
    quantized_names,
    save,
    save_llama,
    stored,
    wan_transformer,
    weight,
)

UP = LAYER + "mlp.up_proj"


def fp8_source(folder, quantized, dense=()):
    """Per-row FP8 in exactly these layers, whatever they are."""
    tensors = {f"{layer}.weight": weight(32, 32) for layer in dense}
    for seed, layer in enumerate(quantized):
        tensors[f"{layer}.weight"] = weight(32, 32, seed=seed, scale=10, dtype=FP8)
        tensors[f"{layer}.weight_scale"] = np.full((32, 1), 0.013, np.float32)
    group = {"targets": ["Linear", "Embedding"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    declared = {"quant_method": "compressed-tensors", "config_groups": {"g": group}}
    return save(folder, tensors, config={"quantization_config": declared})


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_what_is_no_linear_layer_is_widened_exactly(tmp_path, layout):
    others = ["model.embed_tokens", LAYER + "mlp.gate"]
    source = fp8_source(tmp_path / "src", [UP, "lm_head", *others])
    report = nc.convert_checkpoint(source, tmp_path / "out", layout)
    assert quantized_names(tmp_path / "out") == {f"{UP}.weight", "lm_head.weight"}
    assert quantization_config(tmp_path / "out")["ignore"] == others
    assert_same_tensors(decoded(tmp_path / "out"), decoded(source))
    assert any(warning.startswith("2 weights") for warning in report["warnings"])


def test_so_is_what_lies_outside_a_diffusion_models_blocks(tmp_path):
    source = fp8_source(tmp_path / "src", ["blocks.0.self_attn.q", "head.head"])
    nc.convert_checkpoint(source, tmp_path / "out", "lightx2v")
    assert quantized_names(tmp_path / "out") == {"blocks.0.self_attn.q.weight"}
    assert_same_tensors(decoded(tmp_path / "out"), decoded(source))


def test_a_source_with_nothing_else_quantized_is_refused(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"embed_tokens.*narrowcast quantize"):
        nc.convert_checkpoint(fp8_source(tmp_path / "src", ["model.embed_tokens"], [UP]), tmp_path / "out", "modelopt")


def test_a_partly_quantized_tower_is_not_excluded_as_a_whole(tmp_path):
    inside, dense = "visual.blocks.0.mlp.fc1", ["visual.merger.fc", "audio_tower.layers.0.fc"]
    nc.convert_checkpoint(fp8_source(tmp_path / "src", [inside], dense), tmp_path / "out", "modelopt")
    excluded = quantization_config(tmp_path / "out")["ignore"]
    assert set(excluded) == {*dense, "*audio_tower.*"} and not any(fnmatch(inside, glob) for glob in excluded)


def test_the_way_out_of_gpt_oss_is_one_that_works(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"GPT-OSS models\. Choose --layout compressed-tensors\.$"):
        nc.convert_checkpoint(fp8_source(tmp_path / "src", [UP]), tmp_path / "out", "gpt-oss")


def test_a_dense_name_inside_a_quantized_one_is_left_off_the_skip_list(tmp_path):
    names = ["proj_out", "single_transformer_blocks.0.proj_out"]
    source = save(tmp_path / "src", {f"{name}.weight": weight(32, 32) for name in names})
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8", layout="modelopt")
    assert "proj_out" not in quantization_config(tmp_path / "out")["ignore"]
    assert "skip-matches-quantized" not in [own["code"] for own in nc.check_checkpoint(tmp_path / "out")["findings"]]


@pytest.mark.parametrize(
    ("format", "words"), [("fp8-channel", "experts"), ("fp8-block", "experts"), ("mxfp4", "MXFP4")]
)
def test_what_vllm_lacks_in_modelopt(tmp_path, format, words):
    source = save(tmp_path / "src", {LAYER + "mlp.experts.0.down_proj.weight": weight(128, 128)})
    report = nc.quantize_checkpoint(source, tmp_path / "out", format, layout="modelopt")
    assert "vLLM" not in report["components"][0]["runtimes"]
    assert report["warnings"][0].startswith("vLLM") and words in report["warnings"][0]


@pytest.mark.parametrize(("bits", "order", "words"), [(4, [1, 0], "desc_act"), (2, [0, 1], "4 or 8 bits")])
def test_what_vllm_lacks_in_gptq(tmp_path, bits, order, words):
    tensors = {
        "a.qweight": np.ones((2 * bits, 32), np.int32),
        "a.qzeros": np.full((2, bits), 0x77777777 if bits == 4 else 0x55555555, np.int32),
        "a.scales": np.ones((2, 32), np.float16),
        "a.g_idx": np.int32(order).repeat(32),
    }
    declared = {"quant_method": "gptq", "bits": bits, "group_size": 32}
    source = save(tmp_path / "src", tensors, config={"model_type": "llama", "quantization_config": declared})
    report = nc.convert_checkpoint(source, tmp_path / "out", "gptq")
    assert "vLLM" not in report["components"][0]["runtimes"] and words in report["warnings"][0]
    again = nc.quantize_checkpoint(source, tmp_path / "again", "int4", layout="gptq", block_size=32)
    assert "vLLM" in again["components"][0]["runtimes"]


def test_an_input_scale_of_smoothed_inputs_does_not_outlive_the_smoothing(tmp_path):
    tensors = {
        "a.weight": np.full((32, 16), 0x27, np.uint8),
        "a.weight_scale": np.ones((32, 2), FP8),
        "a.pre_quant_scale": np.full(32, 0.01, np.float32),
        **dict.fromkeys(["a.weight_scale_2", "a.input_scale"], np.float32(1)),
    }
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}
    source = save(tmp_path / "src", tensors, config={"quantization_config": declared})
    report = nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", layout="modelopt")
    assert "a.input_scale" not in stored(tmp_path / "out") and "are dropped" in report["warnings"][0]
    with pytest.raises(nc.NarrowcastError, match="measured"):
        nc.quantize_checkpoint(source, tmp_path / "static", "nvfp4", layout="modelopt", activations="static")


def test_maxima_under_other_names_are_reported(tmp_path):
    stats = tmp_path / "maxima.json"
    stats.write_text(json.dumps({f"other.{name}": 3.0 for name in llama_tensors()}))
    reports = [
        nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "a", "nvfp4", activation_stats=stats),
        nc.convert_checkpoint(tmp_path / "a", tmp_path / "b", "modelopt", activation_stats=stats),
    ]
    for report in reports:
        assert "7 layers" in report["warnings"][0] and "no activation maximum" in report["warnings"][0]


def test_fp8_blocks_that_are_mxfp8_are_called_so(tmp_path):
    options = {"block_size": "1x32", "scale_type": "ue8m0"}
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "fp8-block", **options)
    assert (report["components"][0]["quantized"][0]["format"], report["warnings"]) == ("mxfp8", [])


@pytest.mark.parametrize(
    ("format", "runtimes", "warned"),
    [("fp8-channel", ["vllm-omni"], []), ("nvfp4", [], ["vllm-omni"]), ("mxfp4", [], [])],
)
def test_a_diffusion_model_hears_only_of_runtimes_that_serve_it(tmp_path, format, runtimes, warned):
    wan_transformer().save_pretrained(tmp_path / "src")
    report = nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", format, layout="modelopt", skip=["ffn"])
    assert report["components"][0]["runtimes"] == runtimes
    assert [warning.split()[0] for warning in report["warnings"]] == warned
    found = nc.check_checkpoint(tmp_path / "out", runtime="vllm-omni")["findings"]
    assert bool(found) != bool(runtimes)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "mxfp8"])
def test_auto_round_without_its_config(tmp_path, format):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", format, layout="auto-round")
    bare = save(tmp_path / "bare", stored(tmp_path / "out"))
    assert_same_tensors(decoded(bare, from_layout="auto-round"), decoded(tmp_path / "out"))


@pytest.mark.parametrize("layout", ["gptq", "auto-round"])
def test_guessing_how_zero_points_are_stored_is_a_warning(tmp_path, layout):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "int4", layout=layout)
    assert not nc.inspect_checkpoint(tmp_path / "out")["warnings"]
    (warning,) = nc.inspect_checkpoint(save(tmp_path / "bare", stored(tmp_path / "out")), from_layout=layout)[
        "warnings"
    ]
    assert "zero points are stored less one" in warning


def test_layers_that_differ_only_in_their_padding_keep_their_widths(tmp_path):
    source = save(tmp_path / "src", {"a.weight": weight(8, 64), "b.weight": weight(8, 62), "c.weight": weight(8, 64)})
    nc.quantize_checkpoint(source, tmp_path / "out", "int4-channel", layout="compressed-tensors")
    assert {tensor.shape for name, tensor in stored(tmp_path / "out").items() if "packed" in name} == {(8, 8)}
    assert [values.shape for values in decoded(tmp_path / "out").values()] == [(8, 64), (8, 62), (8, 64)]
