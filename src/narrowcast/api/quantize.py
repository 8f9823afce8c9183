"""`narrowcast.quantize_checkpoint`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Unpack

from narrowcast.checkpoint.source import Location, Source
from narrowcast.errors import InvalidValueError
from narrowcast.formats.table import BlockSize, Format
from narrowcast.layouts.catalogue import get_layout
from narrowcast.pipeline.loaders import DEQUANTIZE_ON_LOAD, lacks_plain_weights
from narrowcast.pipeline.quantizing import Skips, plan_quantizing
from narrowcast.pipeline.steps import Outcome
from narrowcast.pipeline.writing import WriteOptions, write_checkpoint
from narrowcast.recipes.config import LayerConfig
from narrowcast.recipes.patterns import compile_pattern


def quantize_checkpoint(
    src: Location,
    out: Location,
    format: str | Format,
    *,
    layout: str | None = None,
    skip: str | Sequence[str] = (),
    block_size: BlockSize | None = None,
    scale_rule: str | None = None,
    scale_type: str | None = None,
    rounding: str | None = None,
    activations: str | None = None,
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Quantize a checkpoint, and return the document that `narrowcast quantize --json` prints."""
    config = LayerConfig.of(format, block_size, scale_type, scale_rule, rounding, activations)
    target = get_layout(layout or ("gguf" if str(out).endswith(".gguf") else "compressed-tensors"))
    skips = Skips([skip] if isinstance(skip, str) else list(skip))
    for pattern in skips.patterns:
        compile_pattern(pattern)

    def decide(source: Source) -> list[Outcome]:
        outcomes = [plan_quantizing(component, target, lambda _: config, skips) for component in source.components]
        if not any(step.scheme for outcome in outcomes for step in outcome.steps):
            raise _nothing_to_quantize(source, outcomes)
        family = outcomes[0].component.model.family
        if layout is None and family.transformers_only and lacks_plain_weights(outcomes[0]):
            raise InvalidValueError(
                f"{source.label}: transformers fails to load {family.name} with packed codes. Choose an 8-bit format, "
                f"or pass --layout compressed-tensors and load the result with {DEQUANTIZE_ON_LOAD}."
            )
        outcomes[0].warnings += skips.warnings()
        return outcomes

    return write_checkpoint("quantize", src, out, decide, **options)


def _nothing_to_quantize(source: Source, outcomes: list[Outcome]) -> InvalidValueError:
    steps = [step for outcome in outcomes for step in outcome.steps]
    counts = Counter(step.reason for step in steps if len(step.weight.shape) > 1) or Counter(s.reason for s in steps)
    reasons = "; ".join(f"{count} for '{reason}'" for reason, count in counts.most_common())
    return InvalidValueError(
        f"{source.label}: Nothing is left to quantize. Its weights stay dense: {reasons or 'it has none'}. "
        "Change the options that exclude them, or use the model as it is."
    )
