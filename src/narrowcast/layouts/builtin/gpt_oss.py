"""gpt-oss: stacked MXFP4 experts in blocks of 16 bytes. Nothing else is quantized."""

from collections.abc import Mapping
from typing import Any

import msgspec

from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.bits import Shape
from narrowcast.formats.elements import Element
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.builtin.vllm_omni import is_flagged
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, parse_config
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.basic import CodeBytes, Extent
from narrowcast.layouts.row import RAN, standard
from narrowcast.layouts.skip_syntax import SkipList, segments_or_start


class _GptOssConfig(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


class _Blocks(CodeBytes):
    """The canonical bytes, with an axis for the blocks: [out, in / 32, 16].

    block 0   | c1 c0 | c3 c2 | ... | c31 c30 |
    """

    def shape(self, extent: Extent) -> Shape:
        return extent.rows, extent.cols // 32, 16

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[0], stored[1] * 32


class GptOss(Layout):
    name = "gpt-oss"
    methods = ("mxfp4", "gpt-oss-mxfp4")
    rank = 60
    is_recipe = False
    skip_list = SkipList(segments_or_start, needed=False)
    stacks_of = "GPT-OSS"
    rows = (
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

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        return self.claims(config) and "modules_to_not_convert" in config and not is_flagged(config)

    def detects(self, files: ModelFiles) -> bool:
        plausible = self.claims(files.quantization_config) or not files.quantization_config
        return plausible and any(name.endswith("_proj_blocks") for name in files.tensors)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        ignored = parse_config(given, _GptOssConfig, subject).modules_to_not_convert or ()
        return StoredConfig.of(subject, [Scheme(FORMATS["mxfp4"])], ignored=ignored)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        return OutputConfig({"quant_method": "mxfp4", "modules_to_not_convert": list(written.dense)})
