"""Each format on one BF16 matrix larger than the cache. Like the copy, each writes to memory touched before."""

import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
from setting import Setting
from synthetic import gaussian
from timing import alternate, table

from narrowcast import kernels
from narrowcast.codec.quantize import empty_tensor, quantize_into
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import run_all
from narrowcast.formats.registry import FORMATS

SHAPE = (28672, 4096)  # 235 MB
_NOT_IN_TORCH = ("int8-convrot", "nvfp4-bare")  # `compiled` has no rotation, and does not round subnormal scales


def _encodings() -> list[Encoding]:
    """Every format that has scale rules: under `max`, and under `search` where that is its default."""
    formats = [format for format in FORMATS.values() if not format.is_fitted]
    rules = (Encoding.of(format, rule) for format in formats for rule in ("max", None))
    return list({(encoding.format.name, encoding.scale_rule): encoding for encoding in rules}.values())


def _copy(weight: np.ndarray, target: np.ndarray, threads: int) -> None:
    pieces = zip(np.array_split(target, threads), np.array_split(weight.view(np.uint16), threads), strict=True)
    run_all(lambda piece, _: np.copyto(*piece), pieces, threads)


def _forced(target: str, work: Callable[[], None]) -> None:
    with mock.patch.dict(os.environ, NARROWCAST_KERNELS=target):
        work()


def against_memory(setting: Setting) -> str:
    gain = f"1 to {setting.threads} threads"
    # Each is the first contender's time over the second's.
    ratios = {"Rate / copy's": ("copy", "ours"), gain: ("ours alone", "ours"), f"Copy, {gain}": ("copy alone", "copy")}
    if "avx512" in kernels.AVAILABLE:
        ratios["AVX2 / AVX-512"] = ("ours", "avx2")
    weight, target, rows = gaussian(SHAPE), np.empty(SHAPE, np.uint16), []
    for encoding in _encodings():
        work = partial(quantize_into, weight, encoding, empty_tensor(encoding.format, SHAPE))
        contenders = {
            "copy": partial(_copy, weight, target, setting.threads),
            "ours": partial(work, setting.threads),
            "avx2": partial(_forced, "avx2", partial(work, setting.threads)),
            "ours alone": partial(work, 1),
            "copy alone": partial(_copy, weight, target, 1),
        }
        took = alternate({name: contenders[name] for pair in ratios.values() for name in pair}, 3 * setting.rounds)
        figures = (f"{took[first] / took[second]:.2f}" for first, second in ratios.values())
        rate = f"{weight.nbytes / took['ours'] / 1e9:.1f}"
        rows.append([f"`{encoding.format}`", f"`{encoding.scale_rule}`", rate, *figures])
    return table(["Format", "Rule", "GB/s", *ratios], rows)


def against_torch_compile(setting: Setting) -> str:
    import torch
    from compiled import compiled

    torch.set_num_threads(setting.threads)
    weight, rows = gaussian(SHAPE), []
    tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
    for encoding in _encodings():
        if encoding.format.name in _NOT_IN_TORCH:
            continue
        out, theirs = empty_tensor(encoding.format, SHAPE), compiled(tensor, encoding)
        ours = partial(quantize_into, weight, encoding, out, setting.threads)
        took = alternate({"ours": ours, "torch": theirs}, setting.rounds)
        figures = f"{weight.nbytes / took['torch'] / 1e9:.2f}", f"{took['torch'] / took['ours']:.1f}"
        rows.append([f"`{encoding.format}`", f"`{encoding.scale_rule}`", *figures, _agreement(out, theirs().numpy())])
    return table(["Format", "Rule", "`torch.compile`, GB/s", "narrowcast, times as fast", "Equal code bytes"], rows)


def _agreement(ours: QuantizedTensor, codes: np.ndarray) -> str:
    return f"{np.count_nonzero(ours.codes == codes) / codes.size:.2%}"
