"""Calibrated checkpoints, as stock transformers runs them. Two blocks of SmolLM2 keep it quick."""

import json
import shutil
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.calibration.drivers.language import load_config
from narrowcast.calibration.drivers.text import Tokens
from narrowcast.checkpoint.source import open_source

from support import save, stored


@pytest.fixture(scope="module")
def source(smollm2, tmp_path_factory):
    kept = {k: v for k, v in stored(smollm2).items() if ".layers." not in k or int(k.split(".")[2]) < 2}
    config = json.loads((smollm2 / "config.json").read_text()) | {"num_hidden_layers": 2}
    folder = save(tmp_path_factory.mktemp("smollm2"), kept, config=config)
    for path in smollm2.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    (folder / "text.txt").write_text(topics["compound"], encoding="utf-8")
    return folder


def predictions(folder, ids):
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.float().log_softmax(-1)


@pytest.mark.parametrize(("format", "most"), [("fp8", 0.1), ("nvfp4", 0.6)])
def test_static_activations_load_and_run(format, most, source, tmp_path):
    options = {"calibrate": source / "text.txt", "calibration_windows": 8, "calibration_length": 128}
    nc.quantize_checkpoint(source, tmp_path / "q", format, activations="static", **options)
    ids = transformers.AutoTokenizer.from_pretrained(source)(topics["assignment"], return_tensors="pt").input_ids
    expected, actual = (predictions(folder, ids[:, :96]) for folder in (source, tmp_path / "q"))
    assert 0 < (expected.exp() * (expected - actual)).sum(-1).mean() < most


def test_json_lines_are_tokenized_as_transformers_does(source, tmp_path):
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(source), [{"role": "user", "content": "Why?"}]
    records = [{"text": "Narrow café"}, {"messages": messages}, {"input_ids": [7, 8]}]
    (path := tmp_path / "mixed.jsonl").write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    chat = tokenizer.apply_chat_template(messages, return_dict=False)
    expected = [*tokenizer("Narrow café").input_ids, *chat, 7, 8]
    opened = open_source(source)
    windows = Tokens(path, opened, load_config(opened, False), False).windows(1, len(expected), 1, ("", ""))
    assert windows.tolist() == [expected]
