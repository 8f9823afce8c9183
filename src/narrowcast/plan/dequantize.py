"""Deciding what becomes of a component's weights when it is written dense."""

from narrowcast.checkpoint.lora import Merged
from narrowcast.checkpoint.source import Component
from narrowcast.models.experts import stack_experts
from narrowcast.plan.extra_scales import kv_scale_steps
from narrowcast.plan.steps import ComponentPlan, dense_step


def plan_dequantizing(component: Component, dtype: str | None) -> ComponentPlan:
    planned = ComponentPlan(component, None, [], dtype=dtype)
    weights = list(component.weights.values())
    if static := [weight.layer for weight in weights if "input_scale" in weight.parts]:
        planned.warnings.append(f"The static input scales of {len(static)} layers, such as {static[0]}, are dropped.")
    if component.model.family.stacked_experts:
        weights = stack_experts(weights, component.model)
    for weight in weights:
        # A tensor that the source keeps wider than the model, such as a router's bias, stays so.
        cast = dtype is not None and (weight.base if isinstance(weight, Merged) else weight).dtype == component.dtype
        reason = "quantized" if weight.was_quantized else "already dense"
        planned.steps.append(dense_step(weight, reason, dtype or component.dtype, cast))
    planned.steps += kv_scale_steps(planned, required=False)
    return planned
