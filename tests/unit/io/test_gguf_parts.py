"""A GGUF output of several files: its parts and its projector appear, resume and are replaced together."""

import itertools
import os
import shutil

import pytest
from gguf_judges import fields, typed_fields

import narrowcast as nc
from narrowcast import cli
from narrowcast.execute import shard_files

from support import assert_same_tensors, decoded, file_bytes, save, save_llama, weight

MINE = {"notes.txt": b"mine", "out-1-of-2.gguf": b"other", "out-q4-00001-of-00002.gguf": b"another", "about.gguf": b"a"}


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "models").mkdir()
    for name, data in MINE.items():
        (tmp_path / "models" / name).write_bytes(data)
    return tmp_path / "models/out.gguf"


def write(source, out, format="q8_0", **options):
    return nc.quantize_checkpoint(source, out, format, layout="gguf", threads=1, **options)


def own_files(out):
    return sorted(set(os.listdir(out.parent)) - set(MINE))


def test_parts_have_llama_cpps_names_and_keys_and_keep_to_the_size(source, out, capsys):
    assert cli.run(["quantize", str(source), str(out), "--format", "q8_0", "--shard-size", "80kB"]) == 0
    names = [f"out-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    assert own_files(out) == names and all(out.with_name(name).stat().st_size <= 80_000 for name in names)
    assert names[0] in "".join(capsys.readouterr().out.partition("For llama.cpp")[2].split())
    for number, name in enumerate(names):
        assert typed_fields(out.with_name(name), "split.") == {
            "split.no": bytes([2, 0, 0, 0, number, 0]),  # uint16
            "split.count": bytes([2, 0, 0, 0, 3, 0]),
            "split.tensors.count": bytes([5, 0, 0, 0, 12, 0, 0, 0]),  # int32
        }
        assert ("general.architecture" in fields(out.with_name(name))) == (number == 0)


@pytest.mark.parametrize("name", ["out.gguf", "folder"])
def test_the_summary_names_what_exists_and_any_part_reads_as_the_whole(source, tmp_path, name):
    write(source, tmp_path / "whole.gguf")
    planned = write(source, tmp_path / name, shard_size="80kB", dry_run=True)
    report = write(source, tmp_path / name, shard_size="80kB")
    folder = tmp_path if name == "out.gguf" else tmp_path / name
    parts = sorted(folder.glob("*-of-00003.gguf"))
    assert report["model_file"] == str(parts[0]) and report["output"] == str(parts[0] if folder == tmp_path else folder)
    assert all((folder / file).is_file() for file in report["files"]) and planned["files"] == report["files"]
    for part in parts:
        assert_same_tensors(decoded(part), decoded(tmp_path / "whole.gguf"))
    parts[1].unlink()
    with pytest.raises(nc.NarrowcastError, match=f"{parts[1].name}: This shard is missing"):
        decoded(parts[0])


def test_what_fits_or_must_be_whole_is_one_file(source, out, tmp_path):
    assert write(source, out, shard_size="1MB")["files"] == ["out.gguf"] and "split.count" not in fields(out)
    tensors = {f"double_blocks.{n}.img_attn.proj.weight": weight(128, 128) for n in range(3)}
    report = write(save(tmp_path / "flux", tensors), tmp_path / "flux.gguf", shard_size="20kB")
    assert report["files"] == ["flux.gguf"] and "--shard-size is not applied" in " ".join(report["warnings"])


@pytest.mark.parametrize("name", ["out.gguf", "folder"])
def test_overwriting_leaves_no_stale_file_and_loses_no_other(source, out, name):
    target = out.with_name(name)
    folder, before = target if name == "folder" else out.parent, []
    for size in (None, "50kB", "80kB", None):
        if before:
            with pytest.raises(nc.NarrowcastError, match="already exists"):
                write(source, target, shard_size=size)
        report = write(source, target, shard_size=size, overwrite=True)
        for other, data in () if before else MINE.items():
            (folder / other).write_bytes(data)
        assert report["replaced"] == before and sorted(os.listdir(folder)) == sorted([*report["files"], *MINE])
        assert file_bytes(folder) | MINE == file_bytes(folder)
        before = report["files"]


def test_what_is_not_ours_to_replace(source, out):
    write(source, out, shard_size="80kB")
    part = out.with_name("out-00002-of-00003.gguf")
    with pytest.raises(nc.NarrowcastError, match="is an input of this run"):
        write(part, out, "q4_0", overwrite=True)
    assert write(part, out.with_name("beside.gguf"), "q4_0")["files"] == ["beside.gguf"]

    out.with_name("mmproj-out.gguf").write_bytes(b"fetched apart")
    report = write(source, out, overwrite=True)
    assert report["kept"] == ["mmproj-out.gguf"] and "may not be the new model's" in report["warnings"][-1]
    part.mkdir()
    with pytest.raises(nc.NarrowcastError, match="is a folder"):
        write(source, out, overwrite=True)


def test_a_stranger_of_the_same_name_is_not_left_beside_the_parts(source, tmp_path):
    nc.quantize_checkpoint(source, tmp_path / "folder", "fp8")
    (tmp_path / "folder/model.gguf").write_bytes(b"converted by another tool")
    with pytest.raises(nc.NarrowcastError, match=r"model\.gguf is no part of the checkpoint"):
        write(source, tmp_path / "folder", shard_size="80kB", overwrite=True)


def test_finished_parts_are_resumed(source, out, tmp_path, monkeypatch):
    write(source, tmp_path / "unbroken/out.gguf", shard_size="80kB")
    create = shard_files.create

    def interrupted(path, *rest):
        if path.name.startswith("out-00003"):
            raise KeyboardInterrupt
        create(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_files, "create", interrupted)
        write(source, out, shard_size="80kB")
    assert own_files(out) == [".out.gguf.narrowcast-partial"]
    assert write(source, out, shard_size="80kB")["resumed_files"] == 2
    assert file_bytes(out.parent) == file_bytes(tmp_path / "unbroken") | MINE


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("old_size", "new_size"), [(None, "80kB"), ("60kB", None), ("60kB", "80kB")])
def test_a_kill_at_any_move_loses_nothing(source, out, tmp_path, old_size, new_size):
    write(source, out, "q4_0", shard_size=old_size)
    write(source, tmp_path / "new/out.gguf", shard_size=new_size)
    old, new = file_bytes(shutil.copytree(out.parent, tmp_path / "old")), file_bytes(tmp_path / "new") | MINE
    states = set()
    for point in itertools.count():
        shutil.rmtree(out.parent)
        shutil.copytree(tmp_path / "old", out.parent)
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def guarded(real, calls=calls, point=point):
                return lambda *given, **named: os._exit(9) if next(calls) == point else real(*given, **named)

            os.rename, os.unlink = map(guarded, (os.rename, os.unlink))
            try:
                write(source, out, shard_size=new_size, overwrite=True)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        found = {path.name: path.read_bytes() for path in out.parent.iterdir() if path.is_file()}
        states.add(state := "old" if found == old else "new" if found == new else "between")
        if state == "between":
            assert not any(name == out.name or name.startswith("out-00001") for name in found), point
            with pytest.raises(nc.NarrowcastError, match="A run was stopped"):
                decoded(out)
            with pytest.raises(nc.NarrowcastError, match="already exists"):  # by then the old model is back
                write(source, out, shard_size=new_size)
            assert {name: out.with_name(name).read_bytes() for name in old} == old
        write(source, out, shard_size=new_size, overwrite=True)
        assert file_bytes(out.parent) == new, point
    assert states == {"old", "between", "new"}
