"""NVIDIA ModelOpt, as TensorRT-LLM, vLLM and SGLang load it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, ClassVar

import msgspec

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import canonical
from narrowcast.formats.bits import Shape
from narrowcast.formats.format import TENSOR, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.builtin.hf_fp8 import has_other_experts
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, bad_config, parse_config, unsupported
from narrowcast.layouts.fields import EXPONENTS, Field, codes
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.across import RowPairs, Turned
from narrowcast.layouts.packings.basic import PLAIN, SCALAR, VECTOR, Reshaped
from narrowcast.layouts.pieces import table_shards
from narrowcast.layouts.row import DECODED, FLOAT_SCALES, SERVERS, LayoutRow, standard
from narrowcast.layouts.skip_syntax import EVERY_LINEAR, SkipList, contained_or_glob, glob
from narrowcast.models.declaring import every_name, found_only_by_pattern, is_asked_about, towers_of
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import KEY, VALUE, as_stack, experts_module, omni_name
from narrowcast.models.roles import HEAD
from narrowcast.weights.weight import Weight


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    has_zero_point: bool = False


class _ModeloptConfig(_Layer):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    config_groups: dict[str, dict[str, Any]] = {}
    quantized_layers: dict[str, _Layer] = {}


class _InputScale(Field):
    """Inputs that are FP8 under weights of 4 bits have one too."""

    def wanted(self, scheme: Scheme) -> bool:
        return scheme.activations.startswith("static")


def _four_axes(rows: int, cols: int) -> Shape:
    return rows, 1, cols, 1


_ALGORITHMS = {
    "FP8": Scheme(FORMATS["fp8-tensor"], "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FORMATS["fp8-channel"], "dynamic"),
    "FP8_PB_WO": Scheme(FORMATS["fp8-block"]),
    "W4A16_NVFP4": Scheme(FORMATS["nvfp4"]),
    "NVFP4": Scheme(FORMATS["nvfp4"], "static"),
    "NVFP4_AWQ": Scheme(FORMATS["nvfp4"], "static"),
    "MXFP8": Scheme(FORMATS["mxfp8"], "dynamic"),
    "MXFP4": Scheme(FORMATS["mxfp4"], "dynamic"),
    "W4A16_MXFP4": Scheme(FORMATS["mxfp4"]),
    "FP8_BLOCK_SCALES": Scheme(FORMATS["fp8-block"], "dynamic"),
    "FP8_PB_REAL": Scheme(FORMATS["fp8-block"]),
    "W8A16": Scheme(FORMATS["int8-channel"]),
    "W8A8_SQ_PER_CHANNEL": Scheme(FORMATS["int8-channel"], "static"),
    "W4A16_AWQ": Scheme(FORMATS["int4"]),
    "W4A8_AWQ": Scheme(FORMATS["int4"], "static fp8-tensor"),
    "W4A8_MXFP4_FP8": Scheme(FORMATS["mxfp4"], "static fp8-tensor"),
    "W4A8_MXFP4_MXFP8": Scheme(FORMATS["mxfp4"], "mxfp8"),
    "W4A8_NVFP4_FP8": Scheme(format_of("e2m1", (1, 32), "e4m3", TENSOR), "static fp8-tensor"),
}
_IMPLIED = {"modelopt": "FP8", "modelopt-fp4": "NVFP4", "modelopt-mxfp8": "MXFP8", "modelopt-mixed": "MIXED_PRECISION"}

_ALL = (*SERVERS, "TensorRT-LLM", "vllm-omni")
_FP8, _FP4 = codes(".weight", "F8_E4M3"), codes(".weight", "U8")
_INPUT = _InputScale(".input_scale", "input_scale", packing=SCALAR)
_SMOOTHING = Field(".pre_quant_scale", "smoothing", packing=VECTOR, optional=True, written=False)
_NVFP4 = (
    _FP4,
    Field(".weight_scale", "scales", ("F8_E4M3",)),
    Field(".weight_scale_2", "outer_scale", packing=SCALAR),
    _INPUT,
    _SMOOTHING,
)


def _options(tag: str, *runtimes: str) -> dict[str, Any]:
    activations = (_ALGORITHMS[tag].activations,)
    return {"tag": tag, "activations": activations, "runtimes": runtimes, "evidence": DECODED.format("nvidia-modelopt")}


def _fp8(block: Any, packing: Reshaped, options: dict[str, Any]) -> LayoutRow:
    return LayoutRow(
        "e4m3", (block,), ("float32",), (_FP8, Field(".weight_scale", "scales", packing=packing), _INPUT), **options
    )


def _stacked(row: LayoutRow, is_turned: bool) -> LayoutRow:
    """The row for experts in one tensor, whose scales follow its name after an underscore."""
    fields = []
    for field in row.fields:
        suffix = "" if field.part == "codes" else field.suffix.replace(".", "_")
        is_matrix = field.part == "codes" or field.packing is PLAIN
        packing = Turned(field.packing) if is_turned and is_matrix else field.packing
        fields.append(replace(field, suffix=suffix, packing=packing, shared=field.part != "codes"))
    return replace(row, fields=tuple(fields), weight_suffix="", transposed=is_turned, writes=False, runtimes=())


def _integers(element: str, block: str, *fields: Field) -> LayoutRow:
    return LayoutRow(element, (block,), FLOAT_SCALES, (*fields, _INPUT, _SMOOTHING), writes=False)


def _respelled(suffix: str) -> LayoutRow:
    """FP8 blocks and MXFP8 that the source had already, and whose scales kept their name."""
    scales = Field(suffix, "scales", (*DENSE_DTYPES, "F8_E8M0", "U8"))
    return LayoutRow("e4m3", ("block", "group"), FLOAT_SCALES, (_FP8, scales), partial_blocks=True, writes=False)


_PER_TENSOR = _fp8("tensor", SCALAR, _options("FP8", *_ALL))
_MX = (
    standard("mxfp8", _FP8, EXPONENTS, **_options("MXFP8", "vLLM")),
    standard("mxfp4", _FP4, EXPONENTS, _INPUT, **_options("MXFP4")),
)
_FP4_IN_ANY_GROUPS = LayoutRow("e2m1", ("group",), ("e4m3",), _NVFP4, TENSOR, writes=False)
_ONLY_READ = (
    _integers("int8", "channel", codes(".weight", "I8"), Field(".weight_scale", "scales", packing=VECTOR)),
    _integers("int4", "group", codes(".weight", "U8", packing=RowPairs()), Field(".weight_scale", "scales")),
    _FP4_IN_ANY_GROUPS,
    *map(_respelled, (".weight_scale_inv", ".scale")),
    # Stacks are [in, out]. The exporter turns them to find NVFP4's groups, and lays all others along the outputs.
    *(_stacked(row, is_turned=True) for row in (_PER_TENSOR, _FP4_IN_ANY_GROUPS)),
    *(_stacked(row, is_turned=False) for row in (*_MX, _FP4_IN_ANY_GROUPS)),
)
_KV_TENSORS = {".k_scale": KEY, ".v_scale": VALUE, ".k_bias": KEY, ".v_bias": VALUE}


class ModelOpt(Layout):
    name = "modelopt"
    tables = MappingProxyType({HEAD: ()})
    methods = tuple(_IMPLIED)
    rank = 30
    skip_list = SkipList(glob, dict.fromkeys(("vLLM", "vllm-omni"), contained_or_glob), EVERY_LINEAR)
    config_file = "hf_quant_config.json"
    mixes = True
    may_cast_cache = True
    kv_scales: ClassVar = {suffix: f".{layer}{suffix}" for suffix, layer in _KV_TENSORS.items()}
    # In W4A8_AWQ, the second weight scale only brings the decoded weight into FP8's range.
    extras = (".input_scale", "_input_scale", ".output_scale", ".weight_scale_2")
    rows = (
        _PER_TENSOR,
        _fp8("channel", VECTOR, _options("FP8_PER_CHANNEL_PER_TOKEN", "vLLM", "vllm-omni")),
        _fp8((128, 128), Reshaped(_four_axes), _options("FP8_PB_WO", "vLLM")),
        standard("nvfp4", *_NVFP4, **_options("W4A16_NVFP4", *SERVERS)),
        standard("nvfp4", *_NVFP4, **_options("NVFP4", *_ALL)),
        *_MX,
        *_ONLY_READ,
    )

    def claims(self, config: Mapping[str, Any]) -> bool:
        producer = config.get("producer")
        by_producer = isinstance(producer, Mapping) and str(producer.get("name")).lower() == "modelopt"
        return (by_producer and not has_other_experts(config)) or super().claims(config)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        if not given:
            return StoredConfig.of(subject, list(_ALGORITHMS.values()))
        config = parse_config(given.get("quantization", given), _ModeloptConfig, subject)
        algorithm = (config.quant_algo or _IMPLIED.get(canonical(str(given.get("quant_method"))), "")).upper()
        groups = config.config_groups.values()
        if algorithm == "NVFP4" and groups and not any(group.get("input_activations") for group in groups):
            algorithm = "W4A16_NVFP4"  # as it was labelled before that name existed
        ignored = config.exclude_modules or config.ignore or ()
        if algorithm == "MIXED_PRECISION":
            rules = [(name, _scheme(layer, subject)) for name, layer in config.quantized_layers.items()]
            return _for_experts_too(StoredConfig.of(subject, [], rules, ignored))
        usual = _scheme(_Layer(algorithm, config.group_size, config.has_zero_point), subject)
        return _for_experts_too(StoredConfig.of(subject, [usual], ignored=ignored))

    def in_pieces(self, files: ModelFiles, stored_config: StoredConfig) -> Iterable[Weight]:
        for name, entry in files.tensors.items():
            # Their grid is that of the transposed matrices, and no loader says how it lies on the codes.
            if name.endswith("_weight_scale") and len(entry.shape) == 5:
                raise unsupported(name, "ModelOpt's FP8 blocks in a stack of experts")
        return table_shards(files, self.rows)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        layers = {layer: _algorithm(scheme, row) for layer, (scheme, row) in written.quantized.items()}
        settings = next(iter(layers.values()))
        if len(written.groups) > 1:
            settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": _under_every_name(layers, written)}
        excluded = _for_a_denoiser(written) if written.model.is_diffusion else _for_a_language_model(written)
        # Loaders recognise the layout by this name; `by` says who really wrote it.
        producer = {"name": "modelopt", "by": "narrowcast"}
        config = {"quant_method": self.name, **settings, "ignore": excluded, "producer": producer}
        if written.kv_cache:
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        kv_cache = "FP8" if written.kv_cache else None
        nested = {**settings, "kv_cache_quant_algo": kv_cache, "exclude_modules": excluded}
        return OutputConfig(config, {self.config_file: {"producer": producer, "quantization": nested}})


def _for_experts_too(stored: StoredConfig) -> StoredConfig:
    """A rule may name the module that holds a block's experts. In a stack, each expert counts as one channel."""
    named = dict(stored.rules)

    def schemes(layer: str) -> Sequence[Scheme]:
        module = experts_module(layer) if named and layer not in named else None
        found = [named[module]] if module in named else stored.schemes(layer)
        if _ALGORITHMS["FP8_PER_CHANNEL_PER_TOKEN"] in found and as_stack(layer):
            return [*found, Scheme(FORMATS["fp8-tensor"], "dynamic")]
        return found

    return replace(stored, schemes=schemes)


def _for_a_language_model(written: WrittenModel) -> list[str]:
    wholly_dense = [tower for tower in written.towers if not any(f"{tower}." in layer for layer in written.quantized)]
    excluded = [*written.dense, *(f"*{tower}.*" for tower in wholly_dense)]
    for layer in written.dense:
        if IN_BLOCK.search(layer) and not towers_of([layer]):
            excluded += [f"*{name}" for name in found_only_by_pattern(written.model, layer)]
    return list(dict.fromkeys(excluded))


def _for_a_denoiser(written: WrittenModel) -> list[str]:
    """vllm-omni looks for an entry anywhere in its own name for a layer, so `proj_out` would hit the blocks' too."""
    quantized = "\n".join(name for layer in written.quantized for name in (layer, omni_name(layer)))
    entries = []
    for name in dict.fromkeys(name for layer in written.dense for name in (layer, omni_name(layer))):
        if name not in quantized:
            entries.append(name)
        elif written.model.is_in_blocks(name):  # it quantizes nothing outside them
            entries.append(f"[{name[0]}]{name[1:]}")  # as a glob, it has to match the whole name
    return entries


def _under_every_name(layers: Mapping[str, Any], written: WrittenModel) -> dict[str, Any]:
    table = dict(layers)
    for layer, settings in layers.items():
        if is_asked_about(layer):
            table |= dict.fromkeys(every_name(written.model, layer), settings)
    return table


def _scheme(layer: _Layer, subject: str) -> Scheme:
    algorithm = (layer.quant_algo or "").upper()
    if not algorithm:
        raise bad_config(subject, "it has no quant_algo")
    scheme = _ALGORITHMS.get(algorithm)
    if scheme is None or layer.has_zero_point:
        raise unsupported(subject, f"ModelOpt's {algorithm}" + (" with zero points" if scheme else ""))
    format = scheme.format
    if not format.block[1] or layer.group_size in (None, 0, format.block[1]):
        return scheme
    if not (format.outer or format.element.integer):
        raise unsupported(subject, f"ModelOpt's {algorithm} in groups of {layer.group_size}")
    block = 1, layer.group_size
    return scheme._replace(format=format_of(format.element.name, block, format.scale_type.name, format.outer))


def _algorithm(scheme: Scheme, row: LayoutRow) -> dict[str, Any]:
    return {"quant_algo": row.tag} | ({"group_size": scheme.format.block[1]} if scheme.format.block[1] else {})
