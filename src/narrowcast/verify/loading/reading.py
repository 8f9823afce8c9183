"""From what a loader did with each tensor to findings."""

from collections.abc import Iterator

from narrowcast.checkpoint.source import Component
from narrowcast.containers.entry import DENSE_DTYPES, Entry
from narrowcast.findings import WARNING, Finding
from narrowcast.layouts.packed import PackedWeight
from narrowcast.models.names import natural_order
from narrowcast.verify.loading.outcome import Outcome
from narrowcast.weights.weight import Weight


def findings_of(component: Component, outcome: Outcome) -> list[Finding]:
    label, loader = component.files.label, outcome.model_class
    if not outcome.has_quantizer:
        method = component.files.quantization_config.get("quant_method")
        why = f"It has no loader for '{method}'" if method else "config.json names no quantization method"
        return [Finding.of("load-no-loader", label, f"transformers would take the codes for weights. {why}.")]
    if outcome.failures:  # the load stopped there, so the rest would only list what it never came to
        return [
            Finding.of("load-fails", name or label, f"Loading it as {loader} raises {error}.")
            for name, error in outcome.failures.items()
        ]

    findings = []
    for name in natural_order(outcome.missing):
        cause = f"{loader} needs it and is given no tensor for it, so it is made anew, at random or from empty memory."
        findings.append(Finding.of("load-missing", name, cause))
    for name in natural_order(outcome.misshapen):
        given, wanted = outcome.misshapen[name]
        findings.append(
            Finding.of("load-wrong-shape", name, f"It is {list(given)}, and {loader} needs {list(wanted)}.")
        )
    findings += _lost_tensors(component, outcome)
    for name, error in outcome.misread.items():
        cause = f"transformers decodes it to other values, with a relative error of {error:.2g}."
        findings.append(Finding.of("load-misread", name, f"{cause} It was tried as a sample of the layers like it."))
    return findings


def _lost_tensors(component: Component, outcome: Outcome) -> Iterator[Finding]:
    loader = outcome.model_class
    live_layers = {name.rpartition(".")[0] for name in outcome.used | outcome.taken}
    for weight in component.weights.values():
        entries = _decisive_entries(weight)
        lost = [entry.name for entry in entries if entry.name not in outcome.used]
        if lost and outcome.misshapen and outcome.taken.issuperset(lost):
            continue  # the loader throws away what has the wrong shape, which is reported
        if not outcome.overwritten.isdisjoint(lost):
            yield Finding.of("load-overwritten", weight.name, f"{loader} loads it, and then initialises it anew.")
        elif len(lost) < len(entries):
            for name in lost:
                yield Finding.of("load-dropped", name, f"{loader} takes the rest of this weight, and not this part.")
            yield from _lost_input_scale(weight, outcome)
        elif not outcome.taken.isdisjoint(lost):
            yield Finding.of("load-dropped", weight.name, f"{loader} reads it, and keeps nothing of it.")
        elif not outcome.ignored.issuperset(lost):
            severity = None if _matters(component, weight, live_layers) else WARNING
            is_opened = outcome.unopened.isdisjoint(lost)
            cause = f"{loader} has no place for it." if is_opened else "The index does not name its file."
            yield Finding.of("load-unused", weight.name, cause, severity)
    for entry in (*component.contents.kv_scales.values(), *component.contents.extras):
        if entry.name not in outcome.used and entry.name not in outcome.ignored:
            yield Finding.of("load-unused", entry.name, f"{loader} has no place for it.", WARNING)


def _decisive_entries(weight: Weight) -> list[Entry]:
    """Those without which it has other values."""
    if isinstance(weight, PackedWeight):
        return [entry for field, entry in weight.stored if field.part not in ("note", "input_scale")]
    return list(weight.entries)


def _lost_input_scale(weight: Weight, outcome: Outcome) -> Iterator[Finding]:
    entry = weight.entry_of("input_scale") if isinstance(weight, PackedWeight) else None
    if entry and entry.name not in outcome.used:
        cause = f"{outcome.model_class} has no place for it, so the layer's inputs are not rounded by this scale."
        yield Finding.of("load-unused", entry.name, cause, WARNING)


def _matters(component: Component, weight: Weight, live_layers: set[str]) -> bool:
    """Many sound files hold a head for another task, a draft layer, or a mask that the class now computes."""
    is_mask = not weight.shape or weight.shape[:2] == (1, 1)
    if is_mask or (not weight.was_quantized and weight.dtype not in DENSE_DTYPES):
        return False
    if component.model.is_in_any_draft(weight.name):
        return False
    return component.model.is_in_blocks(weight.name) or weight.name.rpartition(".")[0] in live_layers
