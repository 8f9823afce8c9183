"""`narrowcast.compare_weights`: two tensors in memory."""

import sys
from typing import Any

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import thread_count
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.verify.diff.measuring import compare_pairs
from narrowcast.verify.diff.pairs import Pair
from narrowcast.verify.diff.verdicts import Comparison, Standard
from narrowcast.weights.weight import ArrayWeight


def compare_weights(
    expected: Any, actual: Any, *, exact: bool = False, allow_tuned: bool = False, threads: int | None = None
) -> Comparison:
    """Compare by value. Each side is a NumPy array, a torch tensor or a `QuantizedTensor`."""
    standard = Standard(exact, allow_tuned)
    ours, theirs = (
        ArrayWeight.of("", t if isinstance(t, QuantizedTensor) else as_array(t)) for t in (expected, actual)
    )
    return compare_pairs([Pair("The weight", ours, theirs)], standard, thread_count(threads))[0].comparison


def as_array(tensor: Any) -> Array:
    """Numbers of any type as a C-contiguous NumPy array, which shares memory where it can."""
    torch = sys.modules.get("torch")  # a caller who holds a tensor has imported it
    try:
        if torch is not None and isinstance(tensor, torch.Tensor):
            tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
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
