"""What AMD Quark exports, against the values that its own importer computes with."""

import numpy as np
import pytest
import torch
import transformers
from every_command import assert_every_command_works, assert_values

import narrowcast as nc
from narrowcast.torch import load_model

from support import LAYER, decoded, quantization_config, save_llama, stored

quark = pytest.importorskip("quark.torch", reason="amd-quark is not installed")
specs = pytest.importorskip("quark.torch.quantization.config.config")

pytestmark = pytest.mark.filterwarnings("ignore")

CT = "compressed-tensors"
PRESETS = {
    **dict.fromkeys(("int4_wo_32", "int4_wo_per_channel", "int4_wa_64", "int8", "fp8", "ptpc_fp8"), CT),
    **dict.fromkeys(("mxfp4", "mxfp6_e2m3", "mxfp4_mxfp6_e2m3", "int4_fp8", "nvfp4"), CT),
    **dict.fromkeys(("uint4_wo_32", "uint4_wo_per_channel"), "awq"),
    **dict.fromkeys(("mxfp6_e3m2", "mxfp4_fp8", "amdfp4")),
}
STATIC = {"is_dynamic": False}
INTEGER = STATIC | {"symmetric": True, "scale_type": "float", "round_method": "half_even"}
GROUPS = {"ch_axis": -1, "group_size": 32}
SPECS = {
    "FP4PerGroupSpec": STATIC | GROUPS,
    "FP8E5M2PerChannelSpec": STATIC | {"ch_axis": 0},
    "Int2PerGroupSpec": INTEGER | GROUPS,
    "Int4PerTensorSpec": INTEGER | {"observer_method": "min_max"},
    "Int4PerGroupSpec": INTEGER | GROUPS | {"symmetric": False},
    "Int8PerGroupSpec": INTEGER | GROUPS,
    "Uint4PerGroupSpec": INTEGER | GROUPS,
    "Uint8PerChannelSpec": INTEGER | {"ch_axis": 0, "symmetric": False},
    "Uint8PerGroupSpec": INTEGER | GROUPS | {"symmetric": False},
}


def preset(name, **options):
    return quark.LLMTemplate.get("llama").get_config(name, **options)


def from_spec(name, **settings):
    layer = specs.QLayerConfig(weight=getattr(specs, name)(**settings).to_quantization_spec())
    return specs.QConfig(global_quant_config=layer, exclude=["lm_head"])


def frozen(source, config, **options):
    quantizer, tokens = quark.ModelQuantizer(config), torch.utils.data.DataLoader(torch.arange(32).view(2, 16))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    return quantizer.freeze(quantizer.quantize_model(model, tokens))


def exported(folder, config, **options):
    """The source, the export, and its layers' values."""
    source, theirs, auto = save_llama(folder / "src"), folder / "theirs", transformers.AutoModelForCausalLM
    quark.export_safetensors(frozen(source, config), theirs, **options)
    loaded = quark.import_model_from_safetensors(auto.from_pretrained(source, dtype=torch.float32), str(theirs))
    expected = {}
    for name, module in loaded.named_modules():
        if quantize := getattr(module, "weight_quantizer", None):
            for stage in quantize.modules():  # so that it does not round to bfloat16
                if getattr(stage, "scale", None) is not None and stage.scale.dtype == torch.bfloat16:
                    stage.scale = stage.scale.float()
            expected[f"{name}.weight"] = quantize(module.weight.data).detach().float().numpy()
    return source, theirs, expected


@pytest.mark.parametrize("name", PRESETS)
def test_every_command_takes_each_preset(tmp_path, name):
    assert_every_command_works(*exported(tmp_path, preset(name)), "quark", PRESETS[name])


@pytest.mark.parametrize("order", ["order", "reorder"])
@pytest.mark.parametrize("name", SPECS)
def test_other_types_in_both_orders(tmp_path, name, order):
    assert_values(*exported(tmp_path, from_spec(name, **SPECS[name]), pack_method=order)[1:])


def test_two_levels_of_e5m3_scales_are_refused(tmp_path):
    """Quark cannot import these itself, so nothing could judge a reading."""
    quark.export_safetensors(frozen(save_llama(tmp_path / "src"), preset("amdfp4_global16")), tmp_path / "theirs")
    with pytest.raises(nc.NarrowcastError, match=r"fp4 per_group and then fp8_e5m3 per_tensor.*cannot read"):
        nc.inspect_checkpoint(tmp_path / "theirs")


def test_int3_which_it_exports_and_cannot_import(tmp_path):
    config = from_spec("Int3PerChannelSpec", **INTEGER, ch_axis=0)
    model = frozen(save_llama(tmp_path / "src"), config, dtype=torch.float32)
    layers = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    expected = {f"{name}.weight": own.get_quant_weight(own.weight).detach().numpy() for name, own in layers.items()}
    quark.export_safetensors(model, tmp_path / "theirs")
    assert_values(tmp_path / "theirs", expected)


def test_layers_with_their_own_config_and_kv_scales(tmp_path):
    config = preset(
        "fp8", kv_cache_scheme="fp8", layer_config={"*down_proj": "mxfp4"}, exclude_layers=["lm_head", "*o_proj"]
    )
    source, theirs, expected = exported(tmp_path, config)
    assert len(expected) == 6
    assert_every_command_works(source, theirs, expected, "quark", CT)
    for own in "kv":
        scale = stored(theirs)[f"{LAYER}self_attn.{own}_proj.output_scale"]
        assert stored(tmp_path / "moved")[f"{LAYER}self_attn.{own}_scale"] == scale


def test_a_scale_that_no_layout_holds_is_not_dropped_in_silence(tmp_path):
    _, theirs, _ = exported(tmp_path, preset("fp8", kv_cache_scheme="fp8", attention_scheme="fp8"))
    with pytest.raises(nc.NarrowcastError, match=r"output_scale: .* no place"):
        nc.convert_checkpoint(theirs, tmp_path / "moved", CT)
    assert "output_scale" in str(nc.dequantize_checkpoint(theirs, tmp_path / "dense")["warnings"])


@pytest.mark.parametrize("order", ["order", "reorder"])
@pytest.mark.parametrize("name", ["uint4_wo_32", "int4_wo_32"])
def test_exports_that_call_themselves_awq(tmp_path, name, order):
    source, theirs, expected = exported(tmp_path, preset(name, algorithm="awq"), custom_mode="awq", pack_method=order)
    assert quantization_config(theirs)["quant_method"] == "awq"
    assert_values(theirs, expected)
    nc.convert_checkpoint(theirs, tmp_path / "moved", "awq")
    assert_values(tmp_path / "moved", expected)
    assert decoded(tmp_path / "moved").keys() == stored(source).keys()
    assert torch.equal(load_model(theirs).lm_head.weight, load_model(tmp_path / "moved").lm_head.weight)


def test_fake_quantized_weights_are_already_rounded(tmp_path):
    source, theirs, expected = exported(tmp_path, preset("uint4_wo_32"), weight_format="fake_quantized")
    report = nc.dequantize_checkpoint(theirs, tmp_path / "dense")
    assert "only quark uses" in str(report["warnings"])
    assert stored(tmp_path / "dense").keys() == stored(source).keys()
    for name, values in expected.items():
        np.testing.assert_allclose(stored(tmp_path / "dense")[name].astype(np.float32), values, rtol=2**-8)


def test_uint2(tmp_path):
    config = from_spec("Uint4PerGroupSpec", **SPECS["Uint8PerGroupSpec"])
    config.global_quant_config.weight.dtype = specs.Dtype.uint2
    assert_values(*exported(tmp_path, config)[1:])
