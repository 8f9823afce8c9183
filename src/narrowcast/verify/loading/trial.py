"""Trying each model of a source in a loader, and saying so where that cannot be done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from narrowcast.checkpoint.source import Component, Source
from narrowcast.findings import Finding
from narrowcast.verify.check.naming import prefixed
from narrowcast.verify.loading.outcome import NotJudgedError, Outcome
from narrowcast.verify.loading.reading import findings_of


class TrialLoader(NamedTuple):
    library: str
    version: str
    run: Callable[[Component, bool], Outcome]  # and whether it may read a few weights from the hub


@dataclass
class Trial:
    findings: list[Finding] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)  # for each component that was judged, by its folder


def try_source(source: Source, loader: TrialLoader) -> Trial:
    """Raises if nothing could be judged and nothing else is wrong, since a pass would then prove nothing."""
    trial, reasons = Trial(), []
    repository = source.located.repository
    for component in source.components:
        label = component.files.label
        try:
            _require_triable(component)
            outcome = loader.run(component, repository is not None and not repository.is_offline)
        except NotJudgedError as error:
            reasons.append(f"{label}: --load cannot judge it. {error}")
            trial.findings.append(Finding.of("load-not-judged", label, str(error)))
            continue
        trial.classes[component.folder] = outcome.model_class
        trial.findings += prefixed(component, findings_of(component, outcome))
        if component.files.config.get("auto_map"):
            cause = f"It has code of its own, which was not run. The trial used transformers' {outcome.model_class}."
            trial.findings.append(Finding.of("load-not-judged", label, cause))
    if not trial.classes and not any(fault.fatal for fault in source.faults):
        raise NotJudgedError(reasons[0])
    return trial


def _require_triable(component: Component) -> None:
    files = component.files
    if any(fault.fatal for fault in files.faults):
        raise NotJudgedError("Its files are damaged, so they were not given to the loader.")
    if files.is_gguf:
        raise NotJudgedError(
            "It is GGUF, which transformers reads only from whole files, and which is made for llama.cpp. "
            "Use --runtime llama.cpp instead."
        )
    if files.is_consolidated:
        raise NotJudgedError("It is in Mistral's own form, which transformers does not load. Use --runtime vllm.")
    if "config.json" not in files.by_name:
        raise NotJudgedError("It has no config.json, so there is no model to build. Give the model's folder.")
    if "_class_name" in files.config and "model_type" not in files.config:
        raise NotJudgedError("It is a model of diffusers, not of transformers. Use --runtime for it instead.")
