"""Giving a component's steps the names, row order and dense types that the target's runtime asks for."""

from dataclasses import replace

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Arrangement
from narrowcast.pipeline.steps import Outcome, Step, dense_step, quantized_step
from narrowcast.recipes.naming import naming_of, rename


def arrange(outcome: Outcome) -> None:
    if outcome.untouched:
        return
    _apply(_renaming(outcome), outcome)
    if outcome.layout:
        component, weights = outcome.component, [step.weight for step in outcome.steps]
        _apply(outcome.layout.arrange(weights, component.bundle, component.model.family.name), outcome)
        _apply(_biases(outcome), outcome)


def _renaming(outcome: Outcome) -> Arrangement:
    component, layout = outcome.component, outcome.layout
    family = component.model.family
    # Unless the runtime says otherwise, names follow the config that travels with them.
    described = "diffusers" if component.bundle.config.get("_class_name") in family.diffusers_classes else None
    needed = layout and layout.naming_by_family.get(family.name, layout.naming)
    found, wanted = naming_of(component.weights, family), needed or described
    if found is None or wanted in (None, found) or not (needed or family.names):
        return Arrangement()
    assert wanted is not None
    if not family.names:
        raise InvalidValueError(
            f"{component.bundle.label}: This {family.name} model has {found} tensor names, and "
            f"{layout and layout.name} needs the {wanted} ones, for which narrowcast has no map. "
            f"Start from the model's {wanted} checkpoint, or choose another layout."
        )
    views = {s.weight.name: replace(s.weight, name=rename(s.weight.name, family, wanted) or "") for s in outcome.steps}
    arrangement = Arrangement(views)
    if wanted == "diffusers" and not described:
        arrangement.warnings.append(
            "The tensors now have diffusers names; add the model's diffusers config to config.json."
        )
    return arrangement


def _biases(outcome: Outcome) -> Arrangement:
    assert outcome.layout is not None
    arrangement, bias_type = Arrangement(), outcome.layout.bias_type
    storages = {f"{step.weight.layer}.bias": step.storage for step in outcome.steps if step.storage and bias_type}
    for weight in (step.weight for step in outcome.steps if step.weight.name in storages):
        name = weight.name.removesuffix(".bias") + storages[weight.name].bias_suffix
        arrangement.views[weight.name] = replace(weight, name=name)
        arrangement.dense_types[weight.name] = bias_type or ""
    return arrangement


def _apply(arrangement: Arrangement, outcome: Outcome) -> None:
    kept = outcome.steps
    if arrangement.views or arrangement.dense_types or arrangement.dropped:
        kept = [_arranged(step, arrangement) for step in kept if step.weight.name not in arrangement.dropped]
    outcome.steps = kept + [dense_step(weight, "needed by the layout", "F32") for weight in arrangement.added]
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
