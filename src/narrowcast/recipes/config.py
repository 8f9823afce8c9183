"""What a user asks of each layer."""

from dataclasses import dataclass

from narrowcast.codec.rules import Encoding
from narrowcast.errors import choose
from narrowcast.formats.table import FORMATS, SHORT_NAMES, BlockSize, Format, get_format, meanings

ACTIVATION_MODES = ("none", "dynamic", "static")


@dataclass(frozen=True)
class LayerConfig:
    """How to quantize a layer. What is None is left to the format and the layout."""

    format_name: str
    block_size: BlockSize | None = None
    scale_type: str | None = None
    scale_rule: str | None = None
    rounding: str = "rint"
    activations: str | None = None

    @staticmethod
    def of(
        format: str | Format,
        block_size: BlockSize | None = None,
        scale_type: str | None = None,
        scale_rule: str | None = None,
        rounding: str | None = None,
        activations: str | None = None,
    ) -> "LayerConfig":
        """Checked, and with every name in its one spelling."""
        name = choose("format", format, [*FORMATS, *SHORT_NAMES])
        encoding = Encoding.of(get_format(name).with_options(block_size, scale_type), scale_rule, rounding)
        if activations is not None:
            activations = choose("activations", activations, [*ACTIVATION_MODES, *FORMATS, *SHORT_NAMES])
        rows, cols = encoding.format.block
        return LayerConfig(
            name if len(meanings(name)) > 1 else encoding.format.name,
            None if block_size is None or rows is None or cols is None else (rows, cols),
            None if scale_type is None else encoding.format.scale_type.name,
            None if scale_rule is None else encoding.scale_rule,
            encoding.rounding,
            activations,
        )

    @property
    def formats(self) -> list[Format]:
        """The formats that the name can mean, preferred first."""
        return [format.with_options(self.block_size, self.scale_type) for format in meanings(self.format_name)]

    @property
    def format(self) -> Format:
        return self.formats[0]
