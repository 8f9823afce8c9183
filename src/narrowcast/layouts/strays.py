"""Tensors that no layer has claimed, and that may yet be part of a quantized one."""

import re
from collections.abc import Iterator, Mapping

from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import Fault
from narrowcast.findings import UNCLAIMED
from narrowcast.layouts.layout import Layout
from narrowcast.weights.weight import DenseWeight, Weight

REPAIR = "Download the model again, or quantize it again from its source."

# Tensors that only a quantized layer has, in any layout that we know of.
QUANTIZATION_TENSOR = re.compile(
    r"(\.(weight_(scale|scale_inv|scale_2|global_scale|dual_scale|packed|zero_point|g_idx)|q?scale_weight|qweight|qzeros"
    r"|comfy_quant|pre_quant_scale|mul_scale|absmax|quant_state\.\w+|SCB|_weight_(qdata|scale))|_proj_(scale_inv|weight_scale|blocks|scales))$"
)
# Beside a matrix of any kind; and beside one that is quantized.
_OF_A_QUANTIZER = re.compile(
    r"(weight|input|output|act|activation)[._]\w*(scale|zero|quantizer|observer|amax|offset|codebook).*"
    r"|q?(scales|zeros|biases)|q?scale_(weight|input|act)|zero_points?|g_idx|codebooks?"
)
_SUSPECT = re.compile(
    r"weight[._].*|[^.]*(scale|zero|offset|amax|quant|smooth|perm|rotat|hadamard|transform|outlier|lut|shift)[^.]*(\.weight)?"
)


def stray_fault(entry: Entry, layout: Layout | None) -> Fault | None:
    """The fault in passing a tensor on as a dense one, if there is any."""
    narrow = DTYPES[entry.dtype].itemsize == 1 and entry.dtype != "BOOL" and not entry.sub_byte
    is_codes = entry.dtype.startswith("F8") or (entry.name.endswith(".weight") and len(entry.shape) > 1 and narrow)
    is_codes |= entry.dtype in ("I32", "U32") and entry.name.endswith(".weight") and len(entry.shape) > 1
    marked = QUANTIZATION_TENSOR.search(entry.name)
    if not (is_codes or marked):
        return None
    if layout is None:
        remedy = "Put the model's config.json beside it, or name the layout with --from-layout."
        return Fault("unknown-layout", entry.name, "It belongs to a quantized layer, but no config says how.", remedy)
    if marked and not entry.name.endswith(("packed", "qweight", "blocks")):
        cause = f"It belongs to no quantized weight that the {layout.name} layout can hold."
        return Fault("orphan-scale", entry.name, cause, REPAIR)
    return Fault("missing-scale", entry.name, f"It holds {entry.dtype} codes, but its scale is missing.", REPAIR)


def unclaimed(weights: Mapping[str, Weight]) -> Iterator[Fault]:
    """Those that are passed on as dense tensors, although their names tie them to a layer's quantization."""
    suspects = []
    for name, weight in weights.items():
        is_usual = name.endswith((".weight", ".bias")) and "transform" not in name.rsplit(".", 2)[-2]
        if not is_usual and isinstance(weight, DenseWeight) and _is_suspect(name, weights):
            suspects.append(name)
    if suspects:
        others = f", like {len(suspects) - 1:,} more," if suspects[1:] else ""
        cause = f"It{others} looks like part of a quantized layer, but narrowcast does not know what it does."
        remedy = "It is passed on unchanged. If it changes the layer's values, dequantize with the tool that made it."
        yield Fault(UNCLAIMED, min(suspects), cause, remedy, fatal=False)


def _is_suspect(name: str, weights: Mapping[str, Weight]) -> bool:
    for depth in (1, 2):
        layer, *rest = name.rsplit(".", depth)
        if (owner := weights.get(f"{layer}.weight")) and len(owner.shape) > 1:
            own = ".".join(rest)
            return bool(_OF_A_QUANTIZER.fullmatch(own) or (owner.was_quantized and _SUSPECT.fullmatch(own)))
    return False
