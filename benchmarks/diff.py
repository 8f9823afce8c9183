"""`diff` and `check` of a checkpoint's NVFP4, against the time that making it takes. Times include start-up."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from checkpoint import measure
from timing import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a BF16 checkpoint; the output goes to a temporary folder beside it")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.source.parent) as work:
        out, nothing = Path(work, "out"), Path(work, "nothing")
        commands = {
            f"quantize --format {args.format}": (["quantize", args.source, out, "--format", args.format], out),
            "diff": (["diff", args.source, out], nothing),
            "check": (["check", out], nothing),
        }
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for _ in range(args.rounds + 1):  # the first warms up; a diff that fails stops the run
            for name, (arguments, written) in commands.items():
                command = [sys.executable, "-m", "narrowcast", *arguments, "--threads", args.threads]
                turns[name].append(measure(command, written))
    seconds = {name: statistics.median(time for time, _ in found[1:]) for name, found in turns.items()}
    making = next(iter(seconds.values()))
    rows = [
        [f"`{name}`", f"{seconds[name]:.1f}", f"{max(peak for _, peak in found):.0f}", f"{seconds[name] / making:.2f}"]
        for name, found in turns.items()
    ]
    print_table(["Command", "Seconds", "Peak MB", "Time / quantizing's"], rows)


if __name__ == "__main__":
    main()
