"""KL divergence against bits per weight, ours beside llmcompressor's, with the time that each takes.

Both sides get the same 32 x 512 calibration tokens, and an outside scorer judges both. Our times include start-up;
llmcompressor's leave out its imports. Rows are cached, so an interrupted run resumes; delete the cache to start over.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from timing import print_table

import narrowcast as nc

OURS, THEIRS = "narrowcast", "llmcompressor"
BEST = {OURS: "--format nvfp4 --calibrate TEXT", THEIRS: "NVFP4A16 gptq+search"}
# The two rows of the time ratio come first, one after the other.
ROWS = [
    *BEST.items(),
    (OURS, "--format mxfp4 --calibrate TEXT"),
    (OURS, "--format nvfp4 --calibrate TEXT --calibration-level search"),
    (OURS, "--format nvfp4"),
    (OURS, "--format mxfp4"),
    (OURS, "--target-bits 6"),
    (THEIRS, "NVFP4A16"),
    (THEIRS, "MXFP4A16"),
]
MORE_ROWS = [
    (THEIRS, "MXFP4A16 gptq"),
    (THEIRS, "NVFP4A16 gptq"),
    (OURS, "--target-bits 5 --calibrate TEXT"),
    (OURS, "--target-bits 6 --calibrate TEXT"),
]
PEER = """
import sys, time, torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, out, text, windows, recipe, report = sys.argv[1:]
preset, _, method = recipe.partition(" ")
start = time.perf_counter()
model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
scheme = preset_name_to_scheme(preset, ["Linear"])
if "search" in method:
    scheme.weights.observer = "nvfp4_expanded_imatrix"
modifier = (GPTQModifier if method else QuantizationModifier)(config_groups={"group_0": scheme}, ignore=["lm_head"])
data = {}
if method:
    ids = torch.tensor(tokenizer(open(text).read()).input_ids[: int(windows) * 512]).view(-1, 512)
    rows = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    data = {"dataset": rows, "num_calibration_samples": len(ids), "max_seq_length": 512}
oneshot(model=model, processor=tokenizer, recipe=[modifier], **data)
model.save_pretrained(out, save_compressed=True)
open(report, "w").write(str(time.perf_counter() - start))
"""


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-4000:])
    return done.stdout


def quantize(tool: str, recipe: str, out: Path, args: argparse.Namespace) -> float:
    """Returns the seconds that it took."""
    if tool == THEIRS:
        report = out.with_suffix(".seconds")
        run(args.peer_python, "-c", PEER, args.source, out, args.text, args.windows, recipe, report)
        return float(report.read_text())
    flags = [args.text if flag == "TEXT" else flag for flag in recipe.split()]
    flags += ["--calibration-windows", args.windows] * ("TEXT" in recipe)
    start = time.perf_counter()
    run(sys.executable, "-m", "narrowcast", "quantize", args.source, out, "--overwrite", *flags)
    return time.perf_counter() - start


def bits_per_weight(folder: Path) -> float:
    """Of the decoder's linear layers, scales included."""
    weights = [weight for name, weight in nc.open_checkpoint(folder).items() if name.endswith("_proj.weight")]
    return 8 * sum(weight.nbytes for weight in weights) / sum(weight.shape[0] * weight.shape[1] for weight in weights)


def plot(results: list[dict], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for tool, marker, color in ((OURS, "o", "#1f6fb2"), (THEIRS, "s", "#c8552b")):
        rows = [row for row in results if row["tool"] == tool]
        axes.scatter([row["bits"] for row in rows], [row["kl"] for row in rows], marker=marker, c=color, label=tool)
        for row in rows:
            label = row["recipe"].replace("--format ", "").replace(" TEXT", "").replace("--calibration-level ", "")
            side = -1 if row["bits"] > 5.5 or tool == THEIRS else 1
            options = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center"}
            axes.annotate(label, (row["bits"], row["kl"]), (7 * side, 0), fontsize=8, color=color, **options)
    axes.set(xlabel="Bits per weight, decoder linear layers", ylabel="KL divergence from the source (nats)")
    axes.set(yscale="log", xlim=(3.7, 6.2))
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.2, which="both")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--text", required=True, help="the calibration text")
    parser.add_argument(
        "--scorer", required=True, help="a script: SOURCE CHECKPOINT... gives a JSON line with 'kl' each"
    )
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--more", action="store_true", help="add four slow rows")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "narrowcast-quality"))
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/quality.svg")
    args = parser.parse_args()
    if not os.path.isdir(args.source):
        args.source = snapshot_download(args.source, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])

    args.cache.mkdir(parents=True, exist_ok=True)
    store = args.cache / "results.json"
    results = json.loads(store.read_text()) if store.exists() else []
    for tool, recipe in ROWS + MORE_ROWS * args.more:
        if (tool == OURS or args.peer_python) and not any((r["tool"], r["recipe"]) == (tool, recipe) for r in results):
            out = args.cache / str(len(results))
            seconds = quantize(tool, recipe, out, args)
            results.append(
                {"tool": tool, "recipe": recipe, "seconds": seconds, "bits": bits_per_weight(out), "out": str(out)}
            )
            store.write_text(json.dumps(results, indent=2))
            print(f"{tool} {recipe}: {seconds:.0f} s", file=sys.stderr, flush=True)
    if unscored := [row for row in results if "kl" not in row]:
        lines = run(sys.executable, args.scorer, args.source, *(row["out"] for row in unscored)).splitlines()
        for row, line in zip(unscored, (line for line in lines if line.startswith("{")), strict=True):
            row["kl"] = json.loads(line)["kl"]
        store.write_text(json.dumps(results, indent=2))

    results.sort(key=lambda row: (round(row["bits"], 1), -row["kl"]))
    cells = [
        [r["tool"], f"`{r['recipe']}`", f"{r['bits']:.2f}", f"{r['kl']:.4f}", f"{r['seconds']:.0f}"] for r in results
    ]
    print_table(["Tool", "Recipe", "Bits", "KL", "Seconds"], cells)
    seconds = {row["tool"]: row["seconds"] for row in results if row["recipe"] == BEST[row["tool"]]}
    if len(seconds) == 2:
        print(f"Best NVFP4 recipes: llmcompressor takes {seconds[THEIRS] / seconds[OURS]:.1f} times as long.")
    plot(results, args.plot)


if __name__ == "__main__":
    main()
