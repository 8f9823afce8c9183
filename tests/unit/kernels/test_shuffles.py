"""The shuffles of every instruction set, against plain indexing."""

import numpy as np
import pytest

from narrowcast import kernels
from narrowcast.formats.bits import unpack_bits
from narrowcast.kernels import _shuffles, shuffles

EVENS_FIRST = (0, 2, 4, 6, 1, 3, 5, 7)


@pytest.fixture(params=kernels.AVAILABLE, autouse=True)
def target(request, monkeypatch):
    monkeypatch.setenv("NARROWCAST_KERNELS", request.param)


def random_bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (1, 40), (40, 1), (17, 33), (160, 272), (0, 3)])
def test_transposing_any_view(dtype, rows, cols):
    whole = random_bytes(rows, 2 * cols * np.dtype(dtype).itemsize).view(dtype)
    for matrix in (
        whole,
        whole[:, :cols],
        whole[:, ::2],
        whole[::-1],
        whole.T,
        np.broadcast_to(whole[:1], whole.shape),
    ):
        turned = shuffles.transposed(matrix)
        assert turned.flags.c_contiguous and np.array_equal(turned, matrix.T)


@pytest.mark.parametrize(("rows", "cols"), [(8, 8), (24, 136), (384, 640), (264, 8)])
def test_transposing_nibbles_into_an_order_and_back(rows, cols):
    matrix = random_bytes(rows, cols // 2)
    turned = shuffles.transposed_nibbles(matrix, new_order=EVENS_FIRST)
    by_place = unpack_bits(turned, 4, rows).reshape(cols, -1, 8)
    for place, item in enumerate(EVENS_FIRST):
        assert np.array_equal(by_place[:, :, place], unpack_bits(matrix, 4, cols)[item::8].T)
    assert np.array_equal(shuffles.transposed_nibbles(turned, order=EVENS_FIRST), matrix)


def test_swapping_nibbles():
    matrix = random_bytes(5, 140)[:, 3:]
    assert np.array_equal(shuffles.swapped_nibbles(matrix), matrix % 16 * 16 + matrix // 16)


@pytest.mark.parametrize(
    ("scale_bytes", "code_bytes", "group_bytes"), [(2, 32, 0), (2, 16, 16), (1, 16, 16), (4, 32, 8)]
)
def test_records_hold_their_scales_and_then_halves_of_their_codes(scale_bytes, code_bytes, group_bytes):
    scales, codes = random_bytes(7, scale_bytes), random_bytes(7, code_bytes)
    records = shuffles.interleaved(scales, codes, group_bytes)
    expected = codes
    if group_bytes:
        items = unpack_bits(codes, 4, 2 * code_bytes).reshape(7, -1, 2, group_bytes)
        expected = (items[:, :, 0] + 16 * items[:, :, 1]).reshape(7, -1)
    assert np.array_equal(records, np.hstack([scales, expected]))
    assert all(map(np.array_equal, shuffles.deinterleaved(records, scale_bytes, group_bytes), (scales, codes)))


def test_arrays_of_the_wrong_size_are_refused():
    matrix, order = random_bytes(8, 16), shuffles.IN_ORDER
    with pytest.raises(ValueError, match="another shape"):
        _shuffles.transpose("baseline", matrix, 4, random_bytes(4, 28))
    with pytest.raises(ValueError, match="impossible order"):
        _shuffles.transpose_nibbles("baseline", matrix, order, (8, *order[1:]), random_bytes(32, 4))
    with pytest.raises(ValueError, match="do not match"):
        _shuffles.interleave("baseline", random_bytes(8, 2), matrix, 16, random_bytes(7, 18))
