"""Whole commands on one checkpoint, against copying it. Times include start-up and the final flush."""

from pathlib import Path

from charts import speed_chart
from setting import DOCS, Setting
from timing import NARROWCAST, flushed, measure, remove, table, take_turns

from narrowcast.formats.registry import FORMATS

# Formats that a transformers folder does not get by default.
_FLAGS = {
    "mxfp6-e3m2": "--layout lightx2v",
    "mxfp4-dualscale": """--layout ascend --recipe {"method":"mxfp4_dualscale","num_bf16_fallback_layers":0}""",
    # These two names are also presets, which give some tensors another format.
    **{name: f'--recipe {{"method":"{name}","preset":false}}' for name in ("q8_0", "q4_0")},
}
_SEARCHED = ("mxfp4", "nvfp4", "int4")
_CONVERSIONS = (
    ("nvfp4", "modelopt"),
    ("nvfp4", "comfyui"),
    ("fp8-block", "hf-fp8"),
    ("int4", "gptq"),
    ("mxfp4", "gguf"),
)
_CHARTED = ("fp8-block, `max`", "mxfp4, `search`", "nvfp4, `max`", "nvfp4, `search`")


def quantize(setting: Setting, out: Path, format: str, rule: str | None = None) -> list[object]:
    flags = _FLAGS.get(format, "").split()
    flags += ["--format", format] * ("--recipe" not in flags) + ["--scale-rule", rule] * bool(rule)
    return [*NARROWCAST, "quantize", setting.checkpoint, out, *flags, "--threads", setting.threads]


def against_copy(setting: Setting) -> str:
    out, made, dense = (setting.work / name for name in ("out", "made", "dense"))
    rows = []

    def add(kind: str, label: str, command: list[object], copied: Path) -> None:
        copy, ours = take_turns([flushed("cp", "-r", copied, out), command], out, setting.rounds)
        ratio = ours.seconds / copy.seconds
        figures = f"{ours.seconds:.2f}", f"{copy.seconds:.2f}", f"{ratio:.2f}", f"{ours.megabytes:.0f}"
        rows.append([f"`{kind}`", label, *figures])

    for format, rule in [
        *((name, "max") for name in FORMATS if not FORMATS[name].is_fitted),
        *((name, "search") for name in _SEARCHED),
    ]:
        add("quantize", f"{format}, `{rule}`", quantize(setting, out, format, rule), setting.checkpoint)
    threads = ["--threads", setting.threads]
    for format, layout in _CONVERSIONS:
        measure(quantize(setting, made, format), made)
        add("convert", f"{format} to {layout}", [*NARROWCAST, "convert", made, out, "--layout", layout, *threads], made)
    for format in ("fp8-block", "nvfp4"):
        measure(quantize(setting, made, format), made)
        measure([*NARROWCAST, "dequantize", made, dense], dense)
        add("dequantize", format, [*NARROWCAST, "dequantize", made, out, *threads], dense)
    for path in (out, made, dense):
        remove(path)
    text = table(["Command", "Work", "Seconds", "Copy, seconds", "Time / copy's", "Peak MB"], rows)
    copies = [float(row[3]) for row in rows if row[0] == "`quantize`"]
    plain = [float(row[2]) / min(copies) for row in rows if "`max`" in row[1]]
    seconds = {row[1].replace("`", ""): float(row[2]) for row in rows if row[1] in _CHARTED}
    speed_chart({name: value / min(copies) for name, value in seconds.items()}, DOCS / "speed.svg")
    return (
        f"{text}\n\nThe same copy of the source took from {min(copies):.2f} to {max(copies):.2f} s. "
        f"Against the fastest of these, the `max` rows lie between {min(plain):.2f} and {max(plain):.2f}."
    )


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
