"""`compare_weights`: its verdicts and figures, and the comparing cases that break other tools."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast.formats.format import TENSOR
from narrowcast.formats.registry import FORMATS, format_of

from support import BF16, to_torch, weight, whole_blocks

W = weight(128, 512)
E8M0 = ml_dtypes.float8_e8m0fnu


def mxfp4(code, exponent):
    codes = np.full((1, 16), code * 0x11, np.uint8)
    return nc.QuantizedTensor(FORMATS["mxfp4"], (1, 32), codes, np.uint8([[exponent]]).view(E8M0))


def gptq(values, format):
    """Textbook GPTQ on correlated inputs, with the scales of plain rounding."""
    plain, rng, (_, cols) = nc.quantize(values, format), np.random.default_rng(0), values.shape
    inputs = rng.normal(size=(4 * cols, cols)) + rng.normal(size=(4 * cols, 64)) @ rng.normal(size=(64, cols)) / 3
    hessian = inputs.T @ inputs
    upper = np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(cols))).T
    height, width = plain.format.block_shape(*values.shape)
    steps, rest, codes = plain.steps().repeat(height, 0), values.astype(np.float64), np.zeros(values.shape, np.uint8)
    table = np.nan_to_num(plain.format.element.values, nan=1e9)
    for column in range(cols):
        step = steps[:, column // width]
        codes[:, column] = np.abs(rest[:, column, None] / step[:, None] - table).argmin(axis=1)
        error = (rest[:, column] - table[codes[:, column]] * step) / upper[column, column]
        rest[:, column:] -= np.outer(error, upper[column, column:])
    return replace(plain, codes=codes if plain.format.element.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4)


def test_the_figures_are_those_of_plain_arithmetic(each_kernels):
    q = nc.quantize(W, "nvfp4")
    error = q.dequantize().astype(np.float64) - W.astype(np.float64)
    found = nc.compare_weights(W, q)
    assert (found.verdict, found.ok, found.equal, found.num_exceed) == ("within-rounding", True, False, 0)
    assert found.max_abs_err == pytest.approx(np.abs(error).max())
    assert found.mean_abs_err == pytest.approx(np.abs(error).mean(), rel=1e-5)
    assert found.snr_db == pytest.approx(10 * np.log10(np.square(W.astype(np.float64)).sum() / np.square(error).sum()))
    assert not nc.compare_weights(W, q, exact=True)


@pytest.mark.parametrize("rounding", ["rint", "round", "floor"])
def test_no_false_alarm_between_any_two_formats(rounding):
    sides = [
        W,
        *(nc.quantize(W, name, rounding="rint" if own.is_fitted else rounding) for name, own in FORMATS.items()),
    ]
    sides += [nc.quantize(W, "mxfp4", scale_rule=rule) for rule in ("floor", "ceil")]
    assert [(a, b) for a in sides for b in sides if not nc.compare_weights(a, b, threads=1).ok] == []


@pytest.mark.parametrize("name", FORMATS)
def test_no_false_alarm_at_any_size_or_magnitude(name):
    for shape, scale in (((1, 1), 1), ((130, 100), 1e-7), ((2, 3, 40), 1e3), ((9, 64), 0)):
        values = weight(*shape[:-1], whole_blocks(name, shape[-1]), scale=scale, dtype=np.float32)
        if name == "nvfp4-bare" and scale in (1e-7, 1e3):  # beyond its range: zeros, which is an alarm, or a refusal
            continue
        q = nc.quantize(values, name)
        assert nc.compare_weights(values, q).ok, shape
        assert nc.compare_weights(q, q).verdict == "identical"
        assert nc.compare_weights(q.dequantize(), q).verdict == "same-values"
        assert nc.compare_weights(q, q.dequantize("bfloat16")).ok


def test_no_false_alarm_where_every_value_rounds_the_same_way():
    ternary = np.random.default_rng(0).integers(-1, 2, (64, 128)).astype(np.float32)
    for values in (ternary * 1.2, np.full((64, 128), 1.2, np.float32)):
        assert nc.compare_weights(values, nc.quantize(values, "mxfp4")).ok
        assert nc.compare_weights(nc.quantize(values, "fp8"), nc.quantize(values, "mxfp4")).ok


def test_one_block_has_several_encodings():
    found = nc.compare_weights(mxfp4(2, 127), mxfp4(4, 126), exact=True)
    assert (found.verdict, found.ok, found.equal) == ("same-values", True, True)


def test_fnuz_with_a_doubled_scale_is_the_same():
    def fp8(element, codes, scale):
        return nc.QuantizedTensor(
            format_of(element, TENSOR, "float32"), (1, 3), np.uint8([codes]), np.float32([[scale]])
        )

    plain = fp8("e4m3", [0x80, 0x7E, 0x38], 1)
    assert nc.compare_weights(plain, fp8("e4m3fnuz", [0, 0x7E, 0x38], 2)).verdict == "same-values"
    assert nc.compare_weights(np.float32([[0, 448, 1]]), plain).equal
    assert nc.compare_weights(plain, fp8("e4m3fnuz", [0, 0x7E, 0x38], 4)).cause == "fnuz"


def test_the_nibble_order_of_one_byte():
    high_first = nc.QuantizedTensor(FORMATS["mxfp4"], (1, 2), np.uint8([[0x12]]), np.uint8([[127]]).view(E8M0))
    assert nc.compare_weights(np.float32([[0.5, 1]]), high_first).cause == "nibbles-swapped"


def test_clipped_values_are_counted_apart_up_to_a_point():
    values = np.float32([[500] + [1] * 31])
    q = nc.quantize(values, "mxfp8", scale_rule="floor")
    found = nc.compare_weights(values, q)
    assert (found.ok, found.num_clipped, found.num_exceed, found.max_abs_err) == (True, 1, 0, 52)
    values[0, 0] = 5000
    assert (nc.compare_weights(values, q).ok, nc.compare_weights(values, q).num_exceed) == (False, 1)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4-dualscale"])
@pytest.mark.parametrize("factor", [0.95, 1.05])
def test_an_fp4_scale_five_percent_off_is_inside_the_bound_and_still_caught(name, factor):
    q = nc.quantize(W, name)
    wrong = replace(q, outer_scale=q.outer_scale * np.float32(factor))
    found = nc.compare_weights(W, wrong, allow_tuned=True)
    assert (found.ok, found.num_exceed, found.cause) == (False, 0, "constant-factor")
    assert float(found.detail.split()[3]) == pytest.approx(factor, abs=0.005)
    assert found.num_misrounded > W.size / 50
    assert nc.compare_weights(q, wrong).cause == "constant-factor"


def test_one_float_scale_five_percent_off():
    q = nc.quantize(W, "int4")
    q.scales[77, 2] *= 1.05
    found = nc.compare_weights(W, q, allow_tuned=True)
    assert not found.ok and "row 77" in found.detail


def test_a_doubled_fp4_scale_between_two_quantizations():
    doubled = nc.quantize(W.astype(np.float32) * 2, "mxfp4")
    assert nc.compare_weights(nc.quantize(W, "nvfp4"), doubled).cause == "constant-factor"


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4", "fp8-channel", "int8-channel"])
def test_gptq_is_tuned(name):
    values = W[:64, :256]
    tuned = gptq(values, name)
    assert (nc.compare_weights(values, tuned).verdict, nc.compare_weights(values, tuned).ok) == ("tuned", False)
    assert nc.compare_weights(values, tuned, allow_tuned=True).ok
    assert nc.compare_weights(nc.quantize(values, name), tuned, allow_tuned=True).ok
    assert not nc.compare_weights(W[64:, :256], tuned, allow_tuned=True).ok
    assert nc.compare_weights(values.astype(np.float32) * 3, tuned, allow_tuned=True).cause == "constant-factor"
    if tuned.format.element.bits == 4:
        swapped = replace(tuned, codes=tuned.codes << 4 | tuned.codes >> 4)
        assert nc.compare_weights(values, swapped, allow_tuned=True).cause == "nibbles-swapped"


@pytest.mark.parametrize(
    ("expected", "actual", "verdict"),
    [
        (np.int64([2**60 + 1]), np.int64([2**60]), "different"),
        (np.int32([2**24 + 1]), np.float32([2**24]), "different"),
        (np.int64([2**53 + 1]), np.float64([2**53]), "different"),
        (np.int64([2**63 - 1]), np.float64([2.0**63]), "different"),
        (np.uint64([2**64 - 1]), np.int64([-1]), "different"),
        (np.float64([1 + 1e-12]), np.float64([1]), "different"),
        (np.int8([3, -4]), np.int64([3, -4]), "same-values"),
        (np.array([True]), np.array([True]), "identical"),
        (np.complex64([1j]), np.complex64([-1j]), "different"),
        (np.float32([np.nan]), np.float32([np.nan]), "different"),
        (np.float64([np.nan]), np.float64([np.nan]), "different"),
        (np.float32([-np.inf, 0]), np.float16([-np.inf, -0.0]), "same-values"),
        (np.float32([np.inf]), np.float32([-np.inf]), "different"),
        (np.float32([1e-45]), np.float32([0]), "different"),
        (np.float32([3e38]), np.float32([-3e38]), "different"),
        (np.float32([1.001]), np.float32([1.001]).astype(BF16), "different"),
        (np.float32(2), np.float32(2), "identical"),
        (np.zeros((0, 3)), np.zeros((0, 3)), "identical"),
        (np.zeros((2, 3)), np.zeros((3, 2)), "reshaped"),
        (np.zeros((1, 4)), np.zeros(4), "reshaped"),
        (W, W.astype(np.float32), "same-values"),
    ],
)
def test_dense_against_dense_is_exact(expected, actual, verdict):
    found = nc.compare_weights(expected, actual, allow_tuned=True)
    assert (found.verdict, found.ok) == (verdict, verdict in ("identical", "same-values"))
    assert verdict != "different" or (found.num_exceed == 1 and found.max_abs_err != 0)


@pytest.mark.parametrize("shape", [(3 << 20,), (1100, 4096), (64, 32, 3, 3)])
def test_the_last_value_of_any_shape_counts(shape):
    expected, actual = np.ones(shape, BF16), np.ones(shape, BF16)
    actual.flat[-1] = 3
    found = nc.compare_weights(to_torch(expected), torch.nn.Parameter(to_torch(actual)))
    assert (found.num_exceed, found.max_abs_err, found.numel) == (1, 2, expected.size)


def test_wide_types_lose_nothing_against_a_quantized_weight():
    q = nc.quantize(W, "fp8")
    values = q.dequantize().astype(np.float64)
    assert nc.compare_weights(values, q).equal
    assert not nc.compare_weights(values * (1 + 1e-12), q, exact=True).ok
    assert nc.compare_weights(q, values + 1j).verdict == "different"


def test_a_failure_says_no_more_than_is_known():
    wide = weight(64, 64, dtype=np.float32)
    assert nc.compare_weights(wide, wide.astype(BF16)).cause == "narrowed"
    assert nc.compare_weights(wide, (wide * 1.002).astype(BF16)).cause == "changed"
    assert nc.compare_weights(np.arange(9), np.arange(9)[::-1]).cause == "changed"  # both look like bare codes
    vector = np.ones(3 << 20, BF16)
    other = vector.copy()
    other[-1] = 3
    assert nc.compare_weights(vector, other).detail.startswith("1 of 3,145,728 values differ")  # it has no rows


def test_a_verdict_that_a_flag_decides_names_the_flag():
    values = W[:64, :256]
    assert "--exact" in nc.compare_weights(values, nc.quantize(values, "fp8"), exact=True).detail
    assert "--allow-tuned" in nc.compare_weights(values, gptq(values, "int4")).detail


def test_no_false_alarm_under_a_producers_least_scale():
    values = W.astype(np.float32)
    values[5, :128] = 4e-6
    q = nc.quantize(values, "int4", scale_type="float32")
    q.scales[5, 0], q.codes[5, :64] = 1e-5, nc.quantize(values * 0, "int4").codes[5, :64]
    assert nc.compare_weights(values, q).ok


def test_nan_and_zeros_are_named():
    q = nc.quantize(W, "fp8-block")
    assert nc.compare_weights(W, replace(q, codes=q.codes * 0, scales=q.scales * 1e9)).cause == "zeros"
    q.codes[3, 3] = 0x7F
    found = nc.compare_weights(q, q)
    assert (found.ok, found.cause, found.num_exceed, found.to_dict()["max_abs_err"]) == (False, "not-finite", 1, None)


def test_smoothing_and_reordered_groups():
    rng, q = np.random.default_rng(0), nc.quantize(W, "int8", rounding="floor")
    smoothing = rng.uniform(0.1, 10, (1, 512)).astype(np.float32)
    assert nc.compare_weights(W * smoothing, replace(q, smoothing=smoothing)).verdict == "within-rounding"
    order, q = rng.permutation(512), nc.quantize(W, "q8_0")
    shuffled = replace(q, codes=q.codes[:, order], group_index=order[None] // 32)
    assert nc.compare_weights(W[:, order], shuffled).verdict == "within-rounding"
    assert not nc.compare_weights(W[:, order], replace(shuffled, group_index=None)).ok


def test_bad_arguments():
    for arguments in (("text", W), (W, None), (W, torch.empty(2, device="meta"))):
        with pytest.raises(nc.NarrowcastError, match="Cannot compare"):
            nc.compare_weights(*arguments)
    with pytest.raises(ValueError, match="--exact"):
        nc.compare_weights(W, W, exact=True, allow_tuned=True)
