"""Element types and MX scales, judged by gfloat and ml_dtypes."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from narrowcast.formats.bits import pack_bits, unpack_bits
from narrowcast.formats.elements import ELEMENTS
from narrowcast.kernels.spec import Coding


def _integer_info(bits):
    # gfloat describes OCP's INT8 as a fixed-point float; the same record serves four bits.
    return gfloat.FormatInfo(**{**vars(gfloat.formats.format_info_ocp_int8), "k": bits, "precision": bits})


JUDGES = {
    "e2m1": (gfloat.formats.format_info_ocp_e2m1, ml_dtypes.float4_e2m1fn),
    "e2m3": (gfloat.formats.format_info_ocp_e2m3, ml_dtypes.float6_e2m3fn),
    "e3m2": (gfloat.formats.format_info_ocp_e3m2, ml_dtypes.float6_e3m2fn),
    "e4m3": (gfloat.formats.format_info_ocp_e4m3, ml_dtypes.float8_e4m3fn),
    "e5m2": (gfloat.formats.format_info_ocp_e5m2, ml_dtypes.float8_e5m2),
    "int4": (_integer_info(4), ml_dtypes.int4),
    "int8": (_integer_info(8), np.int8),
}
MODES = {
    "rint": gfloat.RoundMode.TiesToEven,
    "round": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
}
ONE = np.ones((1, 1), np.float32)


def every_bfloat16():
    values = np.arange(65536, dtype=np.uint16).view(ml_dtypes.bfloat16)
    return values[~np.isnan(values.astype(np.float32))]  # the NaNs are refused; see the test below


def midpoints(element):
    """Every tie and every representable value, each with its two float32 neighbours."""
    values = np.unique(element.values[np.isfinite(element.values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    return np.concatenate([points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))])


def encode(kernels, values, element, rounding):
    codes = np.empty((1, -(-values.size * element.bits // 8)), np.uint8)
    kernels.encode(values[None], Coding(element, (1, values.size), rounding), ONE, codes)
    return unpack_bits(codes, element.bits, values.size)[0]


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("name", JUDGES)
def test_rounding_agrees_with_gfloat(each_kernels, name, rounding):
    element, info = ELEMENTS[name], JUDGES[name][0]
    unit = 2.0 ** (element.bits - 2) if element.integer else 1.0
    for values in (every_bfloat16(), midpoints(element)):
        scaled = values.astype(np.float64) / unit
        if element.integer:  # gfloat saturates by magnitude, which two's complement does not
            scaled = np.clip(scaled, info.min, info.max)
        expected = gfloat.round_ndarray(info, scaled, MODES[rounding], sat=not element.integer) * unit
        if element.integer:
            expected[scaled == info.min] = info.min * unit
        np.testing.assert_array_equal(element.values[encode(each_kernels, values, element, rounding)], expected)


@pytest.mark.parametrize("name", JUDGES)
def test_codes_agree_with_ml_dtypes(each_kernels, name):
    element, dtype = ELEMENTS[name], JUDGES[name][1]
    for values in (every_bfloat16(), midpoints(element)):
        clipped = np.clip(values.astype(np.float32), element.lowest, element.highest)  # ml_dtypes does not saturate
        if element.integer:
            expected = (np.rint(clipped).astype(dtype).astype(int) + element.bias) % 2**element.bits
        else:
            expected = clipped.astype(dtype).view(np.uint8)
        np.testing.assert_array_equal(encode(each_kernels, values, element, "rint"), expected)


def test_every_bfloat16_nan_is_refused(each_kernels):
    for bits in [*range(0x7F80, 0x8000), *range(0xFF80, 0x10000)]:
        with pytest.raises(nc.NarrowcastError, match=r"at \[0, 1\]"):
            nc.quantize(np.array([[0x3F80, bits]], np.uint16).view(ml_dtypes.bfloat16), "mxfp4")


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e4m3fnuz"])
def test_every_code_decodes_as_ml_dtypes_does(each_kernels, name):
    element = ELEMENTS[name]
    dtype = JUDGES[name][1] if name in JUDGES else ml_dtypes.float8_e4m3fnuz
    codes = np.arange(2**element.bits, dtype=np.uint8)[None]
    out = np.empty(codes.shape, np.float32)
    each_kernels.decode(pack_bits(codes, element.bits), Coding(element, codes.shape), ONE, None, out)
    np.testing.assert_array_equal(out, codes.view(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("mxfp8", gfloat.formats.format_info_mxfp8_e4m3),
        ("mxfp6-e2m3", gfloat.formats.format_info_mxfp6_e2m3),
        ("mxfp6-e3m2", gfloat.formats.format_info_mxfp6_e3m2),
        ("mxfp4", gfloat.formats.format_info_mxfp4_e2m1),
    ],
)
def test_floor_rule_is_ocp_mx(name, info):
    rng = np.random.default_rng(0)
    blocks = (rng.standard_t(4, (24, 32)) * np.exp2(rng.integers(-130, 100, (24, 1)))).astype(np.float32)
    expected = [gfloat.quantize_block(info, row.astype(np.float64), gfloat.compute_scale_amax) for row in blocks]
    np.testing.assert_array_equal(nc.quantize(blocks, name, scale_rule="floor").dequantize(), np.float32(expected))
