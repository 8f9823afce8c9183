"""What the terminal and the HTML page both say of a diff's document."""

from typing import Any

from narrowcast.errors import counted
from narrowcast.verify.diff.verdicts import SAME_VALUES

Document = dict[str, Any]


def words(verdict: str) -> str:
    return "equal in value" if verdict == SAME_VALUES else verdict.replace("-", " ")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"


def headline(document: Document) -> str:
    tensors = counted(len(document["tensors"]), "tensor")
    if not document["ok"] and not document["num_failed"]:
        return f"Fail: {document['cut_files'][0]} ends in zeros"
    if not document["ok"]:
        return f"Fail: {document['num_failed']:,} of {tensors}"
    closer = " or closer" if len(document["counts"]) > 1 else ""
    return f"Pass: {tensors}, {words(document['verdict'])}{closer}"


def facts(document: Document) -> dict[str, str]:
    found = {"Tensors": ", ".join(f"{count:,} {words(verdict)}" for verdict, count in document["counts"].items())}
    if document["snr_db"] is not None:
        errors = f"maximum {number(document['max_abs_err'])}, mean {number(document['mean_abs_err'])}"
        found["Error"] = f"SNR {decibels(document['snr_db'])} dB, {errors}"
        found["Values"] = f"{document['num_exceed']:,} past the bound, {document['num_clipped']:,} clipped"
    return found


def by_cause(document: Document) -> dict[str, list[Document]]:
    """The tensors that fail, by their cause or else their verdict."""
    groups: dict[str, list[Document]] = {}
    for tensor in document["tensors"]:
        if not tensor["ok"]:
            groups.setdefault(tensor["cause"] or tensor["verdict"], []).append(tensor)
    return groups
