"""Deciding which of a model's parameters are held packed: by a recipe, or by what a checkpoint already has."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError, InvalidValueError, naming_errors
from narrowcast.findings import ERROR
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import get_layout
from narrowcast.models import roles
from narrowcast.plan import pipelines
from narrowcast.plan.selection import Skips
from narrowcast.plan.steps import Step
from narrowcast.recipes.config import LayerConfig, LayerRule, QuantConfig
from narrowcast.recipes.patterns import Patterns
from narrowcast.recipes.reconcile import resolve_quant_config_from_disk
from narrowcast.runtimes.skip_lists import check_skips
from narrowcast.torch.loading.live_weights import source_of
from narrowcast.torch.loading.request import LoadRequest
from narrowcast.torch.loading.slots import Places, Slot


@dataclass
class LoadPlan:
    layout: Layout | None
    slots: list[Slot] = field(default_factory=list)

    def taken_from(self, component: Component) -> set[str]:
        """The names of its weights that the slots hold, whole or cut into experts."""
        names = {weight.name for slot in self.slots for step in slot.steps for weight in step.weight.lineage()}
        return names & component.weights.keys()


def decide(component: Component, places: Places, request: LoadRequest, kept_wide: Sequence[str] = ()) -> LoadPlan:
    """`kept_wide` names the modules that the model keeps in float32."""
    source_of(component).require_sound()
    _require_as_declared(component)
    with naming_errors(component.files.label):
        config = resolve_quant_config_from_disk(request.config, _on_disk(component))
    if component.is_quantized:
        return _as_stored(component, places)
    return _by_recipe(component, places, config, request, kept_wide) if config else LoadPlan(None)


def _on_disk(component: Component) -> QuantConfig | None:
    """Taken from the tensors, because GGUF and many lone files have no config to say it."""
    if not component.is_quantized:
        return None
    formats = {weight.scheme.format: weight.layer for weight in component.weights.values() if weight.scheme}
    rules = [LayerRule(layer, LayerConfig(format.name, format.chosen_block)) for format, layer in formats.items()]
    return QuantConfig(rules=tuple(rules), serialized=True, layout=component.layout_name, method=component.layout_name)


def _require_as_declared(component: Component) -> None:
    for finding in check_skips(component.as_loadable(), None):
        if finding.code == "bad-config":
            raise CheckpointError(f"{finding.tensor}: {finding.cause} {finding.remedy}")
        weight = component.weights.get(finding.tensor)
        if finding.severity != ERROR or weight is None:
            continue
        if finding.code == "skip-matches-quantized":
            cause = "It is quantized, but the config declares it dense."
        elif finding.code == "undeclared-dense" and component.model.role(weight) is roles.LINEAR:
            cause = "It is dense, but the config declares it quantized."
        else:
            continue
        raise CheckpointError(f"{weight.name}: {cause} Run 'narrowcast check' on the model, and repair its config.")


def _as_stored(component: Component, places: Places) -> LoadPlan:
    steps = [Step(w, "repack", "", (), scheme=w.scheme) for w in component.weights.values() if w.scheme]
    slots, homeless = places.slots(steps)
    decoded = [step.weight for step in homeless] + [w for w in component.weights.values() if w.decoded]
    if names := [weight.name for weight in decoded if len(weight.shape) > 1 and places.has(weight.name)]:
        warnings.warn(
            f"{len(names)} weights, such as {names[0]}, cannot stay packed in this model. They are decoded, and their "
            "inputs are not rounded.",
            stacklevel=2,
        )
    return LoadPlan(component.layout, slots)


class _ModelSkips(Skips):
    """Patterns may use the model's names as well as the checkpoint's, and what the model cannot hold is skipped too."""

    def __init__(self, patterns: Sequence[str], component: Component, places: Places, kept_wide: Sequence[str]) -> None:
        super().__init__(patterns)
        self._kept_wide = Patterns(kept_wide)
        matrices = (weight for weight in component.weights.values() if len(weight.shape) > 1)
        self._targets = {weight.layer: (places.target(weight) or "").removesuffix(".weight") for weight in matrices}

    def cover(self, *names: str) -> bool:
        target = self._targets.get(names[0], names[0])
        asked = super().cover(*names, target or names[0])
        return asked or not target or bool(self._kept_wide.matching([target]))


def _by_recipe(
    component: Component, places: Places, config: QuantConfig, request: LoadRequest, kept_wide: Sequence[str]
) -> LoadPlan:
    skips = _ModelSkips(request.skip, component, places, kept_wide)
    layout = get_layout(request.layout) if request.layout else None
    (planned,) = pipelines.plan_components(
        source_of(component), pipelines.QuantizeRequest(config, layout, skips, {}, "")
    )
    slots, homeless = places.slots(step for step in planned.steps if step.scheme)
    if homeless:
        planned = planned.with_warnings(
            f"{len(homeless)} weights, such as {homeless[0].weight.name}, stay dense: they do not fill a parameter."
        )
    for warning in (*planned.source_warnings, *planned.warnings):
        warnings.warn(warning, stacklevel=2)
    return LoadPlan(planned.layout, slots)


def nothing_to_quantize(label: str) -> InvalidValueError:
    return InvalidValueError(
        f"{label}: Nothing is left to quantize: it has no linear layer that the recipe picks and the format fits. "
        "Change the options that exclude them, or use the model as it is."
    )
