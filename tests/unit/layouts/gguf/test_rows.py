"""What the rows of architectures refuse or warn of, and what a GGUF source keeps."""

import gguf
import numpy as np
import pytest

import narrowcast as nc
from narrowcast.layouts.gguf import metadata
from narrowcast.models.gguf.table import ARCHITECTURES, row_for
from narrowcast.models.gguf.verified import all_verified

from support import LAYER, decoded, llama_config, llama_tensors, save, save_llama, weight

TYPES = gguf.GGMLQuantizationType
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128, "norm_topk_prob": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {key: (field.types, field.contents()) for key, field in reader.fields.items() if "GGUF." not in key}
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in reader.tensors}, keys


def qwen3_moe(folder, **changes):
    tensors = {name: value for name, value in llama_tensors().items() if ".mlp." not in name}
    tensors |= {f"{LAYER}self_attn.{name}_norm.weight": weight(64) for name in "qk"}
    tensors[LAYER + "mlp.gate.weight"] = weight(2, 128)
    for seed, (number, name) in enumerate((number, name) for number in "01" for name in ("gate", "up", "down")):
        tensors[f"{LAYER}mlp.experts.{number}.{name}_proj.weight"] = weight(128, 128, seed=seed, scale=1 + seed)
    return save(folder, tensors, config=llama_config(model_type="qwen3_moe", **EXPERTS | changes))


def test_every_row_has_been_run():
    run = {(row.kind, row.architecture) for row in all_verified()}
    for row in ARCHITECTURES:
        assert all((kind, row.name) in run for kind in row.wrappers or row.kinds[:1]), row.kinds
    assert len({architecture for _, architecture in run}) >= 30


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, r"mlp_only_layers = \[0\]"),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor = 2.0"),
        ("qwen3", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "'llama3' RoPE scaling"),
        ("gemma2", {"head_dim": 64, "tie_word_embeddings": True}, "query_pre_attn_scalar = 256"),
        ("gemma3_text", {"query_pre_attn_scalar": 256, "use_bidirectional_attention": True}, "bidirectional"),
        ("smollm3", {"no_rope_layers": [0]}, r"no_rope_layers = \[0\]"),
        ("cohere", {}, "tie_word_embeddings = False"),
        ("deepseek_v3", {"rope_scaling": YARN}, "rope_type = 'yarn'"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave = False"),
        ("deepseek_v3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "'linear' RoPE scaling"),
        ("lfm2", {"is_causal": False}, "is_causal = False"),
        ("cohere2", {"tie_word_embeddings": True, "layer_types": ["full_attention"]}, "without a layer of sliding"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor = 2.0"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "mamba_n_groups = 2"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M-E"}, "layers of the type 'mlp'"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("qwen3_moe", {"norm_topk_prob": True}, "num_local_experts is missing"),
        ("llama", {"layer_types": ["full_attention"] * 2}, "2 layer types for 1 layers"),
        ("idefics3", {"text_config": {"model_type": "falcon"}}, "'idefics3' around 'falcon'"),
    ],
)
def test_what_llama_cpp_would_not_follow_is_refused(kind, changes, message, tmp_path):
    source = save(tmp_path / "in", llama_tensors(), config=llama_config(model_type=kind, **changes))
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("phi3", {"sliding_window": 2047}, "beyond 2047 tokens"),
        ("gpt_oss", {"rope_scaling": YARN | {"truncate": False}}, "truncate = false"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 8}, "best two"),
        ("qwen2_vl", {}, "rms_norm_eps as zero"),
        ("qwen3_vl", {}, "does not rotate 2 "),
    ],
)
def test_lesser_departures_are_warned_of(kind, changes, message):
    config = llama_config(model_type=kind, **changes)
    row = row_for(config, "config")
    settings = row.settings(config, "config")
    metadata.require_followed(row, settings)
    assert message in " ".join(filter(None, (caution(settings) for caution in row.cautions)))


def test_bidirectional_attention_goes_both_ways(tmp_path):
    source = save(tmp_path / "in", llama_tensors(), config=llama_config(model_type="qwen2", is_causal=False))
    nc.quantize_checkpoint(source, tmp_path / "out", "Q8_0", layout="gguf")
    assert contents(tmp_path / "out/model.gguf")[1]["qwen2.attention.causal"][1] is False
    nc.dequantize_checkpoint(tmp_path / "out/model.gguf", tmp_path / "back")
    assert '"is_causal": false' in (tmp_path / "back/config.json").read_text()


def test_a_missing_expert_or_a_layer_too_many_is_refused(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"experts\.0\..*the 3 experts"):
        nc.quantize_checkpoint(qwen3_moe(tmp_path / "a", num_experts=3), tmp_path / "a.gguf", "Q8_0")
    source = save(tmp_path / "b", llama_tensors(layers=2), config=llama_config())
    with pytest.raises(nc.NarrowcastError, match=r"layers\.1\..*declares only 1 layers"):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q8_0")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_piled_experts_keep_their_codes_and_scales(format, tmp_path):
    nc.quantize_checkpoint(qwen3_moe(tmp_path / "in"), tmp_path / "packed", format)
    nc.convert_checkpoint(tmp_path / "packed", tmp_path / "a.gguf", "gguf")
    assert contents(tmp_path / "a.gguf")[0]["blk.0.ffn_down_exps.weight"][0] == format.upper()
    expected, actual = decoded(tmp_path / "packed"), decoded(tmp_path / "a.gguf")
    assert expected.keys() == actual.keys()
    for name, values in expected.items():  # a scale that divides is stored as its reciprocal
        np.testing.assert_allclose(actual[name], values, rtol=2**-22)


def test_fp8_experts_go_straight_in(tmp_path):
    nc.quantize_checkpoint(qwen3_moe(tmp_path / "in"), tmp_path / "fp8", "fp8-block")
    nc.quantize_checkpoint(tmp_path / "fp8", tmp_path / "a.gguf", "Q8_0")
    name = LAYER + "mlp.experts.1.up_proj.weight"
    expected = nc.quantize(decoded(tmp_path / "fp8")[name], "q8_0").dequantize()
    np.testing.assert_array_equal(decoded(tmp_path / "a.gguf")[name], expected)


def foreign_file(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("general.type", "mmproj" if architecture == "clip" else "model")
    writer.add_uint64(f"{architecture}.block_count", 1)
    writer.add_array(f"{architecture}.some.list", [0.5, 2.0])
    writer.add_tensor("blk.0.ffn_up.weight", weight(8, 256, dtype=np.float32))
    writer.add_tensor("blk.0.odd_norm.weight", weight(256, dtype=np.float16))
    writer.add_tensor("blk.0.table", np.arange(6, dtype=np.int32).reshape(2, 3))
    writer.add_tensor("v.patch_embd.weight", weight(4, 3, 2, 2, dtype=np.float16))
    for name, kind in {"blk.0.first.weight": TYPES.Q8_0, "blk.0.second.weight": TYPES.TQ2_0}.items():
        writer.add_tensor(name, gguf.quantize(weight(8, 256, dtype=np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("architecture", ["not-yet-known", "clip"])
def test_a_file_without_a_row_keeps_its_keys_and_other_tensors(architecture, tmp_path):
    tensors, keys = contents(source := foreign_file(tmp_path / "in.gguf", architecture))
    report = nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q4_K_S", skip=["first", "second"])
    assert report["components"][0]["runtimes"] == []
    new_tensors, new_keys = contents(tmp_path / "a.gguf")
    assert new_tensors.pop("blk.0.ffn_up.weight")[0] == "Q4_K"
    assert new_tensors == {name: own for name, own in tensors.items() if name != "blk.0.ffn_up.weight"}
    assert new_keys.items() >= keys.items() and not any(key.startswith("tokenizer.") for key in new_keys)
    nc.convert_checkpoint(source, tmp_path / "b.gguf", "gguf")
    assert contents(tmp_path / "b.gguf")[0] == tensors


def test_an_adapter_reaches_a_gguf_source(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "in"), tmp_path / "a.gguf", "F32")
    layer, down, up = LAYER + "self_attn.q_proj", weight(2, 128, scale=1), weight(128, 2, scale=1)
    adapter = save(tmp_path / "lora", {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up})
    nc.quantize_checkpoint(tmp_path / "a.gguf", tmp_path / "b.gguf", "F32", lora=[adapter / "model.safetensors"])
    before, after = (decoded(tmp_path / name)[f"{layer}.weight"] for name in ("a.gguf", "b.gguf"))
    np.testing.assert_allclose(after - before, up.astype("f4") @ down.astype("f4"), atol=1e-5)


def test_llama_cpp_is_promised_only_what_was_run(tmp_path):
    report = nc.quantize_checkpoint(qwen3_moe(tmp_path / "in"), tmp_path / "a.gguf", "Q4_K_M")["components"][0]
    assert [(entry["runtime"], entry["how"]) for entry in report["verified"]] == [("llama.cpp", "run")]
    findings = nc.check_checkpoint(tmp_path / "a.gguf", runtime="llama.cpp")["findings"]
    assert [finding["code"] for finding in findings] == ["missing-tokenizer"]  # as the source has none
    other = nc.check_checkpoint(foreign_file(tmp_path / "b.gguf", "not-yet-known"), runtime="llama.cpp")
    assert "runtime-unverified" in [finding["code"] for finding in other["findings"]]
    cells = {cell["runtime"]: cell for cell in nc.list_models("gemma3")[0]["runtimes"]}
    assert "gguf Q4_K_M" in cells["llama.cpp"]["loads"]
    assert "llama.cpp" not in [cell["runtime"] for cell in nc.list_models("falcon")[0]["runtimes"]]
