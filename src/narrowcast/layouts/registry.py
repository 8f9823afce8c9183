"""Every layout: finding one by name or from a checkpoint, and which formats each holds."""

import importlib
import pkgutil
from typing import Any

from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.formats.format import Format
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts import builtin, read_only
from narrowcast.layouts.builtin.compressed_tensors import CompressedTensors
from narrowcast.layouts.config import unsupported
from narrowcast.layouts.gguf.layout import Gguf
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.row import LayoutRow, by_activations


def _built_in() -> dict[str, Layout]:
    for package in (builtin, read_only):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    kinds: list[Any] = [Gguf, *Layout.__subclasses__()]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.name: kind() for kind in sorted(set(kinds), key=lambda kind: (kind.rank, kind.name))}


LAYOUTS = _built_in()  # in the order of detection
_ONLY_READ = [LAYOUTS.pop(name) for name, layout in list(LAYOUTS.items()) if layout.is_only_read]

# Tensors that give away a layout that we know of but cannot read, where no config names it.
_FOREIGN = {
    "quanto": (".weight._data",),
    "hqq": (".W_q",),
    "exl2": (".q_weight",),
    "exl3": (".trellis",),
    "nunchaku": (".wscales",),
    "sparse-bitmask": (".bitmask",),
}


def get_layout(name: str) -> Layout:
    return LAYOUTS[parse_choice("layout", name, LAYOUTS)]


def detect_layout(files: ModelFiles, asked: str | None) -> Layout | None:
    """None for a dense checkpoint. `asked` settles what the files leave open, and never overrules a config."""
    by_rank = sorted((*LAYOUTS.values(), *_ONLY_READ), key=lambda layout: layout.rank)
    found = next((layout for layout in by_rank if layout.detects(files)), None)
    config = files.quantization_config
    if config and found is None:
        raise unsupported(files.label, f"the quantization method '{config.get('quant_method', 'unnamed')}'")
    for method, suffixes in _FOREIGN.items() if found is None else ():
        if any(name.endswith(suffixes) for name in files.tensors):
            raise unsupported(files.label, f"the quantization method '{method}'")
    if asked is None:
        return found
    layout = get_layout(asked)
    if found and found is not layout and (config or found.name not in ("hf-fp8", "lightx2v")):
        raise InvalidValueError(
            f"{files.label}: Its files say {found.name}, not {layout.name}. Leave out --from-layout."
        )
    return layout


def rows_for(layout: Layout, format: Format) -> list[LayoutRow]:
    """The rows that can write a format, with some scale type."""
    parts = frozenset(["zero_points"] if format.zero_point else [])
    rows = [row for row in layout.rows if row.writes_parts(parts) and row.holds(format)]
    exact = [row for row in rows if row.scale_types == (format.scale_type.name,) and format.block in row.blocks]
    if format.fixed or (exact and format.scale_type.dtype.itemsize == 1):
        return exact
    return [row for row in rows if row.scale_types not in (("ue8m0",), ("e4m3",))]


def layouts_for(format: Format) -> list[str]:
    names = [name for name, layout in LAYOUTS.items() if rows_for(layout, format)]
    return sorted(names, key=lambda name: (name != CompressedTensors.name, name))


def mixing_layouts() -> str:
    return " or ".join(name for name, layout in LAYOUTS.items() if layout.mixes)


def list_formats() -> list[dict[str, Any]]:
    """Each format, the layouts that hold it, what loads them, and how that was verified."""
    return [
        {
            "name": format.name,
            "element": format.element.name,
            "bits": format.element.bits,
            "block": list(format.block),
            "scale_type": format.scale_type.name,
            "layouts": [_cell(name, rows_for(LAYOUTS[name], format)) for name in layouts_for(format)],
        }
        for format in FORMATS.values()
    ]


def _cell(layout: str, rows: list[LayoutRow]) -> dict[str, Any]:
    return {
        "name": layout,
        "activations": list(by_activations(rows)),
        "runtimes": list(rows[0].runtimes),
        "verified": rows[0].evidence,
    }
