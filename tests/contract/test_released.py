"""What a release stored opens, whole, in every later one. The files in data/released are never made again."""

import hashlib
import json
import shutil

import pytest

import narrowcast as nc
from narrowcast.io.card_file import unstamped
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.publishing.record import ReleaseRecord

from support import DATA, decoded
from support import stored as tensors

RELEASED = DATA / "released"
MEASURED = (".input_scale", ".k_scale", ".v_scale")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def digests(path):
    weights = decoded(path).items()
    return {
        name: f"{list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}" for name, values in weights
    }


def test_every_layout_has_a_sample():
    assert {nc.inspect_checkpoint(RELEASED / name)["layout"] for name in EXPECTED} == set(LAYOUTS)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_decodes_to_the_same_values(name):
    assert digests(RELEASED / name) == EXPECTED[name]
    assert nc.check_checkpoint(RELEASED / name)["ok"]


def test_a_saved_recipe_gives_the_same_formats(tmp_path):
    stored = RELEASED / "target-bits"
    nc.quantize_checkpoint(stored, tmp_path / "out", recipe=stored / "narrowcast-recipe.json")
    again, then = (
        {t["name"]: t["format"] for t in nc.inspect_checkpoint(p)["tensors"]} for p in (tmp_path / "out", stored)
    )
    assert again == then and len(set(then.values())) > 2


def test_saved_statistics_give_the_same_input_scales(tmp_path):
    stored = RELEASED / "calibrated"
    options = {"activation_stats": RELEASED / "statistics.safetensors", "activations": "static", "kv_cache": "fp8"}
    nc.quantize_checkpoint(RELEASED / "gguf.gguf", tmp_path / "out", "fp8-tensor", layout="hf-fp8", **options)
    again, then = (
        {name: value.item() for name, value in tensors(path).items() if name.endswith(MEASURED)}
        for path in (tmp_path / "out", stored)
    )
    assert again == then and len(then) == 9


def test_a_record_of_transforms_still_explains_its_checkpoint(tmp_path):
    nc.dequantize_checkpoint(RELEASED / "gguf.gguf", tmp_path / "source", dtype="bfloat16")
    assert nc.diff_checkpoints(tmp_path / "source", RELEASED / "smoothed", allow_tuned=True)["ok"]


def test_saved_samples_are_read_whole():
    scores = nc.evaluate_checkpoint(*[RELEASED / "smoothed"] * 2, text=RELEASED / "samples.jsonl", length=32)
    assert scores["windows"] == 16


def test_the_record_of_a_release_is_read_whole(tmp_path):
    (tmp_path / ".narrowcast-release").mkdir()
    shutil.copy(RELEASED / "release-record.json", tmp_path / ".narrowcast-release/record.json")
    [made] = ReleaseRecord(str(tmp_path)).state.outputs.values()
    assert made.format == "fp8" and made.document["passes_check"]


def test_a_card_is_still_known_as_unedited():
    assert unstamped((RELEASED / "card.md").read_bytes())
