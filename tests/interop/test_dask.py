"""Two Dask workers on loopback give the bytes of one process."""

import os
import socket
import sys

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.execute import dask

from support import LAYER, file_bytes, llama_tensors, narrowcast, save, save_llama

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore")

SMALL_SLABS = {"max_memory": "1MB", "shard_size": "1MB"}


@pytest.fixture(scope="module")
def client():
    with dask._local(distributed, 2) as local, distributed.Client(local, set_as_default=False) as client:
        yield client


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "src", layers=3, hidden=256, inner=1024)


def test_each_command(client, source, tmp_path):
    for name, scheduler in (("threads", None), ("dask", client.scheduler.address)):
        options, root = SMALL_SLABS | {"scheduler": scheduler}, tmp_path / name
        nc.quantize_checkpoint(source, root / "a", "nvfp4", **options)
        nc.quantize_checkpoint(source, root / "b", "int8-tensor", scale_rule="search", **options)
        nc.convert_checkpoint(root / "a", root / "c", "comfyui", **options)
        nc.dequantize_checkpoint(root / "c", root / "d", **options)
        nc.quantize_checkpoint(source, root / "e.gguf", "q4_0", **options)
    assert file_bytes(tmp_path / "dask") == file_bytes(tmp_path / "threads")


def test_a_worker_killed_midway(client, source, tmp_path):
    victims = [next(iter(client.run(os.getpid).values()))]

    def kill_one(done, total):
        if victims and done > total / 8:
            os.kill(victims.pop(), 9)

    address = client.scheduler.address
    nc.quantize_checkpoint(source, tmp_path / "dask", "nvfp4", scheduler=address, progress=kill_one, **SMALL_SLABS)
    nc.quantize_checkpoint(source, tmp_path / "threads", "nvfp4", **SMALL_SLABS)
    assert not victims and file_bytes(tmp_path / "dask") == file_bytes(tmp_path / "threads")
    client.wait_for_workers(2, timeout=120)


def test_a_workers_error_arrives_as_ours(client, tmp_path):
    tensors = llama_tensors()
    tensors[LAYER + "mlp.up_proj.weight"][3, 4] = np.inf
    with pytest.raises(nc.NarrowcastError, match=r"^model.*up_proj\.weight: .*\[3, 4\]"):
        nc.quantize_checkpoint(
            save(tmp_path / "src", tensors), tmp_path / "out", "fp8", scheduler=client.scheduler.address
        )
    assert os.listdir(tmp_path) == ["src"]


def test_another_version_is_reported_first(client, source, tmp_path, monkeypatch):
    monkeypatch.setattr(dask, "VERSION", "99")
    with pytest.raises(nc.NarrowcastError, match=r"worker tcp://127\.0\.0\.1.* not 99"):
        nc.quantize_checkpoint(source, tmp_path / "out", "fp8", scheduler=client.scheduler.address)
    assert os.listdir(tmp_path) == ["src"]


def test_a_worker_that_cannot_see_the_files_is_reported_first(client, source, tmp_path):
    def blind(hidden):
        os.__dict__.setdefault("real_access", os.access)
        os.access = lambda path, mode: not (hidden and hidden in path) and os.real_access(path, mode)

    worker = next(iter(client.nthreads()))
    for hidden, message in (
        ("model.safetensors", "cannot see .*model.safetensors"),
        ("partial", "cannot see or write"),
    ):
        client.run(blind, hidden, workers=[worker])
        with pytest.raises(nc.NarrowcastError, match=f"{worker} {message}"):
            nc.quantize_checkpoint(source, tmp_path / "out", "fp8", scheduler=client.scheduler.address)
    client.run(blind, None, workers=[worker])


def test_a_local_cluster_from_the_command_line(source, tmp_path):
    done = narrowcast(
        "quantize", source, tmp_path / "dask", "--format", "mxfp4", "--scheduler", "local", "--threads", 2
    )
    nc.quantize_checkpoint(source, tmp_path / "threads", "mxfp4")
    assert (done.returncode, done.stderr) == (0, "") and file_bytes(tmp_path / "dask") == file_bytes(
        tmp_path / "threads"
    )


@pytest.mark.parametrize("address", ["http://127.0.0.1:8787", "127.0.0.1", "tcp://127.0.0.1:port"])
def test_a_malformed_address(source, tmp_path, address):
    with pytest.raises(nc.NarrowcastError, match="is no Dask address"):
        nc.quantize_checkpoint(source, tmp_path / "out", "fp8", scheduler=address)
    assert os.listdir(tmp_path) == ["src"]


def test_a_scheduler_that_does_not_answer(source, tmp_path, monkeypatch):
    monkeypatch.setattr(dask, "_WAIT_SECONDS", 0.5)
    with socket.socket() as held:  # bound, so that nothing else can be there, and not listening
        held.bind(("127.0.0.1", 0))
        with pytest.raises(nc.NarrowcastError, match="No Dask scheduler with a worker answers"):
            nc.quantize_checkpoint(source, tmp_path / "out", "fp8", scheduler=f"127.0.0.1:{held.getsockname()[1]}")


def test_a_missing_extra(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(nc.NarrowcastError, match=r"pip install 'narrowcast\[dask\]'"):
        nc.quantize_checkpoint(source, tmp_path / "out", "fp8", scheduler="local")
