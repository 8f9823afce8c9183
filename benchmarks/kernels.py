"""Rate of each format on one BF16 matrix larger than the cache, as a share of a memory copy's."""

import argparse
from functools import partial

import ml_dtypes
import numpy as np
from timing import alternate, print_table

from narrowcast import kernels
from narrowcast.codec.arrays import empty_tensor, quantize_into
from narrowcast.codec.rules import Encoding
from narrowcast.codec.workers import run_all, thread_count
from narrowcast.formats.table import FORMATS

SHAPE = (28672, 4096)  # 235 MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    weight = (np.random.default_rng(0).standard_normal(SHAPE, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    target = np.empty(SHAPE, np.uint16)
    pieces = list(zip(*(np.array_split(a, args.threads) for a in (target, weight.view(np.uint16))), strict=True))

    def copy() -> None:
        run_all(lambda piece, _: np.copyto(*piece), pieces, args.threads)

    rows = []
    for name, format in FORMATS.items():
        # Like the copy, each writes to memory that it has touched before.
        out = empty_tensor(format, SHAPE)
        rules = {
            rule: partial(quantize_into, weight, Encoding.of(format, rule), out, args.threads)
            for rule in ("max", "search")
        }
        seconds = alternate({"copy": copy, **rules}, args.rounds)
        rates = [f"{weight.nbytes / seconds[contender] / 1e9:.1f}" for contender in ("copy", "max")]
        rows.append([f"`{name}`", *rates, *(f"{seconds['copy'] / seconds[rule]:.2f}" for rule in rules)])
    print(f"{kernels.active_name()} kernels, {args.threads} threads\n")
    print_table(["Format", "Copy, GB/s", "`max`, GB/s", "`max` / copy", "`search` / copy"], rows)


if __name__ == "__main__":
    main()
