"""NVIDIA ModelOpt, as TensorRT-LLM, vLLM and SGLang load it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import msgspec

from narrowcast.errors import canonical
from narrowcast.formats.bits import Shape
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, bad_config, parse_config, unsupported
from narrowcast.layouts.fields import EXPONENTS, Field, codes
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.basic import SCALAR, VECTOR, Reshaped
from narrowcast.layouts.row import DECODED, SERVERS, LayoutRow, standard
from narrowcast.layouts.skip_syntax import EVERY_LINEAR, SkipList, contained_or_glob, glob
from narrowcast.models.declaring import every_name, found_only_by_pattern, is_asked_about, towers_of
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import KEY, VALUE, omni_name
from narrowcast.models.roles import HEAD


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _ModeloptConfig(_Layer):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    kv_cache_quant_algo: str | None = None
    quantized_layers: dict[str, _Layer] = {}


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
}
_IMPLIED = {"modelopt": "FP8", "modelopt-fp4": "NVFP4", "modelopt-mxfp8": "MXFP8", "modelopt-mixed": "MIXED_PRECISION"}

_ALL = (*SERVERS, "TensorRT-LLM", "vllm-omni")
_FP8, _FP4 = codes(".weight", "F8_E4M3"), codes(".weight", "U8")
_INPUT = Field(".input_scale", "input_scale", packing=SCALAR)
_NVFP4 = (
    _FP4,
    Field(".weight_scale", "scales", ("F8_E4M3",)),
    Field(".weight_scale_2", "outer_scale", packing=SCALAR),
    _INPUT,
    Field(".pre_quant_scale", "smoothing", packing=VECTOR, optional=True, written=False),
)


def _options(tag: str, *runtimes: str) -> dict[str, Any]:
    activations = (_ALGORITHMS[tag].activations,)
    return {"tag": tag, "activations": activations, "runtimes": runtimes, "evidence": DECODED.format("nvidia-modelopt")}


def _fp8(block: Any, packing: Reshaped, options: dict[str, Any]) -> LayoutRow:
    return LayoutRow(
        "e4m3", (block,), ("float32",), (_FP8, Field(".weight_scale", "scales", packing=packing), _INPUT), **options
    )


class ModelOpt(Layout):
    name = "modelopt"
    tables = MappingProxyType({HEAD: ()})
    methods = tuple(_IMPLIED)
    rank = 30
    skip_list = SkipList(glob, dict.fromkeys(("vLLM", "vllm-omni"), contained_or_glob), EVERY_LINEAR)
    config_file = "hf_quant_config.json"
    mixes = True
    kv_scales: ClassVar = {".k_scale": f".{KEY}.k_scale", ".v_scale": f".{VALUE}.v_scale"}
    extras = (".input_scale", ".output_scale")
    rows = (
        _fp8("tensor", SCALAR, _options("FP8", *_ALL)),
        _fp8("channel", VECTOR, _options("FP8_PER_CHANNEL_PER_TOKEN", "vLLM", "vllm-omni")),
        _fp8((128, 128), Reshaped(_four_axes), _options("FP8_PB_WO", "vLLM")),
        standard("nvfp4", *_NVFP4, **_options("W4A16_NVFP4", *SERVERS)),
        standard("nvfp4", *_NVFP4, **_options("NVFP4", *_ALL)),
        standard("mxfp8", _FP8, EXPONENTS, **_options("MXFP8", "vLLM")),
        standard("mxfp4", _FP4, EXPONENTS, **_options("MXFP4")),
    )

    def claims(self, config: Mapping[str, Any]) -> bool:
        producer = config.get("producer")
        by_producer = isinstance(producer, Mapping) and str(producer.get("name")).lower() == "modelopt"
        return by_producer or super().claims(config)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        if not given:
            return StoredConfig.of(subject, list(_ALGORITHMS.values()))
        config = parse_config(given.get("quantization", given), _ModeloptConfig, subject)
        algorithm = (config.quant_algo or _IMPLIED.get(canonical(str(given.get("quant_method"))), "")).upper()
        if (config.kv_cache_quant_algo or "FP8").upper() not in ("FP8", "NVFP4", "INT8", "NONE"):
            raise unsupported(subject, f"ModelOpt's KV-cache format {config.kv_cache_quant_algo}")
        ignored = config.exclude_modules or config.ignore or ()
        if algorithm == "MIXED_PRECISION":
            rules = [(name, _scheme(layer, subject)) for name, layer in config.quantized_layers.items()]
            return StoredConfig.of(subject, [], rules, ignored)
        return StoredConfig.of(subject, [_scheme(_Layer(algorithm, config.group_size), subject)], ignored=ignored)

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
    if scheme is None or (scheme.format.block[1] and layer.group_size not in (None, scheme.format.block[1])):
        raise unsupported(subject, f"ModelOpt's {algorithm}" + (f" in groups of {layer.group_size}" if scheme else ""))
    return scheme


def _algorithm(scheme: Scheme, row: LayoutRow) -> dict[str, Any]:
    return {"quant_algo": row.tag} | ({"group_size": scheme.format.block[1]} if scheme.format.block[1] else {})
