"""`check_checkpoint`: each kind of damage has its code, its severity and its tensor."""

import json
import re

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.findings import CODES

from support import FP8, LAYER, ROOT, llama_config, llama_tensors, save, stored, weight

DOWN, K = f"{LAYER}mlp.down_proj", f"{LAYER}self_attn.k_proj"
ROUTER = f"{LAYER}mlp.gate"
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture
def spoiled(sources, tmp_path):
    """Quantizes a model, and lets `edit` change its tensors and its quantization config."""

    def make(format, edit, source="llama", **options):
        good = tmp_path / "good"
        nc.quantize_checkpoint(sources[source], good, format, overwrite=True, **options)
        tensors = {name: value.copy() for name, value in stored(good).items()}
        config = json.loads((good / "config.json").read_text())
        edit(tensors, config.get("quantization_config"))
        return save(tmp_path / "bad", tensors, config=config)

    return make


def findings(path, **options):
    found = nc.check_checkpoint(path, **options)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert found["num_errors"] + found["num_warnings"] == len(found["findings"])
    assert found["ok"] == all(finding["severity"] == "warning" for finding in found["findings"])
    assert all(finding["detail"].endswith(".") and finding["remedy"] for finding in found["findings"])
    return {(finding["severity"], finding["code"], finding["tensor"]) for finding in found["findings"]}


def fp8_model(folder, shapes, dense=(), **config):
    tensors = {f"{name}.weight": weight(128, 128) for name in dense}
    for name, (rows, cols) in shapes.items():
        tensors[f"{name}.weight"] = np.ones((rows, cols), FP8)
        tensors[f"{name}.weight_scale_inv"] = np.full((-(-rows // 128), -(-cols // 128)), 0.75, np.float32)
    return save(folder, tensors, config={"num_key_value_heads": 2, "quantization_config": FP8_CONFIG | config})


@pytest.mark.parametrize(
    ("format", "layout", "suffix", "value", "code"),
    [
        ("nvfp4", "compressed-tensors", "weight_scale", 0x7F, "scale-not-finite"),
        ("nvfp4", "modelopt", "weight_scale", 0xFF, "scale-not-finite"),
        ("nvfp4", "modelopt", "weight_scale", 0xB8, "scale-impossible"),
        ("nvfp4", "compressed-tensors", "weight_global_scale", np.inf, "scale-not-finite"),
        ("nvfp4", "compressed-tensors", "weight_global_scale", 0.0, "scale-impossible"),
        ("nvfp4", "modelopt", "weight_scale_2", 0.0, "scale-impossible"),
        ("nvfp4", "modelopt", "weight_scale_2", -1e-5, "scale-impossible"),
        ("mxfp4", "compressed-tensors", "weight_scale", 255, "scale-not-finite"),
        ("mxfp8", "compressed-tensors", "weight_scale", 254, "scale-impossible"),
        ("mxfp8", "comfyui", "weight_scale", 255, "scale-not-finite"),
        ("mxfp8", "compressed-tensors", "weight", 0x7F, "bad-code"),
        ("fp8-block", "hf-fp8", "weight", 0xFF, "bad-code"),
        ("fp8-block", "hf-fp8", "weight_scale_inv", np.nan, "scale-not-finite"),
        ("fp8", "compressed-tensors", "weight_scale", 0.0, "scale-impossible"),
        ("int4", "gptq", "scales", np.inf, "scale-not-finite"),
        ("mxfp4", "vllm-omni", "weight", 2.5, "bad-code"),
    ],
)
def test_the_very_last_scale_or_code(format, layout, suffix, value, code, spoiled):
    def plant(tensors, _):
        tensor = tensors[f"{DOWN}.{suffix}"].reshape(-1)
        (tensor.view(np.uint8) if isinstance(value, int) else tensor)[-1] = value

    assert findings(spoiled(format, plant, layout=layout)) == {("error", code, f"{DOWN}.{suffix}")}


def test_a_finding_gives_the_index_even_past_the_first_slab(tmp_path):
    tensors = {"layers.0.w.weight": np.ones((1200, 2048), FP8), "layers.0.w.weight_scale_inv": np.ones((10, 16), "f4")}
    tensors["layers.0.w.weight_scale_inv"][9, 5] = np.nan
    tensors["conv.weight"] = weight(8, 8, 3, 3)
    tensors["conv.weight"][7, 1, 2, 0] = np.inf
    found = nc.check_checkpoint(save(tmp_path, tensors, config={"quantization_config": FP8_CONFIG}))["findings"]
    assert [finding["detail"] for finding in found] == ["It holds inf at [7, 1, 2, 0].", "It holds NaN at [9, 5]."]


def test_an_inverted_scale_is_implausible(spoiled):
    out = spoiled("nvfp4", lambda t, _: np.reciprocal(s := t[f"{DOWN}.weight_global_scale"], out=s))
    assert findings(out) == {("warning", "scale-implausible", f"{DOWN}.weight")}


def test_a_layer_that_was_never_written(spoiled):
    out = spoiled("mxfp4", lambda t, _: [t[f"{DOWN}.weight_{part}"].fill(0) for part in ("packed", "scale")])
    assert findings(out) == {("warning", "zero-filled", f"{DOWN}.weight_scale")}


def test_codes_that_were_never_written(spoiled):
    out = spoiled("nvfp4", lambda tensors, _: tensors[f"{DOWN}.weight_packed"].fill(0))
    assert findings(out) == {("warning", "zero-filled", f"{DOWN}.weight_packed")}


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", "int8"])
def test_scales_that_were_left_at_one(format, spoiled):
    out = spoiled(format, lambda tensors, _: tensors[f"{DOWN}.weight_scale"].fill(1))
    assert findings(out) == {("warning", "scale-implausible", f"{DOWN}.weight")}


def test_an_input_scale_without_a_layer_and_a_kv_scheme_without_scales(spoiled):
    def damage(tensors, config):
        tensors["model.ghost.input_global_scale"] = np.float32([1])
        config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}

    out = spoiled("nvfp4", damage)
    assert findings(out) == {
        ("error", "orphan-scale", "model.ghost.input_global_scale"),
        ("warning", "missing-kv-scale", str(out)),
    }


def test_a_pipeline_names_the_component_of_every_finding(tmp_path):
    part = fp8_model(tmp_path / "transformer", {DOWN: (128, 128)})
    save(part, stored(part) | {"ghost.weight_scale_inv": np.float32([1]), "norm.weight": np.float32([np.nan])})
    (tmp_path / "model_index.json").write_text(json.dumps({"transformer": ["a", "b"]}))
    assert findings(tmp_path) == {
        ("error", "orphan-scale", "transformer.ghost.weight_scale_inv"),
        ("error", "value-not-finite", "transformer.norm.weight"),
    }


def test_one_expert_with_an_infinite_input_scale(spoiled):
    name = f"{LAYER}mlp.experts.1.down_proj.input_global_scale"

    def calibrate(tensors, config):
        group = config["config_groups"]["group_0"]
        group["input_activations"] = group["weights"] | {"dynamic": "local"}
        for key in [key for key in tensors if key.endswith("weight_global_scale")]:
            tensors[key.replace("weight_global", "input_global")] = np.float32([30])
        tensors[name][:] = np.inf
        tensors[f"{LAYER}self_attn.k_scale"], tensors[f"{LAYER}self_attn.v_scale"] = np.float32([[0], [1]])

    assert findings(spoiled("nvfp4", calibrate, "moe")) == {
        ("error", "scale-not-finite", name),
        ("error", "scale-impossible", f"{LAYER}self_attn.k_scale"),
    }


def test_all_the_damage_is_reported_at_once(spoiled):
    def damage(tensors, _):
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"][:, :-1]
        tensors["model.ghost.weight_scale"] = np.ones(1, np.float32)
        del tensors[f"{K}.weight_scale"]
        tensors["model.norm.weight"][3] = np.nan

    found = findings(spoiled("mxfp4", damage))
    assert found == {
        ("error", "bad-shape", f"{DOWN}.weight_scale"),
        ("error", "orphan-scale", "model.ghost.weight_scale"),
        ("error", "missing-scale", f"{K}.weight_packed"),
        ("error", "value-not-finite", "model.norm.weight"),
    }


def test_weight_only_labelled_as_nvfp4(spoiled):
    found = findings(spoiled("nvfp4", lambda _, config: config.update(quant_algo="NVFP4"), layout="modelopt"))
    assert len(found) == 7 and ("error", "missing-activation-scale", f"{DOWN}.weight") in found


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_a_router_that_is_not_listed(layout, spoiled):
    out = spoiled("nvfp4", lambda _, config: config["ignore"].remove(ROUTER), "moe", layout=layout)
    assert findings(out) == {("error", "undeclared-dense", f"{ROUTER}.weight")}


@pytest.mark.parametrize("layout", ["compressed-tensors", "gptq", "awq", "auto-round"])
def test_a_skipped_layer_is_declared_and_must_stay_so(layout, spoiled):
    def forget(_, config):
        for key in ("dynamic", "extra_config", "modules_to_not_convert"):
            config.pop(key, None)
        config["ignore"] = ["lm_head"]

    assert findings(spoiled("int4", lambda *_: None, layout=layout, skip="down_proj")) == set()
    out = spoiled("int4", forget, layout=layout, skip="down_proj")
    assert findings(out) == {("error", "undeclared-dense", f"{DOWN}.weight")}


def test_a_stale_ignore_name_and_the_weight_that_it_misses(spoiled):
    def add_tower(tensors, config):
        tensors["model.visual.blocks.0.attn.qkv.weight"] = weight(32, 32)
        config["ignore"].append("re:visual.*")

    assert findings(spoiled("fp8", add_tower)) == {
        ("warning", "skip-matches-nothing", "re:visual.*"),
        ("error", "undeclared-dense", "model.visual.blocks.0.attn.qkv.weight"),
    }


@pytest.mark.parametrize(("tied", "wanted"), [(True, set()), (False, {("error", "missing-weight", "lm_head.weight")})])
def test_only_an_untied_head_is_missing(tied, wanted, tmp_path):
    tensors = {name: value for name, value in llama_tensors().items() if name != "lm_head.weight"}
    source = save(tmp_path / "source", tensors, config=llama_config(tie_word_embeddings=tied))
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4")
    assert findings(tmp_path / "out") == wanted


def test_a_lost_layer_with_no_index_to_tell(tmp_path):
    tensors = {name: value for name, value in llama_tensors(layers=3).items() if ".1." not in name}
    out = save(tmp_path, tensors, config=llama_config(layers=3))
    assert findings(out) == {("error", "missing-weight", "model.layers.1")}


def test_a_skip_entry_that_matches_too_much(spoiled):
    def add_router(tensors, config):
        tensors[f"{ROUTER}.weight"] = weight(8, 128)
        config["ignore"].append(ROUTER)

    out, gate = spoiled("nvfp4", add_router, layout="modelopt"), f"{LAYER}mlp.gate_proj.weight"
    assert findings(out) == {("warning", "skip-matches-by-substring", gate)}
    assert findings(out, runtime="vllm") == {("error", "skip-matches-quantized", gate)}
    out = spoiled("nvfp4", lambda _, config: config["ignore"].append("re:.*mlp.gate"))
    assert findings(out) == {("error", "skip-matches-quantized", gate)}


def test_each_runtime_matches_a_skip_list_in_its_own_way(tmp_path):
    out = fp8_model(tmp_path, {K: (128, 128)}, [DOWN], modules_to_not_convert=["down_proj"])
    assert findings(out) == set()
    only_unverified = {("warning", "runtime-unverified", str(out))}  # it has no model_type
    assert findings(out, runtime="transformers") == findings(out, runtime="SGLang") == only_unverified
    assert findings(out, runtime="vllm") == {("error", "undeclared-dense", f"{DOWN}.weight")}


def test_ue8m0_that_is_not_true(tmp_path):
    assert findings(fp8_model(tmp_path, {DOWN: (128, 128)})) == set()
    out = fp8_model(tmp_path, {DOWN: (128, 128)}, scale_fmt="ue8m0")
    assert findings(out) == {("error", "not-power-of-two", f"{DOWN}.weight_scale_inv")}


@pytest.mark.parametrize(
    ("members", "fused"),
    [
        (("attn1.to_q", "attn1.to_k", "attn1.to_v"), True),
        (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), True),
        (("mlp.gate_proj", "mlp.up_proj"), True),
        (("experts.0.w1", "experts.0.w3"), True),
        (("experts.0.w1", "experts.1.w3"), False),
        (("attn2.to_q", "attn2.to_k"), False),
    ],
)
def test_unequal_tensor_scales_in_different_shards(members, fused, tmp_path):
    def shards(marker):
        for number, member in enumerate(members):
            parts = {"weight": np.ones((128, 32), np.uint8), "weight_scale": np.ones((128, 4), FP8)} | marker
            yield {f"blocks.0.{member}.{k}": v for k, v in (parts | {"weight_scale_2": np.float32(2**number)}).items()}

    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    wanted = {("error", "fused-scales", f"blocks.0.{member}.weight_scale_2") for member in sorted(members)[1:] if fused}
    assert findings(save(tmp_path / "modelopt", *shards({}), config=config)) == wanted
    marker = {"comfy_quant": np.frombuffer(b'{"format": "nvfp4"}', np.uint8)}
    assert findings(save(tmp_path / "comfyui", *shards(marker))) == set()  # it fuses nothing


def test_fused_layers_and_experts_of_unequal_formats(tmp_path):
    q, first, second = f"{LAYER}self_attn.q_proj", *(f"{LAYER}mlp.experts.{n}.down_proj" for n in (0, 1))
    out = fp8_model(tmp_path, {K: (128, 128), first: (128, 128)}, [q, second], ignored_layers=[q, second])
    assert findings(out) == {
        ("error", "fused-formats", f"{q}.weight"),
        ("warning", "mixed-experts", f"{second}.weight"),
    }


def test_blocks_among_ranks(tmp_path):
    up, down = (f"{LAYER}mlp.experts.0.{name}_proj" for name in ("up", "down"))
    out = fp8_model(tmp_path, {up: (1536, 128), down: (128, 1536), K: (256, 128)})
    assert findings(out, tp=4) == set()  # the two key heads are shared, not cut
    assert findings(out, tp=8) == {("error", "tp-indivisible", f"{name}.weight") for name in (up, down)}
    assert "192" in nc.check_checkpoint(out, tp=8)["findings"][0]["detail"]


def test_ranks_that_divide_nothing_or_meet_unknown_names(tmp_path):
    found = nc.check_checkpoint(fp8_model(tmp_path / "odd", {DOWN: (128, 256)}), tp=3)["findings"]
    assert [finding["detail"] for finding in found] == ["Its width of 256 does not divide among 3 ranks."]
    unknown = fp8_model(tmp_path / "unknown", {f"{LAYER}mixer.widen": (128, 128)})
    assert findings(unknown, tp=2) == {("warning", "tp-unknown", str(unknown))}


@pytest.mark.parametrize(("format", "layout"), [("fp8", "modelopt"), ("int4", "auto-round"), ("q8_0", "gguf")])
def test_check_agrees_with_the_summary_on_who_loads_a_diffusion_model(format, layout, sources, tmp_path):
    written = nc.quantize_checkpoint(sources["wan"], tmp_path / "out", format, layout=layout, skip=["ffn"])
    runtimes = ("vllm-omni", "ComfyUI-GGUF", "diffusers", "vLLM", "transformers", "llama.cpp")
    passing = [runtime for runtime in runtimes if nc.check_checkpoint(tmp_path / "out", runtime=runtime)["ok"]]
    assert passing and set(passing) == set(written["components"][0]["runtimes"])


def test_vllm_refuses_groups_only_if_they_really_are_reordered(spoiled):
    def reorder(tensors, config):
        tensors[f"{DOWN}.g_idx"], config["desc_act"] = tensors[f"{DOWN}.g_idx"][::-1], True

    assert findings(spoiled("int4", lambda *_: None, layout="gptq"), runtime="vllm") == set()
    assert findings(spoiled("int4", reorder, layout="gptq"), runtime="vllm") == {("error", "runtime-caveat", DOWN)}


def test_llama_cpp_loads_no_safetensors(sources):
    assert findings(sources["llama"], runtime="llama.cpp") == {("error", "runtime-unsupported", str(sources["llama"]))}


def test_a_runtime_has_rules_of_its_own(sources, tmp_path):
    def codes(path, runtime):
        return {(severity, code) for severity, code, _ in findings(path, runtime=runtime)}

    nc.quantize_checkpoint(sources["moe"], tmp_path / "moe", "nvfp4")
    assert codes(tmp_path / "moe", "vllm") == codes(sources["moe"], "comfyui") == set()
    assert codes(tmp_path / "moe", "transformers") == {("error", "runtime-caveat")}
    assert codes(tmp_path / "moe", "comfyui") == {("error", "runtime-unsupported")}
    ragged = fp8_model(tmp_path / "ragged", {DOWN: (192, 128)})
    assert codes(ragged, "transformers") == {("error", "runtime-caveat")}
    assert codes(ragged, "sglang") == {("warning", "runtime-unverified")}
    unsized = fp8_model(tmp_path / "unsized", {DOWN: (256, 256)})
    (unsized / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert codes(unsized, "transformers") == {("warning", "runtime-unverified")}
    assert codes(unsized, "vllm") == {("error", "runtime-config")}


def test_vllm_omni_needs_its_flag(spoiled):
    out = spoiled("mxfp8", lambda _, config: config.pop("is_checkpoint_mxfp8_serialized"), "wan", layout="vllm-omni")
    assert findings(out, runtime="vllm_omni") == {("error", "runtime-config", str(out))}


def test_damaged_files(tmp_path):
    def codes(damage):
        folder = save(tmp_path / damage.__name__, {"a": weight(4), "b": weight(4)}, {"c": weight(64)}, config={})
        damage(folder, folder / "model-00002-of-00002.safetensors")
        return {(severity, code) for severity, code, _ in findings(folder)}

    def truncated(folder, shard):
        shard.write_bytes(shard.read_bytes()[:-9])

    def missing_file(folder, shard):
        shard.unlink()

    def duplicate_tensor(folder, shard):
        save(folder / "x", {"a": weight(4), "c": weight(64)}).joinpath("model.safetensors").rename(shard)
        (folder / "model.safetensors.index.json").unlink()

    def stale_index(folder, shard):
        index = folder / "model.safetensors.index.json"
        document = json.loads(index.read_text())
        document["weight_map"]["a"] = shard.name
        index.write_text(json.dumps(document))

    def bad_json(folder, shard):
        (folder / "config.json").write_text("{")

    for damage in (truncated, missing_file, duplicate_tensor, stale_index, bad_json):
        assert codes(damage) == {("error", damage.__name__.replace("_", "-"))}


def test_what_cannot_be_judged_is_refused(sources, tmp_path):
    unknown = save(tmp_path / "hqq", llama_tensors(), config={"quantization_config": {"quant_method": "hqq"}})
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_model.bin").write_bytes(b"PK")
    for path, options, words in (
        (unknown, {}, "hqq"),
        (tmp_path / "pickled", {}, "pickle"),
        (save(tmp_path / "empty", {}), {}, "no tensors"),
        (sources["llama"], {"runtime": "vlm"}, "Did you mean 'vLLM'"),
        (sources["llama"], {"tp": 0}, "--tp"),
    ):
        with pytest.raises(nc.NarrowcastError, match=words):
            nc.check_checkpoint(path, **options)


def test_the_manual_lists_every_code():
    assert set(CODES) <= set(re.findall(r"`([a-z-]+)`", (ROOT / "docs/verify.md").read_text()))
