"""What a format is, and how one layer uses it."""

import re
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple, TypeAlias

from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.bits import ceil_div
from narrowcast.formats.elements import SCALE_TYPES, Element, ScaleType

Block: TypeAlias = tuple[int | None, int | None]
BlockSize: TypeAlias = int | str | tuple[int, int]

TENSOR: Block = (None, None)
CHANNEL: Block = (1, None)
ROTATIONS = tuple(4**power for power in range(1, 9))


@dataclass(frozen=True)
class Format:
    """A weight is `(code - zero point) * (block scale * outer scale) - minimum * outer minimum`.

    Formats that decode alike are equal.
    """

    name: str = field(compare=False)  # as `narrowcast formats` lists it
    element: Element  # the type of a code
    block: Block  # the rows and columns of an [out, in] matrix under one scale; None stands for the whole axis
    scale_type: ScaleType  # what those scales are stored as
    outer: Block | None = None  # the block of a second, float32 scale; float16 holds it where the first is an integer
    zero_point: bool = False  # each block has one; without, it is 0
    signed_scale: bool = field(default=False, compare=False)  # encoding gives the extreme the negative end
    fixed: bool = field(default=False, compare=False)  # a standard sets the block and the scale type
    minima: bool = False  # each block has one, of its scale's type; and each outer block an outer one
    rotation: int = 0  # codes and scales stand for the weight with each run of this many columns rotated

    def __hash__(self) -> int:
        """Plans hash a format for every tensor, and its fields' own hashes are slow."""
        return hash((self.element.name, self.block))

    def __str__(self) -> str:
        return self.name

    def block_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return block_shape(self.block, rows, cols)

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        return grid(self.block, rows, cols)

    def row_bytes(self, cols: int) -> int:
        return ceil_div(cols * self.element.bits, 8)

    @property
    def granularity(self) -> str:
        rows, cols = self.block
        return "tensor" if rows is None else "block" if rows > 1 else "channel" if cols is None else "group"

    @property
    def chosen_block(self) -> tuple[int, int] | None:
        """The block, where it is one of several that the format could have."""
        rows, cols = self.block
        return (rows, cols) if rows and cols and not self.fixed else None

    @property
    def super_block(self) -> int | None:
        """The width of the outer blocks, where each row has several."""
        return self.outer[1] if self.outer else None

    @property
    def unrotated(self) -> "Format":
        """The format of the rotated values."""
        return replace(self, rotation=0) if self.rotation else self

    @property
    def is_fitted(self) -> bool:
        """Whether its blocks get a fitted grid, whose step may be zero or negative."""
        return self.minima or (self.fixed and (self.scale_type.integer or not self.element.writable))

    @property
    def needs_grid_search(self) -> bool:
        """Whether `kernels.grids` encodes it, and not the kernels that serve any block and scale type."""
        return self.is_fitted or self.zero_point

    @property
    def bits_per_weight(self) -> float:
        """With the scales of its blocks, where their size is known."""
        kind, (height, width) = self.scale_type, self.block
        scale_bits = (int(kind.largest - kind.smallest)).bit_length() if kind.integer else 8 * kind.dtype.itemsize
        per_weight = scale_bits / (height * width) if height and width else 0
        if self.super_block:
            per_weight += (16 if kind.integer else 32) / self.super_block
        return self.element.bits + per_weight * (1 + self.minima)

    @property
    def has_tensor_scale(self) -> bool:
        """Whether encoding any row needs a look at all of them."""
        return TENSOR in (self.block, self.outer)

    @property
    def reach(self) -> float:
        """The largest value that it holds under a tensor scale of one."""
        return self.element.highest * (self.scale_type.largest if self.outer else 1)

    @property
    def label(self) -> str:
        """The name, with the block size where there is a choice."""
        rows, cols = self.block
        size = "" if self.fixed or cols is None else f" {cols}" if rows == 1 else f" {rows}x{cols}"
        size += f" in groups of {self.rotation}" if self.rotation else ""
        return self.name + size + (" with zero points" if self.zero_point else "")

    def with_options(self, block_size: BlockSize | None = None, scale_type: str | None = None) -> "Format":
        block = self.block if block_size is None else self._parse_block(block_size)
        scale = (
            self.scale_type if scale_type is None else SCALE_TYPES[parse_choice("scale type", scale_type, SCALE_TYPES)]
        )
        if self.fixed and block != self.block:
            raise InvalidValueError(f"{self.name} always has blocks of {self.block[1]}. Leave out the block size.")
        if self.fixed and scale != self.scale_type:
            raise InvalidValueError(f"{self.name} always has {self.scale_type.name} scales. Leave out the scale type.")
        return self if self.fixed else validated(replace(self, block=block, scale_type=scale))

    def _parse_block(self, size: BlockSize) -> Block:
        if self.block[1] is None:
            raise InvalidValueError(
                f"{self.name} has no blocks to size. Leave out the block size, or choose fp8-block or int4."
            )
        text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
        match = re.fullmatch(r"([1-9][0-9]{0,8})(?:x([1-9][0-9]{0,8}))?", text.strip().lower())
        if not match:
            raise InvalidValueError(f"Block size {size!r} is not N or NxM with positive whole numbers, such as 128.")
        if match[2]:
            return int(match[1]), int(match[2])
        return (1 if self.block[0] == 1 else int(match[1])), int(match[1])


def block_shape(block: Block, rows: int, cols: int) -> tuple[int, int]:
    return block[0] or rows, block[1] or cols


def grid(block: Block, rows: int, cols: int) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across."""
    return ceil_div(rows, block[0]) if block[0] else 1, ceil_div(cols, block[1]) if block[1] else 1


def validated(format: Format) -> Format:
    rows, cols = format.block
    if any(side is not None and (not isinstance(side, Integral) or side < 1) for side in format.block):
        raise InvalidValueError(f"{format.name}: each side of a block is a positive whole number or None.")
    if rows is None and cols is not None:
        raise InvalidValueError(f"{format.name}: a block cannot span all rows but only some columns. Give its height.")
    if cols is not None and cols * format.element.bits % 8:
        raise InvalidValueError(
            f"{format.name}: {cols} codes of {format.element.bits} bits end inside a byte. "
            "Choose a block width that is a multiple of 4."
        )
    if format.minima and (rows != 1 or (cols or 1) % 16 or format.scale_type.dtype.itemsize == 1):
        raise InvalidValueError(
            f"{format.name} has float scales, for groups of a multiple of 16 along a row. Choose --block-size 32, 64 "
            "or 128, and leave out the scale type."
        )
    if format.outer == TENSOR and (format.scale_type.name != "e4m3" or format.block == TENSOR):
        raise InvalidValueError(f"{format.name}: a tensor scale goes on top of e4m3 block scales only.")
    if format.scale_type.name == "e4m3" and format.outer != TENSOR:
        raise InvalidValueError(
            f"{format.name}: e4m3 scales have too little range without a tensor scale on top. "
            "Choose float32, bfloat16, float16 or ue8m0."
        )
    return format


class Scheme(NamedTuple):
    """How one layer is quantized."""

    format: Format
    activations: str = "none"  # or "dynamic", "static", or the format that inputs are dynamically given
