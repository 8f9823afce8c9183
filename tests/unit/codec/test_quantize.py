import ml_dtypes
import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast.codec import quantize
from narrowcast.formats.registry import FORMATS

from support import BF16, relative_error, to_torch, weight, whole_blocks


def exponent_bytes(maxima, format, rule):
    values = np.zeros((len(maxima), 32), np.float32)
    values[:, 0] = maxima
    return nc.quantize(values, format, scale_rule=rule).scales.view(np.uint8).ravel().tolist()


@pytest.mark.parametrize(("shape", "grid"), [((576, 256), (5, 2)), ((1, 1), (1, 1))])
def test_partial_blocks_keep_the_shape_and_a_2d_grid(shape, grid):
    values = weight(*shape)
    tensor = nc.quantize(values, "fp8-block")
    assert (tensor.shape, tensor.codes.shape, tensor.scales.shape) == (shape, shape, grid)
    assert relative_error(tensor.dequantize(), values) < 0.03


BARE = "nvfp4-bare"  # its E4M3 scales alone have little range, and three bits of precision


def has_float16_scales(name):
    return FORMATS[name].scale_type.name == "float16" or FORMATS[name].scale_type.integer


@pytest.mark.parametrize("rule", ["max", "search"])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("corner", [0, 1])
def test_zero_blocks(format, rule, corner):
    values = np.zeros((256, 256), BF16)
    values[0, 0] = corner
    tensor = nc.quantize(values, format, scale_rule=rule)
    for scales in (tensor.scales, *([] if tensor.outer_scale is None else [tensor.outer_scale])):
        assert np.isfinite(scales.astype(np.float32)).all()
        assert tensor.format.is_fitted or (scales.astype(np.float32) != 0).all()  # no runtime divides by those
    found, expected = tensor.dequantize(), values.astype(np.float32)
    if corner and (tensor.format.element.table or tensor.format.minima):  # a grid of theirs need not have a zero
        assert np.abs(found[0, 1:32]).max() < (0.01 if tensor.format.element.table else 0.001)
        found[0, 1:32] = 0
    np.testing.assert_allclose(found, expected, rtol=2**-4 if format == BARE else 2e-3)


def test_no_nvfp4_scale_byte_is_nan():
    values = np.float32([[0] * 16 + [0.5] * 16])
    assert not {0x7F, 0xFF} & set(nc.quantize(values, "nvfp4").scales.view(np.uint8).ravel().tolist())


def test_tiny_float16_weights_stay_finite():
    values = np.float16([[0, 0, 0.001, 0.001]])
    np.testing.assert_allclose(nc.quantize(values, "fp8-tensor").dequantize(), values, rtol=1e-6)


@pytest.mark.parametrize("format", [name for name in FORMATS if not has_float16_scales(name) and name != BARE])
@pytest.mark.parametrize("magnitude", [1e-4, 1e-7, 1e4])
def test_error_does_not_depend_on_magnitude(format, magnitude):
    values = weight(64, 256, scale=magnitude / 4, dtype=np.float16)
    at_one = values.astype(np.float32) * 2.0 ** -round(np.log2(magnitude))
    errors = [relative_error(nc.quantize(given, format).dequantize(), given) for given in (values, at_one)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("rounding", "given", "expected"),
    [
        ("rint", [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [0, 1, 1, 2, 2, 4, 4]),
        ("round", [0.25, 2.5, -2.5, 5, -0.1], [0.5, 3, -3, 6, 0]),
        ("floor", [0.25, 2.5, -2.5, 5, -0.1], [0, 2, -3, 4, -0.5]),
    ],
)
def test_fp4_ties(rounding, given, expected):
    tensor = nc.quantize(np.float32([given]), "mxfp4", scale_rule="floor", rounding=rounding)
    assert tensor.dequantize().tolist() == [expected]


@pytest.mark.parametrize(("rule", "scale", "value"), [("max", 2, 512), ("floor", 1, 448)])
def test_mx_maximum_of_500(rule, scale, value):
    tensor = nc.quantize(np.float32([[500] + [0] * 31]), "mxfp8", scale_rule=rule)
    assert (float(tensor.scales[0, 0]), tensor.dequantize()[0, 0]) == (scale, value)


@pytest.mark.parametrize(
    ("rule", "fp4", "fp8"),
    [
        ("floor", [125, 125, 125, 125], [119, 119, 119, 119]),
        ("ceil", [126, 126, 126, 126], [120, 120, 120, 120]),
        ("max", [125, 126, 126, 126], [119, 119, 119, 120]),
        ("even", [125, 125, 126, 126], [119, 119, 119, 119]),
    ],
)
def test_mx_rules_give_torchaos_bytes(rule, fp4, fp8):
    maxima = [1.25, 1.625, 1.75, 1.875]
    assert (exponent_bytes(maxima, "mxfp4", rule), exponent_bytes(maxima, "mxfp8", rule)) == (fp4, fp8)


def test_a_value_just_above_a_power_of_two_rounds_up():
    assert exponent_bytes([2.0**20, np.nextafter(np.float32(2**20), np.float32(np.inf))], "mxfp4", "ceil") == [145, 146]


@pytest.mark.parametrize("format", FORMATS)
def test_search_never_loses_to_max(format):
    values = weight(64, 512)
    found = {rule: nc.quantize(values, format, scale_rule=rule).dequantize() for rule in ("search", "max")}
    assert relative_error(found["search"], values) <= relative_error(found["max"], values)


def test_fp8_is_a_division_and_one_rounding():
    values = weight(32, 100).astype(np.float32)
    scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(448)
    tensor = nc.quantize(values, "FP8_Channel")
    np.testing.assert_array_equal(tensor.scales, scales)
    np.testing.assert_array_equal(tensor.codes, (values / scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_magnitudes_decode_finite(format):
    values = np.float32([[3.3e38, -3.3e38] * 128, [1e-45, -1e-44] * 128])
    if has_float16_scales(format):
        with pytest.raises(nc.NarrowcastError, match="larger scale than float16"):
            nc.quantize(values, format)
    elif format == BARE or FORMATS[format].minima:  # a range of twice the largest float32 has no step
        with pytest.raises(nc.NarrowcastError, match="needs a larger scale"):
            nc.quantize(values, format)
    elif FORMATS[format].rotation:
        with pytest.raises(nc.NarrowcastError, match="overflow float32 when they are rotated"):
            nc.quantize(values, format)
    else:
        assert np.isfinite(nc.quantize(values, format).dequantize()).all()


@pytest.mark.parametrize("format", FORMATS)
def test_bytes_do_not_depend_on_slabs_threads_or_stacking(format, monkeypatch):
    values = weight(2, 300, whole_blocks(format, 544)) * np.array([1, 4], BF16)[:, None, None]
    whole = [nc.quantize(matrix, format, scale_rule="search", threads=1) for matrix in values]
    monkeypatch.setattr(quantize, "SLAB_VALUES", 3000)
    stack = nc.quantize(values, format, scale_rule="search", threads=3)
    for name, part in stack.parts.items():
        assert part.tobytes() == np.stack([getattr(matrix, name) for matrix in whole]).tobytes()
    np.testing.assert_array_equal(stack.dequantize(), [matrix.dequantize() for matrix in whole])


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_torch_tensors_and_strided_arrays(dtype):
    values = weight(64, 32, dtype=dtype)
    expected = nc.quantize(values.T.copy(), "nvfp4")
    for given in (values.T, to_torch(values).requires_grad_().T):
        assert nc.quantize(given, "nvfp4").codes.tobytes() == expected.codes.tobytes()
    assert expected.dequantize(torch.bfloat16).dtype == expected.dequantize(BF16).dtype == BF16
    assert (expected.format.name, expected.shape, expected.nbytes) == ("nvfp4", (32, 64), 1024 + 128 + 4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused_with_their_position(format, bad, monkeypatch):
    monkeypatch.setattr(quantize, "SLAB_VALUES", 64)
    values = weight(2, 200, whole_blocks(format, 64))
    values[1, 150, 7] = bad
    with pytest.raises(ValueError, match=r"\[1, 150, 7\]") as caught:
        nc.quantize(values, format)
    assert isinstance(caught.value, nc.NarrowcastError)


@pytest.mark.parametrize(
    ("values", "format", "options", "message"),
    [
        (weight(8), "fp8", {}, "shape"),
        (weight(0, 8), "fp8", {}, "empty"),
        (np.ones((2, 2), np.int8), "fp8", {}, "int8 values"),
        (np.ones((2, 2), ml_dtypes.float8_e5m2), "fp8", {}, "float8_e5m2 values"),
        (weight(2, 2), "nvpf4", {}, "Did you mean 'nvfp4'"),
        (weight(2, 2), "nvfp4", {"scale_rule": "floor"}, "power of two"),
        (weight(2, 2), "mxfp4", {"block_size": 16}, "always has blocks of 32"),
        (weight(2, 2), "mxfp4", {"scale_type": "float32"}, "always has ue8m0"),
        (weight(2, 2), "fp8", {"block_size": 16}, "no blocks"),
        (weight(2, 2), "fp8-block", {"block_size": 0}, "positive"),
        (weight(2, 2), "int4", {"block_size": 3}, "inside a byte"),
        (weight(2, 2), "fp8", {"rounding": "up"}, "rounding mode"),
        (weight(2, 2), "fp8", {"threads": 0}, "threads"),
    ],
)
def test_bad_arguments(values, format, options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize(values, format, **options)


def test_decoding_never_overflows_in_silence():
    with pytest.raises(nc.NarrowcastError, match="too large for float16"):
        nc.quantize(np.float32([[1e6, 1]]), "fp8").dequantize("float16")


def test_a_registered_format():
    nc.register_format("MXFP4_16", element="e2m1", block=(1, 16), scale_type="ue8m0")
    values = weight(8, 64)
    tensor = nc.quantize(values, "mxfp4-16")
    assert tensor.scales.shape == (8, 4)
    halves = np.pad(values.reshape(-1, 16), [(0, 0), (0, 16)])
    np.testing.assert_array_equal(
        tensor.dequantize().reshape(-1, 16), nc.quantize(halves, "mxfp4").dequantize()[:, :16]
    )
    with pytest.raises(nc.NarrowcastError, match="taken"):
        nc.register_format("nvfp4", element="e2m1", block=(1, 16))
