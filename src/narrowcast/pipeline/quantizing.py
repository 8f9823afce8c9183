"""Deciding, from headers, which weights of a component are quantized and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from narrowcast.checkpoint.experts import split_experts
from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.weights import Weight
from narrowcast.pipeline.carrying import kv_scale_steps
from narrowcast.pipeline.steps import Outcome, Step, dense_step, quantized_step
from narrowcast.pipeline.targets import Target, resolve
from narrowcast.recipes.config import LayerConfig
from narrowcast.recipes.model import fused_group, looks_like_experts, module_group
from narrowcast.recipes.patterns import matches

SKIPPED = "skipped on request"


@dataclass
class Skips:
    """The user's --skip patterns, and which of them have matched."""

    patterns: Sequence[str]
    used: set[str] = field(default_factory=set)

    def cover(self, *names: str) -> bool:
        hits = [pattern for pattern in self.patterns if any(matches(pattern, name) for name in names)]
        self.used.update(hits)
        return bool(hits)

    def warnings(self) -> list[str]:
        return [f"--skip '{pattern}' matches no layer." for pattern in self.patterns if pattern not in self.used]


@dataclass
class _Choice:
    """One weight of the output; it is quantized unless there is a reason against."""

    weight: Weight
    whole: Weight  # the stack that it is one expert of, or itself
    reason: str | None
    config: LayerConfig | None = None


def plan_quantizing(
    component: Component, layout: Layout, config_for: Callable[[str], LayerConfig | None], skips: Skips
) -> Outcome:
    outcome = Outcome(component, layout, [])
    choices = [
        choice for weight in component.weights.values() for choice in _choose(weight, component, config_for, skips)
    ]
    configs = dict.fromkeys(choice.config for choice in choices if choice.config)
    targets = {config: resolve(config, layout, component.dtype) for config in configs}
    _drop_misfits(choices, targets, outcome)
    if layout.fuses:
        _keep_modules_whole(choices, outcome)
    for config in configs:
        weights = [choice.weight for choice in choices if choice.config == config and choice.reason is None]
        targets[config] = _settle_activations(config, targets[config], weights, outcome)

    kept: set[Weight] = set()
    for choice in choices:
        if choice.reason is None and choice.config:
            outcome.steps.append(_quantize(choice.weight, targets[choice.config], layout))
        elif choice.whole not in kept:
            kept.add(choice.whole)
            outcome.steps.append(dense_step(choice.whole, choice.reason or "", component.dtype))
    outcome.steps += kv_scale_steps(outcome, required=False)

    if again := [step.weight.name for step in outcome.steps if step.encoding and step.weight.was_quantized]:
        outcome.warnings.append(
            f"{len(again)} weights, such as {again[0]}, are already quantized and are now rounded twice. "
            "Start from the unquantized model for the best result."
        )
    return outcome


def _choose(
    weight: Weight, component: Component, config_for: Callable[[str], LayerConfig | None], skips: Skips
) -> list[_Choice]:
    def choice(piece: Weight, reason: str | None) -> _Choice:
        if skips.cover(piece.layer, component.prefix + piece.layer):
            reason = reason or SKIPPED
        config = None if reason else config_for(piece.layer)
        return _Choice(piece, weight, reason or (None if config else "left dense by the recipe"), config)

    whole = choice(weight, component.model.why_dense(weight))
    if whole.reason or not looks_like_experts(weight):
        return [whole]
    return [choice(piece, None) for piece in split_experts(weight, component.weights, component.model)]


def _drop_misfits(choices: list[_Choice], targets: dict[LayerConfig, Target], outcome: Outcome) -> None:
    misfits: dict[str, list[str]] = {}
    for choice in choices:
        if choice.config:
            scheme, storage, _ = targets[choice.config]
            if misfit := storage.misfit(scheme.format, *choice.weight.matrix_shape):
                choice.reason = misfit + ("" if scheme.format.fixed else " (see --block-size)")
                misfits.setdefault(choice.reason, []).append(choice.weight.layer)
    for reason, layers in misfits.items():
        outcome.warnings.append(f"{len(layers)} layers, such as {layers[0]}, stay dense: {reason}.")


def _keep_modules_whole(choices: list[_Choice], outcome: Outcome) -> None:
    """Runtimes cannot load a module that is partly quantized."""
    linear = [choice for choice in choices if len(choice.weight.shape) > 1 and "bias" not in choice.weight.name]
    dense = {module_group(choice.weight.layer): choice.weight.layer for choice in linear if choice.reason}
    dragged = [choice for choice in linear if choice.reason is None and module_group(choice.weight.layer) in dense]
    for choice in dragged:
        choice.reason = "fused with a layer that stays dense"
    if dragged:
        first = dragged[0].weight.layer
        outcome.warnings.append(
            f"{len(dragged)} more layers stay dense because runtimes fuse them with one that does, "
            f"such as {first} with {dense[module_group(first)]}."
        )


def _settle_activations(config: LayerConfig, target: Target, weights: list[Weight], outcome: Outcome) -> Target:
    assert outcome.layout is not None
    format = target.scheme.format

    def fits(weight: Weight) -> bool:
        """An input scale is measured for one number type."""
        return (
            "input_scale" in weight.parts
            and weight.scheme is not None
            and ((weight.scheme.format.element, weight.scheme.format.outer) == (format.element, format.outer))
        )

    unmeasured = [weight for weight in weights if not fits(weight)]
    if config.activations is None:
        partial = any(weight.matrix_shape[1] % (format.block[1] or 1) for weight in weights)
        wanted = "none" if partial else "static" if weights and not unmeasured else None
        if wanted in target.storage.activations:
            target = resolve(replace(config, activations=wanted), outcome.layout, outcome.component.dtype)

    if target.scheme.activations == "static" and unmeasured:
        others = [mode for mode in target.storage.activations if mode != "static"]
        raise InvalidValueError(
            f"{unmeasured[0].layer}: These activations need a scale measured on real inputs, and the source has none "
            f"for {format.name}. Choose --activations {' or '.join(others)}."
        )
    if target.scheme.activations != "static" and (lost := [w.layer for w in weights if "input_scale" in w.parts]):
        outcome.warnings.append(
            f"The static input scales of {len(lost)} layers, such as {lost[0]}, are dropped: "
            f"activations are now '{target.scheme.activations}'."
        )
    return target


def _quantize(weight: Weight, target: Target, layout: Layout) -> Step:
    scheme, storage, encoding = target
    group = (fused_group(weight.layer) if layout.fuses else weight.layer) if scheme.format.has_tensor_scale else None
    reason = "linear layer" if module_group(weight.layer) == fused_group(weight.layer) else "expert"
    return quantized_step(weight, scheme, storage, reason, encoding, group)
