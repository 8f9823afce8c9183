"""`--target-size`."""

import re
from collections import Counter

import gguf
import pytest

import narrowcast as nc

from support import file_bytes
from tiny_language import SMALL, save_with_tokenizer


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def source(request, tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("sized"), tie_word_embeddings=request.param)


def size_of(path):
    return path.stat().st_size if path.is_file() else sum(own.stat().st_size for own in path.iterdir())


@pytest.mark.parametrize(("name", "layout"), [("out.gguf", None), ("out", "gguf"), ("out", None), ("out", "mlx")])
@pytest.mark.parametrize("size", [1_050_000, 1_500_000])
def test_all_of_it_fits_and_little_is_left(name, layout, size, source, tmp_path):
    report = nc.quantize_checkpoint(source, tmp_path / name, target_size=size, layout=layout)
    assert 0.9 * size < size_of(tmp_path / name) == report["output_bytes"] <= size
    assert report["passes_check"] and report["target_size"]["asked"] == size


def test_gguf_mixes_its_types_and_the_recipe_gives_the_same_file(source, tmp_path):
    report = nc.quantize_checkpoint(source, tmp_path / "a.gguf", target_size="650kB")
    types = {
        own.name: own.tensor_type.name for own in gguf.GGUFReader(tmp_path / "a.gguf").tensors if own.shape[1:].size
    }
    assert len(Counter(types.values())) > 2 and types["token_embd.weight"] != "BF16"
    nc.quantize_checkpoint(source, tmp_path / "b.gguf", recipe=report["target_size"]["recipe"])
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_calibrated_it_loses_less_than_the_preset_of_that_size(source, text, tmp_path):
    size = nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q3_K_M", calibrate=text, **SMALL)["output_bytes"]
    nc.quantize_checkpoint(source, tmp_path / "b.gguf", target_size=size, calibrate=text, **SMALL)
    scores = nc.evaluate_checkpoint(source, [tmp_path / "a.gguf", tmp_path / "b.gguf"], text=text, length=64)
    preset, mixed = (own["kl"]["value"] for own in scores["checkpoints"])
    assert mixed < preset and size_of(tmp_path / "b.gguf") <= size


def test_the_record_of_transforms_fits_too(source, text, tmp_path):
    options = {"activations": "static", "calibrate": text, **SMALL}
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", target_size=1_100_000, **options)
    assert "narrowcast-transforms.json" in file_bytes(tmp_path / "out") and size_of(tmp_path / "out") <= 1_100_000


def test_too_small_says_what_is_enough(source, tmp_path):
    with pytest.raises(nc.NarrowcastError, match="too small") as refusal:
        nc.quantize_checkpoint(source, tmp_path / "out.gguf", target_size="10kB")
    least = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert nc.quantize_checkpoint(source, tmp_path / "out.gguf", target_size=least)["output_bytes"] <= least


@pytest.mark.parametrize(
    ("options", "words"),
    [({"target_size": "1GB"}, "already fits"), ({"target_size": "1MB", "target_bits": 5}, "one of")],
)
def test_refusals(options, words, source, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=words):
        nc.quantize_checkpoint(source, tmp_path / "out", **options)
