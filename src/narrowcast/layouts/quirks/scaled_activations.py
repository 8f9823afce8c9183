"""AWQ divides an activation function's output by `scales`, and multiplies the next layer's columns to match.

No other runtime has that step, so it is read as a part of the next layer.
"""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DENSE_DTYPES, Entry
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Format
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.fields import Field
from narrowcast.layouts.layout import Contents
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.packings.basic import VECTOR
from narrowcast.models.projections import layers_after_activation
from narrowcast.weights.weight import DenseWeight, View

_SUFFIX = ".scales"


@dataclass(frozen=True)
class _Divisors(Field):
    def neutral(self, format: Format, rows: int, cols: int) -> Array:
        return np.ones((1, cols), np.float32)

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        with np.errstate(divide="ignore"):
            return {name: 1 / part for name, part in super().load(stored, format, rows, cols).items()}


@dataclass(frozen=True, eq=False)
class _DividedColumns(View):
    """A layer that was scaled, and then left dense."""

    divisors: Entry

    @property
    def entries(self) -> list[Entry]:
        return [*self.base.entries, self.divisors]

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        with np.errstate(all="ignore"):
            values = self.base.values(index, rows, scratch).astype(np.float32) / self.divisors.read().astype(np.float32)
        return np.asarray(values)


_DIVISORS = _Divisors(_SUFFIX, "smoothing", packing=VECTOR)


def fold_activation_scales(contents: Contents, rest: dict[str, Entry]) -> None:
    for entry in [entry for name, entry in rest.items() if name.endswith(_SUFFIX) and len(entry.shape) == 1]:
        del rest[entry.name]
        names = [f"{layer}.weight" for layer in layers_after_activation(entry.name.removesuffix(_SUFFIX))]
        found = [
            contents.weights.get(name) or DenseWeight.of(rest[name]) for name in names if _has(name, contents, rest)
        ]
        if len(found) != 1 or found[0].shape[1:] != entry.shape or entry.dtype not in DENSE_DTYPES:
            contents.faults.append(unsupported(entry.name, "activation scales before a layer that is not known").fault)
            continue
        weight, size = found[0], found[0].stored_bytes + entry.nbytes
        if isinstance(weight, PackedWeight):
            stored, parts = (*weight.stored, (_DIVISORS, entry)), weight.parts | {_DIVISORS.part}
            contents.weights[weight.name] = replace(weight, stored=stored, parts=parts, stored_bytes=size)
        else:
            rest.pop(weight.name, None)
            contents.weights[weight.name] = _DividedColumns(
                weight.name, weight.shape, weight, entry, dtype="F32", stored_bytes=size
            )


def _has(name: str, contents: Contents, rest: dict[str, Entry]) -> bool:
    return name in contents.weights or name in rest
