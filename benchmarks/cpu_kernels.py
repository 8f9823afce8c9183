"""Each format on one BF16 matrix larger than the cache. Like the copy, each writes to memory touched before."""

import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
from setting import MissingInputError, Setting
from synthetic import gaussian
from timing import alternate, table

from narrowcast import kernels
from narrowcast.codec.quantize import empty_tensor, quantize_into
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import run_all
from narrowcast.formats.registry import FORMATS

SHAPE = (28672, 4096)  # 235 MB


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
    if "avx512" not in kernels.AVAILABLE:
        raise MissingInputError("it compares AVX2 with AVX-512, which this processor lacks")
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
        took = alternate(contenders, 3 * setting.rounds)
        ratios = (
            took["copy"] / took["ours"],
            took["ours"] / took["avx2"],
            took["ours alone"] / took["ours"],
            took["copy alone"] / took["copy"],
        )
        rate = f"{weight.nbytes / took['ours'] / 1e9:.1f}"
        rows.append([f"`{encoding.format}`", f"`{encoding.scale_rule}`", rate, *(f"{r:.2f}" for r in ratios)])
    gain = f"1 to {setting.threads} threads"
    return table(["Format", "Rule", "GB/s", "Rate / copy's", "AVX2 / AVX-512", gain, f"Copy, {gain}"], rows)


def against_torch_compile(setting: Setting) -> str:
    import torch
    from compiled import compiled

    torch.set_num_threads(setting.threads)
    weight, rows = gaussian(SHAPE), []
    tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
    for encoding in _encodings():
        out, theirs = empty_tensor(encoding.format, SHAPE), compiled(tensor, encoding)
        ours = partial(quantize_into, weight, encoding, out, setting.threads)
        took = alternate({"ours": ours, "torch": theirs}, setting.rounds)
        figures = f"{weight.nbytes / took['torch'] / 1e9:.2f}", f"{took['torch'] / took['ours']:.1f}"
        rows.append([f"`{encoding.format}`", f"`{encoding.scale_rule}`", *figures, _agreement(out, theirs().numpy())])
    return table(["Format", "Rule", "`torch.compile`, GB/s", "narrowcast, times as fast", "Equal code bytes"], rows)


def _agreement(ours: QuantizedTensor, codes: np.ndarray) -> str:
    return f"{np.count_nonzero(ours.codes == codes) / codes.size:.2%}"
