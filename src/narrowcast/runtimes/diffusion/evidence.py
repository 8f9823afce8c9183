"""Which families of diffusion models a runtime's real loader has taken, and with which layers quantized."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from narrowcast.findings import Finding
from narrowcast.models.diffusion.encoders import Recognized, bundled_as, recognize
from narrowcast.models.families import GENERIC
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.models.tables import all_rows, look_up
from narrowcast.runtimes.diffusion.encoders import encoder_in
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.verdicts import Verdicts, are_usual_activations, case_of, with_activations
from narrowcast.weights.placed import origin
from narrowcast.weights.weight import Weight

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


def bundle_case(layout: str, holder: str, family: str) -> str:
    """ComfyUI looks for an encoder's scales under a name of its own in each family's all-in-one file."""
    return case_of(layout, f"as {holder} in {family}")


class _Network(NamedTuple):
    """A denoiser or a text encoder, with its quantized layers under the names that its verdicts have."""

    key: str
    name: str
    layers: Sequence[tuple[str, Layer]]
    cases: tuple[str, ...] = ()  # beside those of its formats


def verdicts_that_cover(subject: Loadable, runtime: str) -> Verdicts | Finding:
    """Or the finding that there are none, or that the judge saw it fail. An all-in-one file needs them of each part."""
    results = [_cover(subject, part, runtime) for part in _parts(subject)]
    return next((result for result in results if isinstance(result, Finding)), results[0])


def _parts(subject: Loadable) -> Iterator[_Network]:
    model = subject.model
    if not model.is_diffusion and (found := encoder_in(subject)):
        yield _encoder(found, [(origin(layer.weight).layer, layer) for layer in subject.kinds])
        return
    own: list[tuple[str, Layer]] = []
    bundled: dict[str, list[tuple[str, Layer]]] = {}
    for layer in subject.kinds:
        if place := bundled_as(layer.weight.layer):
            bundled.setdefault(place[0], []).append((place[1], layer))
        else:
            own.append((layer.weight.layer, layer))
    if own or not bundled:
        yield _Network(model.family.key, "" if model.family is GENERIC else model.family.name, own)
    for holder, layers in bundled.items():
        yield _bundled(subject, holder, layers)


def _encoder(found: Recognized, layers: Sequence[tuple[str, Layer]]) -> _Network:
    return _Network(found.encoder.key, found.encoder.name, [(found.in_comfyui(name), layer) for name, layer in layers])


def _bundled(subject: Loadable, holder: str, layers: Sequence[tuple[str, Layer]]) -> _Network:
    assert subject.layout is not None
    weights: dict[str, Weight] = {}
    for weight in subject.weights:
        if (place := bundled_as(weight.name)) and place[0] == holder:
            weights[place[1]] = weight
    found = recognize(weights)
    if found is None or found.prefix != found.encoder.prefixes[0]:
        return _Network("", f"a quantized {holder} of these sizes and names in {subject.model.family.name}", layers)
    return _encoder(found, layers)._replace(cases=(bundle_case(subject.layout.name, holder, subject.model.family.key),))


def _cover(subject: Loadable, part: _Network, runtime: str) -> Verdicts | Finding:
    def unverified(what: str) -> Finding:
        return Finding.of("runtime-unverified", subject.label, f"{runtime} has not been verified with {what}.")

    row = look_up(PACKAGE, table_name(runtime), Verdicts, kind=part.key, runtime=runtime)
    if row is None or row.unbuilt:
        is_own = part.key == subject.model.family.key and subject.model.kinds
        known = subject.model.kinds[0] if is_own else part.name
        return unverified(f"{known} models" if known else "this model, which narrowcast does not recognize")
    cases = [*_cases(subject, part), *part.cases]
    for case in cases:
        if case in row.failed:
            cause = f"{runtime} {row.version} fails on {part.name} in '{case}': {row.failed[case].rstrip('.')}."
            return Finding.of("runtime-failed", subject.label, cause)
    for case in cases:
        if case not in row.passed:
            return unverified(f"{part.name} in '{case}'")
    for name, _ in part.layers:
        if layer_kind(name) not in row.layers:
            return unverified(f"a {part.name} model in which {name} is quantized")
    # A model that only resembles the family has parts that its loader would leave unused.
    for weight in subject.weights if row.modules and not part.cases else ():
        is_matrix = len(weight.shape) == 2 and weight.name.endswith(".weight")
        if is_matrix and not subject.as_stored.is_bundled(weight.name) and module_of(weight.name) not in row.modules:
            return unverified(f"a {part.name} model that has {weight.layer}")
    return row


def _cases(subject: Loadable, part: _Network) -> Iterator[str]:
    layout = subject.layout
    assert layout is not None
    for format, activations in dict.fromkeys(layer.scheme for _, layer in part.layers):
        is_usual = are_usual_activations(layout, format, activations)
        yield case_of(layout.name, format.name if is_usual else with_activations(format.name, activations))
