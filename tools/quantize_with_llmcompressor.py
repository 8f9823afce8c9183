"""Quantize tiny models as llmcompressor's users do, for `tests/sweep.py --theirs`. It needs the `bench` extra.

python tools/quantize_with_llmcompressor.py OUT MODEL...
"""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import transformers
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

SCHEMES = ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "W4A16")
# The least that works for Llama, and what its examples leave dense in other models.
IGNORED = {
    "least": ["re:.*lm_head", "re:.*embed.*"],
    "usual": [
        "re:.*lm_head",
        "re:.*(embed|conv).*",
        r"re:.*\.(gate|router|shared_expert_gate)$",
        "re:.*(visual|vision|proj.*or).*",
    ],
}


def in_memory(source: Path, out: Path, scheme: str, ignored: list[str]) -> None:
    name = json.loads((source / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(source)
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignored))
    model.save_pretrained(out, save_compressed=True)


def by_file(source: Path, out: Path, scheme: str, ignored: list[str]) -> None:
    model_free_ptq(source, out, scheme=scheme, ignore=ignored, max_workers=1, device="cpu")


def write_all(source: Path, folder: Path) -> None:
    for way, ignoring in ((in_memory, "usual"), (by_file, "usual"), (by_file, "least")):
        for scheme in SCHEMES if ignoring == "usual" else SCHEMES[:1]:
            out = folder / f"{way.__name__}-{ignoring}-{scheme}"
            try:
                way(source, out, scheme, IGNORED[ignoring])
            except Exception as error:  # what it cannot make is not there to be judged
                print(f"{source.name} {out.name}: {type(error).__name__}: {error}"[:200], flush=True)
                shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    # It patches classes of transformers, so each model gets a process.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.starmap(write_all, [(Path(name), Path(sys.argv[1], Path(name).name)) for name in sys.argv[2:]], 1)
