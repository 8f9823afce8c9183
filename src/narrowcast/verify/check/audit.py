"""What `check` would say of a run's output, said by the run itself, without reading all of the output again."""

from collections.abc import Collection, Iterable
from pathlib import Path

from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.threads import collector_paused
from narrowcast.errors import FaultError
from narrowcast.findings import ERROR, Finding
from narrowcast.plan.files import Plan
from narrowcast.verify.check.command import findings_in
from narrowcast.verify.check.completeness import check_completeness
from narrowcast.verify.check.naming import prefixed
from narrowcast.verify.check.side_files import check_side_files
from narrowcast.weights.weight import Weight


def of_source(source: Source) -> list[str]:
    """For a dry run, which has no output: the faults that it would inherit, as far as they show without weights."""
    findings = list(check_side_files(source))
    for component in source.components:
        findings += prefixed(component, check_completeness(component))
    return _as_warnings(findings)


def of_output(plan: Plan, folder: Path, passed: Collection[tuple[str, str]], threads: int) -> tuple[list[str], bool]:
    """`passed` are the files and names of tensors whose values looked ordinary as they were written."""
    path = folder / plan.output.name if plan.destination.lone else folder
    start = len(str(folder)) + 1

    def is_doubtful(weight: Weight) -> bool:
        return any((entry.file.location[start:], entry.name) not in passed for entry in weight.entries)

    try:
        with collector_paused():
            output = open_source(path).fetch()
            findings = findings_in(output, threads, is_doubtful=is_doubtful)
            if plan.projector_file:
                tower = findings_in(open_source(folder / plan.projector_file), threads, is_doubtful=is_doubtful)
                findings += [finding for finding in tower if finding.code != "unmapped-names"]
    except FaultError as error:
        findings = [Finding.of_fault(error.fault)]
    is_sound = not any(finding.severity == ERROR for finding in findings)
    said = {(fault.code, fault.cause) for fault in plan.source.faults}  # the summary has these already
    findings = [finding for finding in findings if (finding.code, finding.cause) not in said]
    shown = plan.destination.shown(plan.destination.folder)
    return [warning.replace(str(folder), shown) for warning in _as_warnings(findings)], is_sound


def _as_warnings(findings: Iterable[Finding]) -> list[str]:
    by_code: dict[str, list[Finding]] = {}
    for finding in findings:
        by_code.setdefault(finding.code, []).append(finding)
    warnings = []
    for code, (first, *others) in by_code.items():
        more = f", and {len(others):,} more like it" if others else ""
        warnings.append(
            f"{first.tensor}: {first.cause} {first.remedy} ('narrowcast check' reports this as {code}{more}.)"
        )
    return warnings
