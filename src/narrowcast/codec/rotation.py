"""The rotation that spreads a row's outliers over a group of columns before they are rounded.

Each group is multiplied by a Kronecker power of this matrix, which is its own inverse:

    |  1  1  1 -1 |
    |  1  1 -1  1 |  / 2
    |  1 -1  1  1 |
    | -1  1  1  1 |
"""

import numpy as np

from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array

_CACHED_VALUES = 1 << 16


def require_whole_groups(cols: int, size: int) -> None:
    if cols % size:
        raise InvalidValueError(
            f"Its width {cols} is not a multiple of {size}, the columns that are rotated together. "
            "Choose int8-channel, which takes any width."
        )


@np.errstate(all="ignore")
def rotated(values: Array, size: int) -> Array:
    """A matrix in float32, with each run of `size` columns rotated.

    Sums in a fixed order give the same bytes for any slab and on any machine, which a matrix product would not.
    """
    require_whole_groups(values.shape[1], size)
    groups = values.reshape(-1, size)
    out = np.empty(groups.shape, np.float32)
    count = max(1, _CACHED_VALUES // size)
    for start in range(0, len(groups), count):
        # With one group to a column, every step runs along long rows.
        turned = groups[start : start + count].T.astype(np.float32, order="C")
        width, stride = turned.shape[1], 1
        while stride < size:
            fours = turned.reshape(-1, 4, stride * width)
            half_sum = (fours[:, 0] + fours[:, 1] + fours[:, 2] + fours[:, 3]) * np.float32(0.5)
            turned = half_sum[:, None] - fours[:, ::-1]
            stride *= 4
        out[start : start + count] = turned.reshape(size, width).T
    return out.reshape(values.shape)
