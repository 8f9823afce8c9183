"""vllm-omni's offline checkpoints: a diffusers folder whose config says that it is serialized."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import canonical
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, Positive, StoredConfig, WrittenModel, parse_config
from narrowcast.layouts.fields import EXPONENTS, Field, codes
from narrowcast.layouts.layout import InputConvention, Layout
from narrowcast.layouts.packings.basic import COLUMNS, SCALAR, VECTOR
from narrowcast.layouts.packings.float_per_code import unpacked_codes
from narrowcast.layouts.row import LOADED, LayoutRow, standard
from narrowcast.layouts.skip_syntax import SkipList, exact_or_omni_name
from narrowcast.models.projections import omni_name


class _VllmOmniConfig(msgspec.Struct):
    quant_method: str = ""
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Positive, Positive] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


@dataclass(frozen=True)
class _Smoothing(Field):
    def neutral(self, format: Format, rows: int, cols: int) -> Array:
        return np.ones((1, cols), np.float32)


_NAMED_FOR_SURE = ("Wan",)  # for other families the skip list has both spellings
_FORMATS = {
    "int8": ["int8-channel"],
    "fp8": ["fp8-tensor", "fp8-channel"],
    "mxfp8": ["mxfp8"],
    "mxfp4": ["mxfp4"],
    "mxfp4-dualscale": ["mxfp4-dualscale"],
}
_SHOWN = {"runtimes": ("vllm-omni",), "evidence": LOADED.format("vllm-omni")}
_FP8, _PACKED = codes(".weight", "F8_E4M3"), codes(".weight", "U8")
_SCALES = Field(".weight_scale", "scales")
_SMOOTHING = _Smoothing(".mul_scale", "smoothing", packing=VECTOR, optional=True)
_DUAL = (
    EXPONENTS,
    Field(".weight_dual_scale", "outer_scale", packing=COLUMNS),
    _Smoothing(".mul_scale", "smoothing", packing=VECTOR, optional=True, always=True),
)


def _options(tag: str, **changes: Any) -> dict[str, Any]:
    return {"tag": tag, "activations": ("dynamic",), "partial_blocks": True} | _SHOWN | changes


class VllmOmni(Layout):
    name = "vllm-omni"
    methods = tuple(_FORMATS)
    rank = 61
    is_recipe = False
    skip_list = SkipList(exact_or_omni_name, blocks_only=True, whole_names=True)
    input_convention = InputConvention("floor")
    naming = "diffusers"
    extras = (".input_scale",)
    rows = (
        LayoutRow("int8", ("channel",), ("float32",), (codes(".weight", "I8"), _SCALES), **_options("int8")),
        LayoutRow(
            "e4m3",
            ("tensor",),
            ("float32",),
            (
                _FP8,
                Field(".weight_scale", "scales", packing=SCALAR),
                Field(".input_scale", "input_scale", packing=SCALAR),
            ),
            **_options("fp8", activations=("dynamic", "static")),
        ),
        LayoutRow(
            "e4m3",
            ("block",),
            ("float32",),
            (_FP8, Field(".weight_scale_inv", "scales")),
            **_options("fp8", partial_blocks=False),
        ),
        standard(
            "mxfp8",
            _FP8,
            EXPONENTS,
            _Smoothing(".mul_scale", "smoothing", packing=VECTOR, optional=True, written=False),
            **_options("mxfp8"),
        ),
        standard("mxfp4", unpacked_codes(".weight", "BF16", "F8_E4M3"), EXPONENTS, _SMOOTHING, **_options("mxfp4")),
        # Its kernel takes block scales in pairs.
        standard(
            "mxfp4-dualscale",
            unpacked_codes(".weight", "F8_E4M3", "BF16"),
            *_DUAL,
            **_options("mxfp4_dualscale", multiple=(1, 64)),
        ),
        LayoutRow("e4m3", ("channel",), ("float32",), (_FP8, _SCALES), writes=False),
        standard("mxfp4", _PACKED, EXPONENTS, _SMOOTHING, writes=False),
        standard("mxfp4-dualscale", _PACKED, *_DUAL, writes=False),
    )

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        return is_flagged(config)

    def detects(self, files: ModelFiles) -> bool:
        config = files.quantization_config
        method = canonical(str(config.get("quant_method")))
        # Two of its methods are also the names of other layouts' configs.
        if method == "fp8":
            return is_flagged(config)
        shared = method == "mxfp8" and any(name.endswith(".weight_scale_inv") for name in files.tensors)
        return method in self.methods and not shared

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _VllmOmniConfig, subject)
        names = _FORMATS.get(canonical(config.quant_method)) or [n for names in _FORMATS.values() for n in names]
        formats = [FORMATS[name] for name in names]
        if config.weight_block_size and formats[0].name == "fp8-tensor":
            formats = [FORMATS["fp8-block"].with_options(config.weight_block_size)]
        schemes = [Scheme(format, config.activation_scheme) for format in formats]
        return StoredConfig.of(subject, schemes, ignored=config.ignored_layers or config.modules_to_not_convert or ())

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, row),) = written.groups
        flag = "is_checkpoint_serialized" if scheme.format.outer else f"is_checkpoint_{row.tag}_serialized"
        # Every key goes to a constructor, so there can be no others.
        config: dict[str, Any] = {"quant_method": row.tag, flag: True}
        if row.tag in ("int8", "fp8"):
            config["activation_scheme"] = scheme.activations
        if scheme.format.granularity == "block":
            config["weight_block_size"] = list(scheme.format.block)
        spellings = [
            *map(omni_name, written.dense),
            *(() if written.model.family.name in _NAMED_FOR_SURE else written.dense),
        ]
        return OutputConfig(config | {"ignored_layers": list(dict.fromkeys(spellings))})


def is_flagged(config: Mapping[str, Any]) -> bool:
    return any(re.fullmatch(r"is_checkpoint_(\w+_)?serialized", key) and value for key, value in config.items())
