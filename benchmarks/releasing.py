"""`release` against a run for each format, and `--stream` against a plain download."""

import shlex
import subprocess
import sys
from pathlib import Path

from setting import Setting
from timing import NARROWCAST, flushed, measure, remove, table, take_turns

FORMATS = ("Q4_K_M", "Q8_0", "fp8", "nvfp4")
_DOWNLOAD = "import sys, huggingface_hub as hub; [hub.hf_hub_download('org/model', name) for name in sys.argv[1:]]"


def against_single_runs(setting: Setting) -> str:
    out, threads = setting.work / "out", ["--threads", setting.threads]
    each = ([*NARROWCAST, "quantize", setting.checkpoint, out / own, "--format", own, *threads] for own in FORMATS)
    apart = ["sh", "-c", " && ".join(shlex.join(map(str, command)) for command in each)]
    together = [*NARROWCAST, "release", setting.checkpoint, out, "--formats", ",".join(FORMATS), *threads]
    runs, release = take_turns([apart, together], out, 2 * setting.rounds + 1)
    figures = (f"{own.seconds:.1f} s, {own.megabytes:.0f} MB" for own in (release, runs))
    row = [", ".join(FORMATS), *figures, f"{release.seconds / runs.seconds:.2f}"]
    return table(["Formats", "`release`", "A run for each", "Time / theirs"], [row])


def against_a_download(setting: Setting) -> str:
    out, rows = setting.work / "out", []
    serving = [sys.executable, Path(__file__).with_name("slow_hub.py"), setting.checkpoint]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server:
        try:
            hub = ["env", f"HF_ENDPOINT=http://127.0.0.1:{int(server.stdout.readline())}", f"HF_HOME={out / 'home'}"]
            hub += [f"HF_HUB_DISABLE_{what}=1" for what in ("TELEMETRY", "IMPLICIT_TOKEN", "XET", "PROGRESS_BARS")]
            names = [path.name for path in setting.checkpoint.iterdir()]
            download = flushed(*hub, sys.executable, "-c", _DOWNLOAD, *names)
            for format in ("fp8", "nvfp4"):
                flags = ["--format", format, "--stream", "--threads", setting.threads]
                stream = [*hub, *NARROWCAST, "quantize", "org/model", out / "model", *flags]
                plain, ours = take_turns([download, stream], out, setting.rounds)
                measure(stream, out)
                kept = sum(path.stat().st_size for path in (out / "home").rglob("*") if path.is_file())
                figures = f"{ours.seconds:.1f}", f"{plain.seconds:.1f}", f"{plain.seconds / ours.seconds:.2f}"
                rows.append([f"`{format}`", *figures, f"{ours.megabytes:.0f}", f"{kept / 1e3:.0f}"])
        finally:
            server.kill()
    remove(out)
    return table(["Format", "Seconds", "Download, seconds", "Rate / download's", "Peak MB", "kB in the cache"], rows)
