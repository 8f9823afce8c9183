"""The documents of `diff` and `check`, as lines for a person."""

from narrowcast.cli.render import Document
from narrowcast.cli.terminal import table

_SHOWN = 5  # of each cause or code; --json has them all


def compared(document: Document) -> list[str]:
    from narrowcast.verify.diff.wording import (
        by_cause,  # it brings in NumPy
        decibels,  # it brings in NumPy
        facts,  # it brings in NumPy
        headline,  # it brings in NumPy
        number,  # it brings in NumPy
        words,  # it brings in NumPy
    )

    lines = [headline(document), *table(list(facts(document).items()))]
    for cause, tensors in by_cause(document).items():
        lines += ["", f"{cause} ({len(tensors):,})"]
        if len({tensor["detail"] for tensor in tensors}) == 1:
            lines += [*(f"  {t['name']}" for t in tensors[:_SHOWN]), *_more(tensors), f"  {tensors[0]['detail']}"]
        else:
            lines += table([(tensor["name"], tensor["detail"]) for tensor in tensors[:_SHOWN]]) + _more(tensors)
    by_name = {tensor["name"]: tensor for tensor in document["tensors"]}
    worst = [
        (t["name"], words(t["verdict"]), decibels(t["snr_db"]), number(t["max_abs_err"]), number(t["num_exceed"]))
        for t in map(by_name.__getitem__, document["worst"])
        if t["snr_db"] is not None
    ][:_SHOWN]
    if worst:
        lines += ["", *table([("Worst", "verdict", "SNR (dB)", "max error", "past bound"), *worst], indent="")]
    return lines


def checked(document: Document) -> list[str]:
    scanned = f"tensors read: {document['num_tensors']:,}, quantized: {document['num_quantized']:,}"
    counts = f"errors: {document['num_errors']:,}, warnings: {document['num_warnings']:,}"
    lines = [
        f"{'Pass' if document['ok'] else 'Fail'}: {document['source']} ({document['layout']})",
        f"  {scanned}; {counts}",
    ]
    if (load := document["load"]) and load["classes"]:
        classes = [f"{name} ({folder})" if folder else name for folder, name in load["classes"].items()]
        lines.append(f"  tried in {load['library']} {load['version']} as {', '.join(classes)}")
    groups: dict[tuple[str, str, str], list[Document]] = {}
    for finding in document["findings"]:
        groups.setdefault((finding["severity"], finding["code"], finding["remedy"]), []).append(finding)
    for (severity, code, remedy), findings in groups.items():
        lines += ["", f"{severity} {code} ({len(findings):,})"]
        lines += [f"  {finding['tensor']}: {finding['detail']}" for finding in findings[:_SHOWN]]
        lines += [*_more(findings), f"  Remedy: {remedy}"]
    return lines


def _more(items: list[Document]) -> list[str]:
    return [f"  and {len(items) - _SHOWN:,} more; --json lists them"] if len(items) > _SHOWN else []
