"""The tables' promises still hold in the real loaders, on the families that people use most.

`tests/sweep.py` does this for every architecture. vLLM needs NARROWCAST_VLLM_PYTHON, a Python that has it.
"""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT

VLLM_PYTHON = os.environ.get("NARROWCAST_VLLM_PYTHON")
IN_BOTH = "llama qwen3 qwen3_moe qwen3_5 qwen3_next qwen2_5_vl qwen3_vl_moe gemma3 mistral3 mixtral phi3"
IN_BOTH += " deepseek_v3 glm_moe_dsa granitemoe llama4_text nemotron_h kimi_linear"
FOR_TRANSFORMERS = f"{IN_BOTH} gemma4 mistral4 biogpt"
FOR_VLLM = f"{IN_BOTH} gemma4_text xlm-roberta whisper"
# Between them: a catch-all group, a dense block, targets by name, and a tensor scale in fused layers.
TRIALS = "compressed-tensors (fp8-channel( skipped)?|int4 mixed|nvfp4)$"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


def counts_of(python, models, *arguments):
    command = [python, ROOT / "tests/sweep.py", *arguments, "--models", models]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "not built" not in done.stdout, done.stdout + done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_transformers_loads_what_is_promised(models):
    counts = counts_of(sys.executable, models, "transformers", *FOR_TRANSFORMERS.split(), "--trials", TRIALS)
    assert counts.keys() == {"right", "foreseen"} and counts["right"] > 3 * counts["foreseen"]


@pytest.mark.skipif(not VLLM_PYTHON, reason="NARROWCAST_VLLM_PYTHON is not set")
def test_vllm_loads_what_is_promised(models):
    counts = counts_of(VLLM_PYTHON, models, "vllm", *FOR_VLLM.split(), "--trials", TRIALS)
    assert counts.keys() == {"right"} and counts["right"] >= 80


def test_eval_and_calibration_take_what_transformers_converts(models):
    kinds = (
        "lfm2_moe",
        "deepseek_v4",
        "kimi_linear",
        "llama4_text",
        "nemotron_h",
        "roberta",
        "smolvlm",
        "gemma3n_text",
    )
    assert counts_of(sys.executable, models, "eval", *kinds) == {"right": 3 * len(kinds)}
