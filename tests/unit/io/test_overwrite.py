"""--overwrite replaces the checkpoint's files and keeps every other."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

import narrowcast as nc

from support import file_bytes, llama_tensors, save, save_llama, weight

MINE = {
    ".git/HEAD": b"ref: refs/heads/main",
    "notes.txt": b"mine",
    "recipe.yaml": b"method: fp8",
    "model.gguf": b"converted by another tool",
    "finetune/config.json": b"{}",
    "finetune/model.safetensors": b"weeks of training",
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def source(tmp_path):
    return write(save_llama(tmp_path / "src"), {"tokenizer.json": b"{}", "README.md": b"card"})


@pytest.fixture
def new(source, tmp_path):
    nc.quantize_checkpoint(source, tmp_path / "new", "fp8")
    return file_bytes(tmp_path / "new")


@pytest.fixture
def out(source, tmp_path):
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", layout="modelopt", shard_size="60kB")
    return write(tmp_path / "out", MINE | {"chat_template.jinja": b"of the old model"})


def test_other_files_stay_where_they_are(source, out, new):
    folder = (out / "finetune").stat().st_ino
    plan = nc.quantize_checkpoint(source, out, recipe=out / "recipe.yaml", overwrite=True, dry_run=True)
    report = nc.quantize_checkpoint(source, out, recipe=out / "recipe.yaml", overwrite=True)
    assert file_bytes(out) == new | MINE and (out / "finetune").stat().st_ino == folder
    assert report["kept"] == [".git/", "finetune/", "model.gguf", "notes.txt", "recipe.yaml"]
    assert {"hf_quant_config.json", "chat_template.jinja"} < set(plan["replaced"]) <= set(report["replaced"])
    assert report["warnings"] == [] and sorted(os.listdir(out.parent)) == ["new", "out", "src"]


def test_an_edited_card_is_kept_and_an_adapter_is_warned_of(source, out, new):
    mine = {"README.md": b"my own card", "style.safetensors": b"an adapter"}
    report = nc.quantize_checkpoint(source, write(out, mine), "fp8", overwrite=True)
    assert file_bytes(out) == new | MINE | mine
    card, adapter = report["warnings"]
    assert card.startswith("README.md differs") and adapter.endswith("style.safetensors.")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_move_loses_nothing_and_the_same_command_finishes(source, out, new, tmp_path):
    before, states = shutil.copytree(out, tmp_path / "before"), []
    for point in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(before, out)
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def guarded(real, calls=calls, point=point):
                return lambda *given, **named: os._exit(9) if next(calls) == point else real(*given, **named)

            os.rename, os.unlink, os.rmdir = map(guarded, (os.rename, os.unlink, os.rmdir))
            try:
                nc.quantize_checkpoint(source, out, "fp8", overwrite=True, threads=1)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        found = file_bytes(out)
        assert found | MINE == found, point
        states.append("old" if found == file_bytes(before) else "new" if found == new | MINE else "between")
        if states[-1] == "between":
            assert "config.json" not in found and not nc.check_checkpoint(out)["ok"], point
        nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
        assert file_bytes(out) == new | MINE and not list(tmp_path.glob(".*")), point
    assert set(states) == {"old", "between", "new"}


def test_a_failed_move_puts_the_old_checkpoint_back(source, out, monkeypatch):
    before, rename = file_bytes(out), os.rename

    def failing(origin, target):
        if target == out / "config.json" and origin.parent.name.startswith("new"):
            raise OSError(28, "No space left on device")
        rename(origin, target)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(nc.NarrowcastError, match="No space left"):
        nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    assert file_bytes(out) == before


@pytest.mark.parametrize(
    "shelf",
    [
        {"model.gguf": b"one", "finetune/model.safetensors": b"two"},
        {"config.json": b'{"model_type": "llama"}', "a.safetensors": b"one", "b.safetensors": b"two"},
        {"config.json": b'{"theme": "dark"}', "flux.safetensors": b"one", "model.safetensors": b"two"},
        {"config.json": b'{"model_type": "llama"}', "pytorch_model.bin": b"one", "lora.safetensors": b"two"},
        {"config.json": b'{"model_type": "llama"}', "mmproj-F16.gguf": b"one"},
        {"diffusion_pytorch_model.safetensors": b"one", "flux.safetensors": b"two"},
        {"model.safetensors": b"one", "diffusion_pytorch_model.safetensors": b"two"},
    ],
)
def test_a_shelf_whose_checkpoint_cannot_be_told_is_refused(source, tmp_path, shelf):
    out = write(tmp_path / "shelf", shelf)
    with pytest.raises(nc.NarrowcastError, match="no checkpoint that can be told from its other files"):
        nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    assert file_bytes(out) == shelf


def test_the_inputs_of_a_run_are_never_replaced(source, out, tmp_path):
    (out / "narrowcast-recipe.json").write_text('{"method": "fp8"}')
    nc.quantize_checkpoint(source, out, recipe=out / "narrowcast-recipe.json", overwrite=True)
    assert (out / "narrowcast-recipe.json").read_text() == '{"method": "fp8"}'
    with pytest.raises(nc.NarrowcastError, match=r"config\.json is an input of this run"):
        nc.quantize_checkpoint(source, out, recipe=out / "config.json", overwrite=True)
    maxima = {f"{name.removesuffix('.weight')}.input_absmax": weight(1) ** 2 + 1 for name in llama_tensors()}
    statistics = save(tmp_path / "statistics", maxima) / "model.safetensors"
    with pytest.raises(nc.NarrowcastError, match="is an input of this run"):
        nc.quantize_checkpoint(source, statistics, "fp8-tensor", activation_stats=statistics, overwrite=True)


def pipeline(folder, *parts):
    for part in parts:
        save(folder / part, {"blocks.0.attn.to_q.weight": weight(64, 64)}, config={"_class_name": "Model"})
    (folder / "model_index.json").write_text(json.dumps({part: ["diffusers", "Model"] for part in parts}))
    return folder


def test_a_pipeline_is_replaced_part_by_part_and_never_through_a_link(tmp_path):
    source, out = (
        pipeline(tmp_path / "src", "transformer", "vae"),
        pipeline(tmp_path / "out", "transformer", "vae", "old"),
    )
    shared = (out / "vae").rename(tmp_path / "shared-vae")
    (out / "vae").symlink_to(shared)
    mine, before = {"transformer/notes.txt": b"mine", "loras/a.safetensors": b"mine"}, file_bytes(shared)
    nc.quantize_checkpoint(source, tmp_path / "new", "int8")
    nc.quantize_checkpoint(source, write(out, mine), "int8", overwrite=True)
    assert file_bytes(out) == file_bytes(tmp_path / "new") | mine and file_bytes(shared) == before
    assert not (out / "old").exists()


def test_another_model_in_the_place_of_a_new_component_is_refused(out, tmp_path):
    save(out / "transformer", {"w": weight(4)}, config={"_class_name": "Mine"})
    with pytest.raises(nc.NarrowcastError, match=r"transformer/config\.json is no part of the checkpoint"):
        nc.quantize_checkpoint(pipeline(tmp_path / "pipe", "transformer"), out, "int8", overwrite=True)


def test_files_that_their_owner_restored_are_not_taken_for_finished_ones(source, out, new, monkeypatch):
    nc.quantize_checkpoint(save_llama(out.with_name("other"), dtype="float16"), out, "fp8", overwrite=True)
    before, rename = file_bytes(out), os.rename

    def stop_before_the_config(origin, target):
        if target == out / "config.json":
            raise SystemExit
        rename(origin, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", stop_before_the_config)
        patch.setattr("narrowcast.io.exchange.undo", lambda *_: None)  # as after a kill
        nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    write(out, before | {"model.safetensors": bytes(len(new["model.safetensors"]))})
    nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    assert file_bytes(out) == new | MINE


def test_a_new_clone_from_inside_it(source, new, tmp_path, monkeypatch):
    mine = {".git/HEAD": b"main", ".gitattributes": b"*.safetensors filter=lfs"}
    monkeypatch.chdir(write(tmp_path / "clone", mine))
    for _ in range(2):
        nc.quantize_checkpoint(source, ".", "fp8", overwrite=True)
    assert file_bytes(Path.cwd()) == new | mine


def test_a_private_folder_stays_private(source, new, tmp_path):
    (tmp_path / "new").chmod(0o700)
    nc.quantize_checkpoint(source, tmp_path / "new", "int8", overwrite=True)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700
