"""A field is one tensor of a quantized layer: its name, its type, and which part of the weight it holds."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.entry import DENSE_DTYPES, DTYPE_NAMES, DTYPES, Entry, TensorSpec
from narrowcast.errors import BadCodesError
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.format import TENSOR, Block, Format, Scheme, grid
from narrowcast.formats.parts import BLOCK_PARTS, PARTS, part_block
from narrowcast.layouts.packings.basic import PLAIN, CodeBytes, Extent, Packing

_STATIC_IN_ANOTHER_TYPE = ("static int8-tensor", "static fp8-tensor")


@dataclass(frozen=True)
class Field:
    suffix: str  # follows the layer's name
    part: str  # a key of PARTS
    dtypes: tuple[str, ...] = DENSE_DTYPES  # the first is written, but float scales keep their own type
    packing: Packing = PLAIN  # how the part lies in the tensor
    divides: bool = False  # a scale that is stored as its reciprocal
    optional: bool = False  # read where present, and written where the weight has the part
    always: bool = False  # an optional field that is written even where it changes nothing
    written: bool = True  # or else it is only read
    shared: bool = False  # one value may serve every matrix of a stack
    needed: ClassVar[bool] = False  # an input scale without which the weight cannot be decoded
    stored_in_terms_of: ClassVar[str | None] = None  # the part that `combine` needs

    def wanted(self, scheme: Scheme) -> bool:
        if self.part == "input_scale":
            return scheme.activations == "static" or scheme.activations in _STATIC_IN_ANOTHER_TYPE
        return self.part != "zero_points" or scheme.format.zero_point

    def block(self, format: Format) -> Block:
        return part_block(format, self.part)

    def extent(self, format: Format, rows: int, cols: int) -> Extent:
        return Extent(*grid(self.block(format), rows, cols), format.element)

    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return self.packing.shape(self.extent(format, rows, cols))

    def dtype(self, format: Format) -> str:
        own = DTYPE_NAMES[format.scale_type.dtype]
        return own if self.part in BLOCK_PARTS and own in DENSE_DTYPES and own in self.dtypes else self.dtypes[0]

    def spec(self, layer: str, format: Format, stack: Shape, matrix_shape: tuple[int, int]) -> TensorSpec:
        return TensorSpec(layer + self.suffix, self.dtype(format), (*stack, *self.shape(format, *matrix_shape)))

    def row_step(self, format: Format) -> int | None:
        """The multiple of weight rows on which a slab may start; None if the field is the same for all rows."""
        height = self.block(format)[0]
        return None if height is None else height * self.packing.row_step

    def items_before(self, format: Format, row: int, cols: int) -> int:
        return math.prod(self.shape(format, row, cols)) if row and self.row_step(format) else 0

    def true_width(self, entry: Entry, format: Format, cols: int) -> int:
        """The weight's width, where this field knows better than the padded codes."""
        return cols

    def neutral(self, format: Format, rows: int, cols: int) -> Array | None:
        """What is stored for a weight that does not have this part. Read back, it is left out again."""
        return None

    def holds_values(self, part: Array, format: Format) -> bool:
        return True

    def combine(self, parts: dict[str, Array]) -> None:
        """Finish a part that is stored in terms of others."""

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        """The field's bytes for a slab of a matrix."""
        part, dtype = getattr(tensor, self.part), DTYPES[self.dtype(tensor.format)]
        if part is None:
            part = self.neutral(tensor.format, *tensor.matrix_shape)
        if self.part in ("outer_scale", "input_scale") and self.divides != (self.part in tensor.divisors):
            with np.errstate(divide="ignore", over="ignore"):
                part = np.float32(1) / part.astype(np.float32)
        if self.dtype(tensor.format) in DENSE_DTYPES and self.part != "codes":
            part = part.astype(dtype, copy=False)
        return self.packing.pack(part, self.extent(tensor.format, *tensor.matrix_shape))

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        """The parts that the field's bytes hold for a slab."""
        part = self.packing.unpack(stored, self.extent(format, rows, cols))
        if self.part in BLOCK_PARTS:
            part = part.view(format.scale_type.dtype)
        elif PARTS[self.part].is_scale:
            part = part.astype(np.float32)
        elif self.part == "group_index" and not 0 <= part.min() <= part.max() < format.grid(rows, cols)[1]:
            raise BadCodesError(f"Its {self.suffix[1:]} names a group that does not exist.")
        neutral = self.neutral(format, rows, cols)
        return {} if neutral is not None and np.array_equal(part, neutral) else {self.part: part}


@dataclass(frozen=True)
class Note(Field):
    """A tensor that describes the layer and holds no part of it."""

    part: str = "note"

    def block(self, format: Format) -> Block:
        return TENSOR

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        return {}


def codes(suffix: str, *dtypes: str, packing: Packing | None = None) -> Field:
    return Field(suffix, "codes", dtypes, packing or CodeBytes())


EXPONENTS = Field(".weight_scale", "scales", ("U8", "F8_E8M0"))  # MX scales, under their usual name


def scale_type_of(dtype: str, declared: Format) -> str:
    """The scale type that a stored type means. Bytes are whatever the format says they are."""
    if dtype == "U8":
        return declared.scale_type.name if declared.scale_type.dtype.itemsize == 1 else "ue8m0"
    return next(name for name, scale in SCALE_TYPES.items() if scale.dtype == DTYPES[dtype])
