"""What a run without calibration tells its user."""

from collections.abc import Sequence

from narrowcast.plan.steps import ComponentPlan

PREDICTORS = ("CausalLM", "LMHeadModel", "WithLMHead", "Generation", "GenerationDecoder", "2Text")  # ends of classes


def advice_for(plans: Sequence[ComponentPlan]) -> str | None:
    """None where nothing is rounded to fewer than 8 bits."""
    for planned in plans:
        if any(step.encoding and step.encoding.format.element.bits < 8 for step in planned.steps):
            component, classes = planned.component, planned.component.files.config.get("architectures")
            if component.folder:
                return "--calibrate PROMPTS loses less"
            predicts = isinstance(classes, list) and any(str(name).endswith(PREDICTORS) for name in classes)
            if predicts and not component.files.config.get("is_encoder_decoder"):
                return "--calibrate self loses far less, and needs no data"
            return "Measured inputs (--calibrate, --activation-stats or --imatrix) lose less"
    return None
