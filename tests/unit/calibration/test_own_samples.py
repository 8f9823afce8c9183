import json

import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.calibration.drivers import own_samples

from support import file_bytes, llama_config, llama_tensors, narrowcast, save
from tiny_language import load, save_model

OWN = {"calibrate": "self", "calibration_windows": 16, "calibration_length": 64}


def windows_in(path):
    return [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]


def test_saved_samples_give_the_same_bytes(llama, tmp_path):
    path = tmp_path / "samples.jsonl"
    assert nc.quantize_checkpoint(llama, tmp_path / "a", "nvfp4", save_samples=path, **OWN)["calibration"][
        "own_samples"
    ]
    nc.quantize_checkpoint(llama, tmp_path / "b", "nvfp4", **OWN | {"calibrate": path})
    assert file_bytes(tmp_path / "a") == file_bytes(tmp_path / "b")
    scored = tmp_path / "scored.jsonl"
    nc.evaluate_checkpoint(llama, tmp_path / "a", text="self", windows=16, length=64, save_samples=scored)
    assert len({tuple(row) for file in (path, scored) for row in windows_in(file)}) == 32


@pytest.mark.parametrize("kind", ["llama", "mixtral", "mamba2"])
def test_tokens_follow_the_models_own_odds(kind, tmp_path):
    """Then their mean surprise is its mean entropy, which neither greedy nor random tokens have."""
    settings = {"initializer_range": 0.3, "eos_token_id": None, "num_heads": 4, "n_groups": 1, "chunk_size": 16}
    source, path = save_model(tmp_path / "source", kind, **settings), tmp_path / "samples.jsonl"
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", calibration_level="search", save_samples=path, **OWN)
    ids = torch.tensor(windows_in(path))
    with torch.no_grad():
        logs = load(source)(ids).logits[:, :-1].log_softmax(-1)
    entropy = float(-(logs.exp() * logs).sum(-1).mean())
    assert entropy < 3.5 and float(-logs.gather(2, ids[:, 1:, None]).mean()) == pytest.approx(entropy, abs=0.15)


def test_memory_for_weights_changes_no_token(llama, tmp_path, monkeypatch):
    nc.quantize_checkpoint(llama, tmp_path / "a", "nvfp4", save_samples=tmp_path / "a.jsonl", **OWN)
    monkeypatch.setattr(own_samples, "_HELD_BYTES", 0)
    nc.quantize_checkpoint(llama, tmp_path / "b", "nvfp4", save_samples=tmp_path / "b.jsonl", **OWN)
    assert windows_in(tmp_path / "a.jsonl") == windows_in(tmp_path / "b.jsonl")


@pytest.mark.parametrize(
    "template", ["{% for t in messages %}<{{ t.role }}>{{ t.content }}{% endfor %}", "{{ 1 / 0 }}"]
)
def test_some_are_chats_and_the_rest_documents(template, reader_with, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(reader_with(template).folder / "model")
    tokenizer.save_pretrained(source := save_model(tmp_path / "source", "llama", vocab_size=300, eos_token_id=257))
    path, options = tmp_path / "samples.jsonl", OWN | {"calibration_length": 256, "calibration_level": "search"}
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", save_samples=path, **options)
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    chats = [text for text in texts if text.startswith("<user>") and "<assistant>" in text]
    assert (0 < len(chats) < 8) == ("messages" in template)
    assert len({text[:8] for text in texts if text.startswith("<s>")}) > 6
    assert max(map(max, windows_in(path))) < len(tokenizer)


def test_how_many_windows(llama, tmp_path):
    path, options = tmp_path / "samples.jsonl", {"calibration_length": 8, "calibration_level": "search"}
    cases = [{"calibrate": "self", "save_samples": path}, {"calibrate": path}]
    cases.append({"calibrate": "self", "calibration_windows": 32})
    reports = [nc.quantize_checkpoint(llama, tmp_path / "out", "nvfp4", overwrite=True, **options, **c) for c in cases]
    assert [report["calibration"]["windows"] for report in reports] == [64, 64, 32]


def test_a_file_named_self_is_read(llama, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").write_bytes(text.read_bytes())
    report = nc.quantize_checkpoint(llama, "out", "nvfp4", **OWN | {"calibration_windows": 8})
    assert not report["calibration"]["own_samples"]


def test_no_file_is_lost_to_the_samples(llama, text, tmp_path):
    before = text.read_bytes()
    for options, message in (
        ({"save_samples": text, "overwrite": True}, "exists, and is kept"),
        ({"save_samples": tmp_path / "samples.txt"}, "ends in .jsonl"),
        ({"save_samples": tmp_path / "out/samples.jsonl"}, "would be replaced"),
        ({"save_samples": tmp_path / "samples.jsonl", "calibrate": text}, "--calibrate self too"),
    ):
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.quantize_checkpoint(llama, tmp_path / "out", "nvfp4", **OWN | options)
    assert text.read_bytes() == before


@pytest.mark.parametrize(("format", "is_mentioned"), [("nvfp4", True), ("Q4_0", True), ("fp8", False)])
def test_a_run_without_data_mentions_it(format, is_mentioned, tmp_path):
    source = save(tmp_path / "source", llama_tensors(), config=llama_config(architectures=["LlamaForCausalLM"]))
    done = narrowcast("quantize", source, tmp_path / "out", "--format", format)
    assert ("--calibrate self" in done.stdout) == is_mentioned
