"""KL divergence against file size on Granite 4.0 350M, ours beside llama.cpp's, all scored by llama-perplexity.

Both sides get the first 32 x 512 tokens of the calibration text. The second text is Python's language reference.
"""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from charts import LLAMA_CPP, OURS, gguf_chart
from setting import DOCS, GRANITE, MissingInputError, Setting
from timing import NARROWCAST, measure, table

PRESETS = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")
SIZED = "--target-size"  # at the size of llama.cpp's Q4_K_M


def against_llama_cpp(setting: Setting) -> str:
    if not (shutil.which("llama-perplexity") and setting.calibration_text and setting.evaluation_text):
        raise MissingInputError("it needs llama.cpp on the PATH, --calibration-text and --evaluation-text")
    dense, imatrix = setting.work / "granite.gguf", setting.work / "imatrix.gguf"
    measure([*NARROWCAST, "quantize", GRANITE, dense, "--format", "BF16"], dense)
    measure([*_running("imatrix", dense, 32, setting.threads), "-f", setting.calibration_text, "-o", imatrix], imatrix)
    references = [setting.work / f"logits-{number}" for number in range(2)]
    for text, logits in zip((setting.evaluation_text, setting.prose), references, strict=True):
        command = [*_running("perplexity", dense, 8, setting.threads), "-f", text, "--kl-divergence-base", logits]
        measure(command, logits)

    page, results, rows = (DOCS / "performance.md").read_text(), [], []
    for preset, has_data in [*itertools.product(PRESETS, (False, True)), (SIZED, True)]:
        row = [f"`{preset}`", "yes" if has_data else "no"]
        if re.search(setting.rows, f"{preset} {row[1]}"):
            row += _measured(setting, preset, has_data, references)
            print(*row, file=sys.stderr, flush=True)
        elif earlier := re.search(rf"^\| {re.escape(' | '.join(row))} \| (.*) \|$", page, re.MULTILINE):
            row += earlier[1].split(" | ")
        else:
            continue
        rows.append(row)
        for place, tool in enumerate((OURS, LLAMA_CPP) if preset != SIZED else ()):
            size, *scores = (float(re.findall(r"[\d.]+", cell)[place]) for cell in row[2:])
            results.append({"tool": tool, "preset": preset, "has_data": has_data, "MB": size, "kl": scores})
    gguf_chart(results, DOCS / "gguf.svg")
    return table(["Preset", "Data", "MB, ours / llama.cpp's", "KL, text like the data", "KL, technical prose"], rows)


def _measured(setting: Setting, preset: str, has_data: bool, references: list[Path]) -> list[str]:
    ours, theirs = setting.work / "ours.gguf", setting.work / "theirs.gguf"
    imatrix, peers = ["--imatrix", setting.work / "imatrix.gguf"] * has_data, "Q4_K_M" if preset == SIZED else preset
    measure(["llama-quantize", *imatrix, setting.work / "granite.gguf", theirs, peers, setting.threads], theirs)
    flags = [SIZED, theirs.stat().st_size] if preset == SIZED else ["--format", preset]
    flags += ["--calibrate", setting.calibration_text] * has_data
    measure([*NARROWCAST, "quantize", GRANITE, ours, *flags, "--threads", setting.threads], ours)
    cells = [" / ".join(f"{path.stat().st_size / 1e6:.1f}" for path in (ours, theirs))]
    for logits in references:
        own, peer = (divergence(path, logits, setting.threads) for path in (ours, theirs))
        cells.append(f"{own:.4f} / {peer:.4f} = {own / peer:.2f}")
    return cells


def divergence(model: Path, logits: Path, threads: int) -> float:
    command = [*_running("perplexity", model, 8, threads), "--kl-divergence-base", logits, "--kl-divergence"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", done.stdout + done.stderr)[1])


def _running(program: str, model: Path, windows: int, threads: int) -> list[object]:
    return [f"llama-{program}", "-t", threads, "-m", model, "-c", 512, "--chunks", windows]
