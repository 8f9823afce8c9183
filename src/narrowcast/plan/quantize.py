"""Deciding, from headers, which weights of a component are quantized and how."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from narrowcast.checkpoint.source import Component
from narrowcast.containers import gguf
from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import Format
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models import roles
from narrowcast.models.experts import out_by_in, split_experts
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import (
    any_expert,
    experts_module,
    is_matrix,
    looks_like_experts,
    single_expert,
    stacked_experts,
)
from narrowcast.plan.arrange import joins_layers
from narrowcast.plan.extra_scales import PENDING, maxima_for, missing_maxima
from narrowcast.plan.placed import by_preset, choose_placed, is_left_open, kept_step
from narrowcast.plan.planner import plan_component, weights_for
from narrowcast.plan.selection import Decide
from narrowcast.plan.steps import ComponentPlan, LayerTarget, Step, dense_step, quantized_step, some_layers, steps_like
from narrowcast.plan.targets import target_for
from narrowcast.recipes.config import Decision, LayerConfig
from narrowcast.runtimes.judge import demands_on, needs_codes
from narrowcast.runtimes.rules.transformers import unstacks
from narrowcast.runtimes.rules.vllm import would_split_a_block
from narrowcast.weights.placed import origin
from narrowcast.weights.weight import Weight

_SERVED_GROUPS = (128, 64, 32)


class Asked(NamedTuple):
    """What the user wants of one component, besides the layout."""

    decide: Decide
    input_maxima: Mapping[str, float]
    preset: str | None = None
    has_importance: bool = False  # some presets choose other formats then
    for_files: bool = True  # or else the weights stay in a running model, under its names
    has_size_target: bool = False  # which may quantize modulation too
    names_layers: bool = True  # so that one expert may be wanted otherwise than the next


@dataclass
class _Choice:
    """One weight of the output."""

    weight: Weight
    whole: Weight  # the stack that it is one expert of, or itself
    decision: Decision
    dense_type: str | None = None  # if it is to change
    keeps_codes: bool = False
    alike: list[Weight] = field(default_factory=list)  # the later experts that it stands for

    @property
    def layers(self) -> list[str]:
        return [weight.layer for weight in (self.weight, *self.alike)]

    def keep_dense(self, why: str) -> None:
        self.decision = Decision(None, why, by_recipe=False)


def plan_quantizing(component: Component, layout: Layout, asked: Asked) -> ComponentPlan:
    choices: list[_Choice] = []
    overruled: list[str] = []
    if asked.for_files and joins_layers(component, layout):
        component = component.with_native_fusions()
    placement = layout.place(component.weights, component.files, component.model) if asked.for_files else None
    if placement:
        for own in choose_placed(placement, component.model, asked.decide, asked.preset, asked.has_importance):
            choices.append(_Choice(own.weight, own.weight, *own[1:]))
    else:
        choices = _choose_all(component, layout, asked)
        if asked.preset and asked.for_files and layout.container is gguf.CONTAINER:
            choices = [_under_preset(choice, asked.preset, component.model, layout) for choice in choices]
        overruled = _meet_demands(choices, component.model, layout)
    maxima = maxima_for((choice.weight for choice in choices), asked.input_maxima, component, layout.fuses)
    warnings = [*(placement.warnings if placement else overruled), *_fall_back(choices, layout)]
    _fit_groups(choices)
    configs = dict.fromkeys(choice.decision.layer for choice in choices)
    targets = {config: target_for(config, layout, component.dtype) for config in configs if config}
    warnings += _drop_misfits(choices, targets, component.model) + _keep_modules_whole(choices, component.model)
    choices = _without_lone_stacks(choices, component)
    for config, target in targets.items():
        weights = [own for c in choices if c.decision.layer == config for own in (c.weight, *c.alike)]
        if mode := _activations(config, target, weights, maxima, layout):
            target = targets[config] = target_for(replace(config, activations=mode), layout, component.dtype)
        _require_measured(target, weights, maxima, layout)
        warnings += _surprises(config, target, weights, layout)

    steps = _steps(choices, targets, maxima, component)
    warnings += missing_maxima(asked.input_maxima, maxima, steps)
    if again := [step.weight.name for step in steps if step.encoding and step.weight.was_quantized]:
        warnings.append(
            f"{some_layers(again, 'weights')} are already quantized and are now rounded twice. "
            "Start from the unquantized model for the best result."
        )
    planned = plan_component(component, layout, steps, warnings)
    return replace(planned, placement=placement, preset=asked.preset if layout.container is gguf.CONTAINER else None)


def _steps(
    choices: list[_Choice], targets: dict[LayerConfig, LayerTarget], maxima: Mapping[str, float], component: Component
) -> list[Step]:
    steps: dict[Weight, Step] = {}
    for choice in choices:
        weight, wanted = choice.weight, choice.decision.layer
        if wanted and choice.keeps_codes:
            steps[weight] = quantized_step(weight, targets[wanted]._replace(encoding=None), "same codes and scales")
        elif wanted:
            reason = _reason(origin(weight))
            steps[weight] = quantized_step(weight, targets[wanted], reason, maxima.get(weight.layer), component.model)
            steps |= steps_like(steps[weight], choice.alike, component.model)
        elif choice.dense_type is None and (unchanged := kept_step(weight)):
            steps[weight] = unchanged
        elif choice.whole not in steps:
            dtype, cast = choice.dense_type or component.dtype, choice.dense_type is not None
            for own in (choice.whole, *choice.alike):
                steps[own] = dense_step(own, choice.decision.why_dense, dtype, cast)
    if any(choice.alike for choice in choices):
        return [steps[weight] for weight in component.weights.values()]
    return list(steps.values())


def _reason(weight: Weight) -> str:
    if experts_module(weight.layer):
        return "expert"
    named = (roles.HEAD, roles.EMBEDDING, roles.MODULATION, roles.SHARED_MODULATION)
    return next((role for role in named if role.fits(weight.layer)), roles.LINEAR).description


def _choose_all(component: Component, layout: Layout, asked: Asked) -> list[_Choice]:
    """A block's first expert stands for the others, where nothing can tell them apart."""
    weights = weights_for(component, layout)
    has_stacks = any(looks_like_experts(own) or stacked_experts(own) for own in weights)
    may_differ = asked.names_layers or component.model.has_demands
    if may_differ or has_stacks or layout.stacks_of or layout.container is gguf.CONTAINER:
        return [choice for weight in weights for choice in _choose(weight, component, layout, asked)]
    choices: list[_Choice] = []
    firsts: dict[object, _Choice] = {}
    for weight in weights:
        kind = any_expert(weight.name), weight.shape, weight.dtype, weight.parts, weight.transposed, weight.decoded
        if (first := firsts.get(kind)) and first.weight.scheme == weight.scheme:
            first.alike.append(weight)
            continue
        choices += _choose(weight, component, layout, asked)
        if len(weight.shape) == 2 and single_expert(weight.layer):
            firsts[kind] = choices[-1]
    return choices


def _choose(weight: Weight, component: Component, layout: Layout, asked: Asked) -> list[_Choice]:
    """One choice, or one for each expert of a stack that has to be taken apart."""
    role, is_stack = component.model.role(weight), looks_like_experts(weight)
    decide, why_dense = asked.decide, layout.why_dense(weight)
    if role.is_optional or needs_codes(weight, component.model, layout):
        return [_choose_optional(weight, role, component.model, layout, asked)]
    if role is not roles.LINEAR:
        why_dense = role.description
    elif layout.stacks_of and not is_stack:
        why_dense = f"not an expert, and {layout.name} holds nothing else"
    if role in layout.tables and component.model.table_role(weight.layer):
        if layout.quantizes_tables and asked.for_files:
            return [_Choice(weight, weight, decide(weight, None))]
        return [_choose_table(weight, role, component.model, layout, decide)]
    decision = decide(weight, why_dense)
    whole = _Choice(weight, weight, decision)
    if role is roles.LINEAR and stacked_experts(weight) and unstacks(component.model, layout):
        experts = split_experts(weight, component.weights, component.model)
        is_final = decision.is_excluded or not decision.by_recipe
        return [_Choice(expert, expert, decision if is_final else decide(expert, None)) for expert in experts]
    if not is_stack or not decision.by_recipe:
        return [whole]
    if layout.stacks_of:
        return [_Choice(out_by_in(weight, component.weights, component.model), weight, decision)]
    if decision.layer is None and not stacked_experts(weight):
        return [whole]
    # A recipe may know the stack by its own name, or by its experts'.
    experts = split_experts(weight, component.weights, component.model)
    pieces = [_Choice(expert, weight, decide(expert, None)) for expert in experts]
    return [whole] if decision.is_excluded else pieces


def _choose_optional(weight: Weight, role: roles.Role, model: ModelMap, layout: Layout, asked: Asked) -> _Choice:
    """Such a layer is quantized for a runtime that asks for that, for a size target, or by a rule that names it."""
    decision = asked.decide(weight, None)
    formats = decision.layer.formats if decision.layer else ()
    format = next((format.name for format in formats if rows_for(layout, format)), "")
    is_demanded = any(demand.is_quantized for demand in demands_on(weight.layer, model, layout, format))
    if not is_demanded and not (asked.has_size_target and role is not roles.BUNDLED_ENCODER):
        decision = asked.decide(weight, role.description, unless_named=True)
    return _Choice(weight, weight, decision)


def _under_preset(choice: _Choice, preset: str, model: ModelMap, layout: Layout) -> _Choice:
    if not is_left_open(choice.decision):
        return choice
    own = by_preset(choice.weight, choice.decision, layout.preset_format(preset, choice.weight.layer, model), preset)
    return _Choice(own.weight, own.weight, *own[1:])


def _meet_demands(choices: list[_Choice], model: ModelMap, layout: Layout) -> list[str]:
    """Keep dense what a runtime takes only so. Returns a warning for each rule that asked otherwise."""
    warnings: dict[str, str] = {}
    for choice in choices if model.has_demands else ():
        layer, rule = choice.weight.layer, choice.decision.rule
        formats = choice.decision.layer.formats if choice.decision.layer else ()
        for format in [format for format in formats if rows_for(layout, format)][:1]:
            for why in [own.why for own in demands_on(layer, model, layout, format.name) if not own.is_quantized][:1]:
                if rule and rule in choice.decision.patterns:
                    warnings.setdefault(rule, f"The recipe picks {layer} with '{rule}', but it stays dense: {why}.")
                choice.keep_dense(why)
    return list(warnings.values())


def _choose_table(weight: Weight, role: roles.Role, model: ModelMap, layout: Layout, decide: Decide) -> _Choice:
    """The head or the embedding, which only a rule that names it quantizes."""
    if model.ties_head:
        return _Choice(weight, weight, decide(weight, f"{role.description}, tied, which loaders take only dense"))
    decision, formats = decide(weight, role.description, unless_named=True), layout.tables[role]
    if decision.layer and formats and decision.layer.format.name not in formats:
        raise InvalidValueError(
            f"{weight.layer}: Loaders of {layout.name} take the {role.description} only in {' or '.join(formats)}. "
            "Change its rule, or remove it."
        )
    if decision.layer and role is roles.EMBEDDING:  # its inputs are token ids
        decision = decision._replace(layer=replace(decision.layer, activations="none"))
    return _Choice(weight, weight, decision)


def _fall_back(choices: list[_Choice], layout: Layout) -> list[str]:
    """Give a layer whose width does not fit its format the one that the layout names for that. Returns the warnings."""
    changed: dict[tuple[str, str], list[str]] = {}
    for choice in choices if layout.fallbacks else ():
        wanted = choice.decision.layer
        other = wanted and layout.fallbacks.get(wanted.format_name)
        if (
            wanted
            and other
            and choice.weight.matrix_shape[1] % (wanted.format.super_block or wanted.format.rotation or 1)
        ):
            choice.decision = choice.decision._replace(layer=replace(wanted, format_name=other))
            changed.setdefault((wanted.format_name, other), []).extend(choice.layers)
    cause = "their width is not a multiple of 256"
    return [f"{some_layers(layers)} are {new} and not {old}: {cause}." for (old, new), layers in changed.items()]


def _fit_groups(choices: list[_Choice]) -> None:
    """Where INT4 has no group size, take the one with the smallest output, counting what it leaves dense."""
    open_ones: dict[LayerConfig, list[_Choice]] = {}
    for choice in choices:
        if (wanted := choice.decision.layer) and wanted.format_name == "int4" and wanted.block_size is None:
            open_ones.setdefault(wanted, []).append(choice)
    for config, own in open_ones.items():
        bits = dict.fromkeys(_SERVED_GROUPS, 0.0)
        for choice, group in itertools.product(own, bits):
            size = choice.weight.size * (1 + len(choice.alike))
            bits[group] += size * (16 if choice.weight.matrix_shape[1] % group else 4 + 16 / group)
        if (best := min(bits, key=bits.__getitem__)) != _SERVED_GROUPS[0]:
            for choice in own:
                choice.decision = choice.decision._replace(layer=replace(config, block_size=(1, best)))


def _drop_misfits(choices: list[_Choice], targets: dict[LayerConfig, LayerTarget], model: ModelMap) -> list[str]:
    """Keep dense what has a size that its row cannot hold, or its server not load. Returns the warnings."""
    misfits: dict[str, list[str]] = {}
    for choice in choices:
        if choice.decision.layer is None:
            continue
        (format, _), row, _ = targets[choice.decision.layer]
        if misfit := row.misfit(format, *choice.weight.matrix_shape):
            is_the_blocks = not format.fixed and misfit.unit in format.block and misfit.unit not in row.multiple
            hint = " (see --block-size)" if is_the_blocks else ""
            choice.keep_dense(f"{misfit}{hint}")
        elif would_split_a_block(model, choice.weight, format, row):
            choice.keep_dense("vLLM refuses FP8 blocks that end inside a fused layer")
        if choice.decision.layer is None:
            misfits.setdefault(choice.decision.why_dense, []).extend(choice.layers)
    return [f"{some_layers(layers)} stay dense: {why}." for why, layers in misfits.items()]


def _keep_modules_whole(choices: list[_Choice], model: ModelMap) -> list[str]:
    """Runtimes cannot load a module that is partly quantized. A recipe that asks for one is refused later."""
    matrices = [choice for choice in choices if is_matrix(choice.weight)]
    dense: dict[str, str] = {}
    for choice in matrices:
        if not choice.decision.by_recipe:
            dense.setdefault(model.module_group(choice.weight.layer), choice.weight.layer)
    dragged = []
    for choice in matrices:
        if choice.decision.layer and model.module_group(choice.weight.layer) in dense:
            choice.keep_dense("fused with a layer that stays dense")
            dragged += choice.layers
    if not dragged:
        return []
    return [
        f"{len(dragged)} more layers stay dense because runtimes fuse them with one that does, "
        f"such as {dragged[0]} with {dense[model.module_group(dragged[0])]}."
    ]


def _without_lone_stacks(choices: list[_Choice], component: Component) -> list[_Choice]:
    """Once a loader of such a family has met a stack it looks for nothing else, so dense ones are taken apart too."""
    model = component.model
    if not model.family.stacked_experts or not any(c.decision.layer and single_expert(c.weight.layer) for c in choices):
        return choices
    result = []
    for choice in choices:
        is_whole = stacked_experts(choice.weight) and model.role(choice.weight) is roles.LINEAR
        pieces = split_experts(choice.weight, component.weights, model) if is_whole else [choice.weight]
        result += [_Choice(piece, piece, choice.decision, alike=choice.alike) for piece in pieces]
    return result


def _activations(
    config: LayerConfig, target: LayerTarget, weights: list[Weight], maxima: Mapping[str, float], layout: Layout
) -> str | None:
    """What suits these weights better than the row's default, where the user left that open."""
    format = target.scheme.format
    if config.activations is not None or not weights:
        return None
    mode = None
    if any(weight.matrix_shape[1] % (format.block[1] or 1) for weight in weights):
        mode = "none"
    # Calibrating is done for the weights' sake too, so it alone does not ask for static activations.
    elif not _unmeasured(format, weights, maxima) and PENDING not in maxima.values():
        mode = "static"
    return mode if mode in by_activations(rows_for(layout, format)) else None


def _require_measured(target: LayerTarget, weights: list[Weight], maxima: Mapping[str, float], layout: Layout) -> None:
    format, activations = target.scheme
    if activations == "static" and (weight := _unmeasured(format, weights, maxima)):
        others = [mode for mode in by_activations(rows_for(layout, format)) if mode != "static"]
        way_out = f", or choose --activations {others[0]}" if others else ""
        raise InvalidValueError(
            f"{weight.layer}: Its activations in {layout.name} need a scale measured on real inputs, "
            f"and the source has none for {format.name}. Pass --calibrate TEXT, or activation maxima with "
            f"--activation-stats FILE{way_out}."
        )


def _unmeasured(format: Format, weights: list[Weight], maxima: Mapping[str, float]) -> Weight | None:
    for weight in weights:
        if weight.layer not in maxima and not _has_input_scale_for(format, weight):
            return weight
    return None


def _has_input_scale_for(format: Format, weight: Weight) -> bool:
    """An input scale is measured for one number type, and after any smoothing, which decoding folds into the weight."""
    if weight.scheme is None or "input_scale" not in weight.parts or "smoothing" in weight.parts:
        return False
    if weight.scheme.activations.startswith("static "):  # of another type than the weight
        return False
    return (weight.scheme.format.element, weight.scheme.format.outer) == (format.element, format.outer)


def _surprises(config: LayerConfig, target: LayerTarget, weights: list[Weight], layout: Layout) -> list[str]:
    warnings = []
    activations = target.scheme.activations
    if activations != "static" and (lost := [weight.layer for weight in weights if "input_scale" in weight.parts]):
        warnings.append(
            f"The static input scales of {some_layers(lost)} are dropped: activations are now '{activations}'."
        )
    format = target.scheme.format
    if config.zero_point and not (format.zero_point or format.minima):
        warnings.append(
            f"Zero points were asked for, but with these options {layout.name} has {format.name} only symmetric."
        )
    if config.format.granularity != format.granularity and config.format.name not in layout.stand_ins:
        warnings.append(f"{layout.name} has no {config.format.name}, so '{config.format_name}' is {format.name} here.")
    return warnings
