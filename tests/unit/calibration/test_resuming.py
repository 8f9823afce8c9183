"""An interrupted calibration goes on where it was, to the same bytes."""

import itertools
import signal
import subprocess
import sys

import pytest

import narrowcast as nc
from narrowcast.calibration.drivers import resuming
from narrowcast.execute.work import WorkStore

from support import file_bytes
from tiny_language import save_model

W4A4 = {"format": "nvfp4", "activations": "static", "kv_cache": "fp8", "threads": 1}
W4A4 |= {"calibrate": "self", "calibration_windows": 16, "calibration_length": 32}
KILLED = """
import os, signal, sys
import narrowcast as nc

def progress(done, total):
    if done > 0.7 * total:
        os.kill(os.getpid(), signal.SIGKILL)

nc.quantize_checkpoint(*sys.argv[1:], progress=progress, **{!r})
"""


@pytest.fixture
def records(monkeypatch):
    """The names of those that are stored. Storing the one with the number `stop` is interrupted."""

    class Records(list):
        stop = None

    names, put = Records(), WorkStore.put

    def counting(store, name, arrays):
        if len(names) == names.stop:
            names.stop = None
            raise KeyboardInterrupt
        names.append(name)
        return put(store, name, arrays)

    monkeypatch.setattr(WorkStore, "put", counting)
    return names


def interrupted(records, stop, source, out, **options):
    records.clear()
    records.stop = stop
    with pytest.raises(KeyboardInterrupt):
        nc.quantize_checkpoint(source, out, **options)
    assert not out.exists()
    records.clear()


@pytest.mark.parametrize(("kind", "stride"), [("llama", 5), ("mixtral", 23)])
def test_at_any_point(kind, stride, records, tmp_path):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=3, num_local_experts=2)
    nc.quantize_checkpoint(source, tmp_path / "whole", **W4A4)
    count = len(records)
    for stop in range(1, count, stride):
        interrupted(records, stop, source, out := tmp_path / str(stop), **W4A4)
        report = nc.quantize_checkpoint(source, out, **W4A4)
        assert file_bytes(out) == file_bytes(tmp_path / "whole"), stop
        assert report["calibration"]["resumed"] and len(records) <= count - stop + 2, stop
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("level", ["feedback", "search"])
def test_in_batches(level, llama, text, records, small_batches, tmp_path):
    options = W4A4 | {"calibrate": text, "calibration_windows": 4, "calibration_level": level}
    nc.quantize_checkpoint(llama, tmp_path / "whole", **options)
    for stop in range(2, len(records), 7):
        interrupted(records, stop, llama, out := tmp_path / str(stop), **options)
        nc.quantize_checkpoint(llama, out, **options)
        assert file_bytes(out) == file_bytes(tmp_path / "whole"), stop


@pytest.mark.parametrize(
    "options", [{"calibration_level": "search"}, {"target_bits": 7}, {"format": "affine4", "kv_cache": None}]
)
def test_other_kinds_of_run(options, llama, text, records, tmp_path):
    options = W4A4 | {"calibrate": text, "activations": None} | options
    nc.quantize_checkpoint(llama, tmp_path / "whole", **options)
    for stop in (3, len(records) - 1):
        interrupted(records, stop, llama, out := tmp_path / str(stop), **options)
        nc.quantize_checkpoint(llama, out, **options)
        assert file_bytes(out) == file_bytes(tmp_path / "whole")


def test_blocks_that_share_keys_are_run_again_with_the_layers_that_were_kept(records, tmp_path, monkeypatch):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    sizes = {"num_hidden_layers": 4, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16}
    source, options = save_model(tmp_path / "source", "gemma4_text", **kinds, **sizes), W4A4 | {"kv_cache": None}
    nc.quantize_checkpoint(source, tmp_path / "whole", **options)
    stop = records.index("feedback-findings-2")
    later = [name for name in records[stop:] if name.startswith("fitted")]
    interrupted(records, stop, source, tmp_path / "out", **options)
    answers, ask = [], resuming._hands_on_only_states
    monkeypatch.setattr(resuming, "_hands_on_only_states", lambda *given: answers.append(ask(*given)) or answers[-1])
    nc.quantize_checkpoint(source, tmp_path / "out", **options)
    assert answers == [False] and [name for name in records if name.startswith("fitted")] == later
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "whole")


@pytest.mark.parametrize("change", [{"calibration_windows": 8}, {"smoothing": "off"}, {"calibrate": None}])
def test_other_settings_start_afresh(change, llama, records, tmp_path):
    other = W4A4 | change if change.get("calibrate", True) else {"format": "nvfp4"}
    nc.quantize_checkpoint(llama, tmp_path / "whole", **other)
    interrupted(records, 20, llama, tmp_path / "out", **W4A4)
    assert "was not resumed" in nc.quantize_checkpoint(llama, tmp_path / "out", **other)["warnings"][0]
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "whole")


def test_a_killed_process(llama, tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED.format(W4A4), llama, tmp_path / "out"], capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    whole, rest = [], []
    nc.quantize_checkpoint(llama, tmp_path / "whole", progress=lambda *at: whole.append(at[0] / at[1]), **W4A4)
    nc.quantize_checkpoint(llama, tmp_path / "out", progress=lambda *at: rest.append(at[0] / at[1]), **W4A4)
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "whole")
    assert all(a <= b for a, b in itertools.pairwise(whole)) and whole[0] < 0.1 and whole[-1] == 1
    assert rest[0] > 0.7
