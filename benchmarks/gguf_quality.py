"""KL divergence against file size on Granite 4.0 350M, ours beside llama.cpp's, all scored by llama-perplexity.

Both sides get the first 32 x 512 tokens of the calibration text. The second text is Python's language reference.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from charts import LLAMA_CPP, OURS, gguf_chart
from setting import DOCS, GRANITE, MissingInputError, Setting
from timing import NARROWCAST, measure, table

PRESETS = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")
WINDOWS = ("-c", 512, "--chunks")


def against_llama_cpp(setting: Setting) -> str:
    if not (shutil.which("llama-perplexity") and setting.calibration_text and setting.evaluation_text):
        raise MissingInputError("it needs llama.cpp on the PATH, --calibration-text and --evaluation-text")
    dense, imatrix = setting.work / "granite.gguf", setting.work / "imatrix.gguf"
    measure([*NARROWCAST, "quantize", GRANITE, dense, "--format", "BF16"], dense)
    measure(["llama-imatrix", "-m", dense, "-f", setting.calibration_text, *WINDOWS, 32, "-o", imatrix], imatrix)
    references = [setting.work / f"logits-{number}" for number in range(2)]
    for text, logits in zip((setting.evaluation_text, setting.prose), references, strict=True):
        measure(["llama-perplexity", "-m", dense, "-f", text, *WINDOWS, 8, "--kl-divergence-base", logits], logits)

    results, rows = [], []
    for preset in PRESETS:
        for has_data in (False, True):
            theirs, ours = (setting.work / f"{who}-{preset}-{has_data}.gguf" for who in ("theirs", "ours"))
            measure(
                ["llama-quantize", *["--imatrix", imatrix] * has_data, dense, theirs, preset, setting.threads], theirs
            )
            data = ["--calibrate", setting.calibration_text] * has_data
            measure(
                [*NARROWCAST, "quantize", GRANITE, ours, "--format", preset, "--threads", setting.threads, *data], ours
            )
            for tool, path in ((LLAMA_CPP, theirs), (OURS, ours)):
                scores = [divergence(path, logits) for logits in references]
                size = path.stat().st_size / 1e6
                results.append({"tool": tool, "preset": preset, "has_data": has_data, "MB": size, "kl": scores})
            peer, own = results[-2:]
            cells = [f"{b:.4f} / {a:.4f} = {b / a:.2f}" for a, b in zip(peer["kl"], own["kl"], strict=True)]
            rows.append([f"`{preset}`", "yes" if has_data else "no", f"{own['MB']:.1f} / {peer['MB']:.1f}", *cells])
            print(*rows[-1], file=sys.stderr, flush=True)
    gguf_chart(results, DOCS / "gguf.svg")
    return table(["Preset", "Data", "MB, ours / llama.cpp's", "KL, text like the data", "KL, technical prose"], rows)


def divergence(model: Path, logits: Path) -> float:
    command = ["llama-perplexity", "-m", model, *WINDOWS, 8, "--kl-divergence-base", logits, "--kl-divergence"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", done.stdout + done.stderr)[1])
