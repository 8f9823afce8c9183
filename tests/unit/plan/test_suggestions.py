"""What a refusal says, and the format that it suggests."""

import re
from dataclasses import replace

import pytest

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.plan.lossless.convert import nearest_format

from support import save_llama


@pytest.mark.parametrize(
    ("format", "layout", "flags"),
    [
        (FORMATS["affine4"], "compressed-tensors", "int4 --zero-point"),
        (FORMATS["q4_k"], "awq", "int4 --zero-point"),
        (FORMATS["affine8"], "compressed-tensors", "int8-channel --zero-point"),
        (FORMATS["nvfp4"], "mlx", "affine4"),
        (FORMATS["mxfp4"], "comfyui", "nvfp4"),
        (FORMATS["fp8-block"], "comfyui", "fp8-tensor"),
        (FORMATS["int4"], "modelopt", "nvfp4"),
        (replace(FORMATS["int4"], zero_point=True), "mlx", "affine4"),
    ],
)
def test_the_nearest_format(format, layout, flags):
    assert nearest_format(format, LAYOUTS[layout]) == f"--format {flags}"


def test_a_rounding_mode_that_the_layout_lacks(tmp_path):
    with pytest.raises(nc.NarrowcastError, match="In the mlx layout, affine4 has only the rounding mode 'rint'"):
        nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "int4", layout="mlx", rounding="floor")


def test_mlx_lm_does_not_round_scales_to_the_type_of_the_model(tmp_path):
    source = save_llama(tmp_path / "src")
    assert nc.quantize_checkpoint(source, tmp_path / "out", "affine4", scale_type="float16")["warnings"] == []


def test_the_command_in_a_refusal_works_where_no_layer_fits_its_own_format(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "src", hidden=96, inner=160), tmp_path / "narrow", "nvfp4")
    with pytest.raises(nc.NarrowcastError, match="not a multiple of 64") as refusal:
        nc.convert_checkpoint(tmp_path / "narrow", tmp_path / "out.gguf", "gguf")
    format = re.search(r"--format (\S+)", str(refusal.value))[1]
    assert nc.quantize_checkpoint(tmp_path / "narrow", tmp_path / "out.gguf", format)["passes_check"]


def test_no_block_size_is_suggested_where_the_packing_is_the_cause(tmp_path):
    source = save_llama(tmp_path / "src", inner=144)
    report = nc.quantize_checkpoint(source, tmp_path / "out", "int4", layout="gptq", block_size=32, dry_run=True)
    [warning] = [own for own in report["warnings"] if "144" in own and "height" in own]
    assert "--block-size" not in warning
