"""Several formats in one command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard

import narrowcast as nc
from narrowcast import cli
from narrowcast.calibration.drivers import own_samples
from narrowcast.calibration.passes import gradients
from narrowcast.io.file import SourceFile
from narrowcast.io.remote.read_ahead import Range, ReadAhead
from narrowcast.weights.weight import DenseWeight

from support import LAYER, file_bytes, save, stored
from tiny_language import save_with_tokenizer

FORMATS = ["Q4_K_M", "fp8", "Q8_0", "nvfp4"]
NAMES = ["Tiny-GGUF/Tiny-Q4_K_M.gguf", "Tiny-FP8", "Tiny-GGUF/Tiny-Q8_0.gguf", "Tiny-NVFP4"]
CALIBRATED = {"calibrate": "self", "calibration_windows": 8, "calibration_length": 32, "threads": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_with_tokenizer(tmp_path_factory.mktemp("release") / "Tiny")
    (folder / "LICENSE").write_text("The licence")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Tiny\nIt is small.\n")
    return folder


def weights_of(path):
    if path.is_file():
        return path.read_bytes()
    return {name: data for name, data in file_bytes(path).items() if name != "narrowcast-eval.svg"}


def assert_as_quantized_alone(report, formats, source, tmp_path, **options):
    for format, document in zip(formats, report["outputs"], strict=True):
        alone = tmp_path / "alone" / Path(document["output"]).name
        nc.quantize_checkpoint(source, alone, format, **options)
        assert weights_of(Path(document["output"])) == weights_of(alone), format


@pytest.mark.parametrize("options", [{}, {"max_memory": "81MB"}, {"scheduler": "local", "threads": 2}])
def test_each_output_has_its_name_and_the_bytes_of_its_own_run(options, source, tmp_path):
    report = nc.release_checkpoint(source, tmp_path / "out", ",".join(FORMATS), **options)
    assert [own["output"] for own in report["outputs"]] == [str(tmp_path / "out" / name) for name in NAMES]
    assert report["ok"] and all(own["passes_check"] for own in report["outputs"]) and not report["pushed"]
    assert_as_quantized_alone(report, FORMATS, source, tmp_path)
    shelf = tmp_path / "out" / "Tiny-GGUF"
    assert sorted(path.name for path in shelf.iterdir()) == [
        "LICENSE",
        "README.md",
        "Tiny-Q4_K_M.gguf",
        "Tiny-Q8_0.gguf",
    ]
    card = ModelCard.load(shelf / "README.md")
    assert card.data.license == "mit" and "llama-server -m Tiny-Q8_0.gguf" in card.text and "It is small." in card.text
    assert "narrowcast release MODEL OUT --formats Q4_K_M,fp8,Q8_0,nvfp4\n" in card.text


def test_the_source_is_read_once(tmp_path, monkeypatch):
    """Even if it is many times as large as what is held of it."""
    source, counts = save_with_tokenizer(tmp_path / "Deep", num_hidden_layers=16), []
    read = SourceFile.read_directly

    def counting(file, offset, out):
        counts.append(out.nbytes * (file.location == str(source / "model.safetensors")))
        read(file, offset, out)

    monkeypatch.setattr(SourceFile, "read_directly", counting)
    nc.release_checkpoint(source, tmp_path / "out", FORMATS, max_memory="86MB")
    assert 1 <= sum(counts) / (source / "model.safetensors").stat().st_size < 1.05


def test_slabs_of_a_local_source_are_lent_and_not_copied(source, tmp_path, monkeypatch):
    copied, read = set(), DenseWeight.read
    monkeypatch.setattr(DenseWeight, "read", lambda own, *given: copied.add(own.name) or read(own, *given))
    nc.release_checkpoint(source, tmp_path / "out", FORMATS, max_memory="81MB")
    assert any("q_proj" in name for name in copied)  # GGUF has its rows in another order
    assert not any("mlp" in name for name in copied)


def test_lent_bytes_outlast_the_reading_of_all_others(tmp_path):
    data = np.random.default_rng(0).bytes(1000)
    (tmp_path / "file").write_bytes(data)
    file = SourceFile.local(tmp_path / "file")
    file.reader = ReadAhead(Range(file, 0, 1000).cut(100), room=200, blocks_ahead=1)
    with file.lend(10, 90) as held, file.lend(10, 91) as across_blocks:
        file.read_into(100, rest := memoryview(bytearray(900)))
        assert bytes(held) + bytes(rest) == data[10:] and not held.flags.writeable
        assert across_blocks is None


def test_calibration_is_shared_and_the_outputs_are_scored(source, tmp_path, monkeypatch):
    calls = []
    for module, name in ((own_samples, "_generate"), (gradients, "_backward")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, own=own, name=name: calls.append(name) or own(*given))
    formats, scoring = ["nvfp4", "Q4_K_M"], {"eval_text": "self", "eval_windows": 2, "eval_length": 32}
    report = nc.release_checkpoint(source, tmp_path / "out", formats, **CALIBRATED, **scoring)
    assert calls == ["_generate", "_backward", "_generate"]
    assert_as_quantized_alone(report, formats, source, tmp_path, **CALIBRATED)
    for folder in ("Tiny-NVFP4", "Tiny-GGUF"):
        card = (tmp_path / "out" / folder / "README.md").read_text()
        assert all(f"{own['kl']['value']:.5f}" in card for own in report["eval"]["checkpoints"])
        assert "](narrowcast-eval.svg)" in card and (tmp_path / "out" / folder / "narrowcast-eval.svg").exists()
        assert str(tmp_path) not in card and str(source.parent) not in card


@pytest.mark.parametrize("options", [{"shard_size": "400kB"}, CALIBRATED])
def test_an_interrupted_release_goes_on(options, source, tmp_path):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    formats = ["fp8", "nvfp4"]
    with pytest.raises(KeyboardInterrupt):
        nc.release_checkpoint(source, tmp_path / "out", formats, progress=interrupt, **options)
    report = nc.release_checkpoint(source, tmp_path / "out", formats, **options)
    assert report["outputs"][0]["reused"] or report["outputs"][0]["resumed_files"] > 3
    assert_as_quantized_alone(report, formats, source, tmp_path, **options)


def test_a_format_is_added_later_and_nothing_else_is_replaced_unasked(source, tmp_path):
    nc.release_checkpoint(source, tmp_path / "first", "Q8_0,fp8")
    out = (tmp_path / "first").rename(tmp_path / "out")
    (out / "Tiny-FP8/README.md").write_text("My words")
    report = nc.release_checkpoint(source, out, "Q8_0,fp8,Q4_0,FP8")
    assert [own["reused"] for own in report["outputs"]] == [True, True, False]
    assert report["outputs"][0]["output"] == str(out / NAMES[2]) and "Q4_0" in (out / "Tiny-GGUF/README.md").read_text()
    assert (out / "Tiny-FP8/README.md").read_text() == "My words"
    assert all(word in str(report["warnings"]) for word in ("FP8 twice", "was edited"))
    with pytest.raises(nc.NarrowcastError, match="already exists, and the options have changed"):
        nc.release_checkpoint(source, out, "fp8", skip="mlp")
    assert not nc.release_checkpoint(source, out, "fp8", skip="mlp", overwrite=True)["outputs"][0]["reused"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"formats": "fp8,nvpf4"}, "Did you mean 'nvfp4'"),
        ({"formats": " , "}, "is empty"),
        ({"formats": "fp8,mxfp6-e3m2", **CALIBRATED}, "cannot hold"),
        ({"formats": "gguf"}, "names no format"),
        ({"eval_text": "absent.txt"}, "does not exist"),
        ({"push": "two/parts"}, "only the user"),
        ({"private": True}, "--push"),
    ],
)
def test_refusals_come_before_any_work(options, words, source, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=words):
        nc.release_checkpoint(source, tmp_path / "out", **{"formats": "fp8"} | options)
    assert not file_bytes(tmp_path)


def test_pushing(hub, source, tmp_path):
    hub.files = file_bytes(source)
    nc.release_checkpoint("org/Tiny", tmp_path / "out", "Q8_0,fp8")
    assert not hub.repositories
    (tmp_path / "out/Tiny-FP8/notes.txt").write_text("private")
    hub.busy["POST"] = [401]
    with pytest.raises(nc.NarrowcastError, match="hf auth login"):
        nc.release_checkpoint("org/Tiny", tmp_path / "out", "Q8_0,fp8", push="me")
    report = nc.release_checkpoint("org/Tiny", tmp_path / "out", "Q8_0,fp8", push="me", private=True)
    assert report["pushed"] == [f"{hub.endpoint}/me/Tiny-GGUF", f"{hub.endpoint}/me/Tiny-FP8"]
    assert all(own["reused"] for own in report["outputs"]) and all(hub.private.values())
    for repository, files in hub.repositories.items():
        local = {path.name: path.read_bytes() for path in (tmp_path / "out" / repository[3:]).iterdir()}
        assert files == {name: data for name, data in local.items() if name != "notes.txt"}
    card = ModelCard(hub.repositories["me/Tiny-FP8"]["README.md"].decode())
    assert card.data.base_model == "org/Tiny" and "vllm serve me/Tiny-FP8" in card.text


def test_a_later_push_loses_nothing(hub, source, tmp_path):
    scoring = {"eval_text": "self", "eval_windows": 1, "eval_length": 16}
    nc.release_checkpoint(source, tmp_path / "out", "Q8_0,F16,fp8", **scoring)
    nc.release_checkpoint(source, tmp_path / "out", "Q8_0,fp8", push="me")
    card = hub.repositories["me/Tiny-GGUF"]["README.md"]
    assert b"## Accuracy" in card and b"llama-server -m Tiny-F16.gguf" in card
    hub.repositories["me/Tiny-FP8"]["README.md"] = b"Edited there"
    warnings = nc.release_checkpoint(source, tmp_path / "out", "Q4_0,fp8", push="me")["warnings"]
    assert "edited on the hub" in str(warnings) and "has no scores now" in str(warnings)
    assert hub.repositories["me/Tiny-FP8"]["README.md"] == b"Edited there"
    assert b"Tiny-Q8_0.gguf" in hub.repositories["me/Tiny-GGUF"]["README.md"]
    with pytest.raises(nc.NarrowcastError, match="is public"):
        nc.release_checkpoint(source, tmp_path / "out", "fp8", push="me", private=True)


def test_a_gguf_source_gives_its_name_and_its_licence(source, tmp_path):
    nc.quantize_checkpoint(source, tmp_path / "Tiny-Q8_0.gguf", "Q8_0")
    report = nc.release_checkpoint(tmp_path / "Tiny-Q8_0.gguf", tmp_path / "out", "Q4_0")
    assert report["outputs"][0]["output"].endswith("/Tiny-GGUF/Tiny-Q4_0.gguf")
    assert ModelCard.load(tmp_path / "out/Tiny-GGUF/README.md").data.license == "mit"


def test_another_runs_repository_is_pushed_over_only_when_asked(hub, source, tmp_path):
    hub.repositories["me/Tiny-FP8"] = old = {"model-00001-of-00002.safetensors": b"old", "logo.png": b"logo"}
    with pytest.raises(nc.NarrowcastError, match="already has files"):
        nc.release_checkpoint(source, tmp_path / "out", "fp8", push="me")
    assert len(old) == 2
    nc.release_checkpoint(source, tmp_path / "out", "fp8", push="me", overwrite=True)
    assert [name for name in old if name.endswith((".safetensors", ".png"))] == ["logo.png", "model.safetensors"]


def test_what_fails_check_is_not_pushed(hub, source, tmp_path, capsys):
    spoilt = shutil.copytree(source, tmp_path / "Tiny")
    tensors = stored(spoilt)
    tensors[f"{LAYER}input_layernorm.weight"] = tensors[f"{LAYER}input_layernorm.weight"].copy()
    tensors[f"{LAYER}input_layernorm.weight"][3] = np.nan
    shutil.copy(save(tmp_path / "bad", tensors) / "model.safetensors", spoilt)
    assert cli.run(["release", str(spoilt), str(tmp_path / "out"), "--formats", "fp8", "--push", "me", "--json"]) == 1
    assert not json.loads(capsys.readouterr().out)["outputs"][0]["passes_check"] and not hub.repositories
