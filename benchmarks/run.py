"""Measure every figure in docs/performance.md, and rewrite its tables and the charts."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import calibration_memory
import commands
import cpu_kernels
import four_bits
import gguf_quality
import gpu
import inference
import mlx_quality
import peers
import quality
import releasing
import scale
from setting import DOCS, MissingInputError, Setting

from narrowcast import kernels

SECTIONS = {
    "quantize": commands.quantizing,
    "convert": commands.converting,
    "llmcompressor": peers.llmcompressor,
    "llama-quantize": peers.llama_quantize,
    "release": releasing.against_single_runs,
    "stream": releasing.against_a_download,
    "start-up": commands.starting,
    "verify": commands.verifying,
    "kernels": cpu_kernels.against_memory,
    "torch-compile": cpu_kernels.against_torch_compile,
    "planning": scale.planning,
    "patterns": scale.patterns,
    "growth": scale.growth,
    "layers": inference.layers,
    "generation": inference.generation,
    "gpu": gpu.on_device,
    "calibration-memory": calibration_memory.on_large_blocks,
    "four-bits": four_bits.against_peers,
    "quality": quality.against_llmcompressor,
    "gguf-quality": gguf_quality.against_llama_cpp,
    "mlx-quality": mlx_quality.against_mlx_lm,
}
UNTIMED = ("gpu", "four-bits", "gguf-quality", "mlx-quality")  # on the processor


def rewrite(section: str, text: str) -> None:
    page = DOCS / "performance.md"
    between = re.compile(f"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text + "\n", page.read_text(), count=1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="SECTION", help="%(choices)s")
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure, with 40 GB free")
    parser.add_argument("--source", type=Path, help="a BF16 Llama checkpoint, in place of the generated one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--calibration-text", type=Path)
    parser.add_argument("--evaluation-text", type=Path)
    parser.add_argument("--rows", default="", metavar="REGEX", help="those of 'four-bits' or 'gguf-quality' to measure")
    options = vars(parser.parse_args())
    sections, missing = options.pop("only"), False
    with tempfile.TemporaryDirectory(dir=options.pop("work")) as work:
        setting = Setting(Path(work), **options)
        for name in sections:
            try:
                text = SECTIONS[name](setting)
            except MissingInputError as error:
                print(f"'{name}' was not measured: {error}.", file=sys.stderr)
                missing = True
            else:
                if "avx512" not in kernels.AVAILABLE and name not in UNTIMED:
                    text += "\n\nMeasured without AVX-512."
                print(f"{name}\n\n{text}\n", flush=True)
                rewrite(name, text)
    return int(missing)


if __name__ == "__main__":
    sys.exit(main())
