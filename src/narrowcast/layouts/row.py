"""A row of a layout's table: which formats it holds, and in which tensors."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowcast.formats.elements import ROUNDINGS
from narrowcast.formats.format import Block, Format, Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.fields import Field

MODEL = "model"  # as a scale type: the model's own float type
FLOAT_SCALES = ("float32", "bfloat16", "float16")
SERVERS = ("vLLM", "SGLang")
_FITTED = {name for name, format in FORMATS.items() if format.is_fitted}  # their rows hold nothing else

# How we know that a runtime takes what we write.
RAN = "run in {}"
LOADED = "loaded by {}"
DECODED = "decoded by {}"
READ = "built from reading its source"


class Misfit(NamedTuple):
    """Why a matrix of some size cannot be stored."""

    side: str
    size: int
    unit: int

    def __str__(self) -> str:
        return f"{self.side} {self.size} is not a multiple of {self.unit}"


@dataclass(frozen=True, eq=False)
class LayoutRow:
    element: str  # a key of ELEMENTS
    blocks: tuple[str | Block, ...]  # granularities, or exact blocks
    scale_types: tuple[str, ...]  # the first is the default
    fields: tuple[Field, ...]  # codes first
    outer: Block | None = None  # as in Format
    activations: tuple[str, ...] = ("none",)  # the first is the default
    tag: str = ""  # what the layout's config calls it
    multiple: tuple[int, int] = (1, 1)  # what a weight's rows and columns must be multiples of
    partial_blocks: bool = False  # the last block of a row or column may be cut short
    runtimes: tuple[str, ...] = ()  # those that load it, unless one of their rules says otherwise
    evidence: str = READ  # how we know
    writes: bool = True  # or else it is only read
    writes_zero_points: bool = True  # likewise for asymmetric weights
    roundings: tuple[str, ...] = ROUNDINGS  # those that its hardware has
    bias_suffix: str = ".bias"  # turns a layer's name into its bias's
    weight_suffix: str = ".weight"  # turns a layer's name into its dense weight's
    transposed: bool = False  # the dense weight is [in, out]
    rotates: bool = False  # it holds formats with a rotation, and no others

    def has_part(self, part: str) -> bool:
        return any(field.part == part for field in self.fields)

    def holds(self, format: Format) -> bool:
        """Whether the codes and the block structure fit; the scale type is a question of its own."""
        return (
            format.element.name == self.element
            and (format.granularity in self.blocks or format.block in self.blocks)
            and format.outer == self.outer
            and bool(format.rotation) == self.rotates
            and (format.is_fitted or self.tag.lower() not in _FITTED)
            and (not format.zero_point or self.has_part("zero_points"))
        )

    def writes_parts(self, parts: Set[str]) -> bool:
        """Whether a weight with just these zero points, group index and smoothing can be written."""
        written = {field.part for field in self.fields if field.written}
        if not self.writes_zero_points:
            written.discard("zero_points")
        required = {field.part for field in self.fields if field.part == "smoothing" and not field.optional}
        return self.writes and required <= parts <= written

    def takes_scale_type(self, name: str) -> bool:
        return name in self.scale_types or (MODEL in self.scale_types and name in FLOAT_SCALES)

    def misfit(self, format: Format, rows: int, cols: int) -> Misfit | None:
        block = (None, None) if self.partial_blocks else format.block
        for axis, size, *units in zip(("height", "width"), (rows, cols), self.multiple, block, strict=True):
            for unit in units:
                if unit and size % unit:
                    return Misfit(axis, size, unit)
        if format.rotation and cols % format.rotation:
            return Misfit("width", cols, format.rotation)
        return None

    def fields_for(self, scheme: Scheme, parts: frozenset[str] = frozenset()) -> tuple[Field, ...]:
        """The fields to write for a weight that has these optional parts."""
        return tuple(
            field
            for field in self.fields
            if field.written and field.wanted(scheme) and (not field.optional or field.always or field.part in parts)
        )


def standard(name: str, *fields: Field, **options: Any) -> LayoutRow:
    """The row for a format whose block and scale type are fixed."""
    format = FORMATS[name]
    return LayoutRow(format.element.name, (format.block,), (format.scale_type.name,), fields, format.outer, **options)


def by_activations(rows: Iterable[LayoutRow]) -> dict[str, LayoutRow]:
    """Each kind of activations that the rows offer, the default first, with the first row that has it."""
    offered: dict[str, LayoutRow] = {}
    for row in rows:
        for mode in row.activations:
            offered.setdefault(mode, row)
    return offered
