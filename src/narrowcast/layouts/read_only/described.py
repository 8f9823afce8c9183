"""For producers that describe each layer in full, so that no table need be searched."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from narrowcast.containers.entry import Entry
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Array, Shape, without_ones
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.parts import parts_of
from narrowcast.layouts.fields import Field
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.row import LayoutRow
from narrowcast.layouts.strays import REPAIR
from narrowcast.weights.weight import common_step


@dataclass(frozen=True)
class Widened(Field):
    """Scales that are read as float32, since another part is worked out from them."""

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        return {self.part: self.packing.unpack(stored, self.extent(format, rows, cols)).astype(np.float32)}


def take(rest: dict[str, Entry], name: str) -> Entry:
    if name not in rest:
        raise FaultError(Fault("missing-scale", name, "This tensor is missing.", REPAIR))
    return rest.pop(name)


def take_fields(rest: dict[str, Entry], prefix: str, *fields: Field) -> dict[Field, Entry]:
    there = [field for field in fields if not field.optional or prefix + field.suffix in rest]
    return {field: take(rest, prefix + field.suffix) for field in there}


def packed_weight(name: str, shape: Shape, scheme: Scheme, tensors: Mapping[Field, Entry]) -> PackedWeight:
    """A stack of [out, in] matrices, once its tensors are seen to have the types and sizes that it needs."""
    format = scheme.format
    if len(shape) < 2 or 0 in shape:
        raise FaultError(Fault("bad-shape", name, f"{list(shape)} is no shape for a quantized weight.", REPAIR))
    for field, entry in tensors.items():
        if cause := _misfit(field, entry.dtype, entry.shape, format, shape):
            raise FaultError(Fault("bad-shape", entry.name, cause, REPAIR))
    return PackedWeight(
        name,
        shape,
        tuple(tensors.items()),
        _row(format, *tensors),
        scheme=scheme,
        row_step=common_step(field.row_step(format) for field in tensors),
        parts=frozenset([*parts_of(format), *(field.part for field in tensors)]),
        stored_bytes=sum(entry.nbytes for entry in tensors.values()),
    )


@functools.lru_cache(1024)
def _misfit(field: Field, dtype: str, stored: Shape, format: Format, shape: Shape) -> str | None:
    own = field.shape(format, *shape[-2:])
    needed = (*shape[:-2], *own)
    is_shared = math.prod(stored) == math.prod(own) == 1  # by all matrices of a stack
    is_flat = stored == (math.prod(needed),)
    if dtype in field.dtypes and (without_ones(stored) == without_ones(needed) or is_shared or is_flat):
        return None
    return f"It is {dtype} {list(stored)}, but {format.label} on {list(shape)} needs {field.dtypes[0]} {list(needed)}."


@functools.lru_cache(1024)
def _row(format: Format, *fields: Field) -> LayoutRow:
    scale_types = (format.scale_type.name,)
    return LayoutRow(format.element.name, (format.block,), scale_types, fields, format.outer, writes=False)
