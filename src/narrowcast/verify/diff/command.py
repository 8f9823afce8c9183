"""`narrowcast.diff_checkpoints`: two checkpoints, by value."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from narrowcast.checkpoint.source import Component, Source, open_source
from narrowcast.codec.threads import Progress, thread_count
from narrowcast.errors import FaultError, counted
from narrowcast.findings import ZERO_FILLED, no_tensors
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location
from narrowcast.layouts.packed import packed_source
from narrowcast.layouts.registry import get_layout
from narrowcast.verify.diff import page
from narrowcast.verify.diff.pairing import Matching, match_sources
from narrowcast.verify.diff.summary import report
from narrowcast.verify.diff.transforms import bring_into_one_basis
from narrowcast.verify.diff.verdicts import Standard
from narrowcast.weights.weight import Weight


def diff_checkpoints(
    a: Location,
    b: Location,
    *,
    exact: bool = False,
    allow_tuned: bool = False,
    html: Location | None = None,
    from_layout: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Compare `b` with the expected `a`, and return the document that `narrowcast diff --json` prints."""
    standard, count = Standard(exact, allow_tuned), thread_count(threads)
    layout = None if from_layout is None else get_layout(from_layout).name
    expected, actual = _open(a, layout), _open(b, layout)
    target = None if html is None else page.destination(html, [*expected.paths, *actual.paths])
    notes = bring_into_one_basis(expected.fetch(), actual.fetch())
    matching = match_sources(expected, actual)
    matching.warnings += notes
    matching.warnings += [*map(str, expected.faults + actual.faults), *_activation_warnings(matching)]
    document = {"expected": expected.label, "actual": actual.label, **report(matching, standard, count, progress)}
    # Two copies of one cut download agree in every value.
    cut = [fault.subject for fault in expected.faults + actual.faults if fault.code == ZERO_FILLED]
    document |= {"ok": document["ok"] and not cut, "cut_files": list(dict.fromkeys(cut))}
    if target:
        page.write(target, document)
    return document


def _open(src: Location, from_layout: str | None) -> Source:
    """`from_layout` is for whichever side cannot be read without it."""
    source = open_source(src)
    if from_layout and any(fault.fatal for fault in source.faults):
        source = open_source(src, from_layout)
    if not any(component.weights for component in source.require_sound().components):
        raise FaultError(no_tensors(source.label))
    return source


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
            "Activation or KV-cache scales differ, or are on one side only, in "
            f"{counted(len(differing), 'place')}, such as {differing[0]}. The verdicts are about weights alone."
        )


@np.errstate(all="ignore")
def _input_scale(weight: Weight) -> Array | None:
    packed = packed_source(weight)
    for field, entry in packed.stored if packed else ():
        if field.part == "input_scale":
            return entry.read().astype(np.float32).ravel() ** (-1 if field.divides else 1)
    return None


def _kv_scales(component: Component) -> dict[str, Array]:
    return {name: entry.read().astype(np.float32).ravel() for name, entry in component.contents.kv_scales.items()}


def _alike(ours: Array | None, theirs: Array | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)
