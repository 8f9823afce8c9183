"""What the large makers leave out of their configs is no fault, and the like of it elsewhere still is."""

import json

import numpy as np
import pytest
import transformers

import narrowcast as nc

from support import BF16, FP8, save, stored, weight

BLOCK = "model.layers.0"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
CHANNEL = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": CHANNEL}, "ignore": ["lm_head"]}
SCALES = {
    "fp8": {"weight_scale_inv": np.full((1, 1), 1e-3, np.float32)},
    "mxfp8": {"weight_scale_inv": np.full((128, 4), 117, np.uint8)},
    "modelopt": {"weight_scale": np.float32(1e-3), "input_scale": np.float32(0.1)},
    "compressed-tensors": {"weight_scale": np.full((128, 1), 1e-3, BF16)},
}


def published(folder, kind, scheme, *dense, layer=f"{BLOCK}.self_attn.o_proj", **settings):
    """One quantized layer, and dense ones."""
    parts = {"weight": weight(128, 128, dtype=FP8, scale=30), **SCALES[scheme["quant_method"]]}
    tensors = {f"{layer}.{name}": part for name, part in parts.items()}
    for name in dense:
        tensors |= {name: weight(128)} if name.endswith("bias") else {f"{name}.weight": weight(128, 128)}
    return save(folder, tensors, config={"model_type": kind, "quantization_config": scheme} | settings)


def said(folder, runtime=None):
    """These models are not whole, and no runtime was tried on them."""
    findings = nc.check_checkpoint(folder, runtime=runtime)["findings"]
    beside = ("missing-weight", "extra-layers", "wrong-size", "runtime-unverified")
    return [(found["severity"], found["code"]) for found in findings if found["code"] not in beside]


@pytest.mark.parametrize("runtime", [None, "vllm", "sglang"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "glm_moe_dsa", "qwen3_5_moe_text"])
def test_a_router_that_loaders_never_quantize(tmp_path, kind, runtime):
    assert said(published(tmp_path, kind, MODELOPT, f"{BLOCK}.mlp.gate"), runtime) == []


def test_a_router_of_an_unknown_model_is_known_by_its_bias(tmp_path):
    router = f"{BLOCK}.mlp.gate"
    assert said(published(tmp_path / "a", "example", COMPRESSED, router, f"{router}.e_score_correction_bias")) == []
    assert said(published(tmp_path / "b", "example", COMPRESSED, router)) == [("error", "undeclared-dense")]


def test_indexers_and_draft_layers_in_fp8(tmp_path):
    dense = [f"model.layers.1.{name}" for name in ("eh_proj", "shared_head.head", "mlp.gate")]
    dense.append(f"{BLOCK}.self_attn.indexer.weights_proj")
    assert said(published(tmp_path / "a", "deepseek_v32", BLOCKS, *dense, num_hidden_layers=1)) == []
    other = published(tmp_path / "b", "deepseek_v32", BLOCKS, "model.layers.1.self_attn.o_proj", num_hidden_layers=1)
    assert said(other) == [("warning", "undeclared-dense")]


def test_a_tower_that_only_vllm_spares(tmp_path):
    dense = ("vision_tower.encoder.blocks.0.wo", "language_model.lm_head")
    source = published(tmp_path, "kimi_k25", COMPRESSED, *dense, layer=f"language_model.{BLOCK}.self_attn.o_proj")
    assert said(source, "vllm") == []
    assert said(source) == [("warning", "undeclared-dense")]
    assert said(source, "transformers") == [("error", "undeclared-dense")]


def test_modules_that_the_models_own_config_spares(tmp_path):
    arguments = ("longcat_flash", BLOCKS, f"{BLOCK}.mlps.0.down_proj")
    assert said(published(tmp_path / "a", *arguments, disable_quant_module=["mlps"]), "vllm") == []
    assert said(published(tmp_path / "b", *arguments), "vllm") == [("error", "undeclared-dense")]


@pytest.mark.parametrize("runtime", [None, "vllm", "sglang"])
def test_entries_that_a_loader_renames(tmp_path, runtime):
    scheme = MODELOPT | {"ignore": ["language_model.lm_head", "language_model.layers.0.self_attn*"]}
    dense = ("language_model.lm_head", f"language_model.{BLOCK}.self_attn.o_proj")
    source = published(tmp_path, "kimi_k25", scheme, *dense, layer=f"language_model.{BLOCK}.mlp.down_proj")
    assert said(source, runtime) == []


def test_a_form_that_vllm_takes_from_one_maker(tmp_path):
    scheme = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "ignored_layers": ["vision_tower"]}
    tower = "vision_tower.layers.0.fc1"
    assert said(published(tmp_path / "a", "minimax_m3_vl", scheme, tower), "vllm") == []
    assert ("error", "runtime-unsupported") in said(published(tmp_path / "b", "example", scheme, tower), "vllm")


def test_modelopt_casts_a_cache_that_has_no_scales(tmp_path):
    cache = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    assert said(published(tmp_path, "example", MODELOPT | cache)) == []


def test_an_up_projection_with_no_gate_in_sglang(tmp_path):
    layer = "backbone.layers.0.mixer.shared_experts.up_proj"
    scheme = MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {layer: {"quant_algo": "FP8"}}}
    findings = nc.check_checkpoint(published(tmp_path, "nemotron_h", scheme, layer=layer), runtime="sglang")["findings"]
    causes = [found["detail"] for found in findings if found["code"].startswith("runtime")]
    assert causes == ["SGLang takes a mix only if some of it is NVFP4."]


def test_a_list_may_name_the_module_that_vllm_fuses(tmp_path):
    scheme = BLOCKS | {"modules_to_not_convert": [f"{BLOCK}.self_attn.qkv_proj"]}
    dense = [f"{BLOCK}.self_attn.{name}_proj" for name in "qkv"]
    assert said(published(tmp_path, "example", scheme, *dense), "vllm") == []


def test_an_entry_may_name_a_tensor(tmp_path):
    bias = f"{BLOCK}.self_attn.indexer.k_norm.bias"
    entries = [bias, f"{BLOCK}.self_attn.indexers_proj"]
    source = published(tmp_path, "example", BLOCKS | {"modules_to_not_convert": entries}, bias)
    assert said(source) == [("warning", "skip-matches-nothing")]


def test_deepseek_v4_blocks_without_a_compressor(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 64, "head_dim": 64}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hash_layers": 0}
    sizes |= {"q_lora_rank": 64, "o_lora_rank": 64, "o_groups": 2, "compress_ratios": [0, 128, 128]}
    transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**sizes)).save_pretrained(tmp_path)
    # DeepSeek's config has the ratios, and not the layer types that transformers derives from them.
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "deepseek_v4"}))
    assert nc.check_checkpoint(tmp_path)["ok"]
    tensors, lost = stored(tmp_path), "model.layers.1.attn.compressor.wkv.weight"
    save(tmp_path, {name: np.array(tensor) for name, tensor in tensors.items() if name != lost})
    findings = nc.check_checkpoint(tmp_path)["findings"]
    assert [found["tensor"] for found in findings if found["code"] == "missing-weight"] == [lost]
