"""Deciding, from headers, which weights of a component are quantized and how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import Format
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.models.experts import out_by_in, split_experts, stack_experts
from narrowcast.models.model_map import experts_module, fused_group, looks_like_experts, module_group, stacked_experts
from narrowcast.plan.extra_scales import PENDING, kv_scale_steps, maxima_for, missing_maxima
from narrowcast.plan.fusing import require_family, require_loadable_mix
from narrowcast.plan.steps import ComponentPlan, Step, dense_step, quantized_step
from narrowcast.plan.targets import Target, resolve
from narrowcast.recipes.config import Decision, LayerConfig
from narrowcast.recipes.patterns import Patterns, with_runtime_names
from narrowcast.weights.weight import Weight

SKIPPED = "skipped on request"


ConfigFor: TypeAlias = Callable[[str], Decision | LayerConfig | None]


class Skips:
    """The user's --skip patterns, and which of them have matched."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._texts, self._patterns = list(patterns), Patterns(patterns)
        self._used: set[int] = set()

    def cover(self, *names: str) -> bool:
        hits = self._patterns.matching(with_runtime_names(*names)) if self._texts else []
        self._used.update(hits)
        return bool(hits)

    def warnings(self) -> list[str]:
        return [f"--skip '{text}' matches no layer." for i, text in enumerate(self._texts) if i not in self._used]


@dataclass
class _Choice:
    """One weight of the output; it is quantized unless there is a reason against."""

    weight: Weight
    whole: Weight  # the stack that it is one expert of, or itself
    reason: str | None
    config: LayerConfig | None = None
    by_recipe: bool = False  # the recipe itself leaves it dense


def plan_quantizing(
    component: Component,
    layout: Layout,
    config_for: ConfigFor,
    skips: Skips,
    input_maxima: Mapping[str, float] | None = None,
) -> ComponentPlan:
    planned = ComponentPlan(component, layout, [])
    weights = list(component.weights.values())
    require_family(component, layout)
    if layout.stacks_of:
        weights = stack_experts(weights, component.model)
    choices = [choice for weight in weights for choice in _choose(weight, planned, config_for, skips)]
    maxima = maxima_for([choice.weight.layer for choice in choices], input_maxima or {}, component, layout.fuses)
    configs = dict.fromkeys(choice.config for choice in choices if choice.config)
    targets = {config: resolve(config, layout, component.dtype) for config in configs}
    _drop_misfits(choices, targets, planned)
    # Fused layers are treated alike even where this layout's runtime would not mind, so that the result converts.
    _keep_modules_whole(choices, planned)
    for config in configs:
        weights = [choice.weight for choice in choices if choice.config == config and choice.reason is None]
        targets[config] = _settle_activations(config, targets[config], weights, maxima, planned)
        planned.warnings += _surprises(config, targets[config], layout)

    kept: set[Weight] = set()
    for choice in choices:
        if choice.reason is None and choice.config:
            planned.steps.append(_quantize(choice.weight, targets[choice.config], maxima))
        elif choice.whole not in kept:
            kept.add(choice.whole)
            planned.steps.append(dense_step(choice.whole, choice.reason or "", component.dtype))
    require_loadable_mix(planned.steps, layout, "Give them one scheme in the recipe.", fused=True)
    planned.steps += kv_scale_steps(planned, required=False)
    planned.warnings += missing_maxima(input_maxima or {}, maxima, planned.steps)

    if again := [step.weight.name for step in planned.steps if step.encoding and step.weight.was_quantized]:
        planned.warnings.append(
            f"{len(again)} weights, such as {again[0]}, are already quantized and are now rounded twice. "
            "Start from the unquantized model for the best result."
        )
    return planned


def _choose(weight: Weight, planned: ComponentPlan, config_for: ConfigFor, skips: Skips) -> list[_Choice]:
    component, layout = planned.component, planned.layout
    assert layout is not None

    def choice(piece: Weight, reason: str | None) -> _Choice:
        skipped = skips.cover(piece.layer, component.prefix + piece.layer)
        # The recipe is asked about every matrix, so that a pattern for one that is dense anyway counts as used.
        asked = config_for(piece.layer) if len(piece.shape) > 1 else None
        decision = asked if isinstance(asked, Decision) else Decision(asked)
        if reason or skipped:
            return _Choice(piece, weight, reason or SKIPPED)
        return _Choice(
            piece, weight, None if decision.layer else decision.why_dense, decision.layer, not decision.layer
        )

    reason = component.model.why_dense(weight)
    if layout.stacks_of and not (reason or looks_like_experts(weight)):
        reason = f"not an expert, and {layout.name} holds nothing else"
    whole = choice(weight, reason)
    if not looks_like_experts(weight) or (whole.reason and not whole.by_recipe):
        return [whole]
    if layout.stacks_of:
        return [replace(whole, weight=out_by_in(weight, component.weights, component.model))]
    if whole.by_recipe and not stacked_experts(weight):
        return [whole]
    pieces = [choice(piece, None) for piece in split_experts(weight, component.weights, component.model)]
    # A recipe may know the stack by its own name, or by its experts'.
    return [whole] if whole.by_recipe and whole.reason != Decision(None).why_dense else pieces


def _drop_misfits(choices: list[_Choice], targets: dict[LayerConfig, Target], planned: ComponentPlan) -> None:
    misfits: dict[str, list[str]] = {}
    for choice in choices:
        if choice.config:
            scheme, row, _ = targets[choice.config]
            if misfit := row.misfit(scheme.format, *choice.weight.matrix_shape):
                choice.reason = misfit + (" (see --block-size)" if _block_is_the_cause(misfit, scheme.format) else "")
                misfits.setdefault(choice.reason, []).append(choice.weight.layer)
    for reason, layers in misfits.items():
        planned.warnings.append(f"{len(layers)} layers, such as {layers[0]}, stay dense: {reason}.")


def _block_is_the_cause(misfit: str, format: Format) -> bool:
    return not format.fixed and misfit.split()[-1] in map(str, format.block)


def _keep_modules_whole(choices: list[_Choice], planned: ComponentPlan) -> None:
    """Runtimes cannot load a module that is partly quantized. A recipe that asks for one is refused later."""
    linear = [choice for choice in choices if len(choice.weight.shape) > 1 and "bias" not in choice.weight.name]
    dense = {
        module_group(choice.weight.layer): choice.weight.layer
        for choice in linear
        if choice.reason and not choice.by_recipe
    }
    dragged = [choice for choice in linear if choice.reason is None and module_group(choice.weight.layer) in dense]
    for choice in dragged:
        choice.reason = "fused with a layer that stays dense"
    if dragged:
        first = dragged[0].weight.layer
        planned.warnings.append(
            f"{len(dragged)} more layers stay dense because runtimes fuse them with one that does, "
            f"such as {first} with {dense[module_group(first)]}."
        )


def _settle_activations(
    config: LayerConfig, target: Target, weights: list[Weight], maxima: Mapping[str, float], planned: ComponentPlan
) -> Target:
    assert planned.layout is not None
    format = target.scheme.format
    offered = dict.fromkeys(mode for row in rows_for(planned.layout, format) for mode in row.activations)
    unmeasured = [w for w in weights if not _has_input_scale_for(format, w) and w.layer not in maxima]
    if config.activations is None:
        partial = any(weight.matrix_shape[1] % (format.block[1] or 1) for weight in weights)
        # Calibrating is done for the weights' sake too, so it alone does not ask for static activations.
        ready = weights and not unmeasured and PENDING not in maxima.values()
        wanted = "none" if partial else "static" if ready else None
        if wanted in offered:
            target = resolve(replace(config, activations=wanted), planned.layout, planned.component.dtype)

    if target.scheme.activations == "static" and unmeasured:
        others = [f", or choose --activations {mode}" for mode in offered if mode != "static"]
        raise InvalidValueError(
            f"{unmeasured[0].layer}: Its activations in {planned.layout.name} need a scale measured on real inputs, "
            f"and the source has none for {format.name}. Pass --calibrate TEXT, or activation maxima with "
            f"--activation-stats FILE{''.join(others[:1])}."
        )
    if target.scheme.activations != "static" and (lost := [w.layer for w in weights if "input_scale" in w.parts]):
        planned.warnings.append(
            f"The static input scales of {len(lost)} layers, such as {lost[0]}, are dropped: "
            f"activations are now '{target.scheme.activations}'."
        )
    return target


def _has_input_scale_for(format: Format, weight: Weight) -> bool:
    """An input scale is measured for one number type, and after any smoothing, which decoding folds into the weight."""
    if weight.scheme is None or "input_scale" not in weight.parts or "smoothing" in weight.parts:
        return False
    return (weight.scheme.format.element, weight.scheme.format.outer) == (format.element, format.outer)


def _surprises(config: LayerConfig, target: Target, layout: Layout) -> list[str]:
    warnings = []
    if config.zero_point:
        warnings.append("The recipe asks for zero points, but narrowcast writes symmetric integers.")
    if config.format.granularity != target.scheme.format.granularity:
        warnings.append(
            f"{layout.name} has no {config.format.name}, so '{config.format_name}' is {target.scheme.format.name} here."
        )
    return warnings


def _quantize(weight: Weight, target: Target, maxima: Mapping[str, float]) -> Step:
    scheme, row, encoding = target
    group = fused_group(weight.layer) if scheme.format.has_tensor_scale else None
    reason = "expert" if experts_module(weight.layer) else "linear layer"
    step = quantized_step(weight, scheme, row, reason, encoding, group)
    return replace(step, input_maximum=maxima.get(weight.layer)) if scheme.activations == "static" else step
