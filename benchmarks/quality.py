"""KL divergence against bits per weight, ours beside llmcompressor's, with the time that each takes.

Both sides get the same 32 x 512 calibration tokens, unless a row says less.
Our times include start-up; llmcompressor's leave out its imports.
"""

import random
import sys
from pathlib import Path

from charts import OURS, THEIRS, quality_chart
from four_bits import LLMCOMPRESSOR
from peers import require_llmcompressor
from setting import DOCS, MissingInputError, Setting
from stock_scores import divergences
from timing import NARROWCAST, measure, table

import narrowcast as nc

RANDOM_MIXES = 3
# The three rows of the time ratios come first, one after the other.
ROWS = [
    (OURS, "--format nvfp4 --calibrate TEXT"),
    (THEIRS, "NVFP4A16 gptq+search"),
    (OURS, "--format nvfp4 --calibrate TEXT --calibration-windows 8"),
    (OURS, "--format mxfp4 --calibrate TEXT"),
    (OURS, "--format nvfp4 --calibrate TEXT --calibration-level search"),
    (OURS, "--format nvfp4"),
    (OURS, "--format mxfp4"),
    (OURS, "--target-bits 6"),
    (OURS, "--target-bits 6 --calibrate TEXT"),
    (THEIRS, "NVFP4A16"),
    (THEIRS, "MXFP4A16"),
    (THEIRS, "MXFP4A16 gptq"),
]
FUSED = (("self_attn", "q k v"), ("self_attn", "o"), ("mlp", "gate up"), ("mlp", "down"))


def against_llmcompressor(setting: Setting) -> str:
    require_llmcompressor()
    if not (setting.calibration_text and setting.evaluation_text):
        raise MissingInputError("it needs --calibration-text and --evaluation-text")
    results = []
    for number, (tool, recipe) in enumerate(ROWS):
        out = setting.work / f"quality-{number}"
        results.append({"tool": tool, "recipe": recipe, "seconds": _quantize(setting, tool, recipe, out), "out": out})
        print(f"{tool} {recipe}: {results[-1]['seconds']:.0f} s", file=sys.stderr, flush=True)
    mixes = [{"out": _random_mix(setting, seed, 6)} for seed in range(RANDOM_MIXES)]
    for row in results + mixes:
        (kl,) = divergences(setting.smollm2, row["out"], [setting.evaluation_text])
        row |= {"kl": kl, "bits": _bits(_linear_weights(row["out"]))}

    whole, brief = (results[1]["seconds"] / results[number]["seconds"] for number in (0, 2))
    results.sort(key=lambda row: (round(row["bits"], 1), -row["kl"]))
    quality_chart(results, DOCS / "quality.svg")
    rows = [
        [row["tool"], f"`{row['recipe']}`", f"{row['bits']:.2f}", f"{row['kl']:.4f}", f"{row['seconds']:.0f}"]
        for row in results
    ]
    drawn = ", ".join(f"{row['kl']:.4f} at {row['bits']:.2f} bits" for row in mixes)
    return (
        f"{table(['Tool', 'Recipe', 'Bits', 'KL', 'Seconds'], rows)}\n\n"
        f"llmcompressor's NVFP4 with GPTQ takes {whole:.1f} times as long as ours, "
        f"and {brief:.1f} times as long as ours on 8 windows.\n"
        f"NVFP4 with FP8 for randomly chosen groups, without data, scores {drawn}."
    )


def _quantize(setting: Setting, tool: str, recipe: str, out: Path) -> float:
    """Returns the seconds that it took."""
    if tool == THEIRS:
        report = out.with_suffix(".seconds")
        measure([sys.executable, LLMCOMPRESSOR, setting.smollm2, out, setting.calibration_text, recipe, report])
        return float(report.read_text())
    flags = [setting.calibration_text if flag == "TEXT" else flag for flag in recipe.split()]
    return measure([*NARROWCAST, "quantize", setting.smollm2, out, *flags]).seconds


def _linear_weights(folder: Path) -> dict:
    weights = nc.open_checkpoint(folder)
    return {name.removesuffix(".weight"): weights[name] for name in weights if name.endswith("_proj.weight")}


def _bits(weights: dict) -> float:
    return 8 * sum(w.nbytes for w in weights.values()) / sum(w.shape[0] * w.shape[1] for w in weights.values())


def _random_mix(setting: Setting, seed: int, bits: float) -> Path:
    """NVFP4, with FP8 for as many fused groups, in a random order, as `bits` allows."""
    dense = _linear_weights(setting.smollm2)
    weights = {name: nc.quantize(weight, "nvfp4") for name, weight in dense.items()}
    blocks = sorted({name.rsplit(".", 2)[0] for name in dense})
    groups = [[f"{b}.{module}.{name}_proj" for name in names.split()] for b in blocks for module, names in FUSED]
    random.Random(seed).shuffle(groups)
    for group in groups:
        wider = weights | {name: nc.quantize(dense[name], "fp8") for name in group}
        weights = wider if _bits(wider) <= bits else weights
    rules = [{"match": name, "method": "fp8"} for name, weight in weights.items() if weight.format.name != "nvfp4"]
    out = setting.work / f"random-{seed}"
    nc.quantize_checkpoint(setting.smollm2, out, {"method": "nvfp4", "rules": rules}, activations="none")
    return out
