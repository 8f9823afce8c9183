"""What quantizing, converting and dequantizing share: they differ only in the step that they choose for a weight."""

import itertools
from functools import partial

from narrowcast.checkpoint.source import Component
from narrowcast.containers import gguf
from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import Format
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import mixing_layouts
from narrowcast.models.experts import stack_experts
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import is_matrix
from narrowcast.plan.extra_scales import kv_scale_steps
from narrowcast.plan.steps import ComponentPlan, Step, some_layers
from narrowcast.runtimes.defaults import GENERAL
from narrowcast.runtimes.fusing import described, scheme_group, unequal_scales, unlike
from narrowcast.weights.weight import Weight


class LossyError(InvalidValueError):
    """Converting would change a value. `format` is what quantizing to the layout would have to be asked for."""

    def __init__(self, cause: str, format: Format | None) -> None:
        super().__init__(cause)
        self.format = format


def weights_for(component: Component, layout: Layout) -> list[Weight]:
    """The component's weights, with its experts stacked if the layout holds stacks."""
    if layout.stacks_of is None:
        return list(component.weights.values())
    if layout.stacks_of != component.model.family.name:
        raise InvalidValueError(
            f"{component.files.label}: The {layout.name} layout holds only the experts of {layout.stacks_of} "
            f"models. Choose --layout {GENERAL}."
        )
    return stack_experts(component.weights.values(), component.model)


def plan_component(
    component: Component, layout: Layout | None, steps: list[Step], warnings: list[str], is_lossless: bool = False
) -> ComponentPlan:
    """Refuse steps that could not be loaded together, and add those of the KV-cache scales."""
    if layout and (clash := _one_scheme(steps, layout) or _fused_schemes(steps, layout, component.model, is_lossless)):
        if is_lossless:
            raise LossyError(clash, next(step.scheme.format for step in steps if step.scheme))
        raise InvalidValueError(clash)
    if layout and layout.fuses and is_lossless:
        _require_shared_scales(steps, layout, component.model)

    cache_steps, lost = kv_scale_steps(component, layout)
    if unused := [entry.name for entry in component.contents.extras if component.contents.is_unused(entry)]:
        warnings = [*warnings, f"{some_layers(unused, 'input scales that the config does not use')} are left out."]
    if lost and layout and is_lossless:
        raise InvalidValueError(
            f"{lost[0]}: The {layout.name} layout has no place for this scale, and converting drops nothing. "
            "Choose another layout, or use 'narrowcast quantize', which leaves it out."
        )
    if lost:
        warnings = [*warnings, f"{some_layers(lost, 'activation or KV-cache tensors')} are dropped."]
    if hints := [entry.name for entry in component.contents.hints]:
        warnings = [*warnings, f"{some_layers(hints, f'tensors that only {component.layout_name} uses')} are left out."]
    return ComponentPlan(component, layout, steps + cache_steps, cache_steps, tuple(dict.fromkeys(warnings)))


def _one_scheme(steps: list[Step], layout: Layout) -> str | None:
    kinds: dict[object, Step] = {}
    for step in () if layout.mixes else steps:
        if step.scheme:
            kinds.setdefault((step.scheme, step.row), step)
    if len(kinds) < 2:
        return None
    one, other, *_ = kinds.values()
    return (
        f"The {layout.name} layout has one scheme for the whole model, but {one.weight.layer} is "
        f"{described(one.scheme)} and {other.weight.layer} is {described(other.scheme)}. "
        f"Choose --layout {mixing_layouts()}, or one scheme."
    )


def _fused_schemes(steps: list[Step], layout: Layout, model: ModelMap, is_lossless: bool) -> str | None:
    # New codes treat fused layers alike even where this layout's runtime would not mind, so that the result converts.
    if (is_lossless or layout.container is gguf.CONTAINER) and not layout.fuses:
        return None
    schemes = {step.weight: step.scheme for step in steps if is_matrix(step.weight)}
    clashes = unlike(schemes, partial(scheme_group, layout, model), schemes.get)
    if layout.mixes_within_experts:  # but none of them may be dense
        clashes = itertools.chain(clashes, unlike(schemes, model.module_group, lambda weight: schemes[weight] is None))
    for one, other in clashes:
        remedy = "Converting cannot change that." if is_lossless else "Give them one scheme in the recipe."
        return (
            f"{one.layer} is {described(schemes[one])} and {other.layer} is {described(schemes[other])}, "
            f"but runtimes load them as one fused module. {remedy}"
        )
    return None


def _require_shared_scales(steps: list[Step], layout: Layout, model: ModelMap) -> None:
    for first, other in unequal_scales([step.weight for step in steps if step.scheme], model):
        raise LossyError(
            f"{other.layer}: Its tensor scale is unequal to that of {first.layer}, and runtimes of "
            f"{layout.name} would fuse the two and misread one.",
            other.scheme.format if other.scheme else None,
        )
