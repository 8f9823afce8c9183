"""Whether a loader decodes a quantized weight to the values that it stands for."""

import contextlib
import math
from collections.abc import Iterable, Set

import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array
from narrowcast.layouts.packed import PackedWeight

_TOLERANCE = 0.01  # a loader may round both the scale and the product to bfloat16
_UNRELATED = 0.5


def true_values(weights: Iterable[PackedWeight]) -> dict[PackedWeight, Array]:
    found = {}
    for weight in weights:
        rows = slice(0, weight.matrix_shape[0])
        with contextlib.suppress(BadCodesError):  # reading all the values reports that
            matrices = [weight.values(index, rows, Scratch()) for index in range(weight.count)]
            found[weight] = np.concatenate(matrices, axis=None)
    return found


class DecodeWatch:
    """Looks at each array that a loader computes from one weight's codes and scales. One of them must be right."""

    def __init__(self, weight: PackedWeight, expected: Array) -> None:
        self.weight, self._expected = weight, expected
        self._needed = {entry.name for field, entry in weight.stored if field.part in ("codes", "scales")}
        self._least_error: float | None = None

    @property
    def error(self) -> float | None:
        """None if it was decoded well, or not at all: a loader may keep the codes for a kernel."""
        return None if self._least_error is None or self._least_error <= _TOLERANCE else self._least_error

    def wants(self, origins: Set[str], size: int) -> bool:
        is_settled = self._least_error is not None and self._least_error <= _TOLERANCE
        return not is_settled and size == self.weight.size and self._needed <= origins

    def see(self, values: Array) -> None:
        error = _relative_error(values.ravel(), self._expected)
        is_reordered = _UNRELATED < error < 2  # that far off are the same values in another order, as a model may want
        if is_reordered and _relative_error(np.sort(values, axis=None), np.sort(self._expected)) <= _TOLERANCE:
            error = 0.0
        self._least_error = error if self._least_error is None else min(error, self._least_error)


def _relative_error(actual: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-30)
    return math.inf if math.isnan(error) else error
