"""fbgemm's FP8, as in Meta's own releases of Llama: a scale for each row, and for each token of the input."""

from collections.abc import Mapping
from typing import Any

import msgspec

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.elements import Element
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.kernels.shuffles import transposed
from narrowcast.layouts.config import StoredConfig, parse_config
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packings.basic import PLAIN, Extent, Packing
from narrowcast.layouts.packings.int32_words import TRANSPOSED
from narrowcast.layouts.row import FLOAT_SCALES, LayoutRow
from narrowcast.layouts.skip_syntax import SkipList, segments_or_start
from narrowcast.weights.weight import WHOLE


class _FbgemmConfig(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


class _BytesDown(Packing):
    """Codes of one byte as [in, out].

    column 0   | r0 | r1 | r2 | ...
    """

    row_step = WHOLE

    def shape(self, extent: Extent) -> Shape:
        return extent.cols, extent.rows

    def matrix_shape(self, stored: Shape, element: Element) -> tuple[int, int]:
        return stored[1], stored[0]

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return transposed(stored.view("u1"))


def _row(*fields: Field, **options: Any) -> LayoutRow:
    return LayoutRow("e4m3", ("channel",), FLOAT_SCALES, fields, activations=("dynamic",), writes=False, **options)


def _stack_row(scales: Packing) -> LayoutRow:
    fields = codes("_proj", "F8_E4M3", packing=_BytesDown()), Field("_proj_scale", "scales", packing=scales)
    return _row(*fields, weight_suffix="_proj", transposed=True)


class Fbgemm(Layout):
    name = "fbgemm-fp8"
    methods = ("fbgemm-fp8",)
    rank = 81
    is_recipe = False
    skip_list = SkipList(segments_or_start, blocks_only=True)
    # Llama 4's two stacks have their scales on different axes.
    rows = (_row(codes(".weight", "F8_E4M3"), Field(".weight_scale", "scales")), *map(_stack_row, (PLAIN, TRANSPOSED)))

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        ignored = parse_config(given, _FbgemmConfig, subject).modules_to_not_convert or ()
        return StoredConfig.of(subject, [Scheme(FORMATS["fp8-channel"], "dynamic")], ignored=ignored)

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        """Its kernels clip a token's largest input at `input_scale_ub`. No other layout has such a bound."""
        contents.hints += [rest.pop(name) for name in list(rest) if name.endswith(".input_scale_ub")]
