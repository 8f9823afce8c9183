"""`narrowcast.compare_weights`: two tensors in memory."""

import sys
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.workers import thread_count
from narrowcast.errors import InvalidValueError
from narrowcast.formats.arrays import Array
from narrowcast.verify.pairs import Held, Pair, compare_pairs
from narrowcast.verify.verdicts import Comparison


def compare_weights(
    expected: Any, actual: Any, *, exact: bool = False, allow_tuned: bool = False, threads: int | None = None
) -> Comparison:
    """Compare by value. Each side is a NumPy array, a torch tensor or a `QuantizedTensor`."""
    require_one_standard(exact, allow_tuned)
    ours, theirs = (Held.of("", t if isinstance(t, QuantizedTensor) else as_array(t)) for t in (expected, actual))
    return compare_pairs([Pair("The weight", ours, theirs)], exact, allow_tuned, thread_count(threads))[0].comparison


def require_one_standard(exact: bool, allow_tuned: bool) -> None:
    if exact and allow_tuned:
        raise InvalidValueError("--exact passes only equal values, so it cannot allow tuned ones. Give one of the two.")


def as_array(tensor: Any) -> Array:
    """Numbers of any type as a C-contiguous NumPy array, which shares memory where it can."""
    torch = sys.modules.get("torch")  # a caller who holds a tensor has imported it
    try:
        if torch is not None and isinstance(tensor, torch.Tensor):
            dense, dtype = tensor.detach().cpu().contiguous(), np.dtype(str(tensor.dtype).removeprefix("torch."))
            raw = dense.reshape(-1).view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)
            return np.asarray(raw.view(dtype).reshape(tuple(dense.shape)))
        array = np.asarray(tensor, order="C")
        if np.can_cast(array.dtype, np.complex128, "same_kind"):
            return array
        cause = f"it holds {array.dtype.name}"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error).rstrip(".")
    raise InvalidValueError(
        f"Cannot compare this {type(tensor).__name__}: {cause}. Give an array of numbers or a QuantizedTensor."
    )
