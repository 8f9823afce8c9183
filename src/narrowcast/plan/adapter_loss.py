"""How much of an adapter's change is left after rounding, estimated from a sample of rows."""

import numpy as np

from narrowcast.checkpoint.lora_merging import Merged
from narrowcast.codec.quantize import empty_tensor, quantize_into
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import NarrowcastError
from narrowcast.formats.bits import Array
from narrowcast.plan.steps import Step
from narrowcast.weights.placed import origin

_LAYERS, _VALUES = 16, 1 << 19


def adapter_summary(steps: list[Step]) -> dict[str, float] | None:
    """`survives` is the share of the change found in what is written, measured along the change itself."""
    merged = [(step, weight) for step in steps if isinstance(weight := origin(step.weight), Merged)]
    if not merged:
        return None
    kept = energy = 0.0
    for step, weight in merged[:: -(-len(merged) // _LAYERS)]:
        _, rows = next(weight.slabs(_VALUES))
        try:
            before, after = weight.original(rows, Scratch()).astype(np.float32), weight.read(0, rows, Scratch())
            change = (after - before).astype(np.float64)
            kept += float((change * (_rounded(after, step) - _rounded(before, step))).sum())
        except NarrowcastError:  # the run itself reports a bad value, with its place
            continue
        energy += float(np.square(change).sum())
    return {"weights": len(merged), "survives": round(kept / energy, 3) if 0 < energy < np.inf else 1.0}


def _rounded(values: Array, step: Step) -> Array:
    if step.encoding is None:
        return values.astype(DTYPES[step.outputs[0].dtype]).astype(np.float32)
    out = empty_tensor(step.encoding.format, values.shape)
    quantize_into(values, step.encoding, out, threads=1)
    return out.dequantize()
