"""Every layout: finding one by name or from a checkpoint, and which formats each holds."""

from typing import Any

from narrowcast.containers.bundle import Bundle
from narrowcast.errors import InvalidValueError, choose
from narrowcast.formats.table import FORMATS, Format
from narrowcast.layouts.compressed_tensors import CompressedTensors
from narrowcast.layouts.hf_fp8 import HfFp8
from narrowcast.layouts.layout import Layout, unsupported
from narrowcast.layouts.storage import Storage

LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (CompressedTensors(), HfFp8())}
try:  # UNTIL-GGUF
    from narrowcast.layouts.gguf import Gguf

    LAYOUTS = {"gguf": Gguf()} | LAYOUTS
except Exception:
    pass


def get_layout(name: str) -> Layout:
    return LAYOUTS[choose("layout", name, LAYOUTS)]


def detect_layout(bundle: Bundle, asked: str | None) -> Layout | None:
    """None for a dense checkpoint. `asked` settles what the files leave open, and never overrules a config."""
    found = next((layout for layout in LAYOUTS.values() if layout.detects(bundle)), None)
    config = bundle.quantization_config
    if config and found is None:
        raise unsupported(bundle.label, f"the quantization method '{config.get('quant_method', 'unnamed')}'")
    if asked is None:
        return found
    layout = get_layout(asked)
    if config and found and not layout.detects(bundle):
        raise InvalidValueError(
            f"{bundle.label}: Its config says {found.name}, not {layout.name}. Leave out --from-layout."
        )
    return layout


def storages_for(layout: Layout, format: Format) -> list[Storage]:
    """The rows that can write a format, with some scale type."""
    rows = [storage for storage in layout.storages if storage.writes and storage.holds(format)]
    exact = [row for row in rows if row.scale_types == (format.scale_type.name,) and format.block in row.blocks]
    if format.fixed or (exact and format.scale_type.dtype.itemsize == 1):
        return exact
    return [row for row in rows if row.scale_types not in (("ue8m0",), ("e4m3",))]


def layouts_for(format: Format) -> list[str]:
    return [name for name, layout in LAYOUTS.items() if storages_for(layout, format)]


def list_formats() -> list[dict[str, Any]]:
    """Each format, the layouts that hold it, what loads them, and how that was verified."""
    return [
        {
            "name": format.name,
            "element": format.element.name,
            "bits": format.element.bits,
            "block": list(format.block),
            "scale_type": format.scale_type.name,
            "layouts": [_cell(name, storages_for(LAYOUTS[name], format)) for name in layouts_for(format)],
        }
        for format in FORMATS.values()
    ]


def _cell(layout: str, storages: list[Storage]) -> dict[str, Any]:
    return {
        "name": layout,
        "activations": list(dict.fromkeys(mode for storage in storages for mode in storage.activations)),
        "runtimes": list(storages[0].runtimes),
        "verified": storages[0].evidence,
    }
