"""What is wrong with one checkpoint, judged by itself."""

from collections.abc import Callable, Iterator
from typing import Any

from narrowcast.checkpoint.source import Component, Source, open_source
from narrowcast.checkpoint.zeros import ZeroFinder
from narrowcast.codec.threads import Meter, Progress, Scratch, run_all, thread_count
from narrowcast.errors import Fault, FaultError
from narrowcast.findings import ERROR, Finding, no_tensors
from narrowcast.io.locating import Location
from narrowcast.verify.check.completeness import check_completeness
from narrowcast.verify.check.naming import prefixed
from narrowcast.verify.check.serving import ANYWHERE, Serving
from narrowcast.verify.check.side_files import check_side_files, worth_checking
from narrowcast.verify.check.structure import check_activations, check_declared, check_fusing, check_kv_scales
from narrowcast.verify.check.values import scan_other_scales, scan_weight
from narrowcast.verify.loading.trial import Trial, TrialLoader, try_source
from narrowcast.weights.weight import Weight

# These say that we cannot judge the checkpoint, not that it is wrong.
_REFUSALS = ("unsupported", "no-weights", "ambiguous")


def run_check(
    src: Location,
    serving: Serving,
    *,
    from_layout: str | None,
    threads: int | None,
    progress: Progress | None,
    loader: TrialLoader | None,
) -> dict[str, Any]:
    count, trial = thread_count(threads), Trial()
    try:
        source = open_source(src, from_layout)
    except FaultError as error:
        _require_judgeable(error.fault)
        components, findings = [], [Finding.of_fault(error.fault)]
    else:
        _require_weights(source)
        if loader:  # first, so that no time is spent on a checkpoint that it cannot judge
            trial = try_source(source, loader)
        components, findings = source.components, _check(source, count, serving, progress, may_download=not loader)
        findings = sorted([*findings, *trial.findings], key=lambda finding: finding.severity != ERROR)
    weights = [weight for component in components for weight in component.weights.values()]
    errors = sum(finding.severity == ERROR for finding in findings)
    layouts = dict.fromkeys(component.layout_name for component in components if component.layout)
    return {
        "source": str(src),
        "ok": not errors,
        "layout": ", ".join(layouts) or ("dense" if components else "unreadable"),
        "runtime": serving.runtime,
        "tp": serving.ranks,
        "gpu": f"sm{serving.gpu}" if serving.gpu else None,
        "load": {"library": loader.library, "version": loader.version, "classes": trial.classes} if loader else None,
        "num_tensors": len(weights),
        "num_quantized": sum(weight.was_quantized for weight in weights),
        "num_errors": errors,
        "num_warnings": len(findings) - errors,
        "findings": [finding.to_dict() for finding in findings],
    }


def _require_weights(source: Source) -> None:
    for fault in source.faults:
        _require_judgeable(fault)
    is_broken = any(fault.fatal for fault in source.faults)
    if not is_broken and not any(component.weights for component in source.components):
        raise FaultError(no_tensors(source.label))


def _check(
    source: Source, threads: int, serving: Serving, progress: Progress | None, may_download: bool
) -> list[Finding]:
    is_broken = any(fault.fatal for fault in source.faults)
    if source.is_remote and (is_broken or not may_download):
        why = "Its headers already show errors" if is_broken else "--load goes by its headers"
        return [
            *findings_in(source, threads, serving, lambda _: False, reads_scales=may_download),
            Finding.of("unread", source.label, f"{why}, so its weights were not downloaded or read."),
        ]
    return findings_in(source.fetch(worth_checking(source).values()), threads, serving, progress=progress)


def findings_in(
    source: Source,
    threads: int,
    serving: Serving = ANYWHERE,
    is_doubtful: Callable[[Weight], bool] = lambda _: True,
    progress: Progress | None = None,
    reads_scales: bool = True,
) -> list[Finding]:
    """Errors first. Only doubtful weights are read, and single scales, each of which costs a request on the hub."""
    findings = []
    for component in source.components:
        findings += prefixed(component, map(Finding.of_fault, component.faults))
    findings += _scan(source.components, is_doubtful, threads, progress)
    for component in source.components:
        findings += prefixed(component, _structure(component, serving, reads_scales))
    findings += check_side_files(source)
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != ERROR)


def _require_judgeable(fault: Fault) -> None:
    if fault.code in _REFUSALS or fault.may_be_sound:
        raise FaultError(fault)


def _scan(
    components: list[Component], is_doubtful: Callable[[Weight], bool], threads: int, progress: Progress | None
) -> list[Finding]:
    tasks = [
        (component, weight) for component in components for weight in filter(is_doubtful, component.weights.values())
    ]
    finders = {component: ZeroFinder(component.weights) for component in components}
    meter = Meter(progress, sum(weight.stored_bytes for _, weight in tasks))

    def scan(task: tuple[Component, Weight], scratch: Scratch) -> list[Finding]:
        component, weight = task
        powers_of_two = component.stored_config is not None and component.stored_config.power_of_two_scales
        found = prefixed(component, scan_weight(weight, powers_of_two, finders[component], scratch))
        meter.advance(weight.stored_bytes)
        return found

    return [finding for found in run_all(scan, tasks, threads) for finding in found]


def _structure(component: Component, serving: Serving, reads_scales: bool) -> Iterator[Finding]:
    if reads_scales:
        yield from scan_other_scales(component)
    yield from check_completeness(component)
    yield from check_declared(component)
    yield from check_activations(component)
    yield from check_kv_scales(component)
    if reads_scales or not any("outer_scale" in weight.parts for weight in component.weights.values()):
        yield from map(serving.as_it_matters, check_fusing(component))
    yield from serving.findings(component.as_loadable())
