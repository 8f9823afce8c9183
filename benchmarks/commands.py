"""Whole commands on one checkpoint, against copying it. Times include start-up and the final flush."""

import statistics
from pathlib import Path

from charts import speed_chart
from setting import DOCS, Setting
from synthetic import llama_shaped
from timing import NARROWCAST, Cost, flushed, measure, remove, table, take_turns

# Formats that a transformers folder does not get by default.
_FLAGS = {
    "mxfp6-e3m2": "--layout lightx2v",
    "mxfp4-dualscale": """--layout ascend --recipe {"method":"mxfp4_dualscale","num_bf16_fallback_layers":0}""",
    # These names are also presets, which give some tensors another format.
    **{
        name: f'--recipe {{"method":"{name}","preset":false}}'
        for name in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")
    },
}
_QUANTIZED = (
    *("int8-channel", "int8-tensor", "fp8-channel", "fp8-tensor", "fp8-block", "mxfp8", "mxfp6-e2m3", "mxfp6-e3m2"),
    *("mxfp4", "mxfp4-dualscale", "nvfp4", "int4", "q8_0", "q4_0"),
    *("q4_1", "q5_0", "q5_1", "iq4_nl", "affine4", "affine8"),
)
_CONVERSIONS = {
    "nvfp4": ("modelopt", "comfyui", "gguf"),
    "fp8-block": ("hf-fp8",),
    "int4": ("gptq", "awq"),
    "mxfp4": ("gguf",),
}
_LARGE_LAYERS = 18  # so that 4 bits take 2 GB
_CHARTED = ("fp8-block", "mxfp4", "int4", "nvfp4", "q4_0")


def quantize(setting: Setting, out: Path, format: str, source: Path | None = None) -> list[object]:
    flags = _FLAGS.get(format, "").split()
    flags += ["--format", format] * ("--recipe" not in flags)
    return [*NARROWCAST, "quantize", source or setting.checkpoint, out, *flags, "--threads", setting.threads]


def _against_copy(setting: Setting, command: list[object], copied: Path, out: Path) -> list[Cost]:
    return take_turns([flushed("cp", "-r", copied, out), command], out, setting.rounds)


def _figures(copy: Cost, ours: Cost) -> list[str]:
    return [f"{ours.seconds:.2f}", f"{copy.seconds:.2f}", f"{ours.seconds / copy.seconds:.2f}", f"{ours.megabytes:.0f}"]


def quantizing(setting: Setting) -> str:
    """Every row copies the same source, and a slow spell of one copy must not flatter its row: their median counts."""
    out = setting.work / "out"
    costs = {name: _against_copy(setting, quantize(setting, out, name), setting.checkpoint, out) for name in _QUANTIZED}
    copies = sorted(copy.seconds for copy, _ in costs.values())
    usual = statistics.median(copies)
    speed_chart({name: costs[name][1].seconds / usual for name in _CHARTED}, DOCS / "speed.svg")
    rows = [
        [f"`{name}`", f"{ours.seconds:.2f}", f"{ours.seconds / usual:.2f}", f"{ours.megabytes:.0f}"]
        for name, (_, ours) in costs.items()
    ]
    text = table(["`quantize --format`", "Seconds", "Time / copy's", "Peak MB"], rows)
    spread = f"{copies[0]:.2f} to {copies[-1]:.2f} s"
    return f"{text}\n\nThe copy took {usual:.2f} s, which is the median of its best turns in all rows: {spread}."


def converting(setting: Setting) -> str:
    out, made, large = (setting.work / name for name in ("out", "made", "large"))
    threads, rows = ["--threads", setting.threads], []
    llama_shaped(large, layers=_LARGE_LAYERS)
    for format, layouts in _CONVERSIONS.items():
        measure(quantize(setting, made, format, large), made)
        for layout in layouts:
            command = [*NARROWCAST, "convert", made, out, "--layout", layout, *threads]
            rows.append([f"`convert` {format} to {layout}", *_figures(*_against_copy(setting, command, made, out))])
    remove(large)
    for format in ("fp8-block", "nvfp4"):
        measure(quantize(setting, made, format), made)
        command = [*NARROWCAST, "dequantize", made, out, *threads]
        rows.append([f"`dequantize` {format}", *_figures(*_against_copy(setting, command, setting.checkpoint, out))])
    remove(made)
    return table(["Work", "Seconds", "Copy, seconds", "Time / copy's", "Peak MB"], rows)


def verifying(setting: Setting) -> str:
    made, out, threads = setting.work / "made", setting.work / "out", ["--threads", setting.threads]
    measure(quantize(setting, made, "nvfp4"), made)
    commands = {
        "quantize --format nvfp4": quantize(setting, out, "nvfp4"),
        "diff": [*NARROWCAST, "diff", setting.checkpoint, made, *threads],
        "check": [*NARROWCAST, "check", made, *threads],
    }
    costs = take_turns(list(commands.values()), out, setting.rounds)
    remove(made)
    rows = [
        [f"`{name}`", f"{cost.seconds:.2f}", f"{cost.seconds / costs[0].seconds:.2f}", f"{cost.megabytes:.0f}"]
        for name, cost in zip(commands, costs, strict=True)
    ]
    return table(["Command", "Seconds", "Time / quantizing's", "Peak MB"], rows)


def starting(setting: Setting) -> str:
    commands = {"--help": ["--help"], "inspect": ["inspect", setting.checkpoint]}
    costs = take_turns([[*NARROWCAST, *arguments] for arguments in commands.values()], None, 3 * setting.rounds)
    rows = [[f"`narrowcast {name}`", f"{cost.seconds:.2f}"] for name, cost in zip(commands, costs, strict=True)]
    return table(["Command", "Seconds"], rows)
