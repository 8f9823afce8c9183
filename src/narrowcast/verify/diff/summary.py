"""The document of `diff` and of `WeightChecker.compare`: a row for each tensor, and the totals."""

import math
from collections import Counter
from collections.abc import Iterator

from narrowcast.checkpoint.zeros import ZeroFinder
from narrowcast.codec.threads import Progress
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import counted
from narrowcast.findings import CUT_SHORT
from narrowcast.models.names import natural_order
from narrowcast.verify.diff.measuring import Result, compare_pairs
from narrowcast.verify.diff.pairing import Matching
from narrowcast.verify.diff.statistics import Measure
from narrowcast.verify.diff.verdicts import EXTRA, MISSING, VERDICTS, Comparison, Standard, finite, snr_db
from narrowcast.verify.diff.wording import Document
from narrowcast.weights.weight import Weight

_WORST_SHOWN = 10
_LEAST_USEFUL_SNR = 6.0  # an error of half the weight's size; 4-bit formats leave a quarter even when rounding down


def report(matching: Matching, standard: Standard, threads: int, progress: Progress | None = None) -> Document:
    results = compare_pairs(matching.pairs, standard, threads, progress)
    rows = {
        pair.name: _row(pair.name, result.comparison, pair.expected, pair.actual)
        for pair, result in zip(matching.pairs, results, strict=True)
    }
    for name, weight in matching.missing.items():
        lost = Comparison(MISSING, False, False, numel=weight.size, detail="Only the expected side has it.")
        rows[name] = _row(name, lost, weight, None)
    for name, weight in matching.extra.items():
        added = Comparison(EXTRA, False, False, numel=weight.size, detail="The expected side does not have it.")
        rows[name] = _row(name, added, None, weight)
    tensors = [rows[name] for name in natural_order(rows)]

    verdicts = Counter(tensor["verdict"] for tensor in tensors)
    # Tensors that were merely copied would flatter the figures.
    changed = Measure.merge(r.measure for r in results if r.measure and not r.comparison.equal)
    tally = changed.tally
    return {
        "exact": standard.exact,
        "allow_tuned": standard.allow_tuned,
        "ok": all(tensor["ok"] for tensor in tensors),
        "verdict": max(verdicts, key=VERDICTS.index),
        "counts": {verdict: verdicts[verdict] for verdict in VERDICTS if verdict in verdicts},
        "num_failed": sum(not tensor["ok"] for tensor in tensors),
        "max_abs_err": finite(tally.largest_error),
        "mean_abs_err": finite(tally.absolute / max(changed.size, 1)),
        "num_exceed": int(tally.exceeding),
        "num_clipped": int(tally.clipped),
        "snr_db": finite(snr_db(tally.expected_energy, tally.noise)),
        "worst": [t["name"] for t in sorted(tensors, key=_badness) if not t["equal"]][:_WORST_SHOWN],
        "warnings": [*matching.warnings, *_coarse_warnings(tensors), *_zero_warnings(matching, results)],
        "tensors": tensors,
    }


def _coarse_warnings(tensors: list[Document]) -> Iterator[str]:
    coarse = [t for t in tensors if t["ok"] and t["snr_db"] is not None and t["snr_db"] < _LEAST_USEFUL_SNR]
    if coarse:
        worst = min(coarse, key=_badness)
        yield (
            f"Little of the weight survives in {counted(len(coarse), 'passing tensor')}, such as {worst['name']} "
            f"(SNR {worst['snr_db']:.1f} dB). The codes suit their scales, so look at how the scales were chosen."
        )


def _zero_warnings(matching: Matching, results: list[Result]) -> Iterator[str]:
    """Zeros that both sides have are no difference, but may be the same damage."""
    weights = {pair.name: pair.expected for pair in matching.pairs}
    finder, found = ZeroFinder(weights), []
    for pair, result in zip(matching.pairs, results, strict=True) if matching.components else ():
        is_blank = result.measure and result.measure.live_rows < pair.expected.count * pair.expected.matrix_shape[0]
        if is_blank and result.comparison.ok and (zeros := finder.examine(pair.expected)):
            found.append(f"{pair.name}: {zeros.cause}")
    if found:
        yield f"{found[0]} Both sides have such zeros in {counted(len(found), 'tensor')}. {CUT_SHORT}"


def _badness(tensor: Document) -> tuple[bool, float]:
    return tensor["ok"], -math.inf if tensor["snr_db"] is None else tensor["snr_db"]


def _row(name: str, comparison: Comparison, expected: Weight | None, actual: Weight | None) -> Document:
    shape = next(weight.shape for weight in (expected, actual) if weight)
    formats = {"expected_format": _format(expected), "actual_format": _format(actual)}
    return {"name": name, "shape": list(shape), **formats, **comparison.to_dict()}


def _format(weight: Weight | None) -> str | None:
    if weight is None:
        return None
    if weight.scheme:
        return weight.scheme.format.name
    return weight.stored_as or (DTYPES[weight.dtype].name if weight.dtype in DTYPES else weight.dtype)
