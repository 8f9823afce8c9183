"""A tensor that may be part of a quantized layer is never passed on in silence."""

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, quantization_config, save, save_llama, stored

DOWN = f"{LAYER}mlp.down_proj"


def with_tensor(folder, name, format="fp8"):
    source = save_llama(folder / "source")
    if format:
        nc.quantize_checkpoint(source, source := folder / "quantized", format)
    config = {"quantization_config": quantization_config(source)} if format else {}
    return save(folder / "odd", stored(source) | {name: np.ones(256, np.float32)}, config=config)


@pytest.mark.parametrize(
    ("ending", "format"),
    [
        *((ending, "fp8") for ending in ("smooth_factor", "weight_offset", "perm", "v_transform.weight", "scales")),
        *((ending, None) for ending in ("weight_quantizer._amax", "input_scale", "scales", "qscale_act")),
    ],
)
def test_every_command_warns_of_it(tmp_path, ending, format):
    source = with_tensor(tmp_path, f"{DOWN}.{ending}", format)
    assert ("unclaimed-tensor", f"{DOWN}.{ending}") in [
        (finding["code"], finding["tensor"]) for finding in nc.check_checkpoint(source)["findings"]
    ]
    reports = nc.inspect_checkpoint(source), nc.dequantize_checkpoint(source, tmp_path / "out")
    assert all(f"{ending}: It looks like part of a quantized layer" in report["warnings"][0] for report in reports)
    with pytest.warns(UserWarning, match=ending):
        nc.open_checkpoint(source)


@pytest.mark.parametrize("name", [f"{DOWN}.e_score_correction_bias", f"{LAYER}mlp.scale", f"{DOWN}.norm.weight"])
def test_a_models_own_parameter_passes(tmp_path, name):
    assert nc.inspect_checkpoint(with_tensor(tmp_path, name))["warnings"] == []


@pytest.mark.parametrize(("ending", "maker"), [("W_q", "hqq"), ("q_weight", "exl2"), ("trellis", "exl3")])
def test_another_tools_layer_is_named_even_without_a_config(tmp_path, ending, maker):
    source = save(tmp_path / "source", {f"{DOWN}.{ending}": np.ones((4, 4), np.int16)})
    with pytest.raises(nc.NarrowcastError, match=f"method '{maker}', which narrowcast cannot read"):
        nc.dequantize_checkpoint(source, tmp_path / "out")
