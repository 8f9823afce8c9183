"""What is read, what is carried over, and that the output appears whole or not at all."""

import errno
import json
import os

import numpy as np
import pytest
from safetensors import safe_open

import narrowcast as nc
from narrowcast.execute import slabs
from narrowcast.io.destination import Destination
from narrowcast.io.occupants import Arrivals

from support import LAYER, assert_same_tensors, file_bytes, llama_config, llama_tensors, save, save_llama, stored


@pytest.fixture
def source(tmp_path):
    items = list(llama_tensors(layers=2).items())
    return save(tmp_path / "src", *(dict(items[start::3]) for start in range(3)), config=llama_config(layers=2))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_index_is_true_and_the_source_untouched(source, out):
    before = file_bytes(source)
    nc.quantize_checkpoint(source, out, "fp8", shard_size="200kB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    homes = {name: file.name for file in out.glob("*.safetensors") for name in stored(file)}
    assert index["weight_map"] == homes and len(set(homes.values())) == 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored(out).values())
    assert file_bytes(source) == before


@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "int8-tensor", "int4", "mxfp6"])
def test_bytes_do_not_depend_on_threads_slabs_kernels_or_sharding(tmp_path, format, monkeypatch):
    sizes = {"hidden": 384, "inner": 640}
    items = list(llama_tensors(**sizes).items())
    nc.quantize_checkpoint(
        save_llama(tmp_path / "one", **sizes), tmp_path / "a", format, scale_rule="search", threads=1
    )
    sharded = save(tmp_path / "two", dict(items[1::2]), dict(items[::2]), config=llama_config(**sizes))
    monkeypatch.setenv("NARROWCAST_KERNELS", "baseline")
    nc.quantize_checkpoint(sharded, tmp_path / "b", format, scale_rule="search", threads=3, max_memory="81MB")
    assert file_bytes(tmp_path / "a") == file_bytes(tmp_path / "b")
    nc.dequantize_checkpoint(tmp_path / "a", tmp_path / "c")
    nc.dequantize_checkpoint(tmp_path / "a", tmp_path / "d", threads=3, max_memory="81MB")
    assert file_bytes(tmp_path / "c") == file_bytes(tmp_path / "d")


def test_a_dry_run_is_exact_and_writes_nothing(source, out):
    (source / "tokenizer.json").write_text("{}")
    plan = nc.quantize_checkpoint(source, out, "nvfp4", dry_run=True, shard_size="100kB")
    assert os.listdir(out.parent) == ["src"]
    nc.quantize_checkpoint(source, out, "nvfp4", shard_size="100kB")
    assert plan["files"] == sorted(os.listdir(out))
    assert plan["output_bytes"] == sum(path.stat().st_size for path in out.iterdir())
    assert sum(tensor["action"] == "quantize" for tensor in plan["tensors"]) == 14


def test_side_files_travel_and_second_copies_do_not(source, out):
    kept = ["tokenizer.json", "tokenizer.model", "chat_template.jinja", "processor_config.json", "modeling_x.py"]
    kept += ["unknown.xyz", "training_args.bin", "2_Dense/model.safetensors", ".gitattributes"]
    left = ["consolidated.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "original/params.json"]
    left += ["onnx/model.onnx", "hf_quant_config.json", "recipe.yaml"]
    for name in kept + left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}" if name.endswith("json") else name)
    report = nc.quantize_checkpoint(source, out, "fp8")
    assert set(file_bytes(out)) == {*kept, "config.json", "model.safetensors"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    assert set(report["left_behind"]) == set(left)


def test_links_become_real_files(source, tmp_path, out):
    (source / "tokenizer.json").write_text("{}")
    (tmp_path / "snapshot").mkdir()
    for file in source.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    nc.quantize_checkpoint(tmp_path / "snapshot", out, "fp8")
    assert (out / "tokenizer.json").is_file() and not any(path.is_symlink() for path in out.iterdir())
    with pytest.raises(nc.NarrowcastError, match="source is never changed"):
        nc.quantize_checkpoint(tmp_path / "snapshot", source, "fp8", overwrite=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(source, tmp_path, out, encoding):
    nc.quantize_checkpoint(source, tmp_path / "clean", "fp8")
    (source / "config.json").write_text(json.dumps(llama_config(layers=2), indent=1), encoding, newline="\r\n")
    nc.quantize_checkpoint(source, out, "fp8")
    assert file_bytes(out) == file_bytes(tmp_path / "clean")


def test_a_lone_file_keeps_its_config_and_metadata(tmp_path, out):
    source = save(tmp_path / "src", llama_tensors(), config=llama_config(), metadata={"license": "MIT"})
    nc.quantize_checkpoint(source / "model.safetensors", tmp_path / "one.safetensors", "int4", block_size=32)
    nc.quantize_checkpoint(source, out, "int4", block_size=32)
    assert_same_tensors(stored(tmp_path / "one.safetensors"), stored(out))
    assert safe_open(tmp_path / "one.safetensors", "pt").metadata()["license"] == "MIT"
    nc.dequantize_checkpoint(tmp_path / "one.safetensors", tmp_path / "dense", dtype="float16")
    assert json.loads((tmp_path / "dense/config.json").read_text()) == llama_config(dtype="float16")
    assert {tensor.dtype for tensor in stored(tmp_path / "dense").values()} == {np.dtype(np.float16)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: None, "missing"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (lambda data: b"PK\x03\x04" + data, "pickle"),
    ],
)
def test_a_damaged_shard_is_named(source, out, damage, message):
    shard = source / "model-00002-of-00003.safetensors"
    data = damage(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)
    with pytest.raises(nc.NarrowcastError, match=f"{shard.name}.*{message}"):
        nc.quantize_checkpoint(source, out, "fp8")


def test_a_missing_shard_is_noticed_without_an_index(source):
    for name in ("model.safetensors.index.json", "model-00003-of-00003.safetensors"):
        (source / name).unlink()
    with pytest.raises(nc.NarrowcastError, match=r"00003-of-00003.*missing"):
        nc.open_checkpoint(source)


@pytest.mark.parametrize("where", ["src", "src/inside", "src/x.safetensors", ".", "link", "link/inside"])
def test_the_output_keeps_away_from_the_source(source, tmp_path, where):
    (tmp_path / "link").symlink_to(source)
    before = file_bytes(source)
    with pytest.raises(nc.NarrowcastError, match="source is never changed"):
        nc.quantize_checkpoint(source, tmp_path / where, "fp8", overwrite=True)
    assert file_bytes(source) == before


def test_overwriting(source, out):
    out.mkdir()
    nc.quantize_checkpoint(source, out, "fp8", shard_size="100kB")
    with pytest.raises(nc.NarrowcastError, match="--overwrite"):
        nc.quantize_checkpoint(source, out, "int8")
    nc.quantize_checkpoint(source, out, "int8", overwrite=True)
    assert sorted(os.listdir(out)) == ["README.md", "config.json", "model.safetensors"]
    assert sorted(os.listdir(out.parent)) == ["out", "src"]


def test_a_folder_that_holds_no_checkpoint_is_never_replaced(source, out):
    out.mkdir()
    for name in ("thesis.tex", "some-lora.safetensors"):
        (out / name).write_text("mine")
    with pytest.raises(nc.NarrowcastError, match="holds no checkpoint"):
        nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    assert (out / "thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("failing", ["write", "fsync", "second rename"])
def test_a_full_disk_keeps_the_old_checkpoint(source, out, monkeypatch, failing):
    nc.quantize_checkpoint(source, out, "fp8")
    before, rename = file_bytes(out), os.rename

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if failing == "second rename":
        monkeypatch.setattr(os, "rename", lambda a, b: (full if a.name.startswith("new") else rename)(a, b))
    else:
        monkeypatch.setattr(*((slabs, "write_at") if failing == "write" else (os, "fsync")), full)
    with pytest.raises(nc.NarrowcastError, match="No space left"):
        nc.quantize_checkpoint(source, out, "int8", overwrite=True)
    assert file_bytes(out) == before


def test_two_runs_do_not_mix(source, out):
    with Destination.of(out, overwrite=False).build(Arrivals) as build:
        (build.folder / "mine").write_text("first")
        with pytest.raises(nc.NarrowcastError, match="Another run"):
            nc.quantize_checkpoint(source, out, "fp8")
    assert file_bytes(out) == {"mine": b"first"}


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int8-tensor"])
def test_a_nan_leaves_no_output(tmp_path, out, format):
    tensors = llama_tensors()
    tensors[LAYER + "mlp.up_proj.weight"][200, 5] = np.nan
    with pytest.raises(nc.NarrowcastError, match=r"^model\.layers\.0\.mlp\.up_proj\.weight: .*\[200, 5\]"):
        nc.quantize_checkpoint(save(tmp_path / "src", tensors), out, format, max_memory="1MB")
    assert os.listdir(tmp_path) == ["src"]


def test_arguments_of_the_wrong_type(tmp_path):
    source = save_llama(tmp_path / "src")
    for src, out, threads, words in (
        (None, tmp_path / "out", 1, "source is a NoneType"),
        (source, None, 1, "output path is None"),
        (source, tmp_path / "out", "2", "'2' threads"),
    ):
        with pytest.raises(nc.NarrowcastError, match=words):
            nc.quantize_checkpoint(src, out, "fp8", threads=threads)


def test_the_recipe_of_a_size_target_is_not_carried_to_a_dense_copy(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "mixed", target_bits=6)
    assert (tmp_path / "mixed/narrowcast-recipe.json").exists()
    assert "narrowcast-recipe.json" in nc.dequantize_checkpoint(tmp_path / "mixed", tmp_path / "dense")["left_behind"]
