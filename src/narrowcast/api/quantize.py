"""`narrowcast.quantize_checkpoint`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from narrowcast.calibration.budget import narrowest_format
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.job import Job
from narrowcast.calibration.options import WINDOWS, CalibrationOptions
from narrowcast.calibration.samples_file import is_self
from narrowcast.checkpoint.lora import LoraSpec, merge_adapters
from narrowcast.checkpoint.source import Component, Source
from narrowcast.errors import InvalidValueError
from narrowcast.execute.job import Command, WriteOptions, write_checkpoint
from narrowcast.formats.format import BlockSize
from narrowcast.io.destination import Destination
from narrowcast.io.locating import Location
from narrowcast.layouts.registry import get_layout
from narrowcast.plan.pipelines import QuantizeRequest, plan_components
from narrowcast.plan.selection import Skips
from narrowcast.plan.steps import ComponentPlan
from narrowcast.recipes.build import build_quant_config, config_from_flags
from narrowcast.recipes.config import QuantConfig
from narrowcast.recipes.files import load_recipe, recipe_file
from narrowcast.runtimes.hardware import capability_of
from narrowcast.runtimes.rules.transformers import require_some_loader
from narrowcast.verify.check import audit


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
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Quantize a checkpoint, and return the document that `narrowcast quantize --json` prints.

    `format` is anything that `build_quant_config` takes; `recipe` may also be a file or JSON text.
    """
    flags = {"block_size": block_size, "scale_rule": scale_rule, "scale_type": scale_type, "rounding": rounding}
    target, capability = None if layout is None else get_layout(layout), capability_of(gpu)
    if target_bits is not None and format is None and recipe is None:
        format = narrowest_format(target)
    config = _config(format, recipe, flags | {"activations": activations, "zero_point": zero_point or None})
    if target_bits is not None:  # it chooses in the preset's place
        config = replace(config, preset=None)
    skips = Skips([skip] if isinstance(skip, str) else list(skip))
    text = calibrate, calibration_level, calibration_windows, calibration_length
    sampling = Sampling(
        "--calibration-",
        calibration_samples,
        calibration_steps,
        calibration_size,
        calibration_seed,
        calibration_guidance,
    )
    settings = CalibrationOptions(
        *text,
        activation_stats,
        save_stats,
        kv_cache,
        target_bits,
        trust_remote_code,
        imatrix,
        sampling,
        smoothing,
        save_samples,
    )
    destination = Destination.of(out, options.get("overwrite", False))
    settings.check(destination)
    merged: list[Component] = []

    def plan(source: Source, config: QuantConfig, maxima: Mapping[str, float]) -> list[ComponentPlan]:
        request = QuantizeRequest(config, target, skips, maxima, str(out), job.has_importance, target_bits is not None)
        plans = plan_components(source, request, merged)
        if not any(planned.quantizes or (planned.preset and not config.layer_configs) for planned in plans):
            raise _nothing_to_quantize(source, plans)
        if not (layout or config.layout or plans[0].component.folder):
            rows = {step.row for step in plans[0].steps if step.row}
            require_some_loader(source.label, plans[0].component.model, rows)
        return [replace(planned, gpu=capability) for planned in plans]

    def decide(source: Source) -> list[ComponentPlan]:
        merged[:] = merge_adapters(source, lora)
        return job.decide(source)

    job = Job(settings, config, plan, destination, options)
    writing: WriteOptions = {**options, "progress": job.writing_progress()}
    inputs = [recipe_file(recipe), None if is_self(calibrate) else calibrate, activation_stats, imatrix]
    command = Command("quantize", decide, audit, job.refiner, inputs)
    return write_checkpoint(command, src, out, **writing) | job.summary


def _config(format: Any, recipe: Any, flags: dict[str, Any]) -> QuantConfig:
    if (format is None) == (recipe is None):
        raise InvalidValueError(
            "Give either --format or --recipe, not both and not neither. 'narrowcast formats' lists them."
        )
    given = {name: value for name, value in flags.items() if value is not None}
    if isinstance(format, str):
        config = config_from_flags(format, given)
    else:
        config = build_quant_config(format if recipe is None else load_recipe(recipe), **given)
    if config is None or not (config.layer_configs or config.preset):
        raise InvalidValueError("The recipe names no format, so nothing is left to quantize. Name one, such as fp8.")
    return config


def _nothing_to_quantize(source: Source, plans: list[ComponentPlan]) -> InvalidValueError:
    steps = [step for planned in plans for step in planned.steps]
    counts = Counter(step.reason for step in steps if len(step.weight.shape) > 1) or Counter(s.reason for s in steps)
    reasons = "; ".join(f"{count} for '{reason}'" for reason, count in counts.most_common())
    return InvalidValueError(
        f"{source.label}: Nothing is left to quantize. Its weights stay dense: {reasons or 'the recipe picks none'}. "
        "Change the options that exclude them, or use the model as it is."
    )
