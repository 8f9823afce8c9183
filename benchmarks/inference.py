"""Packed linear layers against torch's BF16, and SmolLM2's tokens per second beside llama.cpp."""

import copy
import functools
import json
import shutil
import subprocess
import warnings
from pathlib import Path

from setting import MissingInputError, Setting
from timing import alternate, table

import narrowcast as nc
from narrowcast.formats.registry import FORMATS

ROWS, COLS = 14336, 4096
LAYERS = 4  # of each format; and every other contender's pass runs between two of its own, which empties any cache
MANY_TOKENS = 512
NEW_TOKENS = 32
GGUF_FORMATS = ("q8_0", "q4_0", "mxfp4", "nvfp4")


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
    if not (program := shutil.which("llama-bench")):
        raise MissingInputError("llama-bench is not on the PATH")
    import torch
    import transformers

    from narrowcast.torch import load_model

    def llama_cpp(file: Path) -> str:
        options = ["-p", "0", "-n", str(NEW_TOKENS), "-r", str(setting.rounds), "-t", str(setting.threads)]
        done = subprocess.run([program, "-m", file, *options, "-o", "json"], capture_output=True, check=True)
        return f"{json.loads(done.stdout)[0]['avg_ts']:.0f}"

    warnings.simplefilter("ignore")
    torch.set_num_threads(setting.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source, fp8 = setting.smollm2, setting.work / "smollm2-fp8"
    files = {name: setting.work / f"smollm2-{name}.gguf" for name in ("bfloat16", *GGUF_FORMATS)}
    nc.convert_checkpoint(source, files["bfloat16"], "gguf")
    models = {"bfloat16": transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)}
    for name in GGUF_FORMATS:
        nc.quantize_checkpoint(source, files[name], recipe={"method": name, "preset": False})
        models[name] = load_model(files[name], dtype=torch.bfloat16)
    nc.quantize_checkpoint(source, fp8, "fp8")
    models["fp8, activations off"] = load_model(fp8, quantize_activations=False)
    models["fp8, activations on"] = load_model(fp8)

    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    start = torch.ones((1, 1), dtype=torch.long)
    took = alternate({n: functools.partial(m.generate, start, **options) for n, m in models.items()}, setting.rounds)
    rows = [
        [
            name,
            f"{NEW_TOKENS / took[name]:.0f}",
            f"{took['bfloat16'] / took[name]:.2f}",
            llama_cpp(files[name]) if name in files else "",
        ]
        for name in models
    ]
    return table(["Weights", "transformers, tokens/s", "Times BF16's", "llama.cpp, tokens/s"], rows)
