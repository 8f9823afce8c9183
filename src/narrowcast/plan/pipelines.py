"""Applying one recipe to every model of a source."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from narrowcast.checkpoint.source import Component, Source
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import naming_errors, parse_choice
from narrowcast.layouts.layout import Layout
from narrowcast.models.names import DENOISERS
from narrowcast.plan.configs import as_loadable, output_config
from narrowcast.plan.dequantize import plan_dequantizing
from narrowcast.plan.quantize import Asked, plan_quantizing
from narrowcast.plan.selection import Selection, Skips
from narrowcast.plan.steps import ComponentPlan, untouched
from narrowcast.plan.targets import better_layout, default_layout
from narrowcast.recipes.config import DEFAULT, QuantConfig
from narrowcast.runtimes.judge import assess
from narrowcast.runtimes.rules.transformers import needs_bfloat16


@dataclass(frozen=True)
class QuantizeRequest:
    config: QuantConfig
    layout: Layout | None
    skips: Skips
    input_maxima: Mapping[str, float]
    out: str  # empty where the weights stay in a running model
    has_importance: bool = False
    has_size_target: bool = False


def plan_components(
    source: Source, request: QuantizeRequest, merged: Collection[Component] = ()
) -> list[ComponentPlan]:
    """`merged` are those that adapters have changed, and that so cannot simply be copied."""
    selection, plans = Selection(request.skips), []
    warnings = _check_component_names(source, request.config)
    for component in source.components:
        config = _config_for(component, request.config)
        if config and (config.layer_configs or config.preset):
            planned = _plan(component, config, request, selection, source.lone)
            if planned.quantizes or planned.preset or not component.folder:
                plans.append(planned)
                continue
            if _is_asked_for(component, request.config):
                warnings.append(f"{component.folder}: {_why_all_dense(planned)}")
        plans.append(plan_dequantizing(component, None) if component in merged else untouched(component))
    plans[0] = replace(plans[0], source_warnings=(*warnings, *selection.warnings(request.config)))
    return plans


def _is_asked_for(component: Component, config: QuantConfig) -> bool:
    """Whether more than a recipe's `default` reaches it."""
    return component.folder in DENOISERS or component.folder.lower() in _named_folders(config)


def _why_all_dense(planned: ComponentPlan) -> str:
    reasons = dict.fromkeys(step.reason for step in planned.steps if len(step.weight.shape) > 1)
    return f"None of its layers is quantized ({'; '.join(reasons) or 'it has no matrix'})."


def _config_for(component: Component, config: QuantConfig) -> QuantConfig | None:
    if _is_lone_denoiser(component, config):
        return config.for_component(DENOISERS[0])
    if not component.folder:
        return config
    if config.components or component.folder in DENOISERS:
        return config.for_component(component.folder)
    return None


def _is_lone_denoiser(component: Component, config: QuantConfig) -> bool:
    """Whether a pipeline's recipe is being applied to its transformer alone."""
    return not component.folder and component.model.is_diffusion and DENOISERS[0] in _named_folders(config)


def _named_folders(config: QuantConfig) -> set[str]:
    return {key.lower().split(".")[0] for key, _ in config.components}


def _check_component_names(source: Source, config: QuantConfig) -> list[str]:
    if not config.components or _is_lone_denoiser(source.components[0], config):
        return []
    prefixes: set[str] = set()
    for component in source.components:
        for name in component.weights:
            prefixes.update(itertools.accumulate((component.prefix + name).lower().split("."), "{}.{}".format))
    warnings = []
    for key, own in config.components:
        if key == DEFAULT or key.lower() in prefixes:
            continue
        if own is not None and key.lower() not in DENOISERS:
            with naming_errors(f"recipe.{key}"):
                parse_choice("component", key, sorted(prefix for prefix in prefixes if "." not in prefix))
        warnings.append(f"The recipe names the component '{key}', which the source does not have.")
    return warnings


def _plan(
    component: Component, config: QuantConfig, request: QuantizeRequest, selection: Selection, lone: bool
) -> ComponentPlan:
    def plan_in(layout: Layout) -> ComponentPlan:
        decide = partial(selection.decide, config, component)
        wishes = config.preset, request.has_importance, bool(request.out), request.has_size_target
        names_layers = bool(config.patterns or config.components or selection.skips.texts or request.input_maxima)
        asked = Asked(decide, request.input_maxima, *wishes, names_layers)
        return _in_a_type_that_runs(plan_quantizing(component, layout, asked), layout)

    usual = request.layout or default_layout(component, config, request.out, lone)
    better = None if request.layout else better_layout(component, config, usual)
    planned = plan_in(better.layout).with_warnings(better.warning) if better else plan_in(usual)
    # The tables speak of the architecture, and this model's sizes may fail there too.
    if better and assess(as_loadable(planned, output_config(planned)), better.runtime):
        planned = plan_in(usual)
    if planned.quantizes or config.fallback_blocks is not None or not config.num_bf16_fallback_layers:
        return planned
    return _plan(component, replace(config, fallback_blocks=0), request, selection, lone).with_warnings(
        f"The model has no more than the {config.num_bf16_fallback_layers} leading blocks to quantize, which dual "
        "scale leaves dense by default, so they are quantized. Set num_bf16_fallback_layers to choose."
    )


def _in_a_type_that_runs(planned: ComponentPlan, layout: Layout) -> ComponentPlan:
    component, formats = planned.component, {step.scheme.format for step in planned.steps if step.scheme}
    if component.folder or not formats or not needs_bfloat16(component.model, component.dtype, layout, formats):
        return planned
    warning = (
        f"The config now names bfloat16, not {DTYPES[component.dtype].name}, since transformers runs this format in "
        "no other type. The dense tensors are unchanged."
    )
    if component.dtype == "F16":
        warning += " Some float16 models are far worse in bfloat16: give vLLM --dtype float16, or use int4 or fp8."
    return replace(planned, dtype="BF16").with_warnings(warning)
