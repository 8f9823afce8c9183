"""A step says what becomes of one weight, and a component's plan has one for each."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from narrowcast.checkpoint.source import Component
from narrowcast.codec.scale_rules import Encoding
from narrowcast.containers import safetensors
from narrowcast.containers.entry import Container, TensorSpec
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.format import Scheme
from narrowcast.layouts.fields import Field
from narrowcast.layouts.layout import Layout, Placement
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.model_map import ModelMap
from narrowcast.weights.placed import Placed, origin
from narrowcast.weights.views import Transposed
from narrowcast.weights.weight import WHOLE, DenseWeight, Weight, common_step


class LayerTarget(NamedTuple):
    """How a weight is to be stored."""

    scheme: Scheme
    row: LayoutRow
    encoding: Encoding | None = None  # None where it keeps the codes that it has


@dataclass(eq=False, slots=True)  # not frozen, which would treble the time to make one
class Step:
    weight: Weight
    action: Literal["copy", "cast", "dequantize", "quantize", "repack"]
    reason: str  # for the user alone: nothing is decided by it
    outputs: tuple[TensorSpec, ...]
    # The rest is for a result that is quantized.
    scheme: Scheme | None = None
    row: LayoutRow | None = None
    encoding: Encoding | None = None
    fields: tuple[Field, ...] = ()  # one for each output
    fields_row_step: int = 1  # what they ask of a slab's first row
    scale_group: str | None = None  # steps with the same one share a tensor scale
    input_maximum: float | None = None  # measured, and to be written as the static input scale
    importance: Sequence[Array | None] = ()  # of the columns of each matrix, where it is known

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

    def divides(self, part: str) -> bool:
        """Whether that scale is stored as a divisor."""
        return any(field.part == part and field.divides for field in self.fields)


@dataclass(frozen=True)
class ComponentPlan:
    component: Component
    layout: Layout | None  # None where it is written dense
    steps: Sequence[Step]
    cache_steps: Sequence[Step] = ()  # those of the above, at their end, that write KV-cache scales
    warnings: tuple[str, ...] = ()
    source_warnings: tuple[str, ...] = ()  # about the whole source
    dtype: str | None = None  # the model's new float type
    gpu: int | None = None  # the compute capability that the output is meant for
    untouched: bool = False  # its files are copied as they are
    placement: Placement | None = None  # that gave the steps their weights
    preset: str | None = None  # that chose their formats

    @property
    def container(self) -> Container:
        return self.layout.container if self.layout else safetensors.CONTAINER

    @property
    def quantizes(self) -> bool:
        return any(step.scheme for step in self.steps)

    def with_warnings(self, *warnings: str) -> "ComponentPlan":
        return replace(self, warnings=self.warnings + warnings)


def untouched(component: Component) -> ComponentPlan:
    return ComponentPlan(component, None, (), untouched=True)


def dense_step(weight: Weight, reason: str, dtype: str, cast: bool = False) -> Step:
    """Write a weight dense: as `dtype` if it was quantized or `cast` is set, else as it is."""
    action: Literal["copy", "cast", "dequantize"] = "dequantize"
    if isinstance(weight, Placed) and weight.dense_type:
        dtype, cast = weight.dense_type, True
    if not weight.was_quantized:
        if not cast:
            dtype = weight.unedited.dtype or dtype
        action = "copy" if weight is weight.unedited and dtype == weight.dtype else "cast"
    if weight.transposed and isinstance(weight, Placed):
        weight = replace(weight, base=Transposed.of(weight.base), transposed=False, row_step=WHOLE)
    elif weight.transposed:
        weight = weight.base if isinstance(weight, Transposed) else Transposed.of(weight)
    sub_byte = weight.entry.sub_byte if isinstance(weight, DenseWeight) else None
    return Step(weight, action, reason, (TensorSpec(weight.name, dtype, weight.shape, None, sub_byte),))


def quantized_step(
    weight: Weight, target: LayerTarget, reason: str, input_maximum: float | None = None, model: ModelMap | None = None
) -> Step:
    """The maximum is used if the target's activations are static. The model says which layers share a new scale."""
    scheme, row, encoding = target
    parts = frozenset() if encoding else weight.parts
    fields, specs, row_step = _form(row, scheme, parts, weight.shape[:-2], weight.matrix_shape)
    layer = weight.name.removesuffix(row.weight_suffix)
    outputs = tuple([TensorSpec(layer + spec.name, *spec[1:]) for spec in specs])
    group = None
    if model and encoding and scheme.format.has_tensor_scale:
        group = model.fused_group(origin(weight).layer)
    maximum = input_maximum if scheme.activations == "static" else None
    return Step(
        weight, "quantize" if encoding else "repack", reason, outputs, *target, fields, row_step, group, maximum
    )


def steps_like(first: Step, weights: Iterable[Weight], model: ModelMap) -> dict[Weight, Step]:
    """The same quantized step for other weights of its kind, of which there may be a million."""
    assert first.row is not None
    suffix, steps = first.row.weight_suffix, {}
    start = len(first.weight.name.removesuffix(suffix))
    specs = [(spec.name[start:], spec[1:]) for spec in first.outputs]
    how = first.scheme, first.row, first.encoding, first.fields, first.fields_row_step
    for weight in weights:
        layer = weight.name.removesuffix(suffix)
        outputs = tuple([TensorSpec(layer + ending, *rest) for ending, rest in specs])
        group = first.scale_group and model.fused_group(weight.layer)
        steps[weight] = Step(weight, first.action, first.reason, outputs, *how, group, first.input_maximum)
    return steps


@functools.lru_cache(maxsize=1024)
def _form(
    row: LayoutRow, scheme: Scheme, parts: frozenset[str], stack: Shape, matrix: tuple[int, int]
) -> tuple[tuple[Field, ...], list[TensorSpec], int]:
    """What all layers of one kind and size share."""
    fields = row.fields_for(scheme, parts)
    specs = [field.spec("", scheme.format, stack, matrix) for field in fields]
    return fields, specs, common_step(field.row_step(scheme.format) for field in fields)


def scale_partners(steps: Iterable[Step]) -> dict[Step, tuple[Step, ...]]:
    """For each step that needs a tensor scale, all that share it."""
    groups: dict[str, list[Step]] = {}
    for step in steps:
        if step.scale_group is not None:
            groups.setdefault(step.scale_group, []).append(step)
    return {step: tuple(group) for group in groups.values() for step in group}


def some_layers(names: Sequence[str], noun: str = "layers") -> str:
    return f"{len(names)} {noun}, such as {names[0]},"
