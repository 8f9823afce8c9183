"""Applying one recipe to every model of a source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from narrowcast.checkpoint.source import Component, Source
from narrowcast.errors import naming_errors, parse_choice
from narrowcast.layouts.layout import Layout
from narrowcast.models.families import DENOISERS
from narrowcast.plan.dequantize import plan_dequantizing
from narrowcast.plan.quantize import Skips, plan_quantizing
from narrowcast.plan.steps import ComponentPlan, untouched
from narrowcast.plan.targets import default_layout
from narrowcast.recipes.config import DEFAULT, Decision, QuantConfig


@dataclass(frozen=True)
class QuantizeRequest:
    config: QuantConfig
    layout: Layout | None
    skips: Skips
    input_maxima: Mapping[str, float]
    out: str


def plan_components(
    source: Source, request: QuantizeRequest, merged: Collection[Component] = ()
) -> list[ComponentPlan]:
    """`merged` are those that adapters have changed, and that so cannot simply be copied."""
    matched: set[str] = set()
    warnings = _check_component_names(source, request.config)
    plans = []
    for component in source.components:
        config = _config_for(component, request.config)
        planned = _plan(component, config, request, matched, source.lone) if config and config.layer_configs else None
        if planned is None or (component.folder and not _quantizes(planned)):
            if planned and _is_asked_for(component, request.config):
                warnings.append(f"{component.folder}: {_why_all_dense(planned)}")
            planned = plan_dequantizing(component, None) if component in merged else untouched(component)
        plans.append(planned)

    configs = [request.config, *(config for _, config in request.config.components if config)]
    # A checkpoint's own list may name layers that it never stored, such as a tied head.
    stored = {pattern for config in configs if config.serialized for pattern in config.patterns}
    excused = matched | stored
    dead = [pattern for pattern in request.config.patterns if pattern not in excused]
    warnings += [f"The recipe's pattern '{pattern}' matches no layer that can be quantized." for pattern in dead]
    plans[0].source_warnings += warnings + request.skips.warnings()
    return plans


def _quantizes(planned: ComponentPlan) -> bool:
    return any(step.scheme for step in planned.steps)


def _is_asked_for(component: Component, config: QuantConfig) -> bool:
    """Whether more than a recipe's `default` reaches it."""
    named = {key.lower().split(".")[0] for key, _ in config.components}
    return component.folder in DENOISERS or component.folder.lower() in named


def _why_all_dense(planned: ComponentPlan) -> str:
    reasons = dict.fromkeys(step.reason for step in planned.steps if len(step.weight.shape) > 1)
    return f"None of its layers is quantized ({'; '.join(reasons) or 'it has no matrix'})."


def _config_for(component: Component, config: QuantConfig) -> QuantConfig | None:
    if component.folder:
        return config.for_component(component.folder) if config.components or component.folder in DENOISERS else None
    return config.for_component(DENOISERS[0]) if _is_lone_denoiser(component, config) else config


def _is_lone_denoiser(component: Component, config: QuantConfig) -> bool:
    """Whether a pipeline's recipe is being applied to its transformer alone."""
    return component.model.is_diffusion and any(
        key.lower().split(".")[0] == DENOISERS[0] for key, _ in config.components
    )


def _check_component_names(source: Source, config: QuantConfig) -> list[str]:
    if not config.components or (_is_lone_denoiser(source.components[0], config) and not source.components[0].folder):
        return []
    names = [f"{part.prefix}{name}.".lower() for part in source.components for name in part.weights]
    warnings = []
    for key, own in config.components:
        if key != DEFAULT and not any(name.startswith(f"{key.lower()}.") for name in names):
            if own is not None and key.lower() not in DENOISERS:
                with naming_errors(f"recipe.{key}"):
                    parse_choice("component", key, dict.fromkeys(name.split(".")[0] for name in names))
            warnings.append(f"The recipe names the component '{key}', which the source does not have.")
    return warnings


def _plan(
    component: Component, config: QuantConfig, request: QuantizeRequest, matched: set[str], lone: bool
) -> ComponentPlan:
    def config_for(layer: str) -> Decision:
        decision = config.decide(layer, component.prefix + layer)
        matched.update(decision.patterns)
        return decision

    layout = request.layout or default_layout(component, config, request.out, lone)
    planned = plan_quantizing(component, layout, config_for, request.skips, request.input_maxima)
    if config.fallback_blocks is None and config.num_bf16_fallback_layers and not _quantizes(planned):
        planned = _plan(component, replace(config, fallback_blocks=0), request, matched, lone)
        planned.warnings.append(
            f"The model has no more than the {config.num_bf16_fallback_layers} leading blocks to quantize, which dual "
            "scale leaves dense by default, so they are quantized. Set num_bf16_fallback_layers to choose."
        )
    return planned
