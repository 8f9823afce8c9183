"""Moving bytes and nibbles for the layouts: the NumPy definitions, and the calls to the native kernels that match."""

from collections.abc import Sequence

import numpy as np

from narrowcast import kernels
from narrowcast.formats.bits import Array, aligned_empty, pack_bits, unpack_bits
from narrowcast.kernels import _shuffles

IN_ORDER = tuple(range(8))


def transposed(matrix: Array, out: Array | None = None) -> Array:
    """A contiguous copy."""
    out = aligned_empty(matrix.shape[::-1], matrix.dtype) if out is None else out
    if (target := kernels.active_name()) == "reference" or not matrix.size:
        out[:] = matrix.T
    else:
        _shuffles.transpose(target, _bytes(matrix), matrix.itemsize, out.view(np.uint8))
    return out


def transposed_nibbles(matrix: Array, order: Sequence[int] = IN_ORDER, new_order: Sequence[int] = IN_ORDER) -> Array:
    """The bytes of a matrix of 4-bit items, whose sides are multiples of 8.

    An order says which of eight neighbouring items each place of a 32-bit word holds, lowest first.
    """
    matrix = _bytes(matrix)
    rows, cols = len(matrix), 2 * matrix.shape[1]
    if (target := kernels.active_name()) == "reference":
        items = unpack_bits(matrix, 4, cols).reshape(rows, -1, 8)[:, :, np.argsort(order)].reshape(rows, cols)
        return np.ascontiguousarray(pack_bits(items.T.reshape(cols, -1, 8)[:, :, new_order].reshape(cols, rows), 4))
    out = aligned_empty((cols, rows // 2), np.uint8)
    _shuffles.transpose_nibbles(target, matrix, order, new_order, out)
    return out


def swapped_nibbles(matrix: Array) -> Array:
    if (target := kernels.active_name()) == "reference":
        return matrix << 4 | matrix >> 4
    out = np.empty(matrix.shape, np.uint8)
    _shuffles.swap_nibbles(target, matrix, out)
    return out


def interleaved(scales: Array, codes: Array, group_bytes: int) -> Array:
    """Records of scales and then codes, from a row of bytes of each. With `group_bytes`, the codes have 4 bits, and
    byte j of each such group gets its codes j and j + half."""
    if (target := kernels.active_name()) == "reference":
        if group_bytes:
            halves = unpack_bits(codes.reshape(-1, group_bytes), 4, 2 * group_bytes)
            codes = (halves[:, :group_bytes] | halves[:, group_bytes:] << 4).reshape(codes.shape)
        return np.hstack([scales, codes])
    records = np.empty((len(codes), scales.shape[1] + codes.shape[1]), np.uint8)
    _shuffles.interleave(target, scales, codes, group_bytes, records)
    return records


def deinterleaved(records: Array, scale_bytes: int, group_bytes: int) -> tuple[Array, Array]:
    """The scales and the codes that `interleaved` was given."""
    if (target := kernels.active_name()) == "reference":
        scales, codes = records[:, :scale_bytes].copy(), records[:, scale_bytes:].copy()
        if group_bytes:
            groups = codes.reshape(-1, group_bytes)
            codes = pack_bits(np.hstack([groups & 15, groups >> 4]), 4).reshape(codes.shape)
        return scales, codes
    scales = np.empty((len(records), scale_bytes), np.uint8)
    codes = np.empty((len(records), records.shape[1] - scale_bytes), np.uint8)
    _shuffles.deinterleave(target, records, group_bytes, scales, codes)
    return scales, codes


def _bytes(matrix: Array) -> Array:
    has_gaps = matrix.strides[1] != matrix.itemsize
    return (np.ascontiguousarray(matrix) if has_gaps else matrix).view(np.uint8)
