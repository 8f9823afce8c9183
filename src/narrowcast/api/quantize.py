"""`narrowcast.quantize_checkpoint`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Unpack

from narrowcast.checkpoint.lora import LoraSpec, merge_adapters
from narrowcast.checkpoint.source import Location, Source
from narrowcast.errors import InvalidValueError
from narrowcast.formats.table import BlockSize
from narrowcast.layouts.catalogue import get_layout
from narrowcast.pipeline.activations import read_input_maxima
from narrowcast.pipeline.components import Request, plan_components
from narrowcast.pipeline.loaders import DEQUANTIZE_ON_LOAD, lacks_plain_weights
from narrowcast.pipeline.quantizing import Skips
from narrowcast.pipeline.steps import Outcome
from narrowcast.pipeline.writing import WriteOptions, write_checkpoint
from narrowcast.recipes.config import QuantConfig
from narrowcast.recipes.files import load_recipe
from narrowcast.recipes.specs import build_quant_config


def quantize_checkpoint(
    src: Location,
    out: Location,
    format: Any = None,
    *,
    recipe: Any = None,
    layout: str | None = None,
    skip: str | Sequence[str] = (),
    block_size: BlockSize | None = None,
    scale_rule: str | None = None,
    scale_type: str | None = None,
    rounding: str | None = None,
    activations: str | None = None,
    activation_stats: Location | None = None,
    lora: LoraSpec | Sequence[LoraSpec] = (),
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Quantize a checkpoint, and return the document that `narrowcast quantize --json` prints.

    `format` is anything that `build_quant_config` takes; `recipe` may also be a file or JSON text.
    """
    flags = {"block_size": block_size, "scale_rule": scale_rule, "scale_type": scale_type, "rounding": rounding}
    config = _config(format, recipe, flags | {"activations": activations})
    request = Request(
        config,
        None if layout is None else get_layout(layout),
        Skips([skip] if isinstance(skip, str) else list(skip)),
        read_input_maxima(activation_stats) if activation_stats else {},
        str(out),
    )

    def decide(source: Source) -> list[Outcome]:
        outcomes = plan_components(source, request, merge_adapters(source, lora))
        if not any(step.scheme for outcome in outcomes for step in outcome.steps):
            raise _nothing_to_quantize(source, outcomes)
        component = outcomes[0].component
        family, chosen = component.model.family, layout or config.layout or component.folder
        if not chosen and family.transformers_only and lacks_plain_weights(outcomes[0]):
            raise InvalidValueError(
                f"{source.label}: transformers fails to load {family.name} with packed codes. Choose an 8-bit format, "
                f"or pass --layout compressed-tensors and load the result with {DEQUANTIZE_ON_LOAD}."
            )
        return outcomes

    return write_checkpoint("quantize", src, out, decide, **options)


def _config(format: Any, recipe: Any, flags: dict[str, Any]) -> QuantConfig:
    if (format is None) == (recipe is None):
        raise InvalidValueError(
            "Give either --format or --recipe, not both and not neither. 'narrowcast formats' lists them."
        )
    try:
        spec = format if recipe is None else load_recipe(recipe)
        config = build_quant_config(spec, **{name: value for name, value in flags.items() if value is not None})
    except InvalidValueError as error:
        if isinstance(format, str) and str(error).startswith("recipe"):  # flags have no place in a recipe to name
            error.args = (str(error).partition(": ")[2].replace("quantization method", "format"),)
        raise
    if config is None or not config.layer_configs:
        raise InvalidValueError("The recipe names no format, so nothing is left to quantize. Name one, such as fp8.")
    return config


def _nothing_to_quantize(source: Source, outcomes: list[Outcome]) -> InvalidValueError:
    steps = [step for outcome in outcomes for step in outcome.steps]
    counts = Counter(step.reason for step in steps if len(step.weight.shape) > 1) or Counter(s.reason for s in steps)
    reasons = "; ".join(f"{count} for '{reason}'" for reason, count in counts.most_common())
    return InvalidValueError(
        f"{source.label}: Nothing is left to quantize. Its weights stay dense: {reasons or 'the recipe picks none'}. "
        "Change the options that exclude them, or use the model as it is."
    )
