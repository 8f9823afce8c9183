import json
import subprocess
import sys

from support import narrowcast, save_llama

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from narrowcast.cli import main
sys.exit(main())
"""


def without_torch(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)], capture_output=True, text=True)


def test_calibrate_then_eval(tmp_path):
    source, text, out = save_llama(tmp_path / "source"), tmp_path / "ids.jsonl", tmp_path / "out"
    text.write_text(json.dumps({"input_ids": [number * number % 61 for number in range(128)]}))
    sizes = ("--calibration-windows", 4, "--calibration-length", 32)
    done = narrowcast("quantize", source, out, "--format", "nvfp4", "--calibrate", text, *sizes)
    assert done.returncode == 0, done.stderr
    assert "level feedback, on 4 x 32 tokens" in done.stdout and "activations none" in done.stdout
    done = narrowcast("eval", source, out, "--text", text, "--length", 32)
    assert done.returncode == 0, done.stderr
    assert "4 x 32 tokens" in done.stdout and done.stdout.count("+/-") == 5


def test_target_bits_needs_no_torch(tmp_path):
    done = without_torch("quantize", save_llama(tmp_path / "source"), tmp_path / "out", "--target-bits", 6, "--json")
    recipe = json.loads((tmp_path / "out/narrowcast-recipe.json").read_text())
    assert json.loads(done.stdout)["target_bits"]["recipe"] == recipe and recipe["rules"]


def test_a_missing_extra_says_what_to_install(tmp_path):
    source, out = save_llama(tmp_path / "source"), tmp_path / "out"
    for arguments in (("quantize", source, out, "--format", "fp8", "--calibrate"), ("eval", source, source, "--text")):
        done = without_torch(*arguments, "text.txt")
        assert done.returncode == 2 and "pip install 'narrowcast[torch]'" in done.stderr
