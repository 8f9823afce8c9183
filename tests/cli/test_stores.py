"""Sources and outputs in an object store, against MinIO on loopback."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import suppress

import fsspec
import pytest
import s3fs

import narrowcast as nc

from support import file_bytes
from tiny_language import save_with_tokenizer

KEY, SECRET = "narrowcast-test", "not-a-real-secret"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        address, console = (f"127.0.0.1:{own.getsockname()[1]}" for own in (first, second))
    # Neither the server nor its clients may look for updates, credentials or a region anywhere.
    server = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder), "PATH": os.environ["PATH"]}
    server |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    client = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
    client |= {"ENDPOINT_URL": f"http://{address}", "EC2_METADATA_DISABLED": "true"}
    client |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    command = ["minio", "server", "--quiet", "--address", address, "--console-address", console, folder / "data"]
    with (
        subprocess.Popen(command, env=server, stdout=subprocess.DEVNULL) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            for name, value in client.items():
                patch.setenv(f"AWS_{name}", value)
            patch.setenv("NO_PROXY", "127.0.0.1")
            system = fsspec.filesystem("s3", use_listings_cache=False)
            for _ in range(100):
                with suppress(OSError), socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))):
                    break
                time.sleep(0.2)
            yield system
        finally:
            process.kill()
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("stores") / "Tiny")


@pytest.fixture
def bucket(store, source, tmp_path, monkeypatch):
    """It has the source as `Tiny`."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    store.mkdir(name := f"s3://{uuid.uuid4().hex}")
    store.put(str(source), f"{name}/Tiny", recursive=True)
    return name


def contents(store, address):
    """Without the card."""
    found = {key.removeprefix(f"{address[5:]}/"): store.cat_file(key) for key in store.find(address)}
    return {name: data for name, data in found.items() if name != "README.md"}


def test_from_a_store_to_a_store(store, bucket, source, tmp_path):
    report = nc.quantize_checkpoint(f"{bucket}/Tiny", f"{bucket}/out/", "nvfp4", shard_size="400kB")
    nc.quantize_checkpoint(source, tmp_path / "local", "nvfp4", shard_size="400kB")
    assert report["output"] == f"{bucket}/out" and not report["warnings"]
    assert contents(store, f"{bucket}/out") == file_bytes(tmp_path / "local")
    assert {key.split("/")[1] for key in store.find(bucket)} == {"Tiny", "out"}
    assert not list((tmp_path / "assets").rglob("*.safetensors"))
    assert nc.check_checkpoint(f"{bucket}/out")["ok"] and nc.diff_checkpoints(f"{bucket}/Tiny", f"{bucket}/out")["ok"]


def test_one_file_and_dask(store, bucket, source, tmp_path):
    nc.quantize_checkpoint(f"{bucket}/Tiny", f"{bucket}/a/tiny.gguf", "Q8_0", scheduler="local", threads=1)
    nc.quantize_checkpoint(source, tmp_path / "local.gguf", "Q8_0")
    assert contents(store, f"{bucket}/a") == {"tiny.gguf": (tmp_path / "local.gguf").read_bytes()}
    assert nc.inspect_checkpoint(f"{bucket}/a/tiny.gguf")["components"][0]["layout"] == "gguf"


def test_a_release(store, bucket):
    options = {"eval_text": "self", "eval_windows": 1, "eval_length": 16}
    report = nc.release_checkpoint(f"{bucket}/Tiny", f"{bucket}/all", "Q8_0,fp8", **options)
    assert [own["output"] for own in report["outputs"]] == [
        f"{bucket}/all/Tiny-GGUF/Tiny-Q8_0.gguf",
        f"{bucket}/all/Tiny-FP8",
    ]
    assert b"## Accuracy" in store.cat_file(f"{bucket}/all/Tiny-GGUF/README.md")
    assert nc.release_checkpoint(f"{bucket}/Tiny", f"{bucket}/all", "fp8")["outputs"][0]["reused"]


def test_overwriting_replaces_the_checkpoint_alone(store, bucket, source, tmp_path):
    nc.quantize_checkpoint(source, out := f"{bucket}/out", "nvfp4", shard_size="400kB")
    store.pipe_file(f"{out}/notes.txt", b"mine")
    with pytest.raises(nc.NarrowcastError, match=f"{out} already exists"):
        nc.quantize_checkpoint(source, out, "fp8")
    assert nc.quantize_checkpoint(source, out, "fp8", overwrite=True)["kept"] == ["notes.txt"]
    nc.quantize_checkpoint(source, tmp_path / "local", "fp8")
    assert contents(store, out) == file_bytes(tmp_path / "local") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("step", ["_put_file", "_cp_file"])
def test_an_interrupted_upload_is_no_model_and_goes_on(step, store, bucket, source, tmp_path, monkeypatch):
    calls, own = [], getattr(store, step[1:])

    def failing(*given):
        calls.append(os.path.basename(given[0]))
        if len(calls) == 4:
            raise ConnectionError("the network went away")
        return own(*given)

    monkeypatch.setattr(store, step[1:], failing)
    with pytest.raises(nc.NarrowcastError, match="went away"):
        nc.quantize_checkpoint(source, out := f"{bucket}/out", "fp8", shard_size="400kB")
    assert "config.json" not in contents(store, out) and (step == "_cp_file" or not store.find(out))
    assert nc.quantize_checkpoint(source, out, "fp8", shard_size="400kB")["resumed_files"]
    nc.quantize_checkpoint(source, tmp_path / "local", "fp8", shard_size="400kB")
    assert contents(store, out) == file_bytes(tmp_path / "local")
    assert [name for name in calls if calls.count(name) > 1] == [calls[3]] * 2  # only the one that failed goes again


def test_a_source_that_changes_meanwhile(store, bucket, tmp_path):
    def change(*_):
        store.pipe_file(f"{bucket}/Tiny/tokenizer.json", uuid.uuid4().bytes)

    with pytest.raises(nc.NarrowcastError, match="changed while"):
        nc.quantize_checkpoint(f"{bucket}/Tiny", tmp_path / "out", "fp8", progress=change)


@pytest.mark.parametrize(
    ("src", "out", "words"),
    [
        ("{}/absent", "{}/out", "does not exist"),
        ("{}/Tiny", "{}/Tiny/fp8", "never changed"),
        ("{}/Tiny", "{}", "whole bucket"),
        ("{}/Tiny", "s3://no-such-bucket/out", "Cannot write s3://no-such-bucket/out"),
        ("{}/Tiny", "nonsense://a/b", "nonsense://a/b"),
        ("{}/Tiny", "hf://me/model", "--push"),
    ],
)
def test_refusals(src, out, words, store, bucket):
    before = store.find(bucket)
    with pytest.raises(nc.NarrowcastError, match=words):
        nc.quantize_checkpoint(src.format(bucket), out.format(bucket), "fp8")
    assert store.find(bucket) == before and not store.exists("no-such-bucket")
