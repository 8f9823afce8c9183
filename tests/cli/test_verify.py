"""`check` and `diff` as commands: what they print, and their exit status."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, narrowcast, save, save_llama, stored, weight


@pytest.fixture
def models(tmp_path):
    source, out = save_llama(tmp_path / "src"), tmp_path / "out"
    nc.quantize_checkpoint(source, out, "nvfp4")
    return source, out


def test_a_pass(models, tmp_path):
    source, out = models
    done = narrowcast("diff", source, out, "--html", tmp_path / "diff.html")
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith("Pass")
    assert all(fact in done.stdout for fact in ("7 within rounding", "SNR", "0 past the bound", "Worst"))
    assert "<h1>Pass" in (tmp_path / "diff.html").read_text(encoding="utf-8")
    for command in (("diff", source, out), ("check", out, "--runtime", "vllm", "--tp", 2)):
        quiet = narrowcast(*command, "--quiet")
        assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    exact = narrowcast("diff", source, out, "--exact", "--json")
    assert (exact.returncode, json.loads(exact.stdout)["num_failed"]) == (1, 7)


def test_a_fault_exits_1_and_is_printed_even_when_quiet(models):
    source, out = models
    tensors = {name: value.copy() for name, value in stored(out).items()}
    tensors[f"{LAYER}mlp.up_proj.weight_scale"].view(np.uint8)[3, 1] = 0x7F
    codes = tensors[f"{LAYER}mlp.down_proj.weight_packed"]
    codes[:] = codes << 4 | codes >> 4
    save(out, tensors | {"\x1b[2J[red]bell": weight(2)})
    checked, compared = narrowcast("check", out, "--quiet"), narrowcast("diff", source, out, "--quiet")
    assert checked.returncode == compared.returncode == 1
    assert all(fact in checked.stdout for fact in ("error scale-not-finite", "NaN at [3, 1]", "Remedy:"))
    assert all(fact in compared.stdout for fact in ("Fail: 3 of", "nibbles-swapped", "not-finite", "\\x1b[2J[red]bell"))


def test_a_damaged_file_is_a_finding_for_check_and_a_failure_for_diff(models):
    source, out = models
    file = out / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    checked, compared = narrowcast("check", out, "--json"), narrowcast("diff", source, out)
    assert (checked.returncode, [f["code"] for f in json.loads(checked.stdout)["findings"]]) == (1, ["truncated"])
    assert compared.returncode == 2 and str(file) in compared.stderr and "Traceback" not in compared.stderr
