"""vLLM's config parsers accept what we write. To opt in, set NARROWCAST_VLLM_PYTHON to a Python that has vllm."""

import json
import os
import subprocess

import pytest

import narrowcast as nc

from support import input_maxima, quantization_config, save_llama

PYTHON = os.environ.get("NARROWCAST_VLLM_PYTHON")
MIXED = {"method": "nvfp4", "rules": [{"match": "self_attn", "method": "fp8"}]}
CASES = [
    *(("compressed-tensors", spec, "compressed-tensors") for spec in ("fp8", "fp8-block", "int8", "int4", "mxfp8")),
    *(("compressed-tensors", spec, "compressed-tensors") for spec in ("mxfp4", "nvfp4", MIXED)),
    ("compressed-tensors", {"method": "nvfp4", "activations": "static"}, "compressed-tensors"),
    *(("hf-fp8", spec, "fp8") for spec in ("fp8-block", "fp8-tensor")),
    *(
        ("modelopt", spec, "modelopt")
        for spec in ({"method": "fp8-tensor", "activations": "static"}, "fp8", "fp8-block")
    ),
    *(("modelopt", spec, "modelopt_fp4") for spec in ("nvfp4", {"method": "nvfp4", "activations": "static"})),
    ("modelopt", "mxfp8", "modelopt_mxfp8"),
    ("modelopt", MIXED, "modelopt_mixed"),
    ("gptq", "int4", "gptq"),
    ("awq", "int4", "awq"),
    ("auto-round", "int4", "inc"),
]
SCRIPT = """
import json, sys
from vllm.model_executor.layers.quantization import get_quantization_config
for method, config in json.load(sys.stdin):
    parsed = vars(get_quantization_config(method).from_config(config))
    keys = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "dynamic", "extra_config")
    print("parsed", any("o_proj" in str(parsed.get(key)) for key in keys))
"""


@pytest.mark.skipif(not PYTHON, reason="NARROWCAST_VLLM_PYTHON is not set")
def test_vllm_parses_our_configs(tmp_path):
    source, configs = save_llama(tmp_path / "src"), []
    for number, (layout, spec, method) in enumerate(CASES):
        out = tmp_path / str(number)
        stats = input_maxima(tmp_path / "maxima.json", source) if "activations" in spec else None
        nc.quantize_checkpoint(source, out, spec, layout=layout, skip="o_proj", activation_stats=stats)
        configs.append((method, quantization_config(out)))
        if layout == "modelopt":
            configs.append((method, json.loads((out / "hf_quant_config.json").read_text())))
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    done = subprocess.run(
        [PYTHON, "-c", SCRIPT], input=json.dumps(configs), capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("parsed True") == len(configs)
