"""`narrowcast.quantize_checkpoint`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from narrowcast.api.suggest import suggestions_for
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.job import Job
from narrowcast.calibration.options import LENGTH, WINDOWS, CalibrationOptions
from narrowcast.calibration.samples_file import is_self
from narrowcast.calibration.sizing.budget import narrowest_format
from narrowcast.checkpoint.lora import LoraSpec, merge_adapters
from narrowcast.checkpoint.source import Component, Source
from narrowcast.containers import gguf
from narrowcast.errors import InvalidValueError
from narrowcast.execute.command import Command
from narrowcast.execute.job import WriteOptions, write_checkpoint
from narrowcast.formats.format import BlockSize, Format
from narrowcast.io.locating import Location
from narrowcast.io.remote.store_output import destination_for
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS, get_layout
from narrowcast.plan.pipelines import QuantizeRequest, plan_components
from narrowcast.plan.selection import Skips
from narrowcast.plan.steps import ComponentPlan
from narrowcast.publishing.card import card_for
from narrowcast.recipes.build import build_quant_config, config_from_flags
from narrowcast.recipes.config import QuantConfig
from narrowcast.recipes.files import load_recipe, recipe_file
from narrowcast.runtimes.defaults import LAST_RESORT
from narrowcast.runtimes.hardware import capability_of
from narrowcast.runtimes.rules.transformers import require_some_loader
from narrowcast.verify.check import audit

_SAMPLING_KEYS = ("samples", "steps", "size", "seed", "guidance")
_LAYER_KEYS = ("block_size", "scale_rule", "scale_type", "rounding", "activations", "zero_point")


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
    calibrate: Location | None = None,
    calibration_level: str | None = None,
    calibration_windows: int = WINDOWS,
    calibration_length: int = 512,
    activation_stats: Location | None = None,
    save_stats: Location | None = None,
    kv_cache: str | None = None,
    target_bits: float | None = None,
    trust_remote_code: bool = False,
    lora: LoraSpec | Sequence[LoraSpec] = (),
    gpu: str | None = None,
    imatrix: Location | None = None,
    calibration_samples: int | None = None,
    calibration_steps: int | None = None,
    calibration_size: str | None = None,
    calibration_seed: int | None = None,
    calibration_guidance: float | None = None,
    zero_point: bool = False,
    smoothing: str | None = None,
    save_samples: Location | None = None,
    target_size: int | str | None = None,
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Quantize a checkpoint, and return the document that `narrowcast quantize --json` prints.

    `format` is anything that `build_quant_config` takes; `recipe` may also be a file or JSON text.
    """
    keywords = {key: value for key, value in locals().items() if key not in ("src", "out", "options")}
    command = quantizing(out, keywords, options)
    # After a model has run, the bar is full and writing is quick.
    return write_checkpoint(command, src, out, **options | ({} if calibrate is None else {"progress": None}))


def quantizing(
    out: Location, keywords: Mapping[str, Any], options: Mapping[str, Any], shared: Path | None = None
) -> Command:
    """`keywords` and `options` are any of those of `quantize_checkpoint`."""
    given, destination = keywords.get, destination_for(out, options.get("overwrite", False))
    layout, gpu = None if given("layout") is None else get_layout(keywords["layout"]), capability_of(given("gpu"))
    sampling = Sampling("--calibration-", *(given(f"calibration_{key}") for key in _SAMPLING_KEYS))
    own = {field.name for field in fields(CalibrationOptions)}
    settings = CalibrationOptions(sampling, **{key: value for key, value in keywords.items() if key in own})
    config = _config(
        keywords, settings, LAYOUTS[LAST_RESORT] if destination.suffix == gguf.CONTAINER.suffix else layout
    )
    skips = Skips([keywords["skip"]] if isinstance(given("skip"), str) else list(given("skip", ())))
    settings.check(destination)
    merged: list[Component] = []

    def request(config: QuantConfig, maxima: Mapping[str, float]) -> QuantizeRequest:
        return QuantizeRequest(config, layout, skips, maxima, str(out), job.has_importance, settings.has_target)

    def plan(source: Source, config: QuantConfig, maxima: Mapping[str, float]) -> list[ComponentPlan]:
        plans = plan_components(source, request(config, maxima), merged)
        if not any(planned.quantizes or (planned.preset and not config.layer_configs) for planned in plans):
            raise _nothing_to_quantize(source, plans)
        if not (layout or config.layout or plans[0].component.folder):
            rows = {step.row for step in plans[0].steps if step.row}
            require_some_loader(source.label, plans[0].component.model, rows)
        return [replace(planned, gpu=gpu) for planned in plans]

    def decide(source: Source) -> list[ComponentPlan]:
        if config is None:
            raise suggestions_for(source, request(QuantConfig(), {}), destination, gpu)
        merged[:] = merge_adapters(source, given("lora", ()))
        return job.decide(source)

    job = Job(settings, config or QuantConfig(), plan, destination, options, shared)
    text = None if is_self(settings.calibrate) else settings.calibrate
    inputs = [recipe_file(given("recipe")), text, settings.activation_stats, settings.imatrix]
    card = partial(card_for, "quantize", _as_flags(keywords) | {"shard_size": options.get("shard_size")})
    return Command("quantize", decide, audit, card, job.refiner, inputs, job.summary)


def _as_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a card shows."""
    flags = {key: value for key, value in keywords.items() if not key.startswith("save_") and value is not WINDOWS}
    if flags.get("calibration_length") == LENGTH:
        del flags["calibration_length"]
    if not isinstance(flags.get("format"), str | Format | None):
        flags["recipe"] = flags.pop("format")
    return flags


def _config(keywords: Mapping[str, Any], settings: CalibrationOptions, layout: Layout | None) -> QuantConfig | None:
    """None if nothing says what is wanted."""
    format, recipe = keywords.get("format"), keywords.get("recipe")
    if format is not None and recipe is not None:
        raise InvalidValueError("Give either --format or --recipe, not both.")
    if format is None and recipe is None:
        if not settings.has_target:
            return None
        fills_gguf = settings.target_size is not None and layout is not None and layout.container is gguf.CONTAINER
        format = "q2_k" if fills_gguf else narrowest_format(None if keywords.get("layout") is None else layout)
    given = {key: keywords[key] for key in _LAYER_KEYS if keywords.get(key) is not None and keywords[key] is not False}
    if isinstance(format, str):
        config = config_from_flags(format, given)
    else:
        config = build_quant_config(format if recipe is None else load_recipe(recipe), **given)
    if config is None or not (config.layer_configs or config.preset):
        raise InvalidValueError("The recipe names no format, so nothing is left to quantize. Name one, such as fp8.")
    # --target-bits chooses in the preset's place. For --target-size, a preset says which tensors can be quantized.
    return config if settings.target_bits is None else replace(config, preset=None)


def _nothing_to_quantize(source: Source, plans: list[ComponentPlan]) -> InvalidValueError:
    steps = [step for planned in plans for step in planned.steps]
    counts = Counter(step.reason for step in steps if len(step.weight.shape) > 1) or Counter(s.reason for s in steps)
    reasons = "; ".join(f"{count} for '{reason}'" for reason, count in counts.most_common())
    return InvalidValueError(
        f"{source.label}: Nothing is left to quantize. Its weights stay dense: {reasons or 'the recipe picks none'}. "
        "Change the options that exclude them, or use the model as it is."
    )
