"""Whole commands on one checkpoint, against copying it and against llmcompressor, in one run.

Times include start-up and the final flush. llmcompressor's leave out its imports.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_table

# Our flags, and the llmcompressor preset that gives the same format.
JOBS = [
    ("--format fp8-block", "FP8_BLOCK"),
    ("--format int8", None),
    ("--format mxfp8", None),
    ("--format mxfp4 --scale-rule max", None),
    ("--format mxfp4", "MXFP4A16"),
    ("--format nvfp4 --scale-rule max", None),
    ("--format nvfp4", "NVFP4A16"),
    ("--format int4", None),
]
PEER = """
import sys, time
from llmcompressor import model_free_ptq
source, out, scheme, threads, report = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, out, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], max_workers=int(threads),
               device="cpu")
open(report, "w").write(str(time.perf_counter() - start))
"""


def measure(command: list[object], out: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a command that writes `out`."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a BF16 checkpoint; outputs go to a temporary folder beside it")
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory(dir=args.source.parent) as work:
        out, report = Path(work, "out"), Path(work, "seconds")
        copy = ["sh", "-c", 'cp -r "$0" "$1" && sync', args.source, out]
        measure(copy, out)
        for flags, scheme in JOBS:
            ours = [sys.executable, "-m", "narrowcast", "quantize", args.source, out, "--threads", args.threads]
            turns = [(measure(copy, out), measure(ours + flags.split(), out)) for _ in range(args.rounds)]
            copied, seconds = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
            row = [
                f"`{flags}`",
                f"{seconds:.1f}",
                f"{max(turn[1][1] for turn in turns):.0f}",
                f"{seconds / copied:.2f}",
            ]
            if scheme and args.peer_python:
                _, memory = measure([args.peer_python, "-c", PEER, args.source, out, scheme, args.threads, report], out)
                theirs = float(report.read_text())
                row += [f"{theirs:.0f} s, {memory:.0f} MB", f"{theirs / seconds:.0f}x"]
            rows.append([*row, "", ""][:6])
    print_table(["`quantize`", "Seconds", "Peak MB", "Time / copy's", "llmcompressor", "Speed-up"], rows)


if __name__ == "__main__":
    main()
