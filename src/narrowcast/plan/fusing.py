"""Refusing models and mixes of schemes that a layout cannot describe, or that its runtimes cannot load."""

from collections.abc import Iterable

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.model_map import fused_group, module_group
from narrowcast.plan.steps import Step


def require_family(component: Component, layout: Layout) -> None:
    if layout.stacks_of not in (None, component.model.family.name):
        raise InvalidValueError(
            f"{component.files.label}: The {layout.name} layout holds only the experts of {layout.stacks_of} "
            "models. Choose --layout compressed-tensors."
        )


def require_loadable_mix(steps: Iterable[Step], layout: Layout, remedy: str, fused: bool) -> None:
    linear = [step for step in steps if len(step.weight.shape) > 1 and "bias" not in step.weight.name]
    kinds = {(step.scheme, step.row): step for step in reversed(linear) if step.scheme}
    if len(kinds) > 1 and not layout.mixes:
        one, other, *_ = kinds.values()
        mixing = " or ".join(name for name, known in LAYOUTS.items() if known.mixes)
        raise InvalidValueError(
            f"The {layout.name} layout has one scheme for the whole model, but {_described(one)} and "
            f"{_described(other)}. Choose --layout {mixing}, or one scheme."
        )
    seen: dict[object, Step] = {}
    for step in linear if fused else ():
        layer = step.weight.layer
        module = whole = module_group(layer)
        if layout.mixes_within_experts and module != fused_group(layer):
            module += fused_group(layer).rpartition(".")[2]
        for key, differs in ((module, _schemes_differ), ((whole,), _one_is_dense)):
            first = seen.setdefault(key, step)
            if differs(first, step):
                raise InvalidValueError(
                    f"{_described(first)} and {_described(step)}, but runtimes load them as one fused module. {remedy}"
                )


def _schemes_differ(one: Step, other: Step) -> bool:
    return one.scheme != other.scheme


def _one_is_dense(one: Step, other: Step) -> bool:
    return (one.scheme is None) != (other.scheme is None)


def _described(step: Step) -> str:
    if step.scheme is None:
        return f"{step.weight.layer} is dense"
    return f"{step.weight.layer} is {step.scheme.format.label} (activations {step.scheme.activations})"
