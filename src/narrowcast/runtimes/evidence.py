"""How we know that a runtime takes one architecture in one scheme: its loader was run, or its source was read."""

from typing import NamedTuple

from narrowcast.findings import Finding
from narrowcast.models import roles
from narrowcast.models.facts import TRANSFORMERS, Loader
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import is_matrix, stacked_experts
from narrowcast.runtimes.diffusion.evidence import verdicts_that_cover
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.rules import consolidated
from narrowcast.runtimes.runtime import Runtime, is_expert
from narrowcast.runtimes.verdicts import (
    MIXED,
    SKIPPED,
    TABLES,
    WITHOUT_EXPERTS,
    ZERO_POINTS,
    Verdicts,
    are_usual_activations,
    case_of,
    verdicts_of,
    with_activations,
)

RUN, READ = "run", "read"
_ALWAYS_ASYMMETRIC = ("awq",)  # its symmetric weights are stored and declared in the same way


class Evidence(NamedTuple):
    how: str  # RUN or READ
    version: str  # of the runtime; empty where none is recorded


def evidence_for(subject: Loadable, runtime: Runtime) -> Evidence | Finding:
    """Or the finding that there is none, or that the judge saw it fail."""
    model, name = subject.model, runtime.name
    if runtime.has_family_table:
        row = verdicts_that_cover(subject, name)
        return row if isinstance(row, Finding) else Evidence(RUN, row.version)
    if runtime.runs_gguf_rows:
        from narrowcast.runtimes.rules import llama_cpp  # only for GGUF, whose tables are slow to import

        build = llama_cpp.build_that_ran(subject)
        return build if isinstance(build, Finding) else Evidence(RUN, build)
    if subject.is_consolidated:
        if runtime.is_judged and consolidated.was_judged(subject):
            return Evidence(RUN, consolidated.VERSION)
        cause = f"{name} has not been verified with consolidated files of this model in this format."
        return Finding.of("runtime-unverified", subject.label, cause)
    if model.kinds and model.kinds[0] in runtime.read_for and not _table_cases(subject):
        return Evidence(READ, runtime.version)
    rows = verdicts_for(model, name) if runtime.is_judged else []
    if not rows:
        what = f"{model.kinds[0]} models" if model.kinds else "a model whose config names no model_type"
        what += " whose head or embedding is quantized" if model.kinds and _table_cases(subject) else ""
        return Finding.of("runtime-unverified", subject.label, f"{name} has not been verified with {what}.")

    if any(map(is_expert, subject.kinds)) and not _loader(model, name).has_experts:
        cause = f"{name} has not been verified with {model.kinds[0]} models that have experts."
        return Finding.of("runtime-unverified", subject.label, cause)

    cases = _cases(subject, rows)
    goes_by_names = name in model.loaders and any(case.endswith((MIXED, SKIPPED)) for case in cases)
    if goes_by_names and not any(model.loaders[name].place(layer.weight.layer) for layer in subject.kinds):
        cause = f"{name} has not been verified with {model.kinds[0]} models whose tensors have these names."
        return Finding.of("runtime-unverified", subject.label, cause)
    for row in rows:
        for case in cases:
            if case in row.failed:
                cause = f"{name} {row.version} fails on {row.kind} models in '{case}': {row.failed[case].rstrip('.')}."
                return Finding.of("runtime-failed", subject.label, cause)
    for row in rows:
        for case in cases:
            if case not in row.passed:
                cause = f"{name} has not been verified with {row.kind} models in '{case}'."
                return Finding.of("runtime-unverified", subject.label, cause)
    return Evidence(RUN, rows[0].version)


def _loader(model: ModelMap, runtime: str) -> Loader:
    """For the tiny model that it was judged on, which is transformers' where it has no facts of its own."""
    return model.loaders.get(runtime, model.loaders[TRANSFORMERS])


def verdicts_for(model: ModelMap, runtime: str) -> list[Verdicts]:
    """Those of its architecture, and of a language model that was not inside it as it was judged. All, or none."""
    loader = _loader(model, runtime)
    kinds = model.kinds[:1] if loader.is_as_built else [*model.kinds[:1], *model.kinds[1:][-1:]]
    rows = [row for kind in kinds if (row := verdicts_of(kind, runtime)) and not row.unbuilt]
    return rows if len(rows) == len(kinds) else []


def _cases(subject: Loadable, rows: list[Verdicts]) -> list[str]:
    assert subject.layout is not None
    layout, quantized = subject.layout, {layer.weight.layer for layer in subject.layers}
    dense = [weight for weight in subject.weights if weight.layer not in quantized and is_matrix(weight)]
    has_dense_stacks = any(map(stacked_experts, dense)) and not any(map(is_expert, subject.kinds))

    def was_tried(what: str) -> bool:
        return all(case_of(layout.name, what) in {*row.passed, *row.failed} for row in rows)

    needed = []
    for format, activations in dict.fromkeys(layer.scheme for layer in subject.kinds):
        if format.zero_point and layout.name not in _ALWAYS_ASYMMETRIC:
            needed.append(f"{format.name} {ZERO_POINTS}")
        plain = format.name
        if has_dense_stacks and was_tried(f"{plain} {WITHOUT_EXPERTS}"):
            plain, dense = f"{plain} {WITHOUT_EXPERTS}", [weight for weight in dense if not stacked_experts(weight)]
        if are_usual_activations(layout, format, activations):
            needed.append(plain)
        else:  # if it was not tried, what failed with the default ones fails with these too
            own = with_activations(format.name, activations)
            needed += [own] if was_tried(own) else [own, plain]
    if len({layer.scheme for layer in subject.kinds}) > 1:
        needed.append(MIXED)
    if not layout.stacks_of and any(subject.model.role(weight) is roles.LINEAR for weight in dense):
        needed.append(SKIPPED)
    return [case_of(layout.name, what) for what in (*needed, *_table_cases(subject))]


def _table_cases(subject: Loadable) -> list[str]:
    if subject.layout and subject.layout.quantizes_tables:  # every trial has them
        return []
    kinds = [(layer, subject.model.table_role(layer.weight.layer)) for layer in subject.kinds]
    return [f"{layer.format.name} {TABLES[role]}" for layer, role in kinds if role]
