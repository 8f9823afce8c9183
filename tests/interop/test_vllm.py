"""vLLM's config parsers accept what we write. To opt in, set NARROWCAST_VLLM_PYTHON to a Python that has vllm."""

import json
import os
import subprocess

import pytest

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, rows_for

from support import ROOT, input_maxima, quantization_config, save_llama

PYTHON = os.environ.get("NARROWCAST_VLLM_PYTHON")
MIXED = {"method": "nvfp4", "rules": [{"match": "self_attn", "method": "fp8"}]}
# Every format, layout and kind of activations for which the tables name vLLM. gpt-oss has no settings to parse.
CASES = [
    *(
        (name, {"method": format.name, "activations": activations})
        for name, layout in LAYOUTS.items()
        for format in FORMATS.values()
        for row in rows_for(layout, format)
        for activations in row.activations
        if "vLLM" in row.runtimes and not layout.stacks_of
    ),
    ("compressed-tensors", MIXED),
    ("modelopt", MIXED),
]
METHODS = {"hf-fp8": "fp8", "auto-round": "inc"}
MODELOPT_METHODS = {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8", "PRECISION": "modelopt_mixed"}
SCRIPT = """
import json, sys
import judges.vllm_pretence  # before vLLM, which it keeps from calling out
from vllm.model_executor.layers.quantization import get_quantization_config
for method, config in json.load(sys.stdin):
    parsed = vars(get_quantization_config(method).from_config(config))
    keys = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "dynamic", "extra_config")
    print("parsed", any("o_proj" in str(parsed.get(key)) for key in keys))
"""


@pytest.mark.skipif(not PYTHON, reason="NARROWCAST_VLLM_PYTHON is not set")
def test_vllm_parses_our_configs(tmp_path):
    source, configs = save_llama(tmp_path / "src"), []
    for number, (layout, spec) in enumerate(CASES):
        out = tmp_path / str(number)
        stats = input_maxima(tmp_path / "maxima.json", source) if spec.get("activations") == "static" else None
        nc.quantize_checkpoint(source, out, spec, layout=layout, skip="o_proj", activation_stats=stats)
        config, method = quantization_config(out), METHODS.get(layout, layout)
        if layout == "modelopt":
            method = MODELOPT_METHODS.get(config["quant_algo"].split("_")[-1], method)
            configs.append((method, json.loads((out / "hf_quant_config.json").read_text())))
        configs.append((method, config))
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [PYTHON, "-c", SCRIPT], input=json.dumps(configs), capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("parsed True") == len(configs) > 40
