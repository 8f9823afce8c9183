"""Every native target gives the bytes of the NumPy definition."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast import kernels
from narrowcast.codec.encode import encode_rows
from narrowcast.codec.quantize import empty_tensor
from narrowcast.codec.scale_rules import SCALE_RULES, Encoding
from narrowcast.formats.bits import DENSE_TYPES
from narrowcast.formats.elements import ELEMENTS, ROUNDINGS
from narrowcast.formats.format import grid
from narrowcast.formats.registry import FORMATS
from narrowcast.kernels import reference
from narrowcast.kernels.spec import Coding
from narrowcast.layouts.registry import LAYOUTS, rows_for

from support import whole_blocks

NATIVE = [name for name in kernels.AVAILABLE if name != "reference"]


@st.composite
def matrices(draw):
    rows = draw(st.integers(1, 40))
    cols = draw(st.one_of(st.integers(1, 150), st.sampled_from([16, 32, 96, 128, 256, 544, 1024, 4224])))
    dtype = draw(st.sampled_from(list(DENSE_TYPES.values())))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    lowest, highest = (-26, 6) if dtype == np.float16 else (-140, 118)
    values = rng.standard_t(4, (rows, cols)).clip(-500, 500)
    if draw(st.booleans()):  # coarse values land on ties
        values = np.round(values * 8) / 8
    values *= 2.0 ** draw(st.one_of(st.integers(-8, 2), st.integers(lowest, highest)))
    values *= np.exp2(rng.integers(-draw(st.sampled_from([0, 20])), 1, (rows, 1)))
    values[rng.random(rows) < 0.1] = 0
    return values.astype(dtype)


@st.composite
def encodings(draw):
    format = draw(st.sampled_from([format for format in FORMATS.values() if not format.is_fitted]))
    if not format.fixed:
        size = draw(st.sampled_from([None, 16, 32, 20, (3, 24), (16, 64)])) if format.block[1] else None
        format = format.with_options(size, draw(st.sampled_from(["float32", "bfloat16", "float16", "ue8m0"])))
        if format.element.integer and format.block[0] and not format.scale_type.powers_of_two:
            format = replace(format, signed_scale=draw(st.booleans()))
    rules = SCALE_RULES if format.scale_type.powers_of_two else ("search", "max")
    return Encoding.of(format, draw(st.sampled_from(rules)), draw(st.sampled_from(ROUNDINGS)))


def outcome(target, work):
    with mock.patch.dict(os.environ, NARROWCAST_KERNELS=target):
        try:
            return work()
        except nc.NarrowcastError as error:
            return str(error)


@pytest.mark.parametrize("format", ["q4_0", "int4", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("tails", [1.5, 4, 100])
def test_a_search_loses_no_winner_by_its_short_cuts(format, tails):
    """The integers skip grids that clip too much, and E2M1 rounds by a table."""
    values = np.random.default_rng(0).standard_t(tails, (96, 1024)).clip(-500, 500)
    values[::2] = np.round(values[::2] * 4) / 4

    def work():
        return [part.tobytes() for part in nc.quantize(values.astype(np.float32), format).parts.values()]

    assert all(outcome(target, work) == outcome("reference", work) for target in NATIVE)


@settings(max_examples=600)
@given(matrices(), encodings())
def test_quantize_and_decode(values, encoding):
    def work():
        tensor = nc.quantize(values, encoding.format, scale_rule=encoding.scale_rule, rounding=encoding.rounding)
        return [part.tobytes() for part in tensor.parts.values()], tensor.dequantize(values.dtype).tobytes()

    expected = outcome("reference", work)
    for target in NATIVE:
        assert outcome(target, work) == expected, target


@settings(max_examples=200)
@given(st.data(), st.sampled_from([own for own in FORMATS.values() if own.is_fitted and own.fixed]), st.booleans())
def test_fitted_grids_and_their_blocks(data, format, is_weighted):
    values = data.draw(matrices())[:5]
    values = np.resize(values, (len(values), whole_blocks(format.name, values.shape[1] % 700 + 1)))
    importance = np.float32(np.random.default_rng(0).lognormal(0, 3, values.shape[1])) if is_weighted else None
    (field,) = rows_for(LAYOUTS["gguf"], format)[0].fields

    def work():
        blank = empty_tensor(format, values.shape)
        tensor = encode_rows(values, Encoding.of(format), blank.codes, blank.scales, importance=importance)
        stored = field.store(tensor, values.shape)
        loaded = field.load(stored, format, *values.shape)
        assert {k: v.tobytes() for k, v in loaded.items()} == {k: v.tobytes() for k, v in tensor.parts.items()}
        return stored.tobytes(), tensor.dequantize().tobytes()

    expected = outcome("reference", work)
    for target in NATIVE:
        assert outcome(target, work) == expected, target


@given(matrices(), st.sampled_from(["max", "search"]))
def test_dividing_tensor_scale(values, rule):
    encoding = Encoding.of(FORMATS["nvfp4"], rule)

    def work():
        blank = nc.quantize(np.zeros_like(values), "nvfp4")
        tensor = encode_rows(values, encoding, blank.codes, blank.scales, float(np.abs(values).max()), True)
        return [part.tobytes() for part in tensor.parts.values()], tensor.dequantize().tobytes()

    expected = outcome("reference", work)
    for target in NATIVE:
        assert outcome(target, work) == expected, target


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list(ELEMENTS.values())), st.sampled_from(list(DENSE_TYPES.values())))
def test_decoding_arbitrary_bytes(data, element, dtype):
    shape = data.draw(st.tuples(st.integers(1, 9), st.one_of(st.integers(1, 99), st.just(64))))
    block = data.draw(st.sampled_from([(1, 16), (1, 32), (4, 24), shape]))
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    codes = rng.integers(0, 256, (shape[0], -(-shape[1] * element.bits // 8)), np.uint8)
    steps = np.float32(rng.standard_normal(grid(block, *shape)) * 2.0 ** data.draw(st.integers(-30, 16)))
    zero_points = rng.integers(-8, 8, steps.shape, np.int8) if element.integer else None
    expected, actual = np.empty(shape, dtype), np.empty(shape, dtype)
    largest = reference.decode(codes, Coding(element, block), steps, zero_points, expected)
    for target in NATIVE:
        found = kernels.AVAILABLE[target].decode(codes, Coding(element, block), steps, zero_points, actual)
        np.testing.assert_equal(found, largest)
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def test_every_float16_is_read_exactly(each_kernels):
    values = np.arange(65536, dtype=np.uint16).view(np.float16)[:, None]
    np.testing.assert_array_equal(each_kernels.maxima(values, (1, 1)), np.abs(values.astype(np.float32)))


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize(
    ("block", "steps", "codes"),
    [((1, 16), (2, 1), (2, 16)), ((1, 16), (2, 2), (2, 15)), ((0, 16), (2, 2), (2, 16)), ((1, 3), (2, 11), (2, 16))],
)
def test_buffers_of_the_wrong_size_are_refused(target, block, steps, codes):
    values, coding = np.ones((2, 32), np.float32), Coding(ELEMENTS["e2m1"], block)
    with pytest.raises(ValueError, match=r"match|blocks"):
        kernels.AVAILABLE[target].encode(values, coding, np.ones(steps, np.float32), np.empty(codes, np.uint8))


def test_native_is_the_default_and_an_unknown_name_is_an_error(monkeypatch):
    monkeypatch.delenv("NARROWCAST_KERNELS", raising=False)
    assert kernels.active_name() == NATIVE[-1]
    monkeypatch.setenv("NARROWCAST_KERNELS", "sse9")
    with pytest.raises(nc.NarrowcastError, match=r"NARROWCAST_KERNELS.*baseline"):
        kernels.active()
