"""The same checkpoint through llmcompressor and llama-quantize."""

import importlib.util
import shutil
import statistics
import sys

from commands import quantize
from setting import MissingInputError, Setting
from timing import NARROWCAST, flushed, measure, remove, table, take_turns

_PRESETS = {"fp8-block": "FP8_BLOCK", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}
_MODEL_FREE_PTQ = """
import os, sys, time
from llmcompressor import model_free_ptq
source, out, scheme, threads, report = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, out, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], max_workers=int(threads),
               device="cpu")
os.sync()
open(report, "w").write(str(time.perf_counter() - start))
"""


def require_llmcompressor() -> None:
    if importlib.util.find_spec("llmcompressor") is None:
        raise MissingInputError("it needs the 'bench' extra")


def llmcompressor(setting: Setting) -> str:
    """Its one run, without its imports, lies between runs of ours."""
    require_llmcompressor()
    out, report, rows = setting.work / "out", setting.work / "seconds", []
    for format, preset in _PRESETS.items():
        peer = [sys.executable, "-c", _MODEL_FREE_PTQ, setting.checkpoint, out, preset, setting.threads, report]
        (before,) = take_turns([quantize(setting, out, format)], out, setting.rounds)
        memory = measure(peer, out).megabytes
        (after,) = take_turns([quantize(setting, out, format)], out, setting.rounds)
        ours, theirs = statistics.mean([before.seconds, after.seconds]), float(report.read_text())
        figures = f"{ours:.2f} s, {after.megabytes:.0f} MB", f"{theirs:.1f} s, {memory:.0f} MB", f"{theirs / ours:.1f}"
        rows.append([f"`{format}`", *figures])
    remove(out)
    return table(["Format", "narrowcast", "`model_free_ptq`", "Times as fast"], rows)


def llama_quantize(setting: Setting) -> str:
    if not (program := shutil.which("llama-quantize")):
        raise MissingInputError("llama-quantize is not on the PATH")
    dense, out, rows = setting.work / "dense.gguf", setting.work / "out.gguf", []
    measure([*NARROWCAST, "convert", setting.checkpoint, dense, "--layout", "gguf"], dense)
    for preset in ("Q8_0", "Q4_0", "Q4_K_M", "Q6_K", "IQ4_XS"):
        ours = [*NARROWCAST, "quantize", dense, out, "--format", preset, "--threads", setting.threads]
        # Its one run lies between runs of ours, and finds the output's memory as warm as they do.
        (before,) = take_turns([ours], out, 1)
        measure(ours, out)
        peer = measure(flushed(program, dense, out, preset, setting.threads), out)
        (after,) = take_turns([ours], out, 1)
        seconds = statistics.mean([before.seconds, after.seconds])
        figures = f"{seconds:.2f} s, {after.megabytes:.0f} MB", f"{peer.seconds:.1f} s, {peer.megabytes:.0f} MB"
        rows.append([f"`{preset}`", *figures, f"{peer.seconds / seconds:.1f}"])
    remove(dense)
    remove(out)
    return table(["Preset", "narrowcast", "`llama-quantize`", "Times as fast"], rows)
