"""The same checkpoint through llmcompressor and llama-quantize."""

import importlib.util
import shutil
import statistics
import sys
from pathlib import Path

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


def native_llama_cpp(name: str) -> str:
    """One of its programs. A build for any processor is several times as slow, and so is no peer."""
    if not (program := shutil.which(name)):
        raise MissingInputError(f"{name} is not on the PATH")
    cache = Path(program).resolve().parents[1] / "CMakeCache.txt"
    if not (cache.exists() and "GGML_NATIVE:BOOL=ON" in cache.read_text()):
        raise MissingInputError(f"{program} is not in the folder of a build with GGML_NATIVE=ON")
    return program


def llama_quantize(setting: Setting) -> str:
    program = native_llama_cpp("llama-quantize")
    dense, out, rows = setting.work / "dense.gguf", setting.work / "out.gguf", []
    measure([*NARROWCAST, "convert", setting.checkpoint, dense, "--layout", "gguf"], dense)
    for preset in ("Q8_0", "Q4_0", "Q4_K_M", "Q6_K", "IQ4_XS"):
        rounds = 2 * setting.rounds if preset.endswith("_0") else 1  # the others take it up to a minute
        commands = [[*NARROWCAST, "quantize", dense, out, "--format", preset, "--threads", setting.threads]]
        commands.append(flushed(program, dense, out, preset, setting.threads))
        ours, peer = take_turns(commands, out, rounds)
        figures = (f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in (ours, peer))
        rows.append([f"`{preset}`", *figures, f"{peer.seconds / ours.seconds:.1f}"])
    remove(dense)
    return table(["Preset", "narrowcast", "`llama-quantize`", "Times as fast"], rows)
