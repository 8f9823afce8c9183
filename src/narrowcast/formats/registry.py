"""The formats that have names."""

import functools
from dataclasses import replace

from narrowcast.errors import InvalidValueError, canonical, parse_choice
from narrowcast.formats.elements import ELEMENTS, SCALE_TYPES, WHOLE_SCALE_TYPES
from narrowcast.formats.format import CHANNEL, TENSOR, Block, Format, validated


def _row(name: str, element: str, block: Block, scale_type: str = "float32", outer: Block | None = None) -> Format:
    return Format(name, ELEMENTS[element], block, SCALE_TYPES[scale_type], outer, fixed=scale_type != "float32")


def _with_super_blocks(name: str, element: str, width: int, scale_type: str) -> Format:
    own = ELEMENTS[element]
    return Format(name, own, (1, width), WHOLE_SCALE_TYPES[scale_type], (1, 256), fixed=True, minima=own.unsigned)


FORMATS = {
    format.name: format
    for format in (
        _row("int8-channel", "int8", CHANNEL),
        _row("int8-tensor", "int8", TENSOR),
        replace(_row("int8-convrot", "int8", CHANNEL), rotation=256),
        _row("fp8-channel", "e4m3", CHANNEL),
        _row("fp8-tensor", "e4m3", TENSOR),
        _row("fp8-block", "e4m3", (128, 128)),
        _row("mxfp8", "e4m3", (1, 32), "ue8m0"),
        _row("mxfp6-e2m3", "e2m3", (1, 32), "ue8m0"),
        _row("mxfp6-e3m2", "e3m2", (1, 32), "ue8m0"),
        _row("mxfp4", "e2m1", (1, 32), "ue8m0"),
        _row("mxfp4-dualscale", "e2m1", (1, 32), "ue8m0", outer=(1, 512)),
        _row("nvfp4", "e2m1", (1, 16), "e4m3", outer=TENSOR),
        _row("nvfp4-bare", "e2m1", (1, 16), "e4m3"),
        _row("int4", "int4", (1, 128)),
        *(replace(_row(f"affine{bits}", f"uint{bits}", (1, 64)), minima=True) for bits in (2, 3, 4, 5, 6, 8)),
        _row("q8_0", "int8", (1, 32), "float16"),
        replace(_row("q4_0", "int4", (1, 32), "float16"), signed_scale=True),
        replace(_row("q4_1", "uint4", (1, 32), "float16"), minima=True),
        _row("q5_0", "int5", (1, 32), "float16"),
        replace(_row("q5_1", "uint5", (1, 32), "float16"), minima=True),
        _with_super_blocks("q2_k", "uint2", 16, "uint4"),
        _with_super_blocks("q3_k", "int3", 16, "int6"),
        _with_super_blocks("q4_k", "uint4", 32, "uint6"),
        _with_super_blocks("q5_k", "uint5", 32, "uint6"),
        _with_super_blocks("q6_k", "int6", 16, "int8"),
        _row("iq4_nl", "iq4", (1, 32), "float16"),
        _with_super_blocks("iq4_xs", "iq4", 32, "int6"),
    )
}
USUAL_FORMATS = "The usual ones are fp8, nvfp4, int4 and Q4_K_M, and 'narrowcast formats' lists all."
# A layout takes the first meaning that it holds.
SHORT_NAMES = {"int8": ("int8-channel",), "fp8": ("fp8-channel", "fp8-tensor"), "mxfp6": ("mxfp6-e2m3", "mxfp6-e3m2")}
# Other tools' variations on the above. They can be named, but are not offered.
_VARIANTS = {
    format.name: format
    for format in (
        _row("int8-group", "int8", (1, 128)),
        _row("int4-channel", "int4", CHANNEL),
        _row("e5m2-tensor", "e5m2", TENSOR),
        *(
            _row(f"int{bits}-{kind}", f"int{bits}", block)
            for bits in (2, 3)
            for kind, block in (("group", (1, 128)), ("channel", CHANNEL))
        ),
    )
}


def format_names() -> list[str]:
    return [*FORMATS, *SHORT_NAMES, *_VARIANTS]


def meanings(name: str | Format) -> tuple[Format, ...]:
    """The formats that a name can stand for, preferred first."""
    if isinstance(name, Format):
        return (name,)
    known = parse_choice("format", name, format_names(), USUAL_FORMATS)
    return tuple(FORMATS.get(full) or _VARIANTS[full] for full in SHORT_NAMES.get(known, (known,)))


def get_format(name: str | Format) -> Format:
    return meanings(name)[0]


@functools.cache
def format_of(
    element: str, block: Block, scale_type: str, outer: Block | None = None, zero_point: bool = False, rotation: int = 0
) -> Format:
    """The format that a checkpoint describes, under a standard's name where it is one."""
    format = Format("", ELEMENTS[element], block, SCALE_TYPES[scale_type], outer, zero_point, rotation=rotation)
    for known in FORMATS.values():
        if known == format and known.fixed and known.scale_type.dtype.itemsize == 1:
            return known
    if format.element.unsigned:
        return replace(format, name=f"affine{format.element.bits}", minima=True)
    name = f"{'fp8' if element == 'e4m3' else element}-{'convrot' if rotation else format.granularity}"
    return replace(format, name={"int4-group": "int4", "fp8-group": "fp8-block"}.get(name, name))


def register_format(
    name: str, *, element: str, block: Block, scale_type: str = "float32", tensor_scale: bool = False
) -> Format:
    """Add a format built from an existing element type. Its name then works wherever a format's does.

    `block` is (rows, columns), with None for a whole axis. `tensor_scale` adds a float32 scale for the whole matrix
    on top of e4m3 block scales, as NVFP4 has.
    """
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise InvalidValueError(f"{name}: block is (rows, columns), such as (1, 64); got {block!r}.")
    if not canonical(name) or canonical(name) in map(canonical, format_names()):
        raise InvalidValueError(f"The format name {name!r} is empty or taken. Choose another.")
    writable = [known.name for known in ELEMENTS.values() if known.writable]
    format = Format(
        canonical(name),
        ELEMENTS[parse_choice("element type", element, writable)],
        (block[0], block[1]),
        SCALE_TYPES[parse_choice("scale type", scale_type, SCALE_TYPES)],
        TENSOR if tensor_scale else None,
    )
    FORMATS[format.name] = validated(format)
    return format


def as_it_is_read(format: Format) -> Format:
    """Under the name that a reader gives it, which for a registered format is not its own."""
    if format.fixed or format.rotation:
        return format
    return format_of(format.element.name, format.block, format.scale_type.name, format.outer, format.zero_point)
