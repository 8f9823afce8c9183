"""Rows that are moved, joined or piled keep their values, and their codes where that is possible."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.codec.threads import Scratch
from narrowcast.formats.format import Scheme
from narrowcast.weights.rearranged import Gathered, GatheredColumns, Piled, Recomputed, turned
from narrowcast.weights.weight import ArrayWeight

from support import weight


def member(format, seed, rows=384):
    values = weight(rows, 256, seed=seed, dtype=np.float32, scale=1 + seed)
    if format is None:
        return ArrayWeight.of(f"member {seed}", values), values
    tensor = nc.quantize(values, format)
    own = replace(ArrayWeight.of(f"member {seed}", tensor), scheme=Scheme(tensor.format, "none"))
    return replace(own, parts=frozenset(tensor.parts)), tensor.dequantize()


def in_slabs(view):
    scratch = Scratch()
    slabs = [view.values(index, rows, scratch).copy() for index, rows in view.slabs(256 * 50)]
    return np.concatenate(slabs).reshape(view.shape)


@pytest.mark.parametrize(
    ("formats", "keeps_codes"),
    [
        ([None], False),
        (["nvfp4"], True),
        (["q4_k", "q4_k"], True),
        (["nvfp4", "nvfp4"], False),  # each has a tensor scale of its own
        (["q4_k", "q6_k"], False),
        (["fp8-block"], False),
    ],
)
@pytest.mark.parametrize("order", ["shuffled", "ends", "run"])
def test_gathered_rows(formats, keeps_codes, order):
    members, values = zip(*(member(format, seed) for seed, format in enumerate(formats)), strict=True)
    height = 384 * len(members)
    orders = {"shuffled": np.random.default_rng(0).permutation(height), "run": np.arange(3, height - 3)}
    picked = orders.get(order, np.array([height - 1, 0, height - 2, 1]))
    view = pickle.loads(pickle.dumps(Gathered.of(members, picked)))
    assert (view.scheme is not None) == keeps_codes
    np.testing.assert_array_equal(in_slabs(view), np.vstack(values)[picked])
    assert view.locate(0, 0, 7) == (f"member {picked[0] // 384}", [picked[0] % 384, 7])


def test_a_view_of_a_view_has_buffers_of_its_own():
    (base, values), order = member(None, 0), np.random.default_rng(0).permutation(384)
    back = Gathered.of([Gathered.of([base], order)], np.argsort(order))
    np.testing.assert_array_equal(in_slabs(back), values)


@pytest.mark.parametrize(("formats", "keeps_codes"), [(["nvfp4"] * 3, True), (["q8_0", None], False)])
def test_piled_matrices(formats, keeps_codes):
    members, values = zip(*(member(format, seed) for seed, format in enumerate(formats)), strict=True)
    view = Piled.of(members)
    assert (view.scheme is not None) == keeps_codes
    np.testing.assert_array_equal(in_slabs(view), np.stack(values))


def test_columns_and_transposes_are_decoded():
    (base, values), order = member("q8_0", 0), np.arange(256)[::-1]
    for view, expected in ((GatheredColumns.of([base], order), values[:, order]), (turned(base), values.T)):
        assert view.decoded
        np.testing.assert_array_equal(in_slabs(view), expected)


def test_what_decides_values_is_among_the_settings():
    base, _ = member(None, 0, rows=4)
    views = [Gathered.of([base], np.array(order)) for order in ([0, 2], [2, 0])]
    views += [Recomputed.of(base, base.shape, change) for change in ("x + 1", "x - 1")]
    assert len({tuple(view.settings()) for view in views}) == 4
