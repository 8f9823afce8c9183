"""Whole commands, each in a process of its own."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from support import BF16, file_bytes, llama_tensors, narrowcast, save, save_llama, sparse_checkpoint, weight


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "src")


def test_version_names_the_kernels():
    assert "reference" not in narrowcast("--version").stdout
    assert "(baseline kernels)" in narrowcast("--version", NARROWCAST_KERNELS="baseline").stdout
    assert narrowcast("--version", NARROWCAST_KERNELS="mmx").returncode == 2


def test_the_summary(source, tmp_path):
    done = narrowcast("quantize", source, tmp_path / "out", "--format", "NVFP4", "--skip", "nope")
    assert done.returncode == 0
    for fact in ("compressed-tensors", "bits per weight", "7 layers", "scale rule search", "activations none"):
        assert fact in done.stdout
    assert "1 x embedding" in done.stdout and "sm75 or newer in vLLM" in done.stdout
    assert re.search(r"transformers [\d.]+, vLLM [\d.]+ \(loader run\)\s+SGLang [\d.]+ \(source read\)", done.stdout)
    assert done.stderr == "warning: --skip 'nope' matches no layer.\n"


def test_every_command_prints_json_or_nothing(source, tmp_path):
    commands = [
        ("quantize", source, tmp_path / "out", "--format", "int4", "--block-size", "64", "--overwrite"),
        ("dequantize", tmp_path / "out", tmp_path / "dense", "--dtype", "float32", "--overwrite"),
        ("inspect", tmp_path / "out"),
        ("formats",),
    ]
    quantized, dense, inspected, formats = (json.loads(narrowcast(*command, "--json").stdout) for command in commands)
    assert (quantized["quantized_layers"], dense["layout"], inspected["layout"]) == (7, "dense", "compressed-tensors")
    assert "nvfp4" in [format["name"] for format in formats["formats"]]
    for command in commands:
        quiet, loud = narrowcast(*command, "--quiet"), narrowcast(*command)
        assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
        assert loud.returncode == 0 and loud.stdout


def test_a_dry_run_lists_every_tensor(source, tmp_path):
    done = narrowcast("quantize", source, tmp_path / "out", "--format", "fp8", "--dry-run")
    assert all(name in done.stdout for name in llama_tensors()) and "Would write" in done.stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [("inspect", "/no/such/model"), ("quantize", "--bogus"), ("frobnicate",)])
def test_a_failure_is_one_message_and_status_2(arguments):
    done = narrowcast(*arguments, "--json")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert json.loads(done.stdout) == {"error": done.stderr.removeprefix("error: ").strip(), "exit_status": 2}


def test_names_stay_text(tmp_path):
    name = "[bold]\x1b[31m\n.weight"
    source = save(tmp_path / "src", {name: weight(32, 32), "b.weight": np.full((32, 32), np.nan, BF16)})
    shown = narrowcast("quantize", source, tmp_path / "out", "--format", "fp8", "--dry-run").stdout
    assert "[bold]\\x1b[31m\\n.weight" in shown and "\x1b" not in shown


def test_file_work_never_imports_torch(source, tmp_path):
    script = "import sys, narrowcast as n; n.quantize_checkpoint(*sys.argv[1:], 'fp8'); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"]).returncode == 0


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "narrowcast", "quantize", source, tmp_path / "out", "--format", "fp8"]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(terminal)
    assert "Quantizing" in shown and "left" in shown


@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -signal.SIGKILL)])
def test_an_interrupted_overwrite_keeps_the_old_checkpoint(source, tmp_path, sent, status):
    arguments = ["quantize", source, tmp_path / "out", "--overwrite", "--format"]
    narrowcast(*arguments, "fp8")
    before = file_bytes(tmp_path / "out")
    script = (
        "import os, signal, time, narrowcast.cli, narrowcast.execute.slabs as slabs\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # background jobs inherit it ignored
        f"slabs.write_at = lambda *_: (os.kill(os.getpid(), signal.{sent}), time.sleep(0.1))\n"
        "narrowcast.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", script, *arguments, "int8", "--threads", "1"], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
    assert file_bytes(tmp_path / "out") == before
    assert narrowcast(*arguments, "int8").returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["out", "src"]


def test_a_2_gb_tensor_needs_little_memory(tmp_path):
    source = sparse_checkpoint(tmp_path / "src", [{"layers.0.fc.weight": (65536, 16384)}])
    script = (
        "import sys, narrowcast as nc\n"
        "nc.quantize_checkpoint(*sys.argv[1:], 'mxfp4', scale_rule='max', threads=4)\n"
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    )
    if not os.path.exists("/proc/self/status"):
        pytest.skip("peak memory is read from /proc")
    done = subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], capture_output=True, check=True)
    (tmp_path / "out/model.safetensors").unlink()
    assert int(done.stdout) < 200_000  # kB
