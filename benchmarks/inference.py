"""Packed linear layers against torch's BF16, and tokens per second beside llama.cpp."""

import copy
import functools
import itertools
import json
import statistics
import subprocess
import time
import warnings
from pathlib import Path

from peers import native_llama_cpp
from setting import Setting
from timing import alternate, remove, table

import narrowcast as nc
from narrowcast.formats.registry import FORMATS

ROWS, COLS = 14336, 4096
LAYERS = 4  # of each format; and every other contender's pass runs between two of its own, which empties any cache
MANY_TOKENS = 512
NEW_TOKENS = 32
PRESETS = ("Q4_0", "Q4_K_M", "Q8_0")


def layers(setting: Setting) -> str:
    import torch

    from narrowcast.torch import QuantLinear

    @torch.no_grad()
    def through(layers: list[torch.nn.Module], inputs: torch.Tensor) -> None:
        for layer in layers:
            layer(inputs)

    torch.set_num_threads(setting.threads)
    dense = torch.nn.utils.skip_init(torch.nn.Linear, COLS, ROWS, bias=False, dtype=torch.bfloat16)
    dense.weight.data.copy_((torch.randn(ROWS // 14, COLS) * 0.02).repeat(14, 1))
    names = [name for name, format in FORMATS.items() if not format.is_fitted]
    first = {"bfloat16": dense} | {name: QuantLinear.from_linear(dense, name, scale_rule="max") for name in names}
    stacks = {name: [layer, *(copy.deepcopy(layer) for _ in range(LAYERS - 1))] for name, layer in first.items()}
    token, tokens = (torch.randn(count, COLS).bfloat16() for count in (1, MANY_TOKENS))
    one = alternate({n: functools.partial(through, own, token) for n, own in stacks.items()}, 5 * setting.rounds)
    many = alternate({n: functools.partial(through, own[:1], tokens) for n, own in stacks.items()}, 3 * setting.rounds)
    rows = [
        [
            f"`{name}`",
            f"{one[name] / LAYERS * 1e3:.2f}",
            f"{one['bfloat16'] / one[name]:.2f}",
            f"{many[name] * 1e3:.0f}",
            f"{many[name] / many['bfloat16']:.2f}",
        ]
        for name in stacks
    ]
    return table(["Format", "1 token, ms", "Times as fast", f"{MANY_TOKENS} tokens, ms", "Times as slow"], rows)


def generation(setting: Setting) -> str:
    program = native_llama_cpp("llama-bench")
    import torch
    import transformers

    from narrowcast.torch import load_model

    def theirs(file: Path) -> float:
        options = ["-p", "0", "-n", str(NEW_TOKENS), "-r", "1", "-t", str(setting.threads)]
        done = subprocess.run([program, "-m", file, *options, "-o", "json"], capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ts"]

    def ours(model: transformers.PreTrainedModel) -> float:
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        start = time.perf_counter()
        model.generate(torch.ones((1, 1), dtype=torch.long), **options)
        return NEW_TOKENS / (time.perf_counter() - start)

    warnings.simplefilter("ignore")
    torch.set_num_threads(setting.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    file, rows = setting.work / "generating.gguf", []
    models = {"Six layers of Llama-3-8B's size": setting.checkpoint, "SmolLM2-135M": setting.smollm2}
    for (name, source), preset in itertools.product(models.items(), PRESETS):
        nc.quantize_checkpoint(source, file, preset)
        model = load_model(file, dtype=torch.bfloat16)
        turns = [(ours(model), theirs(file)) for _ in range(2 * setting.rounds + 2)]
        own, peer = map(statistics.median, zip(*turns[1:], strict=True))
        rows.append([name, f"`{preset}`", f"{own:.1f}", f"{peer:.1f}", f"{own / peer:.2f}"])
        remove(file)
    return table(["Model", "Preset", "`load_model`, tokens/s", "`llama-bench`", "Rate / llama.cpp's"], rows)
