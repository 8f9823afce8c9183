"""Giving a component's steps the names, row order and dense types that the target's runtime asks for."""

from collections.abc import Sequence
from dataclasses import replace

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Arrangement
from narrowcast.models.names import naming_of, rename
from narrowcast.plan.steps import ComponentPlan, LayerTarget, Step, dense_step, quantized_step


def arrange(planned: ComponentPlan) -> ComponentPlan:
    if planned.untouched:
        return planned
    component, layout = planned.component, planned.layout
    planned = _apply(_renaming(planned), planned)
    if layout:
        weights = [step.weight for step in planned.steps]
        planned = _apply(layout.arrange(weights, component.files, component.model.family), planned)
    if layout and layout.bias_type:
        planned = _apply(_biases(planned.steps, layout.bias_type), planned)
    return planned


def _renaming(planned: ComponentPlan) -> Arrangement:
    component, layout = planned.component, planned.layout
    family = component.model.family
    # Unless the runtime says otherwise, names follow the config that travels with them.
    described = "diffusers" if component.files.config.get("_class_name") in family.diffusers_classes else None
    needed = layout and layout.naming_by_family.get(family.name, layout.naming)
    found, wanted = naming_of(component.weights, family), needed or described
    arrangement = Arrangement()
    if found is None or not wanted or wanted == found or not (needed or family.names):
        return arrangement
    if not family.names:
        raise InvalidValueError(
            f"{component.files.label}: This {family.name} model has {found} tensor names, and "
            f"{layout and layout.name} needs the {wanted} ones, for which narrowcast has no map. "
            f"Start from the model's {wanted} checkpoint, or choose another layout."
        )
    for step in planned.steps:
        name = step.weight.name
        arrangement.views[name] = replace(step.weight, name=rename(name, family, wanted) or name)
    if wanted == "diffusers" and not described:
        arrangement.warnings.append(
            "The tensors now have diffusers names; add the model's diffusers config to config.json."
        )
    return arrangement


def _biases(steps: Sequence[Step], bias_type: str) -> Arrangement:
    arrangement = Arrangement()
    rows = {f"{step.weight.layer}.bias": step.row for step in steps}
    for step in steps:
        name = step.weight.name
        if row := rows.get(name):
            arrangement.views[name] = replace(step.weight, name=name.removesuffix(".bias") + row.bias_suffix)
            arrangement.dense_types[name] = bias_type
    return arrangement


def _apply(arrangement: Arrangement, planned: ComponentPlan) -> ComponentPlan:
    steps = [_arranged(step, arrangement) for step in planned.steps]
    return replace(planned, steps=steps).with_warnings(*arrangement.warnings)


def _arranged(step: Step, arrangement: Arrangement) -> Step:
    name = step.weight.name
    if name not in arrangement.views and name not in arrangement.dense_types:
        return step
    weight = arrangement.views.get(name, step.weight)
    if step.scheme is None or step.row is None:
        return dense_step(weight, step.reason, arrangement.dense_types.get(name, step.outputs[0].dtype), cast=True)
    outputs = quantized_step(weight, LayerTarget(step.scheme, step.row, step.encoding), step.reason).outputs
    return replace(step, weight=weight, outputs=outputs)
