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
from narrowcast.calibration.drivers.tokenizer import Tokenizer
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


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4", "activations": "static"},
        {"format": "mxfp4", "activations": "dynamic"},
        {"format": "int8"},
        {"format": "fp8-tensor", "activations": "static", "kv_cache": "fp8"},
    ],
    ids=lambda options: options["format"],
)
def test_eval_with_activations_scores_what_transformers_computes(options, source, tmp_path):
    text, out = source / "text.txt", tmp_path / "q"
    nc.quantize_checkpoint(source, out, calibrate=text, calibration_windows=8, calibration_length=128, **options)
    ids = transformers.AutoTokenizer.from_pretrained(source)(text.read_text(), return_tensors="pt").input_ids
    ids = ids[0, :1024].view(4, 256)
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (source, out)]
    with torch.no_grad():
        models[1](ids[:, :1])  # its first call decodes the weights
        expected, actual = (torch.nn.Module.float(model)(ids).logits.log_softmax(-1) for model in models)
    alone, served = (
        nc.evaluate_checkpoint(source, out, text=text, windows=4, length=256, with_activations=asked)["kl"]["value"]
        for asked in (False, True)
    )
    assert served == pytest.approx(float((expected.exp() * (expected - actual)).sum(-1).mean()), rel=0.15)
    assert served > 1.5 * alone
    assert nc.diff_checkpoints(source, out, allow_tuned=True)["ok"]


def test_smoothing_lowers_the_loss_with_4_bit_inputs(source, tmp_path):
    options = {"calibrate": source / "text.txt", "calibration_windows": 16, "calibration_length": 128}
    outs = [tmp_path / mode for mode in ("off", "auto")]
    for out in outs:
        nc.quantize_checkpoint(source, out, "nvfp4", activations="static", smoothing=out.name, **options)
    (other := tmp_path / "other.txt").write_text(topics["assignment"] + topics["types"], encoding="utf-8")
    # On a few windows, the standard error is larger than the gain.
    scores = nc.evaluate_checkpoint(source, outs, text=other, windows=32, length=128, with_activations=True)
    without, smoothed = (own["kl"]["value"] for own in scores["checkpoints"])
    assert smoothed < 0.95 * without


def test_json_lines_are_tokenized_as_transformers_does(source, tmp_path):
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(source), [{"role": "user", "content": "Why?"}]
    records = [{"text": "Narrow café"}, {"messages": messages}, {"input_ids": [7, 8]}]
    (path := tmp_path / "mixed.jsonl").write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    chat = tokenizer.apply_chat_template(messages, return_dict=False)
    expected = [*tokenizer("Narrow café").input_ids, *chat, 7, 8]
    opened = open_source(source)
    windows = Tokens(path, Tokenizer(opened, load_config(opened, False), False)).windows(1, len(expected), 1, ("", ""))
    assert windows.tolist() == [expected]
