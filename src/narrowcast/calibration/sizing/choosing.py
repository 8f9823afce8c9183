"""From the options to a size target, and from a run's measurements to the recipe that meets it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from narrowcast.calibration.options import CalibrationOptions
from narrowcast.calibration.refining import Matrix, layers_of, mean_squares_of
from narrowcast.calibration.sizing.budget import Budget, Sensitivity
from narrowcast.calibration.sizing.targets import AverageBits, SizeTarget, WholeSize
from narrowcast.calibration.statistics import Statistics
from narrowcast.errors import InvalidValueError
from narrowcast.execute.resources import parse_size
from narrowcast.io.file import json_bytes
from narrowcast.models import roles
from narrowcast.plan.steps import ComponentPlan
from narrowcast.recipes.config import QuantConfig

if TYPE_CHECKING:
    from narrowcast.calibration.passes.survey import Survey

_CARD_BYTES, _RECORD_BYTES_PER_CHANNEL, _RECORD_BYTES_PER_LAYER = 4096, 11, 300


def target_for(
    plans: list[ComponentPlan],
    config: QuantConfig,
    settings: CalibrationOptions,
    bytes_of: Callable[[QuantConfig | None], int],
) -> SizeTarget:
    """`bytes_of` gives the size of all files of the output, under a recipe for the whole source or as planned."""
    quantized = [planned for planned in plans if not planned.untouched]
    if len(quantized) > 1 or config.default is None or config.rules:
        raise InvalidValueError(
            f"--target-{'bits' if settings.target_size is None else 'size'} chooses the formats of one model. "
            "Give one model and no rules, and at most the narrowest --format."
        )
    budget = Budget(quantized[0], config.default, by_tensor=settings.target_size is not None)
    if settings.target_size is None:
        return AverageBits(budget, settings.target_bits or 0)
    if (size := parse_size(settings.target_size, "--target-size")) < _CARD_BYTES:
        raise InvalidValueError(f"--target-size {settings.target_size} is {size} bytes. Give a unit, as in 4.5GB.")
    return WholeSize(budget, size, lambda recipe: bytes_of(recipe and _for_component(recipe, quantized[0])))


def bytes_of_notes(planned: ComponentPlan, recipe: QuantConfig | None, smoothing: str) -> int:
    """At most: our part of the card, the recipe, and the record of transforms."""
    size = _CARD_BYTES + len(json_bytes(recipe.to_dict() if recipe else {}))
    for weight, step in layers_of(planned).values() if smoothing != "off" else ():
        if smoothing == "on" or (step.scheme and step.scheme.activations != "none"):
            size += _RECORD_BYTES_PER_CHANNEL * weight.matrix_shape[1] + _RECORD_BYTES_PER_LAYER
    return size


def meet(target: SizeTarget, survey: "Survey | None", statistics: Statistics) -> tuple[QuantConfig, dict[str, Any]]:
    """The recipe for the whole source, and what the run's document says of it."""
    planned, model = target.budget.planned, target.budget.planned.component.model

    def sensitivity(layer: Matrix) -> Sensitivity | None:
        weight = layer.weight
        if survey and (role := model.table_role(weight.layer)):
            return survey.of_table(weight.matrix_shape, role is roles.HEAD or model.ties_head, role is not roles.HEAD)
        if measured := survey and survey.sensitivity(weight.layer, weight.matrix_shape):
            return measured
        squares = mean_squares_of(planned, weight, statistics)
        return None if squares is None else Sensitivity(None, squares)

    target.budget.measure(sensitivity)
    recipe, summary = target.choose()
    config = _for_component(recipe, planned)
    return config, summary | {"recipe": config.to_dict()}


def _for_component(recipe: QuantConfig, planned: ComponentPlan) -> QuantConfig:
    return QuantConfig(components=((planned.component.folder, recipe),)) if planned.component.folder else recipe
