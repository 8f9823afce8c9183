"""Every producer's fixture, and everything that we write, passes `check`, and `diff` against its source."""

import json
import shutil

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.codec.scale_rules import SCALE_RULES
from narrowcast.formats.elements import ROUNDINGS
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, layouts_for

from support import DATA, FIXTURES, llama_config, llama_tensors, needs_shared, save

PRODUCED = sorted(path for path in FIXTURES.glob("*/*/") if path.name != "source")
CELLS = [(layout, name) for name, format in FORMATS.items() for layout in layouts_for(format)]


def assert_passes(source, out, **options):
    found = nc.check_checkpoint(out, threads=1, **options)
    assert found["findings"] == [] and found["ok"] and found["num_quantized"]
    compared = nc.diff_checkpoints(source, out, threads=1)
    assert [tensor for tensor in compared["tensors"] if not tensor["ok"]] == []
    assert compared["verdict"] == "within-rounding"
    is_faint = any(own["snr_db"] is not None and own["snr_db"] < 6 for own in compared["tensors"])
    assert not is_faint or "affine2" in {own["actual_format"] for own in compared["tensors"]}
    assert ["Little of the weight survives" in warning for warning in compared["warnings"]] == [True] * is_faint


@needs_shared
def test_no_fixture_is_missed():
    assert len(PRODUCED) == 34


@needs_shared
@pytest.mark.parametrize("folder", PRODUCED, ids=lambda path: path.name)
def test_fixture(folder):
    assert_passes(folder.with_name("source"), folder)
    assert nc.diff_checkpoints(folder, folder.with_name("source"))["ok"]
    assert nc.diff_checkpoints(folder, folder, exact=True)["verdict"] == "identical"


@needs_shared
def test_any_two_producers_agree():
    folders = [folder for folder in PRODUCED if folder.parent.name == "llama"]
    weights = {f.name: nc.open_checkpoint(f)["model.layers.0.mlp.down_proj.weight"] for f in folders}
    pairs = [(a, b) for a in weights for b in weights if a < b]
    assert [(a, b) for a, b in pairs if not nc.compare_weights(weights[a], weights[b], threads=1).ok] == []


@needs_shared
@pytest.mark.parametrize("folder", PRODUCED, ids=lambda path: path.name)
def test_fixture_against_a_source_five_percent_larger(folder):
    source, quantized = nc.open_checkpoint(folder.with_name("source")), nc.open_checkpoint(folder)
    name = next(name for name in source if "down_proj" in name)
    found = nc.compare_weights(source[name].astype(np.float32) * 1.05, quantized[name], allow_tuned=True)
    assert (found.ok, found.cause) == (False, "constant-factor")


@pytest.mark.parametrize("folder", sorted((DATA / "producers").glob("*/")), ids=lambda path: path.name)
def test_kept_samples(folder):
    assert nc.check_checkpoint(folder)["num_errors"] == 0


@pytest.mark.parametrize(("layout", "name"), CELLS)
def test_everything_we_write(layout, name, sources, tmp_path):
    kind = LAYOUTS[layout]
    source = sources["oss" if kind.stacks_of else "wan" if kind.naming and layout != "gguf" else "llama"]
    rules = SCALE_RULES if FORMATS[name].scale_type.powers_of_two else ("search", "max")
    rows = [row for row in kind.rows if row.writes and row.holds(FORMATS[name])]
    options = {}
    if all(row.activations == ("static",) for row in rows):
        options["activation_stats"] = tmp_path / "inputs.json"
        options["activation_stats"].write_text(json.dumps(dict.fromkeys(nc.open_checkpoint(source), 3.0)))
    for rule in rules:
        for rounding in (mode for mode in ROUNDINGS if any(mode in row.roundings for row in rows)):
            out = tmp_path / "out"
            written = nc.quantize_checkpoint(
                source, out, name, layout=layout, scale_rule=rule, rounding=rounding, threads=1, **options
            )
            assert_passes(source, out)
            if (rule, rounding) == ("max", "rint"):
                for runtime in written["components"][0]["runtimes"]:
                    codes = [finding["code"] for finding in nc.check_checkpoint(out, runtime=runtime)["findings"]]
                    assert codes == ["missing-tokenizer"] * (runtime == "llama.cpp"), runtime  # the source has none
            shutil.rmtree(out)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", [name for name, layout in LAYOUTS.items() if not layout.stacks_of])
def test_other_source_types_with_a_zero_layer_and_a_rotary_table(layout, dtype, tmp_path):
    tensors = llama_tensors(dtype=dtype) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    tensors["model.layers.0.mlp.down_proj.weight"][:] = 0
    source = save(tmp_path / "source", tensors, config=llama_config(dtype=dtype))
    name = next(name for held, name in reversed(CELLS) if held == layout and name != "nvfp4")
    nc.quantize_checkpoint(source, tmp_path / "out", name, layout=layout, threads=1)
    assert_passes(source, tmp_path / "out")
