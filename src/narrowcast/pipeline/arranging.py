"""Giving a component's steps the names, row order and dense types that the target layout asks for."""

from dataclasses import replace

from narrowcast.layouts.layout import Arrangement
from narrowcast.pipeline.steps import Outcome, Step, dense_step, quantized_step


def arrange(outcome: Outcome) -> None:
    if outcome.layout is None or outcome.untouched:
        return
    component = outcome.component
    weights = [step.weight for step in outcome.steps]
    arrangement = outcome.layout.arrange(weights, component.bundle, component.model.family.name)
    outcome.steps = [_arranged(s, arrangement) for s in outcome.steps if s.weight.name not in arrangement.dropped]
    outcome.steps += [dense_step(weight, "needed by the layout", "F32") for weight in arrangement.added]
    outcome.warnings += arrangement.warnings


def _arranged(step: Step, arrangement: Arrangement) -> Step:
    name = step.weight.name
    if name not in arrangement.views and name not in arrangement.dense_types:
        return step
    weight = arrangement.views.get(name, step.weight)
    if step.scheme is None or step.storage is None:
        return dense_step(weight, step.reason, arrangement.dense_types.get(name, step.outputs[0].dtype), cast=True)
    outputs = quantized_step(weight, step.scheme, step.storage, step.reason, step.encoding).outputs
    return replace(step, weight=weight, outputs=outputs)
