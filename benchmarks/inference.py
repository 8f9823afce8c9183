"""Packed linear layers against torch's BF16, and SmolLM2's tokens per second beside llama.cpp.

python benchmarks/inference.py [--llama-bench PATH] [--layers-only]
"""

import argparse
import copy
import functools
import json
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from timing import alternate, print_table

import narrowcast as nc
from narrowcast import kernels
from narrowcast.formats.table import FORMATS
from narrowcast.torch import QuantLinear, load_model

ROWS, COLS = 14336, 4096
LAYERS = 4  # of each format; and every other contender's pass runs between two of its own, which empties any cache
MANY_TOKENS = 512
LEAST_SPEEDUP = {4: 2.0, 8: 1.4}
MOST_SLOWDOWN = 1.25
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
GGUF_FORMATS = ("q8_0", "q4_0", "mxfp4", "nvfp4")


def through(layers: list[torch.nn.Module], inputs: torch.Tensor) -> None:
    for layer in layers:
        layer(inputs)


def layer_table() -> None:
    dense = torch.nn.utils.skip_init(torch.nn.Linear, COLS, ROWS, bias=False, dtype=torch.bfloat16)
    dense.weight.copy_((torch.randn(ROWS // 14, COLS) * 0.02).repeat(14, 1))
    first = {"bfloat16": dense} | {name: QuantLinear.from_linear(dense, name, scale_rule="max") for name in FORMATS}
    layers = {name: [layer, *(copy.deepcopy(layer) for _ in range(LAYERS - 1))] for name, layer in first.items()}
    token, tokens = (torch.randn(count, COLS).bfloat16() for count in (1, MANY_TOKENS))
    one = alternate({name: functools.partial(through, own, token) for name, own in layers.items()}, 15)
    many = alternate({name: functools.partial(layer, tokens) for name, layer in first.items()}, 5)

    rows = []
    for name in layers:
        speedup, slowdown = one["bfloat16"] / one[name], many[name] / many["bfloat16"]
        least = LEAST_SPEEDUP.get(FORMATS[name].element.bits, 1) if name in FORMATS else None
        verdict = "" if least is None else "yes" if speedup >= least and slowdown <= MOST_SLOWDOWN else "NO"
        times = f"{one[name] / LAYERS * 1e3:.2f}", f"{speedup:.2f}", f"{many[name] * 1e3:.0f}", f"{slowdown:.2f}"
        rows.append([name, *times, verdict])
    header = [
        f"{ROWS}x{COLS}",
        "1 token, ms",
        "times as fast",
        f"{MANY_TOKENS} tokens, ms",
        "times as slow",
        "on target",
    ]
    print_table(header, rows)


def llama_cpp(program: str | None, file: Path) -> str:
    if program is None:
        return "not found"
    options = ["-p", "0", "-n", str(NEW_TOKENS), "-r", "3", "-t", str(torch.get_num_threads()), "-o", "json"]
    done = subprocess.run([program, "-m", file, *options], capture_output=True, text=True, check=True)
    return f"{json.loads(done.stdout)[0]['avg_ts']:.0f}"


def model_table(program: str | None, folder: Path) -> None:
    source = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    files = {name: folder / f"{name}.gguf" for name in ("bfloat16", *GGUF_FORMATS)}
    nc.convert_checkpoint(source, files["bfloat16"], "gguf")
    models = {"bfloat16": transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)}
    for name in GGUF_FORMATS:
        nc.quantize_checkpoint(source, files[name], name)
        models[name] = load_model(files[name], dtype=torch.bfloat16)
    nc.quantize_checkpoint(source, folder / "fp8", "fp8")
    models["fp8, activations off"] = load_model(folder / "fp8", quantize_activations=False)
    models["fp8, activations on"] = load_model(folder / "fp8")

    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    start = torch.ones((1, 1), dtype=torch.long)
    seconds = alternate({name: functools.partial(m.generate, start, **options) for name, m in models.items()}, 3)
    rows = [
        [
            name,
            f"{NEW_TOKENS / seconds[name]:.0f}",
            f"{seconds['bfloat16'] / seconds[name]:.2f}",
            llama_cpp(program, files[name]) if name in files else "",
        ]
        for name in models
    ]
    print_table(["SmolLM2-135M", "transformers, tokens/s", "times BF16", "llama.cpp, tokens/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default=shutil.which("llama-bench"), help="llama.cpp's benchmark program")
    parser.add_argument("--layers-only", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{kernels.active_name()} kernels, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        layer_table()
        if not arguments.layers_only:
            model_table(arguments.llama_bench, Path(folder))


if __name__ == "__main__":
    main()
