"""`narrowcast.check_checkpoint`: what is wrong with one checkpoint, judged by itself."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from narrowcast.checkpoint.source import Component, Location, Source, open_source
from narrowcast.codec.workers import Scratch, run_all, thread_count
from narrowcast.errors import FaultError, InvalidValueError
from narrowcast.layouts.weights import Weight
from narrowcast.verify.findings import ERROR, Finding
from narrowcast.verify.runtimes import check_runtime, get_runtime
from narrowcast.verify.scan import scan_other_scales, scan_weight
from narrowcast.verify.skips import check_skips
from narrowcast.verify.structure import check_activations, check_fusing, check_ranks

# These say that we cannot judge the checkpoint, not that it is wrong.
_REFUSALS = ("unsupported", "no-weights", "ambiguous")


def check_checkpoint(
    src: Location,
    *,
    runtime: str | None = None,
    tp: int | None = None,
    from_layout: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Read every tensor, and return the document that `narrowcast check --json` prints."""
    if tp is not None and (type(tp) is not int or tp < 1):
        raise InvalidValueError(f"Cannot split a model among {tp!r} ranks. Give --tp a whole number, 1 or more.")
    runtime, count = None if runtime is None else get_runtime(runtime), thread_count(threads)
    components: list[Component] = []
    try:
        source = open_source(src, from_layout)
        components, faults = source.components, source.faults
    except FaultError as error:
        faults = [error.fault]
    for fault in faults:
        if fault.code in _REFUSALS or (fault.code == "not-safetensors" and "pickle" in fault.cause):
            raise FaultError(fault)

    findings = [Finding.of_fault(fault) for fault in faults]
    if components:
        findings += _scan(source, count, progress)
    for component in components:
        findings += _prefixed(component, _structure(component, runtime, tp))
    findings = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != ERROR)
    errors = sum(finding.severity == ERROR for finding in findings)
    weights = [weight for component in components for weight in component.weights.values()]
    layouts = dict.fromkeys(component.layout_name for component in components if component.layout)
    return {
        "source": str(src),
        "ok": not errors,
        "layout": ", ".join(layouts) or ("dense" if components else "unreadable"),
        "runtime": runtime,
        "tp": tp,
        "tensors": len(weights),
        "quantized": sum(weight.was_quantized for weight in weights),
        "errors": errors,
        "findings": [finding._asdict() for finding in findings],
    }


def _prefixed(component: Component, findings: Iterator[Finding] | list[Finding]) -> list[Finding]:
    label = component.bundle.label
    return [f if f.tensor.startswith(label) else f._replace(tensor=component.prefix + f.tensor) for f in findings]


def _scan(source: Source, threads: int, progress: Callable[[int, int], object] | None) -> list[Finding]:
    tasks = [(component, weight) for component in source.components for weight in component.weights.values()]
    done, total, lock = 0, sum(weight.stored_bytes for _, weight in tasks), threading.Lock()

    def scan(task: tuple[Component, Weight], scratch: Scratch) -> list[Finding]:
        nonlocal done
        component, weight = task
        powers_of_two = component.declaration is not None and component.declaration.power_of_two_scales
        found = _prefixed(component, scan_weight(weight, powers_of_two, scratch))
        if progress:
            with lock:
                done += weight.stored_bytes
                progress(done, total)
        return found

    return [finding for found in run_all(scan, tasks, threads) for finding in found]


def _structure(component: Component, runtime: str | None, ranks: int | None) -> Iterator[Finding]:
    yield from scan_other_scales(component)
    yield from check_activations(component)
    yield from check_skips(component, runtime)
    yield from check_fusing(component)
    if runtime:
        yield from check_runtime(component, runtime)
    if ranks:
        yield from check_ranks(component, ranks)
