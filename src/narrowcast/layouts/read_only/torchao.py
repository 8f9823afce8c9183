"""torchao's safetensors. `a.weight` is stored as `a._weight_qdata` and so on, and the header says what those mean."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from narrowcast.containers.entry import DENSE_DTYPES, DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Shape
from narrowcast.formats.elements import ELEMENTS
from narrowcast.formats.format import TENSOR, Block, Format, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.io.file import parse_json
from narrowcast.layouts.config import Positive, StoredConfig, parse_config, unsupported
from narrowcast.layouts.fields import Field, codes, scale_type_of
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packings.basic import PLAIN, Packing
from narrowcast.layouts.read_only.described import packed_weight, take, take_fields
from narrowcast.layouts.read_only.torchao_tensors import (
    BYTE_PER_FLOAT,
    BYTE_PER_INTEGER,
    CODES,
    PLAIN_WORDS,
    SCALES,
    SIGNED_NIBBLES,
    SMOOTHING,
    STATIC,
    SWIZZLED,
    TINYGEMM,
    ZERO_POINTS,
    AnyBlocks,
    BareScales,
    grid_of,
)
from narrowcast.layouts.strays import REPAIR
from narrowcast.weights.weight import Weight

_ASYMMETRIC_INPUTS = "int8-channel with zero points"
_FP8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz"}
_MX_ELEMENTS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn_x2": "e2m1"}
_MX_ELEMENTS |= {"fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2"}


class _Encoded(msgspec.Struct):
    """How it writes a type, or the member of an enum."""

    name: str = msgspec.field(name="_data")


class _InputSettings(msgspec.Struct):
    mapping_type: _Encoded | None = None
    elem_dtype: _Encoded | str | None = None
    use_dynamic_per_tensor_scale: bool = True


class _EncodedInputs(msgspec.Struct):
    settings: _InputSettings = msgspec.field(name="_data")


class _Attributes(msgspec.Struct):
    block_size: tuple[Positive, ...] | Positive | None = None
    shape: tuple[Positive, ...] = ()
    elem_dtype: _Encoded | str | None = None
    target_dtype: _Encoded | None = None
    is_swizzled_scales: bool | None = False
    act_quant_kwargs: _EncodedInputs | None = None
    activation_dtype: _Encoded | None = None
    activation_quantization: object = None


class _Description(msgspec.Struct):
    kind: str = msgspec.field(name="_type")
    attributes: _Attributes = msgspec.field(name="_data")
    tensors: list[str] = msgspec.field(name="_tensor_data_names")


class _Subclass(NamedTuple):
    """One quantized parameter."""

    name: str
    prefix: str  # of its tensors' names
    attributes: _Attributes
    tensors: dict[str, Entry]  # those that have not been taken yet

    @property
    def codes(self) -> Entry:
        return self.tensors[self.prefix + CODES]

    @property
    def inputs(self) -> _InputSettings | None:
        return self.attributes.act_quant_kwargs.settings if self.attributes.act_quant_kwargs else None

    def dtype(self, suffix: str) -> str | None:
        return entry.dtype if (entry := self.tensors.get(self.prefix + suffix)) else None

    def weight(self, shape: Shape, format: Format, activations: str, *fields: Field) -> Weight:
        tensors = take_fields(self.tensors, self.prefix, *fields, SMOOTHING)
        return packed_weight(self.name, shape, Scheme(format, activations), tensors)


def _whole_block(own: _Subclass, shape: Shape) -> Shape:
    """With a side for each axis."""
    block, scales = own.attributes.block_size, own.tensors.get(own.prefix + SCALES.suffix)
    if block is None and scales and scales.nbytes:  # FP8 may leave it to the scales
        block = grid_of(shape, (1,) * (len(shape) - len(scales.shape)) + scales.shape)
    if not isinstance(block, tuple) or len(block) != len(shape) or len(shape) < 2 or 0 in shape:
        raise unsupported(own.name, f"torchao's blocks of {block} on the shape {list(shape)}")
    return block


def _our_block(shape: Shape, block: Shape, bits: int) -> Block | None:
    if block == shape and len(shape) < 4:
        return TENSOR
    height, width = block[-2:]
    if math.prod(block[:-2]) > 1 or len(shape) > 3 or width * bits % 8:
        return None
    if block[-2:] == shape[-2:]:
        return TENSOR
    if height == 1:
        return 1, None if width == shape[-1] else width
    return (height, width) if width > 1 else None


def _scale_type(own: _Subclass) -> str:
    """Any other type is reported with its tensor."""
    dtype = own.dtype(SCALES.suffix)
    return scale_type_of(dtype, FORMATS["int4"]) if dtype in DENSE_DTYPES else "float32"


def _a_byte_to_a_code(own: _Subclass, element: str, activations: str, packing: Packing | None = None) -> Weight:
    shape, zero_type = own.codes.shape, own.dtype(ZERO_POINTS.suffix)
    whole = _whole_block(own, shape)
    block = _our_block(shape, whole, ELEMENTS[element].bits) if element in ELEMENTS else None
    if block is None or zero_type not in (None, "I8"):
        return _decoded(own, element, whole)
    format = format_of(element, block, _scale_type(own), zero_point=zero_type is not None)
    fields = [codes(CODES, own.codes.dtype, packing=packing), SCALES, ZERO_POINTS]
    return own.weight(shape, format, activations, *fields, *([STATIC] if activations == "static" else []))


def _decoded(own: _Subclass, element: str, block: Shape) -> Weight:
    shape = own.codes.shape
    fields = take_fields(own.tensors, own.prefix, codes(CODES), SCALES, ZERO_POINTS, SMOOTHING)
    stored = {field.part: entry for field, entry in fields.items()}
    for part, entry in stored.items():
        count = math.prod({"codes": shape, "smoothing": shape[-1:]}.get(part) or grid_of(shape, block))
        if math.prod(entry.shape) != count:
            cause = f"It is {list(entry.shape)}, but blocks of {list(block)} on {list(shape)} need {count} values."
            raise FaultError(Fault("bad-shape", entry.name, cause, REPAIR))
    size = sum(entry.nbytes for entry in stored.values())
    return AnyBlocks(own.name, shape, stored, block, dtype="F32", decoded=True, stored_as=element, stored_bytes=size)


def _require_codes(own: _Subclass, is_known: bool) -> None:
    if not is_known:
        raise unsupported(own.name, f"torchao's codes in {own.codes.dtype}")


def _float8(own: _Subclass) -> Weight:
    dtype = own.codes.dtype
    _require_codes(own, dtype.startswith("F8"))
    return _a_byte_to_a_code(own, _FP8.get(dtype, DTYPES[dtype].name), "dynamic" if own.inputs else "none")


def _int8(own: _Subclass) -> Weight:
    _require_codes(own, own.codes.dtype == "I8")
    if own.inputs is None:
        return _a_byte_to_a_code(own, "int8", "none")
    is_symmetric = own.inputs.mapping_type is None or own.inputs.mapping_type.name != "ASYMMETRIC"
    static = own.tensors.get(own.prefix + STATIC.suffix)
    if static and is_symmetric and math.prod(static.shape) == 1:
        own.tensors.pop(f"{own.prefix}_act_quant_zero_point", None)  # all zeros
        return _a_byte_to_a_code(own, "int8", "static")
    if static:  # no layout of ours holds these, so they stay beside the weight
        return _a_byte_to_a_code(own, "int8", "int8 with stored scales")
    return _a_byte_to_a_code(own, "int8", "dynamic" if is_symmetric else _ASYMMETRIC_INPUTS)


def _intx(own: _Subclass) -> Weight:
    _require_codes(own, own.codes.dtype == "I8")
    activations = _ASYMMETRIC_INPUTS if own.attributes.activation_quantization else "none"
    element = _name(own.attributes.target_dtype)
    return _a_byte_to_a_code(own, element if element.startswith("int") else "int8", activations, BYTE_PER_INTEGER)


def _groups(own: _Subclass) -> Block:
    *others, width = _whole_block(own, own.attributes.shape)
    if math.prod(others) > 1 or width % 2:
        raise unsupported(own.name, f"torchao's INT4 in blocks of {[*others, width]}")
    return 1, width


def _with_middles(own: _Subclass, activations: str, *fields: Field) -> Weight:
    format = format_of("uint4", _groups(own), "float32")
    return own.weight(own.attributes.shape, format, activations, *fields)


def _int4(own: _Subclass) -> Weight:
    is_fp8 = _name(own.attributes.activation_dtype).startswith("float8")
    return _with_middles(own, "fp8-channel" if is_fp8 else "none", *SIGNED_NIBBLES)


def _int4_in_tiles(own: _Subclass) -> Weight:
    return _with_middles(own, "none", *TINYGEMM)


def _int4_in_words(own: _Subclass) -> Weight:
    if own.dtype(ZERO_POINTS.suffix) in DENSE_DTYPES:
        raise unsupported(own.name, "torchao's INT4 as it is packed on an Ascend NPU")
    format = format_of("int4", _groups(own), _scale_type(own), zero_point=True)
    return own.weight(own.attributes.shape, format, "none", *PLAIN_WORDS)


def _name(encoded: _Encoded | str | None) -> str:
    return encoded.name if isinstance(encoded, _Encoded) else encoded or ""


def _mx_format(own: _Subclass, element: _Encoded | str | None) -> Format:
    width = own.attributes.block_size
    if _name(element) not in _MX_ELEMENTS or not isinstance(width, int) or width % 4:
        raise unsupported(own.name, f"torchao's MX with {_name(element)} in blocks of {width}")
    return format_of(_MX_ELEMENTS[_name(element)], (1, width), "ue8m0")


def _small_floats(own: _Subclass, format: Format, activations: str, scales: Field, *others: Field) -> Weight:
    bits, stored = format.element.bits, own.codes
    dtypes = [dtype for dtype, element in _FP8.items() if element == format.element.name] or ["U8"]
    shape = (*stored.shape[:-1], *(2 * size if bits == 4 else size for size in stored.shape[-1:]))
    scales = replace(scales, packing=SWIZZLED if own.attributes.is_swizzled_scales else PLAIN)
    packing = BYTE_PER_FLOAT if bits == 6 else None
    return own.weight(shape, format, activations, codes(CODES, *dtypes, packing=packing), scales, *others)


def _mx(own: _Subclass) -> Weight:
    format = _mx_format(own, own.attributes.elem_dtype)
    inputs = _mx_format(own, own.inputs.elem_dtype) if own.inputs else None
    activations = "none" if inputs is None else "dynamic" if inputs == format else inputs.name
    return _small_floats(own, format, activations, Field("_scale", "scales", ("F8_E8M0", "U8")))


def _nvfp4(own: _Subclass) -> Weight:
    if own.attributes.block_size != 16:
        raise unsupported(own.name, f"torchao's NVFP4 in blocks of {own.attributes.block_size}")
    outer = Field("_per_tensor_scale", "outer_scale", optional=True)
    static = Field("_act_per_tensor_scale", "input_scale")
    scales = (Field if own.dtype(outer.suffix) else BareScales)("_scale", "scales", ("F8_E4M3",))
    if own.inputs and not own.inputs.use_dynamic_per_tensor_scale and own.dtype(static.suffix):
        return _small_floats(own, FORMATS["nvfp4"], "static", scales, outer, static)
    return _small_floats(own, FORMATS["nvfp4"], "dynamic" if own.inputs else "none", scales, outer)


_READERS: dict[str, Callable[[_Subclass], Weight]] = {
    "Float8Tensor": _float8,
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": _int4_in_tiles,
    "Int4PlainInt32Tensor": _int4_in_words,
    "MXTensor": _mx,
    "NVFP4Tensor": _nvfp4,
}


class Torchao(Layout):
    name = "torchao"
    methods = ("torchao",)
    rank = 5
    is_recipe = False
    skip_list = None
    fuses = False
    rows = ()

    def detects(self, files: ModelFiles) -> bool:
        if files.quantization_config:
            return super().detects(files)
        return any(map(_parameter, files.tensors))

    def is_declared(self, files: ModelFiles) -> bool:
        return True

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        """The header describes each layer, but for one thing: AMD's tiles have the shape of NVIDIA's."""
        if _holds(given, "int4_tile_packed_ntile", 16):
            raise unsupported(subject, "torchao's INT4 in the tiles of ROCm")
        return StoredConfig(lambda _: ())

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        for stored in files.tensors:
            if name := _parameter(stored):
                prefix = stored.removesuffix(CODES)
                try:
                    contents.weights[name] = _take_parameter(name, prefix, files, contents, rest)
                except FaultError as error:
                    contents.faults.append(error.fault)
                    for part in [part for part in rest if part.startswith(f"{prefix}_")]:
                        del rest[part]


def _holds(document: object, key: str, value: object) -> bool:
    if not isinstance(document, Mapping):
        return False
    return document.get(key) == value or any(_holds(inner, key, value) for inner in document.values())


def _parameter(stored: str) -> str | None:
    """The one whose codes a tensor holds."""
    if not stored.endswith(CODES):
        return None
    module, _, own = stored.removesuffix(CODES).rpartition(".")
    return f"{module}.{own[1:]}" if own.startswith("_") else None


def _take_parameter(name: str, prefix: str, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> Weight:
    text = files.metadata.get(name)
    if not isinstance(text, str):
        cause = "It holds torchao's codes, but no file's header describes them."
        remedy = "Use the files as torchao saved them: tools that copy tensors often leave out the header's metadata."
        raise FaultError(Fault("unknown-layout", prefix + CODES, cause, remedy))
    document = parse_json(text, f"{name} (its description in the header)")
    if str(document.get("_type")) not in _READERS:
        raise unsupported(name, f"torchao's {document.get('_type')}")
    described = parse_config(document, _Description, name)
    names = dict.fromkeys([prefix + CODES, *(f"{prefix}_{own}" for own in described.tensors)])
    own = _Subclass(name, prefix, described.attributes, {part: take(rest, part) for part in names})
    weight = _READERS[described.kind](own)
    for part, entry in own.tensors.items():
        if not part.startswith(f"{prefix}_act_"):
            raise unsupported(part, f"a tensor that torchao's {described.kind} is not known to have")
        contents.extras.append(entry)
    return weight
