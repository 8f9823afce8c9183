"""`eval` and `--calibrate` on a tiny model, against stock transformers running all of it at once."""

import json
import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import narrowcast as nc
from narrowcast.calibration.drivers import batches
from narrowcast.checkpoint.source import open_source
from narrowcast.checkpoint.transforms import folded, folds_of

import tiny_models
from judges import transformers_judge
from judges.recording import source_of
from judges.trials import Outcome, described
from support import save

TOKENS = torch.arange(64).mul(7).remainder(150).add(10)[None]
LEAST_DECIBELS = 15  # plain NVFP4 has 20


def logits_in_transformers(source):
    model = transformers_judge.class_of(source).from_pretrained(source, dtype=torch.float32).eval()
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits[0]


def perplexity_in_transformers(source):
    return math.exp(torch.nn.functional.cross_entropy(logits_in_transformers(source)[:-1], TOKENS[0, 1:]))


def evaluating(source, folder, text, expected):
    nc.quantize_checkpoint(source, folder / "fp8", "fp8", threads=1)
    nc.dequantize_checkpoint(folder / "fp8", folder / "dense", dtype="float32", threads=1)
    scores = nc.evaluate_checkpoint(source, folder / "fp8", text=text, windows=1, length=TOKENS.numel())
    for key, wanted in (("source_perplexity", expected), ("perplexity", perplexity_in_transformers(folder / "dense"))):
        if not math.isclose(scores[key]["value"], wanted, rel_tol=1e-3 if key == "perplexity" else 1e-4):
            return f"{key} is {scores[key]['value']:.6g}, and {wanted:.6g} in transformers"
    return None


def calibrating(source, folder, text, expected):
    windows = {"calibration_windows": 1, "calibration_length": TOKENS.numel()}
    nc.quantize_checkpoint(source, folder / "fitted", "nvfp4", calibrate=text, threads=1, **windows)
    for tensor in nc.diff_checkpoints(source, folder / "fitted", allow_tuned=True, threads=1)["tensors"]:
        if not tensor["ok"] and not (tensor["snr_db"] or 0) > LEAST_DECIBELS:
            return f"{tensor['name']}: {tensor['detail']}"
    if all(np.array_equal(one.codes, other.codes) for one, other in _beside_plain_rounding(source, folder)):
        return "no code was moved"
    return None


def smoothing(source, folder, text, expected):
    """W4A4 on the model's own samples. Whatever is smoothed must leave its dense logits as they are."""
    options = {"activations": "static", "calibration_windows": 32, "calibration_length": 16, "threads": 1}
    with mock.patch.multiple(batches, _LEAST_BYTES=300_000, _BLOCK_SHARE=0):  # as a large model's windows are taken
        nc.quantize_checkpoint(source, folder / "fitted", "nvfp4", calibrate="self", **options)
    changed = folded(open_source(source).components[0].weights, folds_of(open_source(folder / "fitted")))
    tensors = dict(nc.open_checkpoint(source)) | {name: weight.load() for name, weight in changed.items()}
    save(folder / "dense", tensors, config=json.loads((source / "config.json").read_text()))
    if not changed:
        return None
    before, after = logits_in_transformers(source), logits_in_transformers(folder / "dense")
    error = float(((after - before).norm(dim=1) / before.norm(dim=1)).median())  # a router's tie may fall either way
    return None if error < 2e-5 else f"once smoothed, the logits are off by {error:.2g} of their norm"


def _beside_plain_rounding(source, folder):
    nc.quantize_checkpoint(source, folder / "plain", "nvfp4", threads=1)
    fitted, plain = nc.open_checkpoint(folder / "fitted"), nc.open_checkpoint(folder / "plain")
    return ((fitted[name], plain[name]) for name in fitted if isinstance(fitted[name], nc.QuantizedTensor))


def outcomes_of(models, architecture):
    """Or why there are none."""
    try:
        source = source_of(architecture, transformers_judge, models)
        expected = perplexity_in_transformers(source)
    except Exception as error:
        return described(error)
    outcomes = []
    for work in (evaluating, calibrating, smoothing):
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "ids.jsonl")
            text.write_text(json.dumps({"input_ids": TOKENS[0].tolist()}))
            try:
                fault = work(source, Path(folder), text, expected)
                result = ("WRONG", fault) if fault else ("right", "")
            except nc.NarrowcastError as error:
                result = "refused", described(error).partition(": ")[2]
            except Exception as error:
                result = "BUG", described(error)
        outcomes.append(Outcome(architecture, work.__name__, "", *result))
    return outcomes


def causal(kinds):
    """The variants that predict the next token."""
    names = [name for name in tiny_models.ARCHITECTURES if name not in tiny_models.OTHER_HEADS]
    return [name for name in names if not kinds or name.partition("+")[0] in kinds]
