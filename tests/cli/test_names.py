"""The names that people know, and what the command says to those who know none."""

import json
import re

import pytest
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

import narrowcast as nc
from narrowcast import cli
from narrowcast.recipes.known_names import KNOWN_NAMES

from support import quantization_config, save_llama
from tiny_language import save_with_tokenizer

KEYS = ("num_bits", "type", "strategy", "group_size", "symmetric", "dynamic")


@pytest.mark.parametrize("name", [*KNOWN_NAMES, "FP8_BLOCK", "INT8", "MXFP8"])
def test_llmcompressors_names_give_its_schemes(name, tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "out", name.lower())
    [group] = quantization_config(tmp_path / "out")["config_groups"].values()
    for side in ("weights", "input_activations"):
        theirs, ours = PRESET_SCHEMES[name].get(side), group.get(side)
        expected = theirs and {key: theirs.model_dump(mode="json")[key] for key in KEYS}
        if (name, side) == ("W8A16", "weights"):  # INT8 is written with a scale for each row only
            expected |= {"strategy": "channel", "group_size": None}
        assert (ours and {key: ours.get(key) for key in KEYS}) == expected


@pytest.mark.parametrize(("hidden", "group"), [(256, 128), (192, 64), (96, 32)])
def test_int4_takes_a_group_that_divides_the_widths(hidden, group, tmp_path):
    report = nc.quantize_checkpoint(save_llama(tmp_path / "source", hidden=hidden), tmp_path / "out", "W4A16")
    [scheme] = report["components"][0]["quantized"]
    assert (scheme["block"], scheme["count"]) == ([1, group], 7)


def run(capsys, *arguments):
    status = cli.run(list(map(str, arguments)))
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("gpu", "first"),
    [([], ["fp8", "int8"]), (["--gpu", "a100"], ["int8", "int4"]), (["--gpu", "b200"], ["fp8", "nvfp4"])],
)
def test_without_a_format_it_says_what_suits(gpu, first, tmp_path, capsys):
    source = save_with_tokenizer(tmp_path / "source")
    status, out, err = run(capsys, "quantize", source, tmp_path / "out", *gpu, "--json")
    suggestions = json.loads(out)["suggestions"]
    assert status == 2 and [own["format"] for own in suggestions[:2]] == first and not (tmp_path / "out").exists()
    assert re.search(r"\n  --format Q4_K_M +[\d.]+ .B +llama\.cpp.*usual", err)
    report = nc.quantize_checkpoint(source, tmp_path / "out", first[0])
    assert 0.99 < suggestions[0]["bytes"] / report["output_bytes"] <= 1


def test_a_repeated_format_warns(tmp_path, capsys):
    source = save_llama(tmp_path / "source")
    status, out, err = run(capsys, "quantize", source, tmp_path / "out", "--format", "fp8", "--format", "nvfp4")
    assert status == 0 and "nvfp4" in out and "release --formats fp8,nvfp4" in err


@pytest.mark.parametrize(
    ("name", "near"), [("nvpf4", "'nvfp4'"), ("Q4KM", "'Q4_K_M'"), ("W3A16", "W4A16"), ("?", "fp8")]
)
def test_an_unknown_name_gets_a_few_suggestions(name, near, tmp_path, capsys):
    status, _, err = run(capsys, "quantize", save_llama(tmp_path / "source"), tmp_path / "out", "--format", name)
    assert status == 2 and near in err and len(err) < 220


def test_help_is_grouped_and_has_examples(capsys):
    _, out, _ = run(capsys, "quantize", "--help")
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", out, re.MULTILINE))
    assert (
        "--format" in sections["Options"] and "--imatrix" in sections["Calibration"] and "SRC" in sections["Arguments"]
    )
    assert "--target-size" in sections["Options"] and "narrowcast quantize " in sections["Examples"]
