"""Which families of diffusion models a runtime's real loader has taken, and with which layers quantized."""

import re
from collections.abc import Iterator

from narrowcast.findings import Finding
from narrowcast.layouts.registry import rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models.families import GENERIC
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.models.tables import all_rows, look_up
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.verdicts import Verdicts, case_of, with_activations

PACKAGE = "narrowcast.runtimes.diffusion"


def table_name(runtime: str) -> str:
    return f"{runtime.lower()}.jsonl"


def family_verdicts(runtime: str) -> Iterator[Verdicts]:
    return all_rows(PACKAGE, table_name(runtime), Verdicts)


def layer_kind(layer: str) -> str:
    """One name for a layer in all blocks."""
    return re.sub(r"((?<=\.)|(?<=\.block))\d+(?=\.)", "*", DENOISER_PREFIX.sub("", layer))


def module_of(name: str) -> str:
    return DENOISER_PREFIX.sub("", name).partition(".")[0]


def verdicts_that_cover(subject: Loadable, runtime: str) -> Verdicts | Finding:
    """Or the finding that there are none, or that the judge saw it fail."""
    model = subject.model

    def unverified(what: str) -> Finding:
        return Finding.of("runtime-unverified", subject.label, f"{runtime} has not been verified with {what}.")

    row = look_up(PACKAGE, table_name(runtime), Verdicts, kind=model.family.key, runtime=runtime)
    if row is None or row.unbuilt:
        known = model.kinds[0] if model.kinds else model.family is not GENERIC and model.family.name
        return unverified(f"{known} models" if known else "this model, which narrowcast does not recognize")
    cases = list(_cases(subject))
    for case in cases:
        if case in row.failed:
            cause = f"{runtime} {row.version} fails on {model.family.name} in '{case}': {row.failed[case].rstrip('.')}."
            return Finding.of("runtime-failed", subject.label, cause)
    for case in cases:
        if case not in row.passed:
            return unverified(f"{model.family.name} in '{case}'")
    for layer in subject.kinds:
        if layer_kind(layer.weight.layer) not in row.layers:
            return unverified(f"a {model.family.name} model in which {layer.weight.layer} is quantized")
    # A model that only resembles the family has parts that its loader would leave unused.
    for weight in subject.weights if row.modules else ():
        is_matrix = len(weight.shape) == 2 and weight.name.endswith(".weight")
        if is_matrix and not subject.as_stored.is_bundled(weight.name) and module_of(weight.name) not in row.modules:
            return unverified(f"a {model.family.name} model that has {weight.layer}")
    return row


def _cases(subject: Loadable) -> Iterator[str]:
    layout = subject.layout
    assert layout is not None
    for format, activations in dict.fromkeys(layer.scheme for layer in subject.kinds):
        is_usual = activations == next(iter(by_activations(rows_for(layout, format))), activations)
        yield case_of(layout.name, format.name if is_usual else with_activations(format.name, activations))
