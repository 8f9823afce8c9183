"""The fused kernels of every instruction set, against the NumPy definition and float64 products."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import narrowcast as nc
from narrowcast import kernels
from narrowcast.formats.bits import DENSE_TYPES
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.kernels import linear

from support import BF16, weight, whole_blocks

TARGETS = [name for name in kernels.AVAILABLE if name != "reference"]
SHAPES = [(1, 1), (3, 17), (37, 127), (130, 576), (67, 1100), (10, 4096)]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    monkeypatch.setenv("NARROWCAST_KERNELS", request.param)
    return linear.active()


def span(array):
    assert array is None or array.flags.c_contiguous
    return None if array is None else (array.ctypes.data, array.nbytes)


def described(q):
    parts = tuple(span(getattr(q, name)) for name in linear.PARTS)
    return linear.form_of(q.format, *q.shape, "outer_scale" in q.divisors), parts


def type_index(array):
    return list(DENSE_TYPES.values()).index(array.dtype)


def multiply(target, q, x, bias=None, dtype=np.float32, threads=1):
    out = np.full((len(x), q.shape[0]), np.nan, dtype)
    given = (None, 0) if bias is None else (span(bias), type_index(bias))
    target.multiply(*described(q), len(x), span(x), type_index(x), *given, span(out), type_index(out), threads, 0)
    return out


def decode(target, q, dtype=np.float32, start=0):
    out = np.full((q.shape[0] - start, q.shape[1]), np.nan, dtype)
    target.decode(*described(q), start, len(out), span(out), type_index(out), 1, 0)
    return out


def assert_agrees(target, q):
    exact = q.dequantize()
    assert decode(target, q).tobytes() == exact.tobytes()
    assert decode(target, q, BF16, q.shape[0] // 2).tobytes() == exact[q.shape[0] // 2 :].astype(BF16).tobytes()
    # Inputs of bfloat16 may be multiplied in pairs.
    for tokens, dtype in itertools.product((1, 7), (np.float32, BF16)):
        x = weight(tokens, q.shape[1], seed=1, dtype=dtype, scale=1)
        bound = 2e-6 * (np.abs(x).astype(np.float64) @ np.abs(exact).T)
        assert (np.abs(multiply(target, q, x) - x.astype(np.float64) @ exact.T) <= bound).all()


# A layer rotates its inputs, and gives the kernels plain codes.
@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if not format.rotation])
def test_every_format_and_ragged_shape(target, format):
    for rows, cols in SHAPES:
        assert_agrees(target, nc.quantize(weight(rows, whole_blocks(format, cols)), format, scale_rule="max"))


@pytest.mark.parametrize("scale_type", ["bfloat16", "float16", "ue8m0"])
@pytest.mark.parametrize(("format", "block"), [("int4", 48), ("fp8-block", "7x16")])
def test_other_blocks_and_scale_types(target, format, block, scale_type):
    assert_agrees(target, nc.quantize(weight(45, 700), format, block_size=block, scale_type=scale_type))


@pytest.mark.parametrize(
    "element", ["e4m3", "e5m2", "e4m3fnuz", "int8", "e2m3", "e3m2", "e2m1", "int4", "int2", "int3"]
)
def test_every_finite_code(target, element):
    format = format_of(element, (1, None), "float32")
    codes = np.random.default_rng(0).integers(0, 256, (9, 960), np.uint8)
    if format.element.bits == 8:
        codes[~np.isfinite(format.element.values[codes])] = 0
    shape = 9, 960 * 8 // format.element.bits
    assert_agrees(target, nc.QuantizedTensor(format, shape, codes, np.full((9, 1), 0.37, np.float32)))


def test_zero_points_and_a_dividing_tensor_scale(target):
    q = nc.quantize(weight(33, 640), "int4", block_size=32)
    zero_points = np.random.default_rng(0).integers(-8, 8, q.scales.shape, np.int8)
    assert_agrees(target, replace(q, format=replace(q.format, zero_point=True), zero_points=zero_points))
    q = nc.quantize(weight(33, 640), "nvfp4")
    assert_agrees(target, replace(q, outer_scale=1 / q.outer_scale, divisors=frozenset(["outer_scale"])))


@pytest.mark.parametrize("dtype", DENSE_TYPES.values())
def test_the_sum_and_the_bias_are_rounded_once(target, dtype):
    q, x, bias = nc.quantize(weight(50, 200), "mxfp4"), weight(3, 200, dtype=dtype, scale=1), weight(50, dtype=dtype)
    wide = multiply(target, q, x) + bias.astype(np.float32)
    assert multiply(target, q, x, bias, dtype).tobytes() == wide.astype(dtype).tobytes()


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "int4", "affine4"])
def test_integer_products_stay_within_the_rounding_of_their_result(target, format):
    for rows, cols in SHAPES:
        q = nc.quantize(weight(rows, whole_blocks(format, cols)), format, scale_rule="max")
        exact, x = q.dequantize().astype(np.float64), weight(7, q.shape[1], seed=1, scale=1)
        x[1, ::9] *= 1000
        x[2] *= 2.0**-100
        expected, sizes = x.astype(np.float64) @ exact.T, np.abs(x.astype(np.float64))
        bound = 2.0**-8 * np.abs(expected) + 2.0**-14 * sizes.max(axis=1, keepdims=True) * np.linalg.norm(exact, axis=1)
        assert (np.abs(multiply(target, q, x, dtype=BF16).astype(np.float64) - expected) <= bound).all()


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "nvfp4", "q8_0"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_input_that_is_not_finite_shows_in_its_token_alone(target, format, value):
    q, x = nc.quantize(weight(9, 256), format), weight(2, 256, scale=1)
    x[0, 77] = value
    is_finite = np.isfinite(multiply(target, q, x, dtype=BF16).astype(np.float32))
    assert not is_finite[0].any() and is_finite[1].all()


def test_results_depend_on_neither_threads_nor_the_other_tokens(target):
    q, x = nc.quantize(weight(2100, 1024), "int8"), weight(5, 1024, scale=1)
    together = multiply(target, q, x, threads=3)
    assert together.tobytes() == np.vstack([multiply(target, q, token[None]) for token in x]).tobytes()


def test_arrays_of_the_wrong_size_are_refused(target):
    q = nc.quantize(weight(8, 64), "nvfp4")
    for broken in (replace(q, codes=q.codes[1:]), replace(q, scales=q.scales[1:])):
        with pytest.raises(ValueError, match="does not match"):
            multiply(target, broken, weight(1, 64))
    with pytest.raises(ValueError, match="does not match"):
        multiply(target, q, weight(1, 63))
    with pytest.raises(ValueError, match="too many tokens"):
        multiply(target, q, weight(33, 64))
    out = np.empty((5, 256), np.uint8)
    with pytest.raises(ValueError, match="no such rows"):
        target.decode(*described(q), 4, 5, span(out), 0, 1, 0)


def test_formats_that_the_kernels_do_not_take():
    assert linear.form_of(FORMATS["int4"].with_options(8), 4, 64, False) is None
    assert linear.form_of(format_of("e4m3", (1, 32), "float32", zero_point=True), 4, 64, False) is None
