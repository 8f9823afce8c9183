"""Giving a component's steps the names, row order and dense types that the target's runtime asks for."""

from dataclasses import replace

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Arrangement
from narrowcast.models.names import naming_of, rename
from narrowcast.plan.steps import ComponentPlan, Step, dense_step, quantized_step


def arrange(planned: ComponentPlan) -> None:
    if planned.untouched:
        return
    _apply(_renaming(planned), planned)
    if planned.layout:
        component, weights = planned.component, [step.weight for step in planned.steps]
        _apply(planned.layout.arrange(weights, component.files, component.model.family.name), planned)
        _apply(_biases(planned), planned)


def _renaming(planned: ComponentPlan) -> Arrangement:
    component, layout = planned.component, planned.layout
    family = component.model.family
    # Unless the runtime says otherwise, names follow the config that travels with them.
    described = "diffusers" if component.files.config.get("_class_name") in family.diffusers_classes else None
    needed = layout and layout.naming_by_family.get(family.name, layout.naming)
    found, wanted = naming_of(component.weights, family), needed or described
    if found is None or wanted in (None, found) or not (needed or family.names):
        return Arrangement()
    assert wanted is not None
    if not family.names:
        raise InvalidValueError(
            f"{component.files.label}: This {family.name} model has {found} tensor names, and "
            f"{layout and layout.name} needs the {wanted} ones, for which narrowcast has no map. "
            f"Start from the model's {wanted} checkpoint, or choose another layout."
        )
    views = {s.weight.name: replace(s.weight, name=rename(s.weight.name, family, wanted) or "") for s in planned.steps}
    arrangement = Arrangement(views)
    if wanted == "diffusers" and not described:
        arrangement.warnings.append(
            "The tensors now have diffusers names; add the model's diffusers config to config.json."
        )
    return arrangement


def _biases(planned: ComponentPlan) -> Arrangement:
    assert planned.layout is not None
    arrangement, bias_type = Arrangement(), planned.layout.bias_type
    rows = {f"{step.weight.layer}.bias": step.row for step in planned.steps if step.row and bias_type}
    for weight in (step.weight for step in planned.steps if step.weight.name in rows):
        name = weight.name.removesuffix(".bias") + rows[weight.name].bias_suffix
        arrangement.views[weight.name] = replace(weight, name=name)
        arrangement.dense_types[weight.name] = bias_type or ""
    return arrangement


def _apply(arrangement: Arrangement, planned: ComponentPlan) -> None:
    kept = planned.steps
    if arrangement.views or arrangement.dense_types or arrangement.dropped:
        kept = [_arranged(step, arrangement) for step in kept if step.weight.name not in arrangement.dropped]
    planned.steps = kept + [dense_step(weight, "needed by the layout", "F32") for weight in arrangement.added]
    planned.warnings += arrangement.warnings


def _arranged(step: Step, arrangement: Arrangement) -> Step:
    name = step.weight.name
    if name not in arrangement.views and name not in arrangement.dense_types:
        return step
    weight = arrangement.views.get(name, step.weight)
    if step.scheme is None or step.row is None:
        return dense_step(weight, step.reason, arrangement.dense_types.get(name, step.outputs[0].dtype), cast=True)
    outputs = quantized_step(weight, step.scheme, step.row, step.reason, step.encoding).outputs
    return replace(step, weight=weight, outputs=outputs)
