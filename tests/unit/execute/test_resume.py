"""Runs that are killed, or whose writes fail, at many points."""

import errno
import itertools
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.execute import journal, slabs
from narrowcast.io.destination import Destination

from support import file_bytes, llama_tensors, save, save_llama

OPTIONS = {"shard_size": "40kB", "overwrite": True, "threads": 1}
# Every call that changes what is on disk, or that says it is safe there.
POINTS = [(slabs, "write_at"), (os, "fsync"), (os, "rename"), (os, "rmdir")]


@pytest.fixture
def job(tmp_path):
    source, out = save_llama(tmp_path / "src"), tmp_path / "out"
    (source / "tokenizer.json").write_text("{}")
    for name, format in (("old", "int8"), ("new", "nvfp4")):
        nc.quantize_checkpoint(source, tmp_path / name, format, **OPTIONS)
    return SimpleNamespace(
        source=source,
        out=out,
        old=file_bytes(tmp_path / "old"),
        new=file_bytes(tmp_path / "new"),
        run=lambda format="nvfp4", **changes: nc.quantize_checkpoint(source, out, format, **OPTIONS | changes),
    )


def fail_at(patch, point, failure):
    calls = itertools.count()

    def guarded(real):
        return lambda *args, **keywords: failure() if next(calls) == point else real(*args, **keywords)

    for module, name in POINTS:
        patch.setattr(module, name, guarded(getattr(module, name)))


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def ctrl_c():
    raise KeyboardInterrupt


def attempt(job, point, how):
    """Whether the run met its failure."""
    if how == "kill":
        if (child := os.fork()) == 0:
            try:
                fail_at(pytest.MonkeyPatch(), point, lambda: os.kill(os.getpid(), 9))
                job.run()
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0
    with pytest.MonkeyPatch.context() as patch:
        fail_at(patch, point, how)
        try:
            job.run()
        except (nc.NarrowcastError, KeyboardInterrupt):
            return True
    return False


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["kill", full_disk, ctrl_c])
def test_every_failure_leaves_old_new_or_nothing_and_resumes(job, tmp_path, how):
    resumed = []
    for point in itertools.count():
        shutil.rmtree(job.out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", job.out)
        if not attempt(job, point, how):
            break
        assert not job.out.exists() or file_bytes(job.out) in (job.old, job.new), point
        resumed.append(job.run()["resumed_files"])
        assert file_bytes(job.out) == job.new, point
        assert sorted(os.listdir(tmp_path)) == ["new", "old", "out", "src"]
    assert len(resumed) > 40 and max(resumed) == len(job.new) - 2  # all but the config and the index


@pytest.mark.parametrize("change", ["source", "recipe", "version"])
def test_a_change_starts_afresh_and_says_so(job, tmp_path, monkeypatch, change):
    assert attempt(job, 28, ctrl_c)
    options = {"scale_rule": "max"} if change == "recipe" else {}
    if change == "source":
        save(job.source, {name: -value for name, value in llama_tensors().items()})
    elif change == "version":
        monkeypatch.setattr(journal, "VERSION", "99")
    report = job.run(**options)
    assert report["resumed_files"] == 0 and f"the {change} has changed" in report["warnings"][0]
    nc.quantize_checkpoint(job.source, tmp_path / "unbroken", "nvfp4", **OPTIONS, **options)
    assert file_bytes(job.out) == file_bytes(tmp_path / "unbroken")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_finished_shard_that_vanished_is_not_trusted_again(job, tmp_path):
    assert attempt(job, 28, ctrl_c)
    min((tmp_path / ".out.narrowcast-partial").glob("new*/model-*")).unlink()
    if (child := os.fork()) == 0:  # killed when that shard has its full size again, and no values yet
        try:
            slabs.write_at = lambda *_: os.kill(os.getpid(), 9)
            job.run()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    assert job.run()["resumed_files"] > 1 and file_bytes(job.out) == job.new


def test_a_source_that_changes_midway_is_not_published(job):
    with pytest.raises(nc.NarrowcastError, match="changed while it was being read"):
        job.run(progress=lambda *_: os.utime(job.source / "model.safetensors", (1, 1)))
    assert not job.out.exists()


def test_data_is_flushed_before_it_is_published(job, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    job.run()
    assert {path.stat().st_ino for path in (job.out, *job.out.iterdir())} <= set(events[: events.index("rename")])
    assert events[-1] == job.out.parent.stat().st_ino


def test_too_little_space_is_refused_before_the_start(job, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(nc.NarrowcastError, match="its disk has 1,000 free"):
        job.run()
    assert sorted(os.listdir(tmp_path)) == ["new", "old", "src"]


def test_a_read_only_output(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(nc.NarrowcastError, match=r"Cannot write .*out: Read-only.*folder that you can write to"):
        job.run()


def test_the_plan_says_where_a_weight_is_needed_whole(job):
    plan = job.run("int4", layout="awq", dry_run=True, max_memory="80MB")
    assert all(tensor["whole"] == (tensor["action"] == "quantize") for tensor in plan["tensors"])
    assert "cannot be cut finer" in plan["warnings"][-1]


def test_other_kv_cache_statistics_start_afresh(job, tmp_path):
    def run(maximum, out=job.out):
        measured = {"model.layers.0.mlp.up_proj.input_absmax": np.float32([1])}
        measured |= {f"model.layers.0.self_attn.{kind}_absmax": np.float32([maximum]) for kind in "kv"}
        statistics = save(tmp_path / "statistics", measured, metadata={"narrowcast.statistics_version": "1"})
        options = {"activation_stats": statistics / "model.safetensors", "kv_cache": "fp8"}
        return nc.quantize_checkpoint(job.source, out, "fp8", **options, **OPTIONS)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Destination, "_publish", lambda *_: ctrl_c())
        run(3.0)
    assert run(5.0)["resumed_files"] == 0
    run(5.0, tmp_path / "unbroken")
    assert file_bytes(job.out) == file_bytes(tmp_path / "unbroken")


def test_a_straggler_of_an_earlier_run_reaches_no_file_of_the_next(job, monkeypatch):
    tasks, write_at = [], slabs.write_at

    def stall(*task):
        if task[0].name.startswith("model-00003"):
            tasks.append((task[0], open(task[0], "r+b", buffering=0)))  # noqa: SIM115 (it outlives its run)
            raise KeyboardInterrupt
        write_at(*task)

    def wake(done, total):
        path, stream = tasks[0]
        assert not path.parent.exists()
        os.pwrite(stream.fileno(), b"stale" * 200, 1000)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(slabs, "write_at", stall)
        job.run()
    assert job.run(progress=wake)["resumed_files"] == 3 and file_bytes(job.out) == job.new
    tasks[0][1].close()


def test_the_first_release_left_its_work_in_a_folder_named_new(job, tmp_path):
    assert attempt(job, 28, ctrl_c)
    (folder,) = (tmp_path / ".out.narrowcast-partial").glob("new*")
    folder.rename(folder.with_name("new"))
    assert job.run()["resumed_files"] > 1 and file_bytes(job.out) == job.new


def test_an_interruption_after_publishing_says_so(job, monkeypatch):
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda *paths: (rename(*paths), ctrl_c()))
    with pytest.raises(KeyboardInterrupt, match="was written whole"):
        job.run()
    assert file_bytes(job.out) == job.new


def test_a_run_that_saved_its_statistics_can_be_repeated(job, tmp_path, monkeypatch):
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": list(range(64))}))
    options = {"calibrate": tmp_path / "ids.jsonl", "calibration_windows": 2, "calibration_length": 32}
    options |= {"calibration_level": "search", "save_stats": tmp_path / "stats.safetensors", "overwrite": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(slabs, "write_at", lambda *_: ctrl_c())
        job.run(**options)
    assert options["save_stats"].exists() and job.run(**options)["quantized_layers"] == 7
    shutil.rmtree(job.out)
    with pytest.raises(nc.NarrowcastError, match=r"stats\.safetensors exists"):
        job.run(**options)
