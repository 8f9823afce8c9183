"""A step says what becomes of one weight."""

import functools
import math
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.checkpoint.lora import Merged
from narrowcast.checkpoint.source import Component
from narrowcast.codec.scale_rules import Encoding
from narrowcast.containers import safetensors
from narrowcast.containers.entry import Container, TensorSpec
from narrowcast.formats.bits import Shape
from narrowcast.formats.format import Scheme
from narrowcast.layouts.fields import Field
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.row import LayoutRow
from narrowcast.weights.views import Transposed
from narrowcast.weights.weight import DenseWeight, Weight, common_step


@dataclass(frozen=True, eq=False)
class Step:
    weight: Weight
    action: Literal["copy", "cast", "dequantize", "quantize", "repack"]
    reason: str
    outputs: tuple[TensorSpec, ...]
    fields: tuple[Field, ...] = ()  # one for each output, where the result is quantized
    scheme: Scheme | None = None
    row: LayoutRow | None = None
    encoding: Encoding | None = None
    scale_group: str | None = None  # steps with the same one share a tensor scale
    fields_row_step: int = 1  # what the fields ask of a slab's first row
    input_maximum: float | None = None  # measured, and to be written as the static input scale

    @property
    def is_flat(self) -> bool:
        """Whether any run of values can be done on its own."""
        return self.scheme is None and isinstance(self.weight, DenseWeight)

    @property
    def row_step(self) -> int:
        return math.lcm(self.weight.row_step, self.fields_row_step)

    @property
    def output_bytes(self) -> int:
        return sum([output.nbytes for output in self.outputs])


@dataclass
class ComponentPlan:
    """What becomes of one component."""

    component: Component
    layout: Layout | None
    steps: list[Step]
    warnings: list[str] = field(default_factory=list)
    source_warnings: list[str] = field(default_factory=list)  # about the whole source
    dtype: str | None = None  # the model's new float type
    untouched: bool = False  # its files are copied as they are

    @property
    def container(self) -> Container:
        return self.layout.container if self.layout else safetensors.CONTAINER


def untouched(component: Component) -> ComponentPlan:
    return ComponentPlan(component, None, [], untouched=True)


def dense_step(weight: Weight, reason: str, dtype: str, cast: bool = False) -> Step:
    """Write a weight dense: as `dtype` if it was quantized or `cast` is set, else as it is."""
    action: Literal["copy", "cast", "dequantize"] = "dequantize"
    if isinstance(weight, Merged) and not weight.was_quantized:
        action, dtype = "cast", dtype if cast else weight.base.dtype or dtype
    elif not weight.was_quantized:
        assert weight.dtype is not None
        action, dtype = ("cast", dtype) if cast and dtype != weight.dtype else ("copy", weight.dtype)
    if weight.transposed:
        weight = weight.base if isinstance(weight, Transposed) else Transposed.of(weight)
    sub_byte = weight.entry.sub_byte if isinstance(weight, DenseWeight) else None
    return Step(weight, action, reason, (TensorSpec(weight.name, dtype, weight.shape, None, sub_byte),))


def quantized_step(
    weight: Weight,
    scheme: Scheme,
    row: LayoutRow,
    reason: str,
    encoding: Encoding | None = None,
    scale_group: str | None = None,
) -> Step:
    """Write a weight quantized: encoded anew if there is an encoding, else with the codes it has."""
    parts = frozenset() if encoding else weight.parts
    fields, specs, row_step = _form(row, scheme, scheme.format.name, parts, weight.shape[:-2], weight.matrix_shape)
    layer = weight.name.removesuffix(row.weight_suffix)
    outputs = tuple([TensorSpec(layer + spec.name, *spec[1:]) for spec in specs])
    action: Literal["quantize", "repack"] = "quantize" if encoding else "repack"
    return Step(weight, action, reason, outputs, fields, scheme, row, encoding, scale_group, row_step)


@functools.lru_cache(maxsize=1024)
def _form(
    row: LayoutRow, scheme: Scheme, _format_name: str, parts: frozenset[str], stack: Shape, matrix: tuple[int, int]
) -> tuple[tuple[Field, ...], list[TensorSpec], int]:
    """What all layers of one kind and size share. Equal formats may differ in name, so that is part of the key."""
    fields = row.fields_for(scheme, parts)
    specs = [known.spec("", scheme.format, stack, matrix) for known in fields]
    return fields, specs, common_step(known.row_step(scheme.format) for known in fields)
