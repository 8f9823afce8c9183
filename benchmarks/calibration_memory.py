"""The peak memory of calibrating and scoring, on two blocks of Llama-3-8B's shapes under its whole vocabulary."""

import json

import numpy as np
from setting import Setting
from synthetic import llama_shaped
from timing import NARROWCAST, measure, table

WORDS = 128_256


def on_large_blocks(setting: Setting) -> str:
    source, out, text = (setting.work / name for name in ("two-blocks", "calibrated", "ids.jsonl"))
    llama_shaped(source, words=WORDS, layers=2)
    text.write_text(json.dumps({"input_ids": np.random.default_rng(0).integers(WORDS, size=32 * 512).tolist()}))
    w4a4 = ["--format", "nvfp4", "--activations", "static", "--threads", setting.threads]
    commands = {
        "`quantize --calibrate FILE`, W4A4": ["quantize", source, out, *w4a4, "--calibrate", text],
        "`eval --windows 2`": ["eval", source, out, "--text", text, "--windows", 2],
    }
    rows = []
    for name, command in commands.items():
        cost = measure([*NARROWCAST, *command])
        rows.append([name, f"{cost.megabytes / 1000:.1f}", f"{cost.seconds:.0f}"])
    return table(["Command", "Peak GB", "Seconds"], rows)
