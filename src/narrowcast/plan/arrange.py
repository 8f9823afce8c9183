"""Giving a component's steps the names, row order and dense types that the target's runtime asks for."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.formats.parts import part_block
from narrowcast.layouts.consolidated import row_to_write
from narrowcast.layouts.layout import Arrangement, Layout
from narrowcast.models.diffusion.renaming import DIFFUSERS, NATIVE, Translated, translated
from narrowcast.plan.steps import ComponentPlan, LayerTarget, Step, dense_step, quantized_step, some_layers
from narrowcast.runtimes.fusing import described
from narrowcast.weights.weight import Weight


def arrange(planned: ComponentPlan, is_lone: bool) -> ComponentPlan:
    if planned.untouched:
        return planned
    component, layout = planned.component, planned.layout
    planned = _renamed(_without_bundled(planned), is_lone)
    if layout:
        weights = [step.weight for step in planned.steps]
        planned = _apply(layout.arrange(weights, component.files, component.model), planned)
    if layout and layout.bias_type:
        planned = _apply(_biases(planned.steps, layout.bias_type), planned)
    if component.files.is_consolidated:
        planned = replace(planned, steps=[_as_mistral_spells_it(step) for step in planned.steps])
    return planned


def joins_layers(component: Component, layout: Layout) -> bool:
    return component.model.naming == DIFFUSERS and layout.naming_for(component.model.family) == NATIVE


def _as_mistral_spells_it(step: Step) -> Step:
    if step.scheme is None or step.row is None:
        return step
    own = quantized_step(step.weight, LayerTarget(step.scheme, row_to_write(step.row), step.encoding), step.reason)
    return replace(step, row=own.row, fields=own.fields, outputs=own.outputs)


def _without_bundled(planned: ComponentPlan) -> ComponentPlan:
    model, layout = planned.component.model, planned.layout
    if layout is None or layout.holds_bundles or not model.family.blocks:
        return planned
    bundled = [step.weight.name for step in planned.steps if model.is_bundled(step.weight.name)]
    steps = [step for step in planned.steps if not model.is_bundled(step.weight.name)]
    warning = "{} are left out, since {} holds only the denoiser."
    warnings = [warning.format(some_layers(bundled, "tensors"), layout.name)] if bundled else []
    return replace(planned, steps=steps).with_warnings(*warnings)


def _renamed(planned: ComponentPlan, is_lone: bool) -> ComponentPlan:
    component, layout = planned.component, planned.layout
    family, found = component.model.family, component.model.naming
    # Unless the runtime says otherwise, names follow the config.json beside them.
    described = DIFFUSERS if component.files.config.get("_class_name") in family.diffusers_classes else None
    needed = layout and layout.naming_for(family)
    wanted = needed or (None if is_lone else described)
    if found is None or not wanted or wanted == found or not (needed or family.names):
        return planned
    if not family.names:
        raise InvalidValueError(
            f"{component.files.label}: This {family.name} model has {found} tensor names, and "
            f"{layout and layout.name} needs the {wanted} ones, for which narrowcast has no map. "
            f"Start from the model's {wanted} checkpoint, or choose another layout."
        )
    weights = {step.weight.name: step.weight for step in planned.steps}
    planned = _with_translated(planned, translated(weights, family, wanted, shares_scales=True))
    if wanted == DIFFUSERS and not described:
        return planned.with_warnings(
            "The tensors now have diffusers names; add the model's diffusers config to config.json."
        )
    return planned


def _with_translated(planned: ComponentPlan, weights: Iterable[Translated]) -> ComponentPlan:
    by_name = {step.weight.name: step for step in planned.steps}
    steps = [_translated_step(own, [by_name[source.name] for source in own.sources]) for own in weights]
    return replace(planned, steps=steps)


def _translated_step(own: Translated, steps: Sequence[Step]) -> Step:
    first, weight = steps[0], own.weight
    for other in steps[1:]:
        if (other.scheme, other.encoding) != (first.scheme, first.encoding):
            raise InvalidValueError(
                f"{first.weight.layer} is {described(first.scheme)} and {other.weight.layer} is "
                f"{described(other.scheme)}, but they are stored as one tensor, {weight.name}. "
                "Use 'narrowcast quantize', and give them one scheme."
            )
        if first.scheme and not first.encoding and not _has_same_scales(first.weight, other.weight):
            raise InvalidValueError(
                f"{other.weight.layer}: Its tensor scales are unequal to those of {first.weight.layer}, but the two "
                f"are stored as one tensor, {weight.name}. Use 'narrowcast quantize', which rounds them anew."
            )
    if first.scheme and first.row:
        misfit = first.row.misfit(first.scheme.format, *weight.matrix_shape)
        if misfit or not (first.encoding or weight.scheme):
            raise InvalidValueError(
                f"{first.weight.layer}: Its blocks do not survive as {weight.name}. Choose another format, or skip it."
            )
    maxima = [step.input_maximum for step in steps if step.input_maximum is not None]
    arranged = _arranged(first, Arrangement({first.weight.name: weight}))
    return replace(arranged, input_maximum=max(maxima, default=None))


def _has_same_scales(one: Weight, other: Weight) -> bool:
    """In the parts that cover all rows."""
    assert one.scheme is not None
    names = {part for part in one.parts if part_block(one.scheme.format, part)[0] is None}
    if not names or one.parts != other.parts:
        return one.parts == other.parts
    ours, theirs = next(one.scan(names)), next(other.scan(names))
    return all(np.array_equal(ours[name], theirs[name]) for name in names)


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
    if arrangement.translated is not None:
        planned = _with_translated(planned, arrangement.translated)
    steps = list(planned.steps)
    if arrangement.views or arrangement.dense_types:
        steps = [_arranged(step, arrangement) for step in steps]
    steps += [dense_step(weight, "added for the runtime", weight.dtype or "") for weight in arrangement.added]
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
