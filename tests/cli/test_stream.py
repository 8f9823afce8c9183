"""A hub model that is quantized as it arrives."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import narrowcast as nc
from narrowcast.execute import dask

from support import file_bytes
from tiny_language import save_with_tokenizer

KILLED = """
import os, signal, sys
import narrowcast as nc
from narrowcast.execute import shard_files

def progress(done, total):
    if done > 0.7 * total:
        os.kill(os.getpid(), signal.SIGKILL)

shard_files._SECONDS_AT_STAKE = 0
nc.quantize_checkpoint("org/model", sys.argv[1], "Q8_0", stream=True, max_memory="86MB", progress=progress)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("stream") / "model", num_hidden_layers=12)


@pytest.fixture
def served(hub, source):
    hub.files = file_bytes(source)
    hub.read = lambda: hub.sent["model.safetensors"] / len(hub.files["model.safetensors"])
    return hub


def assert_no_copy(tmp_path):
    caches = (path for name in ("cache", "assets", "home") for path in (tmp_path / name).rglob("*"))
    assert sum(path.stat().st_size for path in caches if path.is_file()) < 200_000


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("memory", ["512MB", "86MB"])
def test_it_is_fetched_once_and_never_stored(format, memory, served, source, tmp_path):
    nc.quantize_checkpoint("org/model", tmp_path / "out", format, stream=True, max_memory=memory)
    nc.quantize_checkpoint(source, tmp_path / "local", format)
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")
    assert 1 <= served.read() < 1.02
    assert_no_copy(tmp_path)


def test_neighbours_come_in_one_request(served, tmp_path):
    nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8", stream=True)
    assert len(served.ranges) < 16 and max(served.ranges) > 5_000_000


def test_a_release_fetches_it_once_for_all(served, tmp_path):
    nc.release_checkpoint("org/model", tmp_path / "out", "Q4_K_M,Q8_0,fp8,nvfp4", stream=True, max_memory="86MB")
    assert 1 <= served.read() < 1.02
    assert_no_copy(tmp_path)


def test_dropped_connections_and_a_busy_hub_change_no_byte(served, source, tmp_path):
    nc.inspect_checkpoint("org/model")
    served.drops, served.busy["range"] = [0, 1, 30_001, 0, 0, 7, 49_999], [503, 429]
    nc.quantize_checkpoint("org/model", tmp_path / "out", "nvfp4", stream=True)
    nc.quantize_checkpoint(source, tmp_path / "local", "nvfp4")
    assert not served.drops and file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")


def test_a_network_that_stays_down_keeps_the_finished_shards(served, source, tmp_path):
    def cut(done, total):
        served.drops = [0] * 1000 * (done > total / 2)

    options = {"stream": True, "shard_size": "1MB", "max_memory": "86MB"}
    with pytest.raises(nc.NarrowcastError, match="keeps ending early"):
        nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8", progress=cut, **options)
    served.drops = []
    assert not (tmp_path / "out").exists()
    assert nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8", **options)["resumed_files"] > 4
    nc.quantize_checkpoint(source, tmp_path / "local", "fp8", shard_size="1MB")
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")


def test_a_killed_run_goes_on_inside_one_file(served, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(served.cache)}
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out.gguf"], capture_output=True, env=environment)
    assert done.returncode == -signal.SIGKILL and not (tmp_path / "out.gguf").exists(), done.stderr
    served.sent.clear()
    assert nc.quantize_checkpoint("org/model", tmp_path / "out.gguf", "Q8_0", stream=True)["resumed_files"] == 1
    assert served.read() < 0.5
    nc.quantize_checkpoint("org/model", tmp_path / "whole.gguf", "Q8_0")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_workers_that_cannot_see_the_output_hand_it_back(served, source, tmp_path, monkeypatch):
    inspect, clusters, connect = dask._inspector(), [], dask.Cluster.__init__

    def blind(version, sources, tokens):
        return inspect(version, sources, [f"/nowhere{token}" for token in tokens])

    monkeypatch.setattr(dask, "_inspector", lambda: blind)
    monkeypatch.setattr(dask.Cluster, "__init__", lambda own, client: clusters.append(own) or connect(own, client))
    nc.quantize_checkpoint("org/model", tmp_path / "out", "nvfp4", stream=True, scheduler="local", threads=2)
    nc.quantize_checkpoint(source, tmp_path / "local", "nvfp4")
    assert not clusters[0].sees_output and file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")
    assert_no_copy(tmp_path)


def test_the_other_commands(served, source, tmp_path):
    text = Path(__file__)
    sizes = {"calibrate": text, "calibration_windows": 2, "calibration_length": 32, "calibration_level": "search"}
    report = nc.quantize_checkpoint("org/model", tmp_path / "out", "nvfp4", stream=True, **sizes)
    nc.quantize_checkpoint(source, tmp_path / "local", "nvfp4", **sizes)
    assert "about ten times" in str(report["warnings"])
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")
    scores = [
        nc.evaluate_checkpoint(own, tmp_path / "out", text=text, windows=1, length=32, stream=True)
        for own in ("org/model", source)
    ]
    assert scores[0]["kl"] == scores[1]["kl"]
    served.files = file_bytes(tmp_path / "local")
    served.commit = "d" * 40
    nc.convert_checkpoint("org/model", tmp_path / "moved", "modelopt", stream=True)
    assert nc.diff_checkpoints(tmp_path / "local", tmp_path / "moved", exact=True)["ok"]
    assert_no_copy(tmp_path)
