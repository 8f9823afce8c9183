"""Two weights to compare, and the views that let them be read side by side."""

import math
from dataclasses import replace
from typing import NamedTuple

from narrowcast.codec.tensor import SLAB_VALUES
from narrowcast.verify.diff.verdicts import Kinds
from narrowcast.weights.rearranged import Recomputed
from narrowcast.weights.views import Transposed
from narrowcast.weights.weight import ArrayWeight, DenseWeight, Weight


class Pair(NamedTuple):
    name: str
    expected: Weight
    actual: Weight
    partner: Weight | None = None  # the expected side's up projection for a gate, or the reverse
    is_vector: bool = False  # folded into rows, which mean nothing to the user

    @property
    def kinds(self) -> Kinds:
        sides = self.expected, self.actual
        kinds = Kinds(sum(side.dtype is None for side in sides), sum(side.decoded for side in sides))
        is_recomputed = any(isinstance(side, Recomputed) and side.change != "none" for side in sides)
        return kinds._replace(recomputed=is_recomputed and not any(kinds))

    @property
    def stored_bytes(self) -> int:
        return self.expected.stored_bytes + self.actual.stored_bytes


def aligned(pair: Pair) -> Pair:
    """A pair of equal shapes, with both sides read the same way round and in slabs of a good size."""
    expected, actual = pair.expected, pair.actual
    if expected.transposed != actual.transposed:
        if expected.dtype is None and actual.dtype is not None:
            return pair._replace(actual=Transposed.of(actual))
        return pair._replace(expected=Transposed.of(expected))
    first, second = in_rows(expected), in_rows(actual)
    return Pair(pair.name, first, second, is_vector=len(expected.shape) < 2) if first and second else pair


def in_rows(weight: Weight) -> Weight | None:
    """A dense tensor as one matrix, if its own shape makes poor slabs: a long vector, or a convolution's kernels."""
    if len(weight.shape) < 2 and weight.size > SLAB_VALUES:
        cols = math.gcd(weight.size, 4096)
    elif len(weight.shape) > 2 and 0 < math.prod(weight.shape[-2:]) < min(1024, weight.size):
        cols = weight.size // weight.shape[0]
    else:
        return None
    if isinstance(weight, DenseWeight):
        return DenseWeight.of(weight.entry._replace(shape=(weight.size // cols, cols)), weight.name)
    return (
        replace(weight, shape=(weight.size // cols, cols))
        if isinstance(weight, ArrayWeight | Recomputed) and weight.dtype
        else None
    )
