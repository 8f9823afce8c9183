"""Deciding what becomes of a component's weights when it is written dense."""

from dataclasses import replace

from narrowcast.checkpoint.source import Component
from narrowcast.models.experts import stack_experts, under_its_usual_name
from narrowcast.plan.planner import plan_component
from narrowcast.plan.steps import ComponentPlan, dense_step, some_layers


def plan_dequantizing(component: Component, dtype: str | None) -> ComponentPlan:
    weights, steps, warnings = list(component.weights.values()), [], []
    if static := [weight.layer for weight in weights if "input_scale" in weight.parts]:
        warnings.append(f"The static input scales of {some_layers(static)} are dropped.")
    for weight in stack_experts([under_its_usual_name(weight, component.model) for weight in weights], component.model):
        # A tensor that the source keeps wider than the model, such as a router's bias, stays so.
        cast = dtype is not None and weight.unedited.dtype == component.dtype
        reason = "quantized" if weight.was_quantized else "already dense"
        steps.append(dense_step(weight, reason, dtype or component.dtype, cast))
    return replace(plan_component(component, None, steps, warnings), dtype=dtype)
