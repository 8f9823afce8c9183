"""The calls that write a checkpoint's values again without rounding them anew."""

from typing import Any, Unpack

from narrowcast.checkpoint.source import Location, Source
from narrowcast.codec.tensor import dense_type
from narrowcast.containers.files import DTYPE_NAMES
from narrowcast.pipeline.dequantizing import plan_dequantizing
from narrowcast.pipeline.steps import Outcome
from narrowcast.pipeline.writing import WriteOptions, write_checkpoint


def dequantize_checkpoint(
    src: Location, out: Location, *, dtype: object = None, **options: Unpack[WriteOptions]
) -> dict[str, Any]:
    """Write a quantized checkpoint dense, as `dtype` or in the model's own type."""
    name = None if dtype is None else DTYPE_NAMES[dense_type(dtype)]

    def decide(source: Source) -> list[Outcome]:
        outcomes = [plan_dequantizing(component, name) for component in source.components]
        if not any(step.action == "dequantize" for outcome in outcomes for step in outcome.steps):
            outcomes[0].warnings.append("Nothing in the source is quantized.")
        return outcomes

    return write_checkpoint("dequantize", src, out, decide, **options)
