"""Each known mistake, planted in every format where it can occur, is caught and named."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast.formats.bits import pack_bits, unpack_bits
from narrowcast.formats.elements import ELEMENTS
from narrowcast.formats.registry import FORMATS

from support import BF16, weight, whole_blocks

SIZE, HEAD = 384, 64  # at 256, NVFP4's swizzle would be its own inverse


def source(seed, format="fp8-block"):
    """With gains by row and column, as trained weights have."""
    rng, size = np.random.default_rng(seed), whole_blocks(format, SIZE)
    gains = rng.lognormal(0, 0.4, (size, 1)) * rng.lognormal(0, 0.3, size)
    return (weight(size, size, seed=seed, dtype=np.float32) * gains).astype(BF16)


def tile_offsets(scales):
    """The published formula, which shares nothing with our swizzle."""
    r, c = np.indices(scales.shape)
    return (r // 128 * (scales.shape[1] // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzled(w, q):
    return replace(q, scales=q.scales.ravel()[tile_offsets(q.scales).ravel().argsort()].reshape(q.scales.shape))


def as_stored(q, scales):
    return replace(q, scales=scales.astype(q.scales.dtype))


def inverted(w, q):
    if q.outer_scale is not None:
        return replace(q, outer_scale=1 / q.outer_scale)
    return as_stored(q, 1 / q.scales.astype(np.float32))


def times(factor):
    def plant(w, q):
        if q.outer_minimum is not None:
            q = replace(q, outer_minimum=q.outer_minimum * np.float32(factor))
        elif q.minima is not None:
            q = replace(q, minima=(q.minima.astype(np.float32) * factor).astype(q.minima.dtype))
        if q.outer_scale is not None:
            return replace(q, outer_scale=q.outer_scale * np.float32(factor))
        return as_stored(q, q.scales.astype(np.float32) * factor)

    return plant


def rotary(rows, halves):
    return rows.reshape(-1, *halves, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def wrong_block(w, q):
    bits = q.format.element.bits
    codes = unpack_bits(q.codes, bits, q.shape[1]).copy()
    codes[200, 32:48] = codes[17, 96:112]
    return replace(q, codes=pack_bits(codes, bits))


def stale(w, q):
    return nc.quantize(w.astype(np.float32) * np.random.default_rng(9).normal(1, 0.05, w.shape), q.format)


def anywhere(format):
    return True


def has_scales_apart(format):
    """Those of fitted grids lie inside GGUF's blocks, where no layout turns or moves them."""
    return not format.is_fitted


def has_float_scale(format):
    return format.outer is not None or format.scale_type.dtype.itemsize > 1


def has_byte_scales(format):
    return format.scale_type.dtype.itemsize == 1 and has_scales_apart(format)


def is_fp8(format):
    return format.element.name == "e4m3"


MISTAKES = {
    "nibbles-swapped": (lambda f: f.element.bits == 4, lambda w, q: replace(q, codes=q.codes << 4 | q.codes >> 4)),
    "scales-swizzled": (has_byte_scales, swizzled),
    "scales-not-swizzled": (has_byte_scales, lambda w, q: replace(q, scales=q.scales.ravel()[tile_offsets(q.scales)])),
    "scale-inverted": (lambda f: has_scales_apart(f) and f.name != "nvfp4-bare", inverted),
    "scale-not-applied": (has_scales_apart, lambda w, q: as_stored(q, np.ones(q.scales.shape))),
    "scale-not-applied outer": (
        lambda f: f.outer and has_scales_apart(f),
        lambda w, q: replace(q, outer_scale=np.ones_like(q.outer_scale)),
    ),
    "constant-factor 4": (anywhere, times(4)),
    "constant-factor 1/2": (lambda f: not is_fp8(f), times(0.5)),
    "constant-factor 1.05": (has_float_scale, times(1.05)),
    "constant-factor 0.95": (has_float_scale, times(0.95)),
    "transposed": (anywhere, lambda w, q: nc.quantize(w.T, q.format)),
    "qk-permuted": (anywhere, lambda w, q: nc.quantize(rotary(w, (2, HEAD // 2)), q.format)),
    "qk-permuted back": (anywhere, lambda w, q: nc.quantize(rotary(w, (HEAD // 2, 2)), q.format)),
    "qk-permuted codes only": (anywhere, lambda w, q: replace(q, codes=rotary(q.codes, (2, HEAD // 2)))),
    "fnuz doubled": (is_fp8, times(2)),
    "fnuz relabelled": (is_fp8, lambda w, q: replace(q, format=replace(q.format, element=ELEMENTS["e4m3fnuz"]))),
}
PLANTED = [(mistake, name) for mistake, (occurs, _) in MISTAKES.items() for name in FORMATS if occurs(FORMATS[name])]


@pytest.mark.parametrize(("mistake", "name"), PLANTED)
def test_a_mistake_is_named(mistake, name):
    w = source(PLANTED.index((mistake, name)), name)
    q = nc.quantize(w, name)
    with np.errstate(over="ignore"):
        wrong = MISTAKES[mistake][1](w, q)
    for expected in (w, q):
        found = nc.compare_weights(expected, wrong, allow_tuned=True, threads=1)
        assert (found.verdict, found.ok, found.cause) == ("different", False, mistake.split()[0]), expected


@pytest.mark.parametrize("name", FORMATS)
def test_one_wrong_block_and_a_stale_layer(name):
    w = source(1, name)
    q = nc.quantize(w, name)
    for expected in (w, q):
        found = nc.compare_weights(expected, wrong_block(w, q), allow_tuned=True)
        if expected is q and name == "affine2":  # two of its steps are most of its range
            assert not nc.compare_weights(q, wrong_block(w, q), exact=True).ok
        else:
            assert (found.ok, found.cause, found.detail) == (False, "some-rows", "It differs only in row 200.")
        assert nc.compare_weights(expected, nc.quantize(source(2, name), name), allow_tuned=True).cause == "unrelated"
    assert not nc.compare_weights(w, stale(w, q)).ok


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [slice(200, 201), slice(128, 256), slice(0, 256)], ids=["row", "third", "most"])
def test_values_lost_before_quantizing_hide_behind_no_placeholder_scale(name, rows):
    w = source(1, name)
    holed = w.copy()
    holed[rows] = 0
    q, wrong = nc.quantize(w, name), nc.quantize(holed, name)
    assert nc.compare_weights(holed, wrong).ok
    for sides in ((w, wrong), (wrong, w), (q, wrong), (wrong, q)):
        assert nc.compare_weights(*sides, allow_tuned=True).verdict == "different", sides


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "int4", "q4_0"])
def test_one_block_lost_before_quantizing(name):
    w = source(1)
    holed = w.copy()
    holed[200, 128 : 128 + FORMATS[name].block[1]] = 0
    assert nc.compare_weights(w, nc.quantize(holed, name), allow_tuned=True).detail == "It differs only in row 200."


@pytest.mark.parametrize("mistake", ["nibbles-swapped", "scales-swizzled", "qk-permuted"])
def test_a_mistake_in_only_the_last_part_of_a_fused_weight(mistake):
    w = source(5)
    q = nc.quantize(w, "mxfp4")
    wrong = MISTAKES[mistake][1](w, q)
    codes, scales = np.vstack([q.codes, wrong.codes]), np.vstack([q.scales, wrong.scales])
    fused = replace(q, shape=(2 * SIZE, SIZE), codes=codes, scales=scales)
    assert nc.compare_weights(np.vstack([w, w]), fused).cause == mistake


@pytest.mark.parametrize("mistake", [mistake for mistake in MISTAKES if not mistake.startswith("fnuz")])
def test_a_decoder_that_made_the_mistake_is_found_out(mistake):
    w = source(3)
    q = nc.quantize(w, "nvfp4")
    decoded = MISTAKES[mistake][1](w, q).dequantize("bfloat16")
    assert nc.compare_weights(q, decoded).cause == mistake.split()[0]


def test_mistakes_between_dense_tensors():
    w = source(4)
    codes = torch.tensor(nc.quantize(w, "fp8").codes).view(torch.float8_e4m3fn).float()
    cases = {"transposed": w.T, "qk-permuted": rotary(w, (2, 64)), "constant-factor": w * 3, "scale-not-applied": codes}
    assert {cause: nc.compare_weights(w, wrong).cause for cause, wrong in cases.items()} == {c: c for c in cases}
    found = nc.compare_weights(w[:96], nc.quantize(w[:96].T, "nvfp4"))
    assert (found.verdict, found.cause) == ("reshaped", "transposed")
