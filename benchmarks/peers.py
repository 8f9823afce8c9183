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
    for format in ("q8_0", "q4_0", "mxfp4", "nvfp4"):
        ours = [*NARROWCAST, "quantize", dense, out, "--format", format, "--threads", setting.threads]
        kept = ["--token-embedding-type", "bf16", "--output-tensor-type", "bf16"]
        chosen = ["--tensor-type", f"(attn_[qkv]|attn_output|ffn_(gate|up|down)).weight={format}"]
        theirs = flushed(program, *kept, *chosen, dense, out, "Q8_0", setting.threads)
        peer, plain, default = take_turns([theirs, [*ours, "--scale-rule", "max"], ours], out, setting.rounds)
        ratios = (f"{cost.seconds:.2f} s, {peer.seconds / cost.seconds:.1f} times as fast" for cost in (plain, default))
        rows.append([f"`{format}`", f"{peer.seconds:.1f} s", *ratios])
    remove(dense)
    remove(out)
    return table(["Format", "`llama-quantize`", "narrowcast, `max`", "narrowcast, default rule"], rows)
