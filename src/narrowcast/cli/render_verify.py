"""The documents of `diff` and `check`, as lines for a person."""

from narrowcast.cli.render import Document
from narrowcast.cli.terminal import table

_SHOWN = 5  # of each cause or code; --json has them all


def compared(document: Document) -> list[str]:
    from narrowcast.verify.page import by_cause, decibels, headline, number, words

    facts = [("Tensors", ", ".join(f"{count:,} {words(verdict)}" for verdict, count in document["counts"].items()))]
    if document["snr_db"] is not None:
        errors = f"maximum {number(document['max_abs_err'])}, mean {number(document['mean_abs_err'])}"
        facts.append(("Error", f"SNR {decibels(document['snr_db'])} dB, {errors}"))
        facts.append(("Values", f"{document['num_exceed']:,} past the bound, {document['num_clipped']:,} clipped"))
    lines = [headline(document), *table(facts)]
    for cause, tensors in by_cause(document).items():
        lines += ["", f"{cause} ({len(tensors):,})"]
        lines += table([(tensor["name"], tensor["detail"] or "") for tensor in tensors[:_SHOWN]]) + _more(tensors)
    by_name = {tensor["name"]: tensor for tensor in document["tensors"]}
    worst = [
        (t["name"], words(t["verdict"]), decibels(t["snr_db"]), number(t["max_abs_err"]), number(t["num_exceed"]))
        for t in map(by_name.__getitem__, document["worst"][:_SHOWN])
        if t["snr_db"] is not None
    ]
    if worst:
        lines += ["", *table([("Worst", "verdict", "SNR (dB)", "max error", "past bound"), *worst], indent="")]
    return lines


def checked(document: Document) -> list[str]:
    scanned = f"{document['tensors']:,} tensors read, {document['quantized']:,} of them quantized"
    counts = f"errors: {document['errors']:,}, warnings: {len(document['findings']) - document['errors']:,}"
    lines = [
        f"{'Pass' if document['ok'] else 'Fail'}: {document['source']} ({document['layout']})",
        f"  {scanned}; {counts}",
    ]
    groups: dict[tuple[str, str, str], list[Document]] = {}
    for finding in document["findings"]:
        groups.setdefault((finding["severity"], finding["code"], finding["remedy"]), []).append(finding)
    for (severity, code, remedy), findings in groups.items():
        lines += ["", f"{severity} {code} ({len(findings):,})"]
        lines += [f"  {finding['tensor']}: {finding['cause']}" for finding in findings[:_SHOWN]]
        lines += [*_more(findings), f"  Remedy: {remedy}"]
    return lines


def _more(items: list[Document]) -> list[str]:
    return [f"  and {len(items) - _SHOWN:,} more; --json lists them"] * (len(items) > _SHOWN)
