"""Fine-grained FP8 (`quant_method: fp8`), as DeepSeek publishes it and transformers, vLLM and SGLang load it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec

from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.format import TENSOR, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.config import OutputConfig, Positive, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.consolidated import FORMAT_KEY, in_usual_words
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.basic import PLAIN, SCALAR
from narrowcast.layouts.pieces import blocks_by_rank, require_one_reading, table_shards
from narrowcast.layouts.row import FLOAT_SCALES, RAN, SERVERS, LayoutRow, standard
from narrowcast.layouts.skip_syntax import SkipList, ending_or_start, exact, segments, segments_or_start
from narrowcast.models import roles
from narrowcast.weights.weight import Weight


class _HfFp8Config(msgspec.Struct):
    quant_method: str = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Positive, Positive] | msgspec.UnsetType | None = msgspec.UNSET
    fmt: str | None = None
    scale_fmt: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    moe_quant_algo: str | None = None


_ELEMENT_NAMES = ("e4m3", "e4m3fn", "e4m3fnuz", "e5m2")
_SCALE_NAMES = ("", "ue8m0", "float", "float32", "fp32")
_FP8 = codes(".weight", "F8_E4M3")
_ANY_SCALE = (*DENSE_DTYPES, "F8_E8M0", "U8")
_RAN = RAN.format("transformers")


def _scales(suffix: str, tensor: bool = False) -> Field:
    # Powers of two are written as float32 too: that is what vLLM and SGLang allocate.
    return Field(suffix, "scales", _ANY_SCALE, SCALAR if tensor else PLAIN)


def _fp8(blocks: tuple[str, ...], *fields: Field, **options: Any) -> LayoutRow:
    activations = ("dynamic", "static") if blocks == ("tensor",) else ("dynamic",)
    scale_types = (*FLOAT_SCALES, "ue8m0")
    return LayoutRow(
        "e4m3", blocks, scale_types, fields, activations=activations, tag="fp8", partial_blocks=True, **options
    )


def _input(suffix: str) -> Field:
    return Field(suffix, "input_scale", packing=SCALAR)


_SKIP_SYNTAXES = {"transformers": ending_or_start, "vLLM": exact, "SGLang": segments}
_SPARED = (roles.HEAD, roles.ROUTER, roles.INDEX_WEIGHTS, roles.DRAFT_INPUT)
_BLOCKS = ("block", "group")
_STACKED: dict[str, Any] = {"writes": False, "weight_suffix": "_proj"}
_IN_BLOCKS = _fp8(_BLOCKS, _FP8, _scales(".weight_scale_inv"), runtimes=("transformers", *SERVERS), evidence=_RAN)
_SPELLINGS = (".weight_scale_inv", ".weight_scale", ".scale")
_NVFP4_SCALES = Field(".weight_scale", "scales", ("F8_E4M3",))
# Experts that were quantized again, under ModelOpt's names and under those of compressed-tensors.
_NVFP4_EXPERTS = (
    (
        codes(".weight", "U8"),
        _NVFP4_SCALES,
        Field(".weight_scale_2", "outer_scale", packing=SCALAR),
        _input(".input_scale"),
    ),
    (
        codes(".weight_packed", "U8"),
        _NVFP4_SCALES,
        Field(".weight_global_scale", "outer_scale", packing=SCALAR, divides=True),
        replace(_input(".input_global_scale"), divides=True),
    ),
)
# An embedding has scales for each row, whatever blocks the config gives linear layers.
_OF_TABLES = [Scheme(FORMATS[name]) for name in ("mxfp8", "mxfp4", "fp8-tensor")]


def has_other_experts(config: Mapping[str, Any]) -> bool:
    """Whether ModelOpt quantized only the experts of an FP8 model, and added its own keys to that model's config."""
    is_mixed = config.get("moe_quant_algo") or config.get("quant_algo") == "MIXED_PRECISION"
    return bool(is_mixed) and config.get("quant_method") in HfFp8.methods


class HfFp8(Layout):
    name = "hf-fp8"
    methods = ("fp8", "mxfp8")
    rank = 62
    is_recipe = False
    orders_by_rank = True
    skip_list = SkipList(segments_or_start, _SKIP_SYNTAXES, (roles.TOWER,), spared=_SPARED)
    kv_scales: ClassVar = {".k_scale": ".k_scale", ".v_scale": ".v_scale"}
    extras = (".input_scale", ".activation_scale", "_activation_scale")
    rows = (
        standard(
            "mxfp8",
            _FP8,
            Field(".weight_scale_inv", "scales", ("U8", "F8_E8M0")),
            activations=("dynamic",),
            tag="mxfp8",
            runtimes=("transformers", "SGLang"),
            evidence=_RAN,
        ),
        _IN_BLOCKS,
        _fp8(("tensor",), _FP8, _scales(".weight_scale", True), _input(".input_scale"), runtimes=SERVERS),
        # Read only: transformers' per-tensor names, stacked experts, other names for the scales, and FP4 experts.
        _fp8(("tensor",), _FP8, _scales(".weight_scale_inv", True), _input(".activation_scale"), writes=False),
        _fp8(_BLOCKS, codes("_proj", "F8_E4M3"), _scales("_proj_scale_inv"), **_STACKED),
        _fp8(
            ("tensor",),
            codes("_proj", "F8_E4M3"),
            _scales("_proj_scale_inv", True),
            _input("_proj_activation_scale"),
            **_STACKED,
        ),
        *(_fp8(_BLOCKS, _FP8, _scales(suffix), writes=False) for suffix in _SPELLINGS[1:]),
        *(standard("mxfp4", codes(".weight", "I8", "U8"), _scales(suffix), writes=False) for suffix in _SPELLINGS),
        *(standard("nvfp4", *fields, activations=("static",), writes=False) for fields in _NVFP4_EXPERTS),
    )

    def claims(self, config: Mapping[str, Any]) -> bool:
        return FORMAT_KEY in config or super().claims(config)

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        config = super().config_of(files)
        return in_usual_words(config, files.label) if FORMAT_KEY in config else config

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        return self.claims(config) and "weight_block_size" in config

    def detects(self, files: ModelFiles) -> bool:
        if files.quantization_config:
            return super().detects(files)
        return any(name.endswith(".weight_scale_inv") for name in files.tensors)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _HfFp8Config, subject)
        if config.fmt and config.fmt.lower().removeprefix("fp8_").removeprefix("float8_") not in _ELEMENT_NAMES:
            raise unsupported(subject, f"the FP8 format '{config.fmt}'")
        if config.scale_fmt not in (None, *_SCALE_NAMES):
            raise unsupported(subject, f"the scale format '{config.scale_fmt}'")
        if config.quant_method.lower() == "mxfp8":
            formats = [FORMATS["mxfp8"]]
        elif config.weight_block_size is msgspec.UNSET:
            # transformers then assumes blocks and vLLM one scale; the scale's shape says which was meant.
            formats = [FORMATS["fp8-tensor"], FORMATS["fp8-block"]]
        else:
            formats = [format_of("e4m3", config.weight_block_size or TENSOR, "float32")]
        schemes = [Scheme(format, config.activation_scheme) for format in formats]
        schemes.append(Scheme(FORMATS["mxfp4"], "mxfp8"))
        if has_other_experts(given):
            if (config.moe_quant_algo or "NVFP4").upper() != "NVFP4":
                raise unsupported(subject, f"experts in {config.moe_quant_algo} beside FP8 layers")
            schemes.insert(-1, Scheme(FORMATS["nvfp4"], "static"))
        ignored = [*(config.modules_to_not_convert or ()), *(config.ignored_layers or ())]
        stored = StoredConfig.of(
            subject,
            schemes,
            (),
            list(dict.fromkeys(ignored)),
            power_of_two_scales=config.scale_fmt == "ue8m0",
            guessed=not given,
        )

        def schemes_of(layer: str) -> list[Scheme]:
            is_table = "embed" in layer and roles.EMBEDDING.fits(layer)
            return [*schemes, *_OF_TABLES] if is_table else schemes

        return replace(stored, schemes=schemes_of)

    def in_pieces(self, files: ModelFiles, stored_config: StoredConfig) -> Iterable[Weight]:
        return [*blocks_by_rank(files, _IN_BLOCKS, stored_config), *table_shards(files, self.rows)]

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, row),) = written.groups
        require_one_reading(written, scheme.format.block[0] or 1)
        config: dict[str, Any] = {
            "quant_method": row.tag,
            "activation_scheme": scheme.activations,
            "fmt": "e4m3",
            "weight_block_size": None if scheme.format.block == TENSOR else list(scheme.format.block),
            # transformers reads the first and matches patterns too; vLLM reads the second.
            "modules_to_not_convert": [*written.dense, *written.dense_patterns],
            "ignored_layers": list(written.dense),
        }
        if scheme.format.scale_type.powers_of_two and row.tag == "fp8":
            config["scale_fmt"] = "ue8m0"
        return OutputConfig(config)
