"""Calibrated 4-bit models on three kinds of text, ours beside the peers', all scored in stock transformers.

All rows take days on two cores, so `--rows` measures some, and the others stay as the page has them.
"""

import re
import sys
from pathlib import Path

from peers import require_llmcompressor
from setting import DOCS, GRANITE, PYTHIA, SMOLLM2, MissingInputError, Setting, downloaded
from stock_scores import divergences
from timing import NARROWCAST, measure, remove, table

LLMCOMPRESSOR, AUTOROUND = (Path(__file__).with_name(f"with_{name}.py") for name in ("llmcompressor", "autoround"))
MODELS = {"SmolLM2-135M": SMOLLM2, "Pythia-70M": PYTHIA, "Granite-350M": GRANITE}
# Our flags, llmcompressor's preset, and its methods.
CASES = {
    "NVFP4": ("--format nvfp4", "NVFP4A16", ("gptq+search", "awq+gptq+search", "autoround")),
    "W4A4": (
        "--format nvfp4 --activations static",
        "NVFP4",
        ("smoothquant+gptq+search", "awq+gptq+search", "autoround"),
    ),
    "MXFP4": ("--format mxfp4", "MXFP4A16", ("gptq+search", "awq+gptq+search", "autoround")),
    "INT4": ("--format int4 --block-size 64", "W4A16", ("gptq+search", "awq+gptq+search", "autoround")),
}
OWN_SAMPLES, GIVEN_TEXT = "narrowcast, own samples", "narrowcast"
HEADER = ["Model", "Format", "Made by", "WikiText", "Technical prose", "Python code", "Mean"]


def against_peers(setting: Setting) -> str:
    if not (setting.calibration_text and setting.evaluation_text):
        raise MissingInputError("it needs --calibration-text and --evaluation-text")
    page, rows = (DOCS / "performance.md").read_text(), []
    for model in MODELS:
        for case, (_, _, methods) in CASES.items():
            for maker in (OWN_SAMPLES, GIVEN_TEXT, *methods):
                row = [model, case, maker]
                if re.search(setting.rows, " ".join(row)):
                    rows.append(row + _scores(setting, *row))
                    print(*rows[-1], file=sys.stderr, flush=True)
                elif earlier := re.search(rf"^\| {re.escape(' | '.join(row))} \| (.*) \|$", page, re.MULTILINE):
                    rows.append(row + earlier[1].split(" | "))
    return table(HEADER, rows)


def _scores(setting: Setting, model: str, case: str, maker: str) -> list[str]:
    source, out, (flags, preset, methods) = downloaded(MODELS[model]), setting.work / "four-bits", CASES[case]
    remove(out)
    if maker == "autoround":
        measure([sys.executable, AUTOROUND, source, out, setting.calibration_text, preset])
    elif maker in methods:
        require_llmcompressor()
        recipe = f"{preset} {maker}"
        measure(
            [sys.executable, LLMCOMPRESSOR, source, out, setting.calibration_text, recipe, setting.work / "seconds"]
        )
    else:
        text = "self" if maker == OWN_SAMPLES else setting.calibration_text
        measure(
            [*NARROWCAST, "quantize", source, out, *flags.split(), "--calibrate", text, "--threads", setting.threads]
        )
    scores = divergences(source, out, [setting.evaluation_text, setting.prose, setting.code])
    return [f"{score:.4f}" for score in (*scores, sum(scores) / len(scores))]
