"""`narrowcast.check_checkpoint`: what is wrong with one checkpoint, judged by itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from narrowcast.checkpoint.source import Component, Source, open_source
from narrowcast.checkpoint.zeros import ZeroFinder
from narrowcast.codec.threads import Meter, Progress, Scratch, run_all, thread_count
from narrowcast.errors import Fault, FaultError, InvalidValueError, parse_choice
from narrowcast.findings import ERROR, Finding, no_tensors
from narrowcast.io.locating import Location
from narrowcast.runtimes.judge import assess, runtime_names
from narrowcast.runtimes.parallel import check_ranks
from narrowcast.runtimes.skip_lists import check_skips
from narrowcast.verify.check.completeness import check_completeness
from narrowcast.verify.check.side_files import check_side_files, worth_checking
from narrowcast.verify.check.structure import check_activations, check_declared, check_fusing, check_kv_scales
from narrowcast.verify.check.values import scan_other_scales, scan_weight
from narrowcast.weights.weight import Weight

# These say that we cannot judge the checkpoint, not that it is wrong.
_REFUSALS = ("unsupported", "no-weights", "ambiguous")


def check_checkpoint(
    src: Location,
    *,
    runtime: str | None = None,
    tp: int | None = None,
    from_layout: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Read every tensor, and return the document that `narrowcast check --json` prints."""
    if tp is not None and (type(tp) is not int or tp < 1):
        raise InvalidValueError(f"Cannot split a model among {tp!r} ranks. Give --tp a whole number, 1 or more.")
    runtime, count = (
        None if runtime is None else parse_choice("runtime", runtime, runtime_names()),
        thread_count(threads),
    )
    try:
        source = open_source(src, from_layout)
    except FaultError as error:
        _require_judgeable(error.fault)
        components, findings = [], [Finding.of_fault(error.fault)]
    else:
        components, findings = source.components, _check(source, count, runtime, tp, progress)
    weights = [weight for component in components for weight in component.weights.values()]
    errors = sum(finding.severity == ERROR for finding in findings)
    layouts = dict.fromkeys(component.layout_name for component in components if component.layout)
    return {
        "source": str(src),
        "ok": not errors,
        "layout": ", ".join(layouts) or ("dense" if components else "unreadable"),
        "runtime": runtime,
        "tp": tp,
        "num_tensors": len(weights),
        "num_quantized": sum(weight.was_quantized for weight in weights),
        "num_errors": errors,
        "num_warnings": len(findings) - errors,
        "findings": [finding.to_dict() for finding in findings],
    }


def _check(
    source: Source, threads: int, runtime: str | None, ranks: int | None, progress: Progress | None
) -> list[Finding]:
    for fault in source.faults:
        _require_judgeable(fault)
    is_broken = any(fault.fatal for fault in source.faults)
    if not is_broken and not any(component.weights for component in source.components):
        raise FaultError(no_tensors(source.label))
    if is_broken and source.is_remote:
        cause = "Its headers already show errors, so its weights were not downloaded or read."
        return [
            *findings_in(source, threads, runtime, ranks, lambda _: False),
            Finding.of("unread", source.label, cause),
        ]
    return findings_in(source.fetch(worth_checking(source).values()), threads, runtime, ranks, progress=progress)


def findings_in(
    source: Source,
    threads: int,
    runtime: str | None = None,
    ranks: int | None = None,
    is_doubtful: Callable[[Weight], bool] = lambda _: True,
    progress: Progress | None = None,
) -> list[Finding]:
    """Errors first. Only the values of doubtful weights are read."""
    findings = []
    for component in source.components:
        findings += prefixed(component, map(Finding.of_fault, component.faults))
    findings += _scan(source.components, is_doubtful, threads, progress)
    for component in source.components:
        findings += prefixed(component, _structure(component, runtime, ranks))
    findings += check_side_files(source)
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != ERROR)


def _require_judgeable(fault: Fault) -> None:
    if fault.code in _REFUSALS or fault.may_be_sound:
        raise FaultError(fault)


def prefixed(component: Component, findings: Iterable[Finding]) -> list[Finding]:
    """Tensors get their names in the pipeline, as `open_checkpoint` has them; a path is whole already."""

    def is_path(subject: str) -> bool:
        return subject == component.files.label or "/" in subject

    return [f if is_path(f.tensor) else f._replace(tensor=component.prefix + f.tensor) for f in findings]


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


def _structure(component: Component, runtime: str | None, ranks: int | None) -> Iterator[Finding]:
    yield from scan_other_scales(component)
    yield from check_completeness(component)
    yield from check_declared(component)
    yield from check_activations(component)
    yield from check_kv_scales(component)
    yield from check_fusing(component)
    subject = component.as_loadable()
    yield from assess(subject, runtime) if runtime else check_skips(subject, None)
    yield from check_ranks(subject, ranks or 1)
