#!/usr/bin/env bash
# Runs the judges of language models on every architecture, and rewrites the tables. The argument is what make_vllm_env.sh made.
set -uo pipefail

vllm_python=$(realpath -s "$1")/bin/python
cd "$(dirname "$0")/.."
models=$(mktemp -d)
trap 'rm -rf "$models"' EXIT

status=0
# Plans use both runtimes' facts, so those come first.
for table in facts verdicts; do
    python tests/sweep.py transformers --only "$table" --models "$models" --jobs "$(nproc)" || status=1
    "$vllm_python" tests/sweep.py vllm --only "$table" --models "$models" --jobs "$(nproc)" || status=1
done
python tests/sweep.py mlx --models "$models" --jobs "$(nproc)" || status=1
python tests/sweep.py mlx-settings --models "$models" --jobs "$(nproc)" || status=1
exit "$status"
