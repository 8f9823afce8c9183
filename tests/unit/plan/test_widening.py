"""`convert` changes a format only where every value stays."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, decoded, llama_config, llama_tensors, save, stored

QUERY = f"{LAYER}self_attn.q_proj.weight"


def quantized(folder, format, edit=lambda values: None, layout=None, **options):
    tensors = llama_tensors()
    edit(tensors[QUERY])
    source = save(folder / "source", tensors, config=llama_config())
    nc.quantize_checkpoint(
        source, folder / "narrow", format, layout=layout, skip=["embed_tokens", "lm_head"], **options
    )
    return folder / "narrow"


def converted(source, layout, **options):
    """The formats of the output and the warnings, once its values have been found the same."""
    out = source.with_name("wide.gguf" if layout == "gguf" else "wide")
    report = nc.convert_checkpoint(source, out, layout, **options)
    before, after = decoded(source), decoded(out)
    assert before.keys() == after.keys() and all(np.array_equal(before[name], after[name]) for name in before)
    assert nc.check_checkpoint(out)["ok"]
    return {own["format"] for own in report["components"][0]["quantized"]}, " ".join(report["warnings"])


def with_zero_blocks(values):
    values *= values.dtype.type(2**-12)  # the placeholder scale of a block of zeros is then far from all others
    values[3, :32] = 0


@pytest.mark.parametrize("edit", [lambda values: None, with_zero_blocks])
@pytest.mark.parametrize(
    ("layout", "format"),
    [
        ("compressed-tensors", "nvfp4"),
        ("modelopt", "nvfp4"),
        ("hf-fp8", "fp8-block"),
        ("compressed-tensors", "fp8-block"),
    ],
)
def test_mxfp4_is_widened_on_request(tmp_path, layout, format, edit):
    assert converted(quantized(tmp_path, "mxfp4", edit), layout, format=format)[0] == {format}


@pytest.mark.parametrize(
    ("format", "options", "layout", "wider"),
    [
        ("mxfp4", {}, "hf-fp8", "fp8-block"),
        ("nvfp4", {"layout": "mlx"}, "compressed-tensors", "nvfp4"),
        ("nvfp4", {"layout": "mlx"}, "gguf", "nvfp4"),
        ("int4", {}, "mlx", "affine4"),
        ("int4", {"layout": "awq", "block_size": 32}, "mlx", "affine4"),
        ("int8", {}, "mlx", "affine8"),
    ],
)
def test_a_format_that_the_layout_lacks_is_widened_with_a_warning(tmp_path, format, options, layout, wider):
    formats, warnings = converted(quantized(tmp_path, format, **options), layout)
    assert formats == {wider} and f"to {wider}, with the same values" in warnings


@pytest.mark.parametrize(("format", "span"), [("nvfp4", 17), ("fp8-block", 14)])
@pytest.mark.parametrize("beyond", [0, 1])
def test_scales_may_lie_just_so_far_apart(tmp_path, format, span, beyond):
    def spread_out(values):
        values[:] = np.tile([6, 0.5, 1.5, 3], 32) * 8
        values[1] *= values.dtype.type(2.0 ** -(span + beyond))

    source = quantized(tmp_path, "mxfp4", spread_out, scale_rule="floor")
    if not beyond:
        assert converted(source, "compressed-tensors", format=format)[0] == {format}
        return
    with pytest.raises(nc.NarrowcastError, match=r"q_proj.*too far apart.*narrowcast quantize"):
        nc.convert_checkpoint(source, tmp_path / "wide", "compressed-tensors", format=format)


def test_zero_points_whose_products_would_be_rounded_are_refused(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"zero points are rounded.*--format affine4 .*--layout mlx"):
        nc.convert_checkpoint(quantized(tmp_path, "int4", zero_point=True), tmp_path / "wide", "mlx")


def test_a_format_that_no_layer_can_take_is_refused(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"does not widen its \S+ to nvfp4"):
        nc.convert_checkpoint(quantized(tmp_path, "fp8"), tmp_path / "wide", "modelopt", format="nvfp4")


@pytest.mark.parametrize(("asked", "named"), [(None, "q4_1"), ("q4_1", "q4_1"), ("affine4", "affine4")])
def test_int4_gets_ggufs_own_name_for_it(tmp_path, asked, named):
    source, out = quantized(tmp_path, "int4", scale_type="float16"), tmp_path / "out.gguf"
    report = nc.convert_checkpoint(source, out, "gguf", format=asked)
    assert [own["format"] for own in report["components"][0]["quantized"]] == [named]
    assert "q4_1" in {own["format"] for own in nc.inspect_checkpoint(out)["tensors"]}
    assert nc.diff_checkpoints(source, out, exact=True)["ok"]


def test_a_tensor_scales_last_bit_is_named_after_a_round_trip(tmp_path):
    scale = next(own for own in np.linspace(100, 101, 99, dtype="f4") if 1 / (1 / own) != own)
    tensors = stored(source := quantized(tmp_path, "nvfp4"))
    for name in tensors:
        if name.endswith("weight_global_scale"):
            tensors[name] = np.full_like(tensors[name], scale)
    first = save(tmp_path / "first", tensors, config=json.loads((source / "config.json").read_text()))
    nc.convert_checkpoint(first, tmp_path / "there", "modelopt")
    nc.convert_checkpoint(tmp_path / "there", tmp_path / "back", "compressed-tensors")
    failed = [own for own in nc.diff_checkpoints(first, tmp_path / "back", exact=True)["tensors"] if not own["ok"]]
    assert failed and all("last bit" in own["detail"] for own in failed)
    rounded = nc.diff_checkpoints(tmp_path / "source", source, exact=True)["tensors"]
    assert not any("last bit" in (own["detail"] or "") for own in rounded)
