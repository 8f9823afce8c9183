"""msModelSlim's checkpoints for vllm-ascend: a description file gives every tensor a label."""

import re
from collections.abc import Mapping
from typing import Any

from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, unsupported
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.layout import InputConvention, Layout
from narrowcast.layouts.packings.basic import COLUMNS, VECTOR
from narrowcast.layouts.packings.float_per_code import unpacked_codes
from narrowcast.layouts.row import LayoutRow, standard
from narrowcast.layouts.skip_syntax import SkipList, exact
from narrowcast.models import roles

LABELS = {
    "W8A8_MXFP8": Scheme(FORMATS["mxfp8"], "dynamic"),
    "W4A4_MXFP4": Scheme(FORMATS["mxfp4"], "dynamic"),
    "W4A8_MXFP": Scheme(FORMATS["mxfp4"], "mxfp8"),
    "W4A4_MXFP4_DUALSCALE": Scheme(FORMATS["mxfp4-dualscale"], "dynamic"),
}
_DENSE = "FLOAT"
_SMOOTHED = ".linear"  # a smoothed layer becomes L.linear, beside L.div


def _rows(label: str, inner: str) -> list[LayoutRow]:
    format, activations = LABELS[label]
    rest = [Field(f"{inner}.weight_scale", "scales", ("U8", "F8_E8M0"))]
    if format.outer:
        rest.append(Field(f"{inner}.weight_dual_scale", "outer_scale", packing=COLUMNS))
    if inner:
        rest.append(Field(".div.mul_scale", "smoothing", packing=VECTOR))
    options: dict[str, Any] = {
        "tag": label,
        "activations": (activations,),
        "multiple": (1, 64 if label == "W4A8_MXFP" or format.outer else 2),
        "partial_blocks": True,
        "runtimes": ("MindIE",) if format.outer or inner else ("vllm-ascend",),
        "roundings": ("rint", "round", "floor") if label.startswith("W4A4") else ("rint",),
        "bias_suffix": f"{inner}.bias",
    }
    if format.element.bits == 8:
        return [standard(format.name, codes(f"{inner}.weight", "F8_E4M3"), *rest, **options)]
    return [
        standard(format.name, codes(f"{inner}.weight", "U8"), *rest, **options),
        # Older releases used the same labels for one float per code.
        standard(format.name, unpacked_codes(f"{inner}.weight", "F8_E4M3"), *rest, **options, writes=False),
    ]


class Ascend(Layout):
    name = "ascend"
    methods = ("ascend",)
    rank = 20
    skip_list = SkipList(exact, strict=(roles.TOWER,), lists_all=True, whole_names=True)
    input_convention = InputConvention("floor", mxfp4_rounding="round")
    config_file = "quant_model_description.json"
    stem = "quant_model_weights"
    mixes = True
    mixes_within_experts = True
    bias_type = "F32"
    rows = tuple(row for inner in ("", _SMOOTHED) for label in LABELS for row in _rows(label, inner))

    def claims(self, config: Mapping[str, Any]) -> bool:
        return "model_quant_type" in config or super().claims(config)

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        typed = [name for name in files.by_name if re.fullmatch(r"quant_model_description_\w+\.json", name)]
        return files.document(self.config_file) or (files.document(typed[0]) if typed else None) or {}

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        labels = {name.removesuffix(".weight"): str(given[name]).upper() for name in given if name.endswith(".weight")}
        overall = str(given.get("model_quant_type", "")).upper()
        if unknown := set(labels.values() or filter(None, [overall])) - {_DENSE, *LABELS}:
            raise unsupported(subject, f"Ascend's {min(unknown)}")
        rules = [(layer, LABELS[label]) for layer, label in labels.items() if label != _DENSE]
        rules += [(layer.removesuffix(_SMOOTHED), own) for layer, own in rules if _is_smoothed(layer, given)]
        usual = [] if labels else [LABELS[overall]] if overall in LABELS else list(LABELS.values())
        return StoredConfig.of(subject, usual, rules, [layer for layer, label in labels.items() if label == _DENSE])

    def write_config(self, written: WrittenModel) -> OutputConfig:
        labels = dict.fromkeys(
            [*(f"{layer}.weight" for layer in written.dense), *(t.name for t in written.tensors)], _DENSE
        )
        for layer, (_, row) in written.quantized.items():
            labels |= {layer + field.suffix: row.tag for field in row.fields if field.part != "smoothing"}
        commonest = max(written.groups.items(), key=lambda group: len(group[1]))[0][1].tag
        head = {"version": "1.0.0", "model_quant_type": commonest, "group_size": 32, "metadata": {}, "optional": {}}
        return OutputConfig(documents={self.config_file: head | labels})


def _is_smoothed(layer: str, description: Mapping[str, Any]) -> bool:
    return layer.endswith(_SMOOTHED) and f"{layer.removesuffix(_SMOOTHED)}.div.mul_scale" in description
