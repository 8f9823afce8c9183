#!/usr/bin/env bash
# Runs the tests marked gpu, then the benchmark's gpu section, which rewrites its tables in docs/performance.md.
# Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."

# Without a device every test would skip, and that would look like success.
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no CUDA device.")'

# Only these files are collected, so the libraries that the other tests import need not be installed.
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
python -m pytest -m gpu -n auto --maxprocesses 12 --dist worksteal "${files[@]}"
python benchmarks/run.py --only gpu --threads 8 "$@"
