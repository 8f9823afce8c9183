"""Merging adapters, judged by PEFT."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import narrowcast as nc

from support import BF16, FP8, LAYER, decoded, save, save_llama, stored, to_numpy, wan_transformer, weight

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}], ids=str
)
def test_the_merge_is_pefts(tmp_path, options):
    source = save_llama(tmp_path / "src")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), config)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")

    nc.dequantize_checkpoint(source, tmp_path / "ours", dtype="float32", lora=tmp_path / "adapter")
    for name, theirs in stored(tmp_path / "theirs").items():
        np.testing.assert_array_equal(stored(tmp_path / "ours")[name], theirs, name)
    report = nc.quantize_checkpoint(source, tmp_path / "a", "mxfp4", lora=[str(tmp_path / "adapter")], max_memory="1MB")
    nc.quantize_checkpoint(tmp_path / "theirs", tmp_path / "b", "mxfp4")
    for name, theirs in decoded(tmp_path / "b").items():
        np.testing.assert_array_equal(decoded(tmp_path / "a")[name], theirs, name)
    assert report["lora"]["weights"] == 2 and report["lora"]["survives"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (peft.LoraConfig, {"lora_alpha": 6, "use_dora": True}),
        (peft.LoHaConfig, {"alpha": 6}),
        (peft.LoKrConfig, {"alpha": 6}),
    ],
    ids=["DoRA", "LoHa", "LoKr"],
)
def test_so_is_that_of_its_other_kinds(tmp_path, kind, options):
    source = save_llama(tmp_path / "src")
    torch.manual_seed(0)
    config = kind(r=4, target_modules=["q_proj", "down_proj"], **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    nc.dequantize_checkpoint(source, tmp_path / "ours", dtype="float32", lora=tmp_path / "adapter")
    for name, theirs in stored(tmp_path / "theirs").items():
        np.testing.assert_allclose(stored(tmp_path / "ours")[name], theirs, atol=1e-6, err_msg=name)


def test_a_diffusers_adapter_with_its_alpha_in_the_header(tmp_path):
    model = wan_transformer().float()
    model.save_pretrained(tmp_path / "src")
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_out.0"], init_lora_weights=False))
    model.save_lora_adapter(tmp_path / "adapter")
    nc.dequantize_checkpoint(tmp_path / "src", tmp_path / "out", lora=f"{tmp_path / 'adapter'}:0.5")
    model.fuse_lora(0.5)
    for name, theirs in model.state_dict().items():
        if "lora" not in name:
            np.testing.assert_allclose(
                stored(tmp_path / "out")[name.replace(".base_layer", "")], to_numpy(theirs), atol=1e-7
            )


@pytest.mark.parametrize(
    ("layer", "down", "up"),
    [
        ("lora_unet_blocks_0_attn1_to_q", ".lora_down.weight", ".lora_up.weight"),
        ("lora_unet_blocks_0_self_attn_q", ".lora_down.weight", ".lora_up.weight"),
        ("diffusion_model.blocks.0.self_attn.q", ".lora_A.default.weight", ".lora_B.default.weight"),
        ("transformer.blocks.0.attn1.to_q", ".lora.down.weight", ".lora.up.weight"),
        ("blocks.0.attn1.processor.to_q", "_lora.down.weight", "_lora.up.weight"),
    ],
)
def test_spellings_alpha_strength_and_repeats(tmp_path, layer, down, up):
    wan_transformer().float().save_pretrained(tmp_path / "src")
    a, b = weight(4, 128, dtype=np.float32), weight(128, 4, seed=1, dtype=np.float32)
    tensors = {layer + down: a, layer + up: b, layer + ".alpha": np.float32(2)}
    adapter = save(tmp_path / "adapter", tensors | {"blocks.0.ffn.2.diff_b": np.ones(128, BF16)}) / "model.safetensors"
    nc.dequantize_checkpoint(tmp_path / "src", tmp_path / "out", lora=[f"{adapter}:3", (adapter, -1)])
    before, after = stored(tmp_path / "src"), stored(tmp_path / "out")
    name = "blocks.0.attn1.to_q.weight"
    np.testing.assert_allclose(after[name] - before[name], b @ a, atol=1e-7)
    np.testing.assert_allclose(after["blocks.0.ffn.net.2.bias"] - before["blocks.0.ffn.net.2.bias"], 2, atol=1e-6)


def fp8_source(folder):
    tensors = {"a.weight": np.tile(np.array([96, 448], FP8), (64, 1)), "a.weight_scale": np.float32(0.01)}
    return save(folder, tensors, config={"quantization_config": {"quant_method": "fp8"}})


def adapter_of(folder, delta):
    return save(folder, {"a.lora_A.weight": np.float32([[delta, 0]]), "a.lora_B.weight": np.ones((64, 1), np.float32)})


def test_the_change_is_added_to_values_not_codes(tmp_path):
    source = fp8_source(tmp_path / "src")
    nc.dequantize_checkpoint(source, tmp_path / "dense", dtype="float32", lora=adapter_of(tmp_path / "large", 0.5))
    assert stored(tmp_path / "dense")["a.weight"][0, 0] == pytest.approx(1.46)
    report = nc.quantize_checkpoint(source, tmp_path / "out", "fp8-tensor", lora=adapter_of(tmp_path / "small", 0.001))
    assert report["lora"]["survives"] == 0 and any("0% of the adapters' change" in text for text in report["warnings"])


def test_a_renamed_peft_adapter_keeps_its_alpha_or_says_that_it_is_lost(tmp_path):
    source = save(tmp_path / "src", {"a.weight": np.zeros((2, 2), np.float32)})
    halves = {"base_model.model.a.lora_A.weight": (1, 2), "base_model.model.a.lora_B.weight": (2, 1)}
    adapter = save(tmp_path / "adapter", {name: np.ones(shape, np.float32) for name, shape in halves.items()})
    (warning,) = nc.dequantize_checkpoint(source, tmp_path / "lost", lora=adapter)["warnings"]
    assert "lora_alpha is unknown" in warning and stored(tmp_path / "lost")["a.weight"][0, 0] == 1
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 3}')
    assert nc.dequantize_checkpoint(source, tmp_path / "kept", lora=adapter)["warnings"] == []
    assert stored(tmp_path / "kept")["a.weight"][0, 0] == 3


def test_a_whole_change_is_added_slab_by_slab(tmp_path):
    base, change = weight(512, 128, dtype=np.float32), weight(512, 128, seed=1)
    source, adapter = save(tmp_path / "src", {"a.weight": base}), save(tmp_path / "adapter", {"a.diff": change})
    nc.dequantize_checkpoint(source, tmp_path / "out", lora=(adapter, 2), max_memory="1MB")
    np.testing.assert_array_equal(stored(tmp_path / "out")["a.weight"], base + 2 * change.astype(np.float32))


def test_a_nan_in_an_adapter_is_named(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"'a\.lora_A\.weight' holds NaN"):
        nc.dequantize_checkpoint(
            fp8_source(tmp_path / "src"), tmp_path / "out", lora=adapter_of(tmp_path / "a", np.nan)
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("spec", ["", "{}:0,5", "{}:nan", ("{}", "half"), 3], ids=str)
def test_a_bad_path_or_strength(tmp_path, spec):
    adapter = adapter_of(tmp_path / "adapter", 1)
    spec = spec.format(adapter) if isinstance(spec, str) else spec
    with pytest.raises(nc.NarrowcastError, match=r"PATH:0\.8"):
        nc.dequantize_checkpoint(fp8_source(tmp_path / "src"), tmp_path / "out", lora=[spec])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"nowhere.lora_A.weight": (1, 8), "nowhere.lora_B.weight": (8, 1)}, r"match no weight.*nowhere"),
        (
            {LAYER + "mlp.up_proj.lora_A.weight": (1, 8), LAYER + "mlp.up_proj.lora_B.weight": (8, 1)},
            r"is \[256, 128\]",
        ),
        ({LAYER + "mlp.up_proj.lora_A.weight": (1, 128)}, "lacks its up or down"),
        ({LAYER + "mlp.up_proj.lora_magnitude_vector": (8,)}, "holds no adapter weights"),
        ({"lora_unet_x.hada_w1_a": (8, 1)}, "lacks its hada_w1_a or hada_w1_b"),
        ({"lm_head.weight": (8, 1)}, "no part of a LoRA"),
    ],
)
def test_adapters_that_do_not_fit(tmp_path, tensors, message):
    adapter = save(tmp_path / "adapter", {name: weight(*shape) for name, shape in tensors.items()})
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "fp8", lora=adapter)
