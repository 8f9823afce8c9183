"""Timing contenders against each other within one run."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

NARROWCAST = [sys.executable, "-m", "narrowcast"]
# A child's peak memory starts from its parent's, so commands are started by a small process that reports it.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def alternate(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each, after a warm-up, taking turns so that a slow spell hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def measure(command: Sequence[object], out: Path | None = None) -> Cost:
    """What a command costs, once `out` is deleted and nothing else waits to be flushed."""
    if out is not None:
        remove(out)
        os.sync()
    with tempfile.TemporaryFile() as log:
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(launcher, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-4000:])
    return Cost(*map(float, done.stdout.split()))


def take_turns(commands: Sequence[Sequence[object]], out: Path | None, rounds: int) -> list[Cost]:
    """The best time and the peak memory of each command, after a warm-up.

    First touching fresh memory can cost a copy several times its work. So each command's output is kept until just
    before its next turn, which then finds that memory free and warm; and the best time counts.
    """
    costs: list[list[Cost]] = [[] for _ in commands]
    for _ in range(rounds + 1):
        for number, command in enumerate(commands):
            kept = out and out.with_name(f"kept-{number}")
            if kept and kept.exists():
                kept.rename(out)
            costs[number].append(measure(command, out))
            if kept and out.exists():
                out.rename(kept)
    for kept in out.parent.glob("kept-*") if out else ():
        remove(kept)
    return [Cost(min(cost.seconds for cost in own[1:]), max(cost.megabytes for cost in own)) for own in costs]


def flushed(*command: object) -> list[object]:
    return ["sh", "-c", '"$@" && sync', "sh", *command]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
