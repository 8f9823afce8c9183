"""AMD Quark's exports. Its config gives each layer's type, grouping and scale, and those decide the packing."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from narrowcast.containers.entry import DENSE_DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Array
from narrowcast.formats.elements import ELEMENTS
from narrowcast.formats.format import CHANNEL, TENSOR, Block, Format, Scheme
from narrowcast.formats.registry import format_of
from narrowcast.layouts.config import Positive, StoredConfig, parse_config, unsupported
from narrowcast.layouts.fields import Field, codes, scale_type_of
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packings.basic import PLAIN
from narrowcast.layouts.packings.int32_words import TRANSPOSED, AlwaysZeros
from narrowcast.layouts.packings.integer_runs import EVENS_FIRST, IntegerRuns
from narrowcast.layouts.quirks.scaled_activations import fold_activation_scales
from narrowcast.layouts.read_only.described import Widened, packed_weight, take_fields
from narrowcast.layouts.strays import REPAIR
from narrowcast.matching import matchers
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.projections import KEY, VALUE
from narrowcast.weights.weight import DenseWeight, Weight


class _Stage(msgspec.Struct, frozen=True):
    """One step of quantizing a tensor. A second one is for the first one's codes, or for its scales."""

    dtype: str
    qscheme: str | None = None
    ch_axis: int | None = None
    group_size: int | None = None
    block_size: tuple[Positive, Positive] | None = None
    symmetric: bool | None = None
    is_dynamic: bool | None = False
    is_scale_quant: bool = False
    scale_format: str | None = None
    zero_point_type: str | None = None


class _LayerSpec(msgspec.Struct, frozen=True):
    weight: _Stage | tuple[_Stage, ...] | None = None
    input_tensors: _Stage | tuple[_Stage, ...] | None = None
    output_tensors: _Stage | tuple[_Stage, ...] | None = None
    bias: _Stage | tuple[_Stage, ...] | None = None


class _Export(msgspec.Struct):
    pack_method: str | None = None
    weight_format: str | None = None


class _QuarkConfig(msgspec.Struct):
    global_quant_config: _LayerSpec | None = None
    layer_quant_config: dict[str, _LayerSpec] | None = None
    layer_type_quant_config: dict[str, _LayerSpec] | None = None
    kv_cache_quant_config: dict[str, _LayerSpec] | None = None
    algo_config: list[dict[str, Any]] | dict[str, Any] | None = None
    export: _Export = msgspec.field(default_factory=_Export)
    # Where it calls itself AWQ.
    quant_method: str = ""
    pack_method: str | None = None
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True


class _Names(NamedTuple):
    codes: str
    scales: str
    zero_points: str


_OWN_NAMES, _AWQ_NAMES = (
    _Names(".weight", ".weight_scale", ".weight_zero_point"),
    _Names(".qweight", ".scales", ".qzeros"),
)
_OTHER_NAMES = (
    _OWN_NAMES._replace(scales=".weight_scale_inv"),  # of FP8 that it took over as it was
    _Names(".qweight", ".qscales", ".qqzeros"),  # with some versions of transformers
)
_FLOATS = {
    "fp8_e4m3": ("e4m3", "F8_E4M3"),
    "fp8_e5m2": ("e5m2", "F8_E5M2"),
    "fp6_e2m3": ("e2m3", "U8"),
    "fp6_e3m2": ("e3m2", "U8"),
    "fp4": ("e2m1", "U8"),
}
_INTEGERS = {
    "int8": (IntegerRuns(8, is_signed=True), "I8"),
    "uint8": (IntegerRuns(8), "U8"),
    "int4": (IntegerRuns(32, is_signed=True), "I32"),
    "uint4": (IntegerRuns(32), "I32"),
    "int3": (IntegerRuns(8, is_signed=True), "U8"),
    "int2": (IntegerRuns(32, is_signed=True, one_to_a_word=True), "I32"),
    "uint2": (IntegerRuns(8, order=(3, 2, 1, 0)), "U8"),
}
_UNQUANTIZED = ("bfloat16", "float16")
_KV_SCALES = {f".{KEY}.output_scale": ".k_scale", f".{VALUE}.output_scale": ".v_scale"}
_ACTIVATION_TENSOR = re.compile(r"[._](input|output)_(scale|zero_point)(_2)?$")
_FROZEN_TENSOR = re.compile(r"\.((weight|bias)_(scale|zero_point)(_2)?|_?\w+_quantizer\.(\d\.)?(scale|zero_point))$")


@dataclass(frozen=True)
class _E5m3Scales(Field):
    """Unsigned, with the bias of float16. They are read as float32."""

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        exponent, mantissa = stored.astype(np.int32) >> 3, stored & 7
        values = np.ldexp((mantissa + 8 * (exponent > 0)).astype(np.float32), np.maximum(exponent, 1) - 18)
        return {"scales": np.where(stored == 255, np.float32("nan"), values).reshape(format.grid(rows, cols))}


@dataclass(frozen=True)
class _Factor(Field):
    """A second scale for the whole matrix, where the format has no place for one. It goes into the others."""

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        return {self.suffix: stored.astype(np.float32)}

    def combine(self, parts: dict[str, Array]) -> None:
        parts["scales"] = parts["scales"] * parts.pop(self.suffix)

    def block(self, format: Format) -> Block:
        return TENSOR


class _Form(NamedTuple):
    """How one kind of layer is stored."""

    format: Format
    fields: tuple[Field, ...]  # codes, then scales


def _stages(given: _Stage | tuple[_Stage, ...] | None) -> tuple[_Stage, ...]:
    stages = (given,) if isinstance(given, _Stage) else given or ()
    return tuple(stage for stage in stages if stage.dtype not in _UNQUANTIZED)


def _block(stage: _Stage) -> Block | None:
    if stage.qscheme == "per_tensor":
        return TENSOR
    if stage.qscheme == "per_channel" and stage.ch_axis in (0, -2):
        return CHANNEL
    if stage.qscheme == "per_group" and stage.ch_axis in (1, -1) and stage.group_size:
        return (1, stage.group_size) if stage.group_size > 0 else CHANNEL
    return stage.block_size if stage.qscheme == "per_block" else None


def _one_stage(stage: _Stage, names: _Names, is_reordered: bool) -> _Form | None:
    block, scales = _block(stage), Field(names.scales, "scales")
    if block is None or stage.zero_point_type == "float32":
        return None
    if stage.dtype in _FLOATS:
        element, dtype = _FLOATS[stage.dtype]
        if stage.scale_format == "e8m0":
            scales = replace(scales, dtypes=("U8", "F8_E8M0"))
        elif stage.scale_format == "e5m3":
            scales = _E5m3Scales(names.scales, "scales", ("U8",))
        format = format_of(element, block, "ue8m0" if stage.scale_format == "e8m0" else "float32")
        return _Form(format, (codes(names.codes, dtype), scales))
    if stage.dtype not in _INTEGERS or stage.scale_format in ("e8m0", "e5m3"):
        return None

    (runs, dtype), element, in_groups = (
        _INTEGERS[stage.dtype],
        stage.dtype.removeprefix("u"),
        stage.qscheme == "per_group",
    )
    if element == "int4" and is_reordered:
        runs = replace(runs, order=EVENS_FIRST)
    # Groups turn every tensor, but for those that hold 3 bits. A lone zero point for each row is packed down the rows.
    is_turned = in_groups and element != "int3"
    zeros = replace(
        runs, across=is_turned or (block == CHANNEL and not in_groups and element != "int8"), holds_codes=False
    )
    fields = (
        codes(names.codes, dtype, packing=replace(runs, across=is_turned)),
        replace(scales, packing=TRANSPOSED if in_groups else PLAIN),
        AlwaysZeros(names.zero_points, "zero_points", (dtype,), zeros, optional=stage.symmetric is not False),
    )
    return _Form(format_of(element, block, "float32", zero_point=stage.symmetric is False), fields)


def _two_stages(first: _Stage, second: _Stage, is_reordered: bool) -> _Form | None:
    outer = f"{_OWN_NAMES.scales}_2"
    if not second.is_scale_quant:  # FP8 with one scale, whose codes were then rounded to integers
        form = _one_stage(second, _Names(_OWN_NAMES.codes, outer, f"{_OWN_NAMES.zero_points}_2"), is_reordered)
        if form is None or not form.format.element.integer or first.dtype not in _FLOATS or _block(first) != TENSOR:
            return None
        stored, scales, zeros = form.fields
        widened = Widened(outer, "scales", packing=scales.packing)
        return _Form(form.format, (stored, widened, zeros, _Factor(_OWN_NAMES.scales, "scales")))
    form = _one_stage(first, _OWN_NAMES, is_reordered)
    if form is None or form.format.element.integer or (second.dtype, _block(second)) != ("fp8_e4m3", TENSOR):
        return None
    fields = form.fields[0], Field(_OWN_NAMES.scales, "scales", ("F8_E4M3",)), Field(outer, "outer_scale")
    return _Form(format_of(form.format.element.name, form.format.block, "e4m3", TENSOR), fields)


@functools.lru_cache(256)
def _form(stages: tuple[_Stage, ...], names: _Names, is_reordered: bool) -> _Form | None:
    if len(stages) == 1:
        return _one_stage(stages[0], names, is_reordered)
    return _two_stages(stages[0], stages[1], is_reordered) if len(stages) == 2 else None


@functools.lru_cache(256)
def _activations(stages: tuple[_Stage, ...], format: Format) -> tuple[str, Field | None]:
    """As a scheme names them, and the field of their static scale."""
    if not stages:
        return "none", None
    first, last = stages[0], stages[-1]
    element = _FLOATS[first.dtype][0] if first.dtype in _FLOATS else first.dtype.removeprefix("u")
    is_plain = first.symmetric is not False and not first.dtype.startswith("u")
    is_usual = element == format.element.name and is_plain
    label = first.dtype
    if element in ELEMENTS:
        block = TENSOR if first.qscheme == "per_tensor" else _block(first) or CHANNEL
        scale_type = "ue8m0" if first.scale_format == "e8m0" else "float32"
        given = format_of(element, block, scale_type, zero_point=not is_plain)
        label = given.name if is_plain else given.label
    if last.is_dynamic:
        return "dynamic" if is_usual else label, None
    if last.qscheme != "per_tensor":  # no layout of ours holds these, so they stay beside the weight
        return f"{label} with stored scales", None
    field = Field(".input_scale" if len(stages) == 1 else ".input_scale_2", "input_scale", optional=True)
    return "static" if is_usual else f"static {label}", field


class _Specs:
    """Which spec each layer has: that of the first pattern that fits, or of its type, or the usual one."""

    def __init__(self, config: _QuarkConfig, subject: str) -> None:
        by_pattern = config.layer_quant_config or {}
        self._specs = list(by_pattern.values())
        self._patterns = PatternSet(by_pattern, lambda text: [matchers.glob(text)], subject, "quantization config")
        self._usual = (config.layer_type_quant_config or {}).get("Linear", config.global_quant_config)
        if config.quant_method == "awq":
            dtype = f"{'u' if config.zero_point else ''}int{config.bits}"
            self._usual = _LayerSpec(_Stage(dtype, "per_group", -1, config.group_size, None, not config.zero_point))

    def of(self, layer: str) -> _LayerSpec:
        positions = self._patterns.matching(layer) if self._specs else ()
        return self._specs[positions[0]] if positions else self._usual or _LayerSpec()


class Quark(Layout):
    name = "quark"
    methods = ("quark",)
    rank = 6
    is_recipe = False
    skip_list = None
    rows = ()

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        """It can also call itself AWQ. That is true only of unsigned 4 bits, in AWQ's order and under its names."""
        config = files.quantization_config
        if config.get("quant_method") != "awq" or "pack_method" not in config:
            return super().config_of(files)
        is_awq = (config["pack_method"], config.get("zero_point"), config.get("bits")) == ("reorder", True, 4)
        return {} if is_awq and not _misnamed(files.tensors) else config

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        algorithms = parse_config(given, _QuarkConfig, subject).algo_config or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            if algorithm.get("r4") or algorithm.get("online_r1_rotation"):
                raise unsupported(subject, "a rotation that is applied at run time")
            if str(algorithm.get("name")).lower() == "svdquant":
                raise unsupported(subject, "SVDQuant's low-rank branches")
        return StoredConfig(lambda _: ())

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        config = parse_config(self.config_of(files), _QuarkConfig, files.label)
        specs = _Specs(config, files.label)
        for name in files.tensors:
            if name.endswith((".input_rotation", ".input_prescale")):
                raise unsupported(name, "a rotation that is applied at run time")
        if config.export.weight_format == "fake_quantized":  # the weights are dense, and already rounded
            contents.hints += [rest.pop(name) for name in list(rest) if _FROZEN_TENSOR.search(name)]
        _restore_dense_names(contents, rest)
        for layer, names in list(_layers(rest, _AWQ_NAMES if config.quant_method == "awq" else _OWN_NAMES)):
            try:
                weight = _take_layer(layer, names, specs.of(layer), config, rest)
                contents.weights[weight.name] = weight
            except FaultError as error:
                contents.faults.append(error.fault)
                for suffix in (*names, f"{names.scales}_2", f"{names.zero_points}_2"):
                    rest.pop(layer + suffix, None)
        fold_activation_scales(contents, rest)
        for name in [name for name in rest if _ACTIVATION_TENSOR.search(name)]:
            if cached := _kv_scale_name(name, specs, config):
                contents.kv_scales[cached] = rest.pop(name)
            else:
                contents.extras.append(rest.pop(name))


def _misnamed(tensors: Mapping[str, Entry]) -> list[str]:
    return [name for name, entry in tensors.items() if name.endswith(_AWQ_NAMES.codes) and entry.dtype in DENSE_DTYPES]


def _restore_dense_names(contents: Contents, rest: dict[str, Entry]) -> None:
    """With transformers 5, its AWQ export calls every weight `qweight`."""
    misnamed = _misnamed(rest)
    for name in misnamed:
        usual = name.removesuffix(_AWQ_NAMES.codes) + _OWN_NAMES.codes
        contents.weights[usual] = DenseWeight.of(rest.pop(name), usual)
    if misnamed:
        cause = "It is a dense weight under the name of packed codes, where loaders will not find it."
        remedy = "It is read as the layer's weight, and 'narrowcast convert' writes it under that name."
        contents.faults.append(Fault("misnamed-tensor", misnamed[0], cause, remedy, fatal=False))


def _layers(tensors: Mapping[str, Entry], names: _Names) -> Iterator[tuple[str, _Names]]:
    for name, entry in tensors.items():
        if name.endswith(names.codes):
            layer = name.removesuffix(names.codes)
            if others := [other for other in _OTHER_NAMES if layer + other.scales in tensors]:
                yield layer, others[0]
            elif layer + names.scales in tensors or (entry.dtype not in DENSE_DTYPES and len(entry.shape) > 1):
                yield layer, names


def _take_layer(layer: str, names: _Names, spec: _LayerSpec, config: _QuarkConfig, rest: dict[str, Entry]) -> Weight:
    stored, stages = rest[layer + names.codes], _stages(spec.weight)
    if not stages:
        cause = f"It is stored as {stored.dtype} codes, but the config gives its layer no quantized weight."
        raise FaultError(Fault("config-mismatch", stored.name, cause, REPAIR))
    order = config.export.pack_method or config.pack_method or "reorder"
    form = _form(stages, names, order == "reorder")
    if form is None or order not in ("order", "reorder") or stored.dtype in DENSE_DTYPES or len(stored.shape) < 2:
        kinds = " and then ".join(f"{stage.dtype} {stage.qscheme or 'blocks'}" for stage in stages)
        raise unsupported(stored.name, f"Quark's {kinds}, stored as {stored.dtype} {list(stored.shape)}")
    if _stages(spec.bias) and f"{layer}.bias" in rest:
        raise unsupported(f"{layer}.bias", "Quark's quantized biases")

    format, fields = form
    if stored.dtype == "F8_E4M3FNUZ" and format.element.name == "e4m3":  # as AMD's MI300 computes
        format, fields = replace(format, element=ELEMENTS["e4m3fnuz"]), (codes(names.codes, stored.dtype), *fields[1:])
    activations, static = _activations(_stages(spec.input_tensors), format)
    tensors = take_fields(rest, layer, *fields, *([static] if static else []))
    if all(stage.symmetric and stage.dtype.startswith("int") for stage in _stages(spec.input_tensors)):
        rest.pop(f"{layer}.input_zero_point", None)  # all zeros
    scale_type, scale_dtype = format.scale_type.name, tensors[fields[1]].dtype
    if type(fields[1]) is Field and scale_dtype in DENSE_DTYPES:
        scale_type = scale_type_of(scale_dtype, format)
    format = format_of(format.element.name, format.block, scale_type, format.outer, format.zero_point)
    shape = (*stored.shape[:-2], *fields[0].packing.matrix_shape(stored.shape[-2:], format.element))
    return packed_weight(f"{layer}.weight", shape, Scheme(format, activations), tensors)


def _kv_scale_name(name: str, specs: _Specs, config: _QuarkConfig) -> str | None:
    """The output scale of a key or value projection is the cache's, if it is one for FP8."""
    suffix = next((suffix for suffix in _KV_SCALES if name.endswith(suffix)), None)
    if suffix is None:
        return None
    stages = _stages(specs.of(name.rpartition(".")[0]).output_tensors)
    for cached in () if stages else (config.kv_cache_quant_config or {}).values():
        stages = _stages(cached.output_tensors)
    is_fp8 = [(stage.dtype, stage.qscheme) for stage in stages] == [("fp8_e4m3", "per_tensor")]
    return name.removesuffix(suffix) + _KV_SCALES[suffix] if is_fp8 else None
