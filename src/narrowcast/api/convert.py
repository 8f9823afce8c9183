"""The calls that write a checkpoint's values again without rounding them anew."""

import shlex
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from narrowcast.checkpoint.lora import LoraSpec, merge_adapters
from narrowcast.checkpoint.source import Source
from narrowcast.codec.tensor import dense_type
from narrowcast.containers import safetensors
from narrowcast.containers.entry import DTYPE_NAMES
from narrowcast.errors import InvalidValueError
from narrowcast.execute.command import Command
from narrowcast.execute.job import WriteOptions, write_checkpoint
from narrowcast.formats.registry import get_format
from narrowcast.io.locating import Location
from narrowcast.layouts.registry import get_layout
from narrowcast.plan.dequantize import plan_dequantizing
from narrowcast.plan.extra_scales import read_input_maxima
from narrowcast.plan.lossless.convert import nearest_format, plan_converting
from narrowcast.plan.planner import LossyError
from narrowcast.plan.steps import ComponentPlan, untouched
from narrowcast.publishing.card import card_for
from narrowcast.verify.check import audit


def convert_checkpoint(
    src: Location,
    out: Location,
    layout: str,
    *,
    activation_stats: Location | None = None,
    format: str | None = None,
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Write the same codes and scales in another layout, or refuse where any value would change.

    `format` widens the layers that it has room for, as NVFP4 and FP8 blocks have for MXFP4.
    """
    target = get_layout(layout)
    wider = None if format is None else get_format(target.stand_ins.get(get_format(format).name, format))
    maxima = read_input_maxima(activation_stats) if activation_stats else {}

    def decide(source: Source) -> list[ComponentPlan]:
        try:
            # GGUF is also a container for dense weights.
            # A change of container is worth making for a dense model too.
            takes_dense = target.container is not safetensors.CONTAINER
            chosen = [part for part in source.components if part.is_quantized or (takes_dense and not part.folder)]
            if not chosen:
                raise LossyError(f"{source.label}: Nothing in it is quantized.", None)
            return [
                plan_converting(c, target, maxima, wider) if c in chosen else untouched(c) for c in source.components
            ]
        except LossyError as error:
            paths = shlex.join([source.label, str(out)])
            weights = (weight for part in source.components for weight in part.weights.values())
            flags = nearest_format(error.format, target, {own.matrix_shape for own in weights if own.was_quantized})
            command = f"narrowcast quantize {paths} {flags} --layout {target.name}"
            raise InvalidValueError(f"{error} To round the weights anew, run: {command}") from None

    card = partial(card_for, "convert", {"layout": layout, "format": format, "activation_stats": activation_stats})
    return write_checkpoint(Command("convert", decide, audit, card, inputs=[activation_stats]), src, out, **options)


def dequantize_checkpoint(
    src: Location,
    out: Location,
    *,
    dtype: object = None,
    lora: LoraSpec | Sequence[LoraSpec] = (),
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Write a checkpoint dense, as `dtype` or in the model's own type, with any adapters merged."""
    name = None if dtype is None else DTYPE_NAMES[dense_type(dtype)]

    def decide(source: Source) -> list[ComponentPlan]:
        merged = merge_adapters(source, lora)
        changed = [part for part in source.components if part.is_quantized or part in merged]
        plans = [
            plan_dequantizing(c, name) if c in changed or not c.folder else untouched(c) for c in source.components
        ]
        if not changed:
            plans[0] = plans[0].with_warnings("Nothing in the source is quantized.")
        return plans

    card = partial(card_for, "dequantize", {"dtype": name and dense_type(dtype).name, "lora": lora})
    return write_checkpoint(Command("dequantize", decide, audit, card), src, out, **options)
