"""Planning time for many tensors, and memory and time as a checkpoint or one tensor grows."""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path

from checkpoint import measure
from timing import print_table

NARROWCAST = [sys.executable, "-m", "narrowcast"]
ITEM_BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4}
Tensors = dict[str, tuple[str, tuple[int, ...]]]


def write_shard(path: Path, tensors: Tensors, data: bytes = b"") -> None:
    """A shard whose data repeats `data`, or is a hole that takes no disk space."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + ITEM_BYTES[dtype] * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(0, end, len(data)) if data else ():
            file.write(data)
        file.truncate(8 + len(text) + end)


def deepseek_shaped(folder: Path, layers: int) -> int:
    """Block-FP8 layers of 256 experts each, 163 shards to 58 layers. Returns the number of tensors."""
    tensors: Tensors = {}
    for layer in range(layers):
        for expert in range(256):
            for name, shape in {"gate": (2048, 7168), "up": (2048, 7168), "down": (7168, 2048)}.items():
                weight = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
                tensors |= {
                    weight: ("F8_E4M3", shape),
                    f"{weight}_scale_inv": ("F32", (shape[0] // 128, shape[1] // 128)),
                }
    folder.mkdir()
    names, count, weight_map = list(tensors), 163 * layers // 58, {}
    for number in range(count):
        held = names[number * len(names) // count : (number + 1) * len(names) // count]
        shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
        write_shard(folder / shard, {name: tensors[name] for name in held})
        weight_map |= dict.fromkeys(held, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors)


def planning(work: Path) -> None:
    rows = []
    for layers in (58, 580):
        source, out = work / f"deepseek-{layers}", work / "out"
        count = deepseek_shaped(source, layers)
        commands = (["inspect", source], ["quantize", source, out, "--format", "nvfp4", "--dry-run", "--quiet"])
        measured = [measure([*NARROWCAST, *command], out) for command in commands]
        rows.append([f"{count:,}", *(f"{seconds:.1f} s, {memory:.0f} MB" for seconds, memory in measured)])
    print_table(["Tensors", "`inspect`", "`quantize --dry-run`"], rows)


def growth(work: Path, sample: bytes) -> None:
    cases = {
        "2.7 GB": [(81920, 4096)] * 4,
        "27 GB": [(81920, 4096)] * 40,
        "one 4.3 GB tensor": [(131072, 16384)],
    }
    rows = []
    for label, shapes in cases.items():
        with tempfile.TemporaryDirectory(dir=work) as folder:
            for number, shape in enumerate(shapes, 1):
                path = Path(folder, f"model-{number:05}-of-{len(shapes):05}.safetensors")
                write_shard(path, {f"model.layers.{number}.fc.weight": ("BF16", shape)}, sample)
            size = sum(map(os.path.getsize, Path(folder).iterdir()))
            seconds, memory = measure(
                [*NARROWCAST, "quantize", folder, work / "out", "--format", "nvfp4"], work / "out"
            )
        rows.append([label, f"{seconds:.1f}", f"{size / seconds / 1e9:.2f}", f"{memory:.0f}"])
    print_table(["Source, to NVFP4", "Seconds", "GB/s", "Peak MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a BF16 checkpoint whose values are repeated; needs 40 GB beside it")
    parser.add_argument("--only", choices=["planning", "growth"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.source.parent) as work:
        if args.only != "growth":
            planning(Path(work))
        if args.only != "planning":
            with open(max(args.source.glob("*.safetensors")), "rb") as file:
                file.seek(-(1 << 25), os.SEEK_END)
                growth(Path(work), file.read())


if __name__ == "__main__":
    main()
