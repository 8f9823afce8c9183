"""`narrowcast.diff_checkpoints`: two checkpoints, by value."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from narrowcast.checkpoint.source import Component, Location, Source, open_source
from narrowcast.codec.workers import thread_count
from narrowcast.containers.files import DTYPES
from narrowcast.formats.arrays import Array
from narrowcast.layouts.weights import PackedWeight, Weight
from narrowcast.recipes.model import natural_order
from narrowcast.verify import page
from narrowcast.verify.compare import require_one_standard
from narrowcast.verify.matching import Matching, match_sources
from narrowcast.verify.pairs import Result, compare_pairs
from narrowcast.verify.slabs import Measure
from narrowcast.verify.verdicts import EXTRA, IDENTICAL, MISSING, VERDICTS, Comparison, decibels, finite

_WORST_SHOWN = 10


def diff_checkpoints(
    a: Location,
    b: Location,
    *,
    exact: bool = False,
    allow_tuned: bool = False,
    html: Location | None = None,
    from_layout: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Compare `b` with the expected `a`, and return the document that `narrowcast diff --json` prints."""
    require_one_standard(exact, allow_tuned)
    count, expected, actual = thread_count(threads), _open(a, from_layout), _open(b, from_layout)
    target = None if html is None else page.destination(html, [*expected.paths, *actual.paths])
    matching = match_sources(expected, actual)
    results = compare_pairs(matching.pairs, exact, allow_tuned, count, progress)

    document = {
        "expected": expected.label,
        "actual": actual.label,
        "exact": exact,
        "allow_tuned": allow_tuned,
        **summary(matching, results),
        "warnings": [
            *(str(fault) for source in (expected, actual) for fault in source.faults),
            *matching.warnings,
            *_activation_warnings(matching),
        ],
    }
    if target:
        page.write(target, document)
    return document


def _open(src: Location, from_layout: str | None) -> Source:
    """`from_layout` is for whichever side cannot be read without it."""
    source = open_source(src)
    if from_layout and any(fault.fatal for fault in source.faults):
        source = open_source(src, from_layout)
    return source.require_sound()


def summary(matching: Matching, results: list[Result]) -> dict[str, Any]:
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
        "ok": all(tensor["ok"] for tensor in tensors),
        "verdict": max(verdicts, key=VERDICTS.index, default=IDENTICAL),
        "counts": {verdict: verdicts[verdict] for verdict in VERDICTS if verdict in verdicts},
        "failed": sum(not tensor["ok"] for tensor in tensors),
        "max_abs_err": finite(tally.largest_error),
        "mean_abs_err": finite(tally.absolute / max(changed.size, 1)),
        "num_exceed": int(tally.exceeding),
        "num_clipped": int(tally.clipped),
        "snr_db": finite(decibels(tally.expected_energy, tally.noise)),
        "worst": [t["name"] for t in sorted(tensors, key=_badness) if not t["equal"]][:_WORST_SHOWN],
        "tensors": tensors,
    }


def _badness(tensor: dict[str, Any]) -> tuple[bool, float]:
    return tensor["ok"], -np.inf if tensor["snr_db"] is None else tensor["snr_db"]


def _row(name: str, comparison: Comparison, expected: Weight | None, actual: Weight | None) -> dict[str, Any]:
    shape = next(weight.shape for weight in (expected, actual) if weight)
    formats = {"expected_format": _format(expected), "actual_format": _format(actual)}
    return {"name": name, "shape": list(shape), **formats, **comparison.to_dict()}


def _format(weight: Weight | None) -> str | None:
    if weight is None:
        return None
    if weight.scheme:
        return weight.scheme.format.name
    return weight.stored_as or (DTYPES[weight.dtype].name if weight.dtype in DTYPES else weight.dtype)


def _activation_warnings(matching: Matching) -> Iterator[str]:
    """These scales are no part of a weight's values, but a runtime computes with them."""
    differing = [
        pair.name
        for pair in matching.pairs
        if pair.expected.scheme
        and pair.actual.scheme
        and not _alike(_input_scale(pair.expected), _input_scale(pair.actual))
    ]
    for expected, actual in matching.components:
        if expected.layout and actual.layout:
            ours, theirs = _kv_scales(expected), _kv_scales(actual)
            differing += [name for name in ours | theirs if not _alike(ours.get(name), theirs.get(name))]
    if differing:
        yield (
            f"Activation or KV-cache scales differ, or are on one side only, in {len(differing)} places such as "
            f"{differing[0]}. The verdicts are about weights alone."
        )


@np.errstate(all="ignore")
def _input_scale(weight: Weight) -> Array | None:
    for field, entry in weight.stored if isinstance(weight, PackedWeight) else ():
        if field.part == "input_scale":
            return entry.read().astype(np.float32).ravel() ** (-1 if field.divides else 1)
    base = getattr(weight, "base", None)
    return None if base is None else _input_scale(base)


def _kv_scales(component: Component) -> dict[str, Array]:
    return {name: entry.read().astype(np.float32).ravel() for name, entry in component.contents.kv_scales.items()}


def _alike(ours: Array | None, theirs: Array | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)
