"""compressed-tensors, as llmcompressor writes it and vLLM, SGLang and transformers load it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.entry import DENSE_DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.format import CHANNEL, TENSOR, Block, Format, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.config import (
    OutputConfig,
    Positive,
    StoredConfig,
    WrittenModel,
    bad_config,
    parse_config,
    unsupported,
)
from narrowcast.layouts.fields import EXPONENTS, Field, Note, codes
from narrowcast.layouts.frozen import FrozenWeight
from narrowcast.layouts.layout import Contents, InputConvention, Layout
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.packings.basic import VECTOR, CodePerByte, CodeWords, ZeroPointWordsDown
from narrowcast.layouts.row import MODEL, RAN, SERVERS, LayoutRow, standard
from narrowcast.layouts.skip_syntax import EVERY_LINEAR, SkipList, exact_or_regex
from narrowcast.models.declaring import every_name, found_only_by_pattern
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import any_expert, single_expert
from narrowcast.models.roles import EMBEDDING, HEAD

_BlockText = Annotated[str, msgspec.Meta(pattern=r"^[1-9]\d*x[1-9]\d*$")]


class _Arguments(msgspec.Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    strategy: str | None = None
    group_size: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None  # -1 for a whole row
    block_structure: tuple[Positive, Positive] | _BlockText | None = None
    symmetric: bool = True
    dynamic: bool | str = False
    scale_dtype: str | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Application(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Application] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedTensorsConfig(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str | None = None
    ignore: list[str] | None = None
    quantization_status: str | None = None
    kv_cache_scheme: _Arguments | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _Transforms | None = None


@dataclass(frozen=True)
class _WeightShape(Note):
    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return (2,)

    def true_width(self, entry: Entry, format: Format, cols: int) -> int:
        # A group always divides the width, so only a channel's last word can be padded.
        if format.granularity == "group" or entry.shape != (2,) or entry.dtype not in self.dtypes:
            return cols
        return max(1, int(entry.read()[1]))

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        return np.array(matrix_shape, np.int64)


_INTEGERS = {bits: f"int{bits}" for bits in range(2, 9)}
_ELEMENTS = {("int", bits): name for bits, name in _INTEGERS.items()}
_ELEMENTS |= {("float", 4): "e2m1", ("float", 6): "e2m3", ("float", 8): "e4m3"}
_FOLDED = ("weight_input", "weight_output")  # a transform there is in the weights, and needs nothing at run time
_BYTE_SCALES = {"ue8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}
_FORMAT_NAMES = (
    *("dense", "mixed-precision", "naive-quantized", "float-quantized", "int-quantized", "pack-quantized"),
    *("mxfp8-quantized", "mxfp6-pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)
_SCALE_TYPE_NAMES = ("uint8", "float8_e8m0fnu", "float8_e4m3fn", "float16", "bfloat16", "float32")
_DENSE, _ANY_BLOCK = "dense", ("tensor", "channel", "group", "block")
_ACTIVATION_SETTING = re.compile(r"(.*)\.(input|output|[qkv])_(scale|global_scale|zero_point)")
_ROUNDED = tuple(name for name in _FORMAT_NAMES if name != _DENSE)
_RAN = RAN.format("transformers")
_ALL = ("transformers", *SERVERS)
_TRANSFORMERS = ("transformers",)

_FP8 = codes(".weight", "F8_E4M3")
_INT8 = codes(".weight", "I8")
_PACKED = codes(".weight_packed", "U8")
_SCALES = Field(".weight_scale", "scales")
_ONE_SCALE = Field(".weight_scale", "scales", packing=VECTOR)
_INPUT = Field(".input_scale", "input_scale", packing=VECTOR)
_GLOBAL_SCALES = (
    Field(".weight_global_scale", "outer_scale", packing=VECTOR, divides=True),
    Field(".input_global_scale", "input_scale", packing=VECTOR, divides=True),
)
_WORDS = (
    codes(".weight_packed", "I32", packing=CodeWords()),
    _SCALES,
    _WeightShape(".weight_shape", dtypes=("I64", "I32")),
    Field(".weight_zero_point", "zero_points", ("I32",), ZeroPointWordsDown()),
    Field(".weight_g_idx", "group_index", ("I32",), VECTOR, optional=True, written=False),
)


# For a file that has lost its config.
_WRITTEN_BY_OTHERS = (
    *("int8-channel", "int8-tensor", "fp8-channel", "fp8-tensor", "fp8-block"),
    *("mxfp8", "mxfp6-e2m3", "mxfp4", "nvfp4", "int4"),
)
_USUAL = [
    *(Scheme(FORMATS[name], mode) for name in _WRITTEN_BY_OTHERS for mode in ("none", "static")),
    *(
        Scheme(format_of("int4", (1, size), "float32", None, zeros))
        for size in (32, 64, 128)
        for zeros in (False, True)
    ),
]


def _row(
    element: str, blocks: tuple[str, ...], tag: str, activations: str, *fields: Field, **options: Any
) -> LayoutRow:
    # transformers holds float scales in the model's type, so that is the widest it uses unrounded.
    options = {"runtimes": _ALL, "evidence": _RAN, "activations": tuple(activations.split())} | options
    return LayoutRow(element, blocks, (MODEL, "ue8m0"), fields, tag=tag, **options)


def _mx(name: str, tag: str, activations: str, *fields: Field, **options: Any) -> LayoutRow:
    options = {"runtimes": ("transformers", "vLLM"), "evidence": _RAN} | options
    return standard(name, *fields, tag=tag, activations=tuple(activations.split()), **options)


def _only_read() -> Iterator[LayoutRow]:
    """Any codes under any scales: in words, one to a byte as W4A8 has them, or not yet rounded."""
    scales = Field(".weight_scale", "scales", (*DENSE_DTYPES, "F8_E4M3", "U8"))
    zeros = Field(".weight_zero_point", "zero_points", ("I8",))
    per_byte, words = codes(".weight", "I8", packing=CodePerByte()), (_WORDS[0], scales, _WORDS[2])
    unrounded, whole = Field(".weight", "codes"), ("tensor", "block")
    kinds: list[tuple[str, tuple[str, ...], str, tuple[Field, ...]]] = []
    for element in _INTEGERS.values():
        kinds.append((element, _ANY_BLOCK, "int-quantized", (per_byte, scales, zeros)))
        kinds.append((element, ("channel", "group"), "pack-quantized", (*words, *_WORDS[3:])))
        kinds.append((element, whole, "pack-quantized", (*words, zeros)))
    kinds.append(("e2m1", _ANY_BLOCK, "nvfp4-pack-quantized", (_PACKED, scales)))
    kinds += [(element, _ANY_BLOCK, _DENSE, (unrounded, scales, zeros)) for element in _ELEMENTS.values()]
    options: dict[str, Any] = {"writes": False, "runtimes": (), "partial_blocks": True}
    for element, blocks, tag, fields in kinds:
        yield _row(element, blocks, tag, "", *fields, _INPUT, **options)
    yield _row("e2m1", ("group",), _DENSE, "", unrounded, scales, *_GLOBAL_SCALES, outer=TENSOR, **options)


class CompressedTensors(Layout):
    name = "compressed-tensors"
    tables = MappingProxyType({HEAD: (), EMBEDDING: ("int4", "int8-channel", "int4-channel", "int8-group")})
    methods = ("compressed-tensors",)
    skip_list = SkipList(exact_or_regex, strict=EVERY_LINEAR, names_linear_class=True, whole_names=True)
    entries_are_renamed = False
    input_convention = InputConvention(mxfp4_rule="even", int8_reach=127.5)
    mixes = True
    kv_scales: ClassVar = {".k_scale": ".k_scale", ".v_scale": ".v_scale"}
    kv_scale_shape = (1,)
    has_kv_scales_by_head = True
    extras = (".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale", ".output_zero_point")
    rows = (
        _mx("mxfp8", "mxfp8-quantized", "dynamic none", _FP8, EXPONENTS),
        _mx("mxfp6-e2m3", "mxfp6-pack-quantized", "none dynamic mxfp8", _PACKED, EXPONENTS, runtimes=_TRANSFORMERS),
        _mx("mxfp4", "mxfp4-pack-quantized", "none dynamic mxfp8", _PACKED, EXPONENTS, runtimes=_ALL),
        _mx(
            "nvfp4",
            "nvfp4-pack-quantized",
            "none static",
            _PACKED,
            Field(".weight_scale", "scales", ("F8_E4M3",)),
            *_GLOBAL_SCALES,
            runtimes=_ALL,
        ),
        _row("e4m3", ("channel",), "float-quantized", "dynamic none static", _FP8, _SCALES, _INPUT),
        _row("e4m3", ("tensor",), "float-quantized", "dynamic none static", _FP8, _ONE_SCALE, _INPUT),
        _row("e4m3", ("block",), "float-quantized", "dynamic none", _FP8, _SCALES, partial_blocks=True),
        _row("e4m3", ("group",), "float-quantized", "dynamic none", _FP8, _SCALES, runtimes=_TRANSFORMERS),
        _row("int8", ("channel",), "int-quantized", "dynamic static", _INT8, _SCALES, _INPUT),
        _row("int8", ("tensor",), "int-quantized", "dynamic static", _INT8, _ONE_SCALE, _INPUT),
        _row("int8", ("tensor",), "int-quantized", "none", _INT8, _ONE_SCALE, runtimes=_TRANSFORMERS),
        _row("int8", ("channel", "group"), "pack-quantized", "none", *_WORDS),
        _row("int4", ("channel", "group"), "pack-quantized", "none fp8-channel int8-channel", *_WORDS),
        *_only_read(),
    )

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        if not given:
            return StoredConfig.of(subject, _USUAL, tags=_ROUNDED)
        config = parse_config(given, _CompressedTensorsConfig, subject)
        for transform in (config.transform_config or _Transforms()).config_groups.values():
            if any(applied.location not in _FOLDED for applied in transform.apply):
                raise unsupported(subject, "compressed-tensors transforms (rotations) that are applied at run time")
        if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
            raise unsupported(subject, f"the sparse format {sparsity}")

        by_class, tables, rules = [], [], []
        for group in config.config_groups.values():
            if group.weights is None:
                continue
            if (tag := group.format or config.format) not in (None, *_FORMAT_NAMES):
                raise unsupported(subject, f"the compressed-tensors format {tag}")
            scheme = _scheme(group.weights, group.input_activations, subject)
            classes = [target for target in group.targets if re.fullmatch(r"[A-Z]\w*", target)]
            by_class += [scheme] * any("Embedding" not in name for name in classes)
            tables += [scheme] * any("Embedding" in name for name in classes)
            rules += [(target, scheme) for target in group.targets if target not in classes]
        rules.sort(key=lambda rule: rule[0].startswith("re:"))
        is_frozen = config.format == _DENSE or config.quantization_status in ("frozen", "decompressed")
        stored = StoredConfig.of(
            subject, by_class + tables, rules, config.ignore or (), tags=() if is_frozen else _ROUNDED
        )
        if not tables:
            return stored

        def schemes(layer: str) -> Sequence[Scheme]:
            return tables if EMBEDDING.fits(layer) else by_class or stored.schemes(layer)

        return replace(stored, schemes=stored.schemes if rules else schemes, usual=next(iter(by_class), None))

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        for name, weight in contents.weights.items():
            if isinstance(weight, PackedWeight) and weight.row.tag == _DENSE:
                contents.weights[name] = FrozenWeight.of(weight)
                if zeros := rest.pop(f"{weight.layer}.weight_zero_point", None):  # of symmetric codes
                    contents.hints.append(zeros)
        cache = self.config_of(files).get("kv_cache_scheme")
        is_fp8_cache = not isinstance(cache, dict) or cache.get("type", "float") == "float"
        for name in list(rest):
            match = _ACTIVATION_SETTING.fullmatch(name)
            if not match or (is_fp8_cache and name.endswith(tuple(self.kv_scales))):
                continue
            if match[2] in ("k", "v") or f"{match[1]}.weight" in rest or f"{match[1]}.k_scale" in files.tensors:
                contents.extras.append(rest.pop(name))
        # Floats have no zero points, so these are zeros.
        contents.hints += filter(_is_float_zero_point, contents.extras)
        contents.extras = [entry for entry in contents.extras if not _is_float_zero_point(entry)]

    def write_config(self, written: WrittenModel) -> OutputConfig:
        groups = written.groups
        tags = {row.tag for _, row in groups}
        # vLLM's head and embedding are no linear layers, so "Linear" would leave them out.
        is_uniform = len(groups) == 1 and not any(map(written.model.table_role, written.quantized))
        config = {
            "quant_method": self.name,
            "format": tags.pop() if len(tags) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{number}": {
                    # In vLLM a catch-all beats a group that names its layers, so a mix has none.
                    "targets": ["Linear"] if is_uniform else _targets(written.model, layers),
                    "format": row.tag,
                    "weights": _arguments(scheme.format),
                    "input_activations": _input_arguments(scheme),
                    "output_activations": None,
                }
                for number, ((scheme, row), layers) in enumerate(groups.items())
            },
            "ignore": [*written.dense, *(f"re:{pattern}" for pattern in written.dense_patterns)],
            "kv_cache_scheme": _cache_arguments(written) if written.kv_cache else None,
        }
        return OutputConfig(config)


def _is_float_zero_point(entry: Entry) -> bool:
    return entry.name.endswith("_zero_point") and entry.dtype == "F8_E4M3"


def _cache_arguments(written: WrittenModel) -> dict[str, Any]:
    is_by_head = any(tensor.name.endswith(".k_scale") and len(tensor.shape) > 1 for tensor in written.tensors)
    return _arguments(FORMATS["fp8-tensor"]) | ({"strategy": "attn_head"} if is_by_head else {})


def _format(arguments: _Arguments, subject: str) -> Format:
    element = _ELEMENTS.get((arguments.type, arguments.num_bits))
    if element is None:
        raise unsupported(subject, f"{arguments.num_bits}-bit {arguments.type} codes")
    if arguments.scale_dtype and arguments.scale_dtype.removeprefix("torch.") not in _SCALE_TYPE_NAMES:
        raise unsupported(subject, f"scales of the type {arguments.scale_dtype}")
    size, structure = arguments.group_size, arguments.block_structure
    strategy = arguments.strategy or ("tensor" if size is None else "channel" if size == -1 else "group")
    block: Block
    if strategy in ("tensor", "channel", "token"):
        block = TENSOR if strategy == "tensor" else CHANNEL
    elif strategy in ("group", "tensor_group") and size:
        block = CHANNEL if size == -1 else (1, size)
    elif strategy == "block" and structure is not None:
        rows, cols = map(int, structure.split("x")) if isinstance(structure, str) else structure
        block = rows, cols
    else:
        raise bad_config(subject, f"the strategy '{strategy}' is unknown or lacks its size")
    if strategy == "tensor_group":
        if (element, block) != ("e2m1", (1, 16)):  # its own decoder misreads these
            raise unsupported(subject, f"a tensor scale over {element} codes in groups of {size}")
        return format_of(element, block, "e4m3", TENSOR)
    exponents = "uint8" in (arguments.scale_dtype or "") or element in ("e2m1", "e2m3")
    return format_of(element, block, "ue8m0" if exponents else "float32", zero_point=not arguments.symmetric)


def _scheme(weights: _Arguments, inputs: _Arguments | None, subject: str) -> Scheme:
    format = _format(weights, subject)
    if inputs is None or inputs.num_bits >= 16:
        return Scheme(format)
    given = _format(inputs, subject)
    usual = given.element == format.element and inputs.symmetric
    if inputs.dynamic is True:
        return Scheme(format, "dynamic" if usual else given.label if given.zero_point else given.name)
    return Scheme(format, "static" if usual and given.has_tensor_scale else f"static {given.label}")


def _arguments(format: Format) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "num_bits": format.element.bits,
        "type": "int" if format.element.integer else "float",
        "strategy": "tensor_group" if format.outer else format.granularity,
        "symmetric": not format.zero_point,
        "dynamic": False,
    }
    if format.granularity == "group":
        arguments["group_size"] = format.block[1]
    elif format.granularity == "block":
        arguments["block_structure"] = list(format.block)
    if format in (FORMATS[name] for name in ("mxfp8", "mxfp6-e2m3", "mxfp4", "nvfp4")):
        arguments["scale_dtype"] = _BYTE_SCALES[format.scale_type.name]
    return arguments


def _input_arguments(scheme: Scheme) -> dict[str, Any] | None:
    if scheme.activations == "none":
        return None
    format = FORMATS.get(scheme.activations, scheme.format)
    arguments = {k: v for k, v in _arguments(format).items() if k != "block_structure"} | {"symmetric": True}
    if scheme.activations == "static":
        return arguments | ({"dynamic": "local"} if format.outer else {"strategy": "tensor"})
    if format.block[1] is None:
        return arguments | {"dynamic": True, "strategy": "token"}
    return arguments | {"dynamic": True, "strategy": "group", "group_size": format.block[1]}


def _targets(model: ModelMap, layers: list[str]) -> list[str]:
    """Exact names, but one pattern for a layer's experts, since that is how transformers finds their group."""
    targets: dict[str, None] = {}
    for layer in dict.fromkeys(any_expert(layer) if single_expert(layer) else layer for layer in layers):
        for name in every_name(model, layer):
            expert = single_expert(name)
            targets[f"re:{re.escape(expert[0])}\\.\\d+\\.{re.escape(expert[2])}$" if expert else name] = None
        targets |= dict.fromkeys(f"re:{re.escape(name)}$" for name in found_only_by_pattern(model, layer))
    return list(targets)
