"""gpt-oss: stacked MXFP4 experts in blocks of 16 bytes. Nothing else is quantized."""

from collections.abc import Mapping
from typing import Any

import msgspec

from narrowcast.containers.bundle import Bundle
from narrowcast.formats.arrays import Shape
from narrowcast.formats.elements import Element
from narrowcast.formats.table import FORMATS
from narrowcast.layouts.fields import Field, Scheme, codes
from narrowcast.layouts.layout import Declaration, Description, Layout, Manifest, parse_config
from narrowcast.layouts.packing import CodeBytes, Extent
from narrowcast.layouts.storage import RAN, standard


class _Config(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


class _Blocks(CodeBytes):
    def shape(self, extent: Extent) -> Shape:
        return extent.rows, extent.cols // 32, 16

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[0], stored[1] * 32


class GptOss(Layout):
    name = "gpt-oss"
    methods = ("mxfp4", "gpt-oss-mxfp4")
    stacks_of = "gpt-oss"
    storages = (
        standard(
            "mxfp4",
            codes("_blocks", "U8", packing=_Blocks()),
            Field("_scales", "scales", ("U8", "F8_E8M0")),
            weight_suffix="",
            transposed=True,
            runtimes=("transformers", "vLLM", "SGLang"),
            evidence=RAN.format("transformers"),
        ),
    )

    def detects(self, bundle: Bundle) -> bool:
        plausible = self.claims(bundle.quantization_config) or not bundle.quantization_config
        return plausible and any(name.endswith("_proj_blocks") for name in bundle.tensors)

    def declare(self, given: Mapping[str, Any], subject: str) -> Declaration:
        ignored = parse_config(given, _Config, subject).modules_to_not_convert or ()
        return Declaration.of(subject, [Scheme(FORMATS["mxfp4"])], ignored=ignored)

    def describe(self, manifest: Manifest) -> Description:
        return Description({"quant_method": "mxfp4", "modules_to_not_convert": list(manifest.dense)})
