"""Gram matrices and their factors. One is as large as a block's weights, so each step works in place."""

import torch

from narrowcast.calibration.drivers.spool import Rows, spans
from narrowcast.formats.bits import ceil_div, round_up
from narrowcast.torch.device_codec import rotated

DAMPING = 0.03  # as a share of the mean diagonal; it keeps the rounding from fitting one text
_STRIPS, _TILE = 4, 1024


def gram(rows: Rows, weights: torch.Tensor | None = None) -> torch.Tensor:
    """`rowsᵀ rows` in float32, each row times its weight, computing little more than one triangle.

    Rows of bfloat16 are multiplied as that, a chunk at a time. What this rounds off is far less than the damping.
    """
    size = rows[:1].shape[1]
    total = torch.zeros(size, size, device=rows[:1].device)
    width = min(round_up(ceil_div(size, _STRIPS), 16), _TILE)
    for span in spans(0, len(rows)):
        chunk = rows[span] if weights is None else rows[span] * weights[span].to(rows[:1].dtype)
        for start in range(0, size, width):
            total[start : start + width, start:] += chunk[:, start : start + width].T @ chunk[:, start:]
    _mirror(total)
    return total


def column_squares(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each column's weighted sum of squares."""
    total = torch.zeros(rows.shape[1], device=rows.device)
    for chunk, shares in zip(torch.split(rows, _TILE), torch.split(weights, _TILE), strict=True):
        total += shares[:, 0] @ chunk.float().square()
    return total


class Metric:
    """A Gram matrix, damped and factored: the order in which to round, and where each error goes.

    Runs of `group` indices stay together. What matters most goes first, while most is left to make up for it.
    """

    def __init__(self, matrix: torch.Tensor, group: int = 1, damping: float = DAMPING, own_damping: float = 0) -> None:
        """`matrix` is used up."""
        self._unit = float(matrix.diagonal().mean()) or 1.0
        diagonal = matrix.diagonal().view(-1, group)
        within = diagonal.argsort(dim=1, descending=True, stable=True)
        groups = diagonal.sum(dim=1).argsort(descending=True, stable=True)
        self.order = (groups[:, None] * group + within[groups]).flatten()
        _reorder(matrix.div_(self._unit), self.order.flip(0))
        diagonal = matrix.diagonal() * (1 + own_damping)
        while True:
            matrix.diagonal().copy_(diagonal.add_(damping))
            if _factor(matrix):
                break
            _mirror(matrix)
            damping *= 4
        _invert(matrix.tril_())
        _reorder(matrix, torch.arange(len(matrix), device=matrix.device).flip(0))
        # The damped matrix's inverse is spreadᵀ spread, with each row of it divided by the root of its importance.
        pivots = matrix.diagonal().clone()
        self.importance, self.spread = pivots**-2, matrix.div_(pivots[:, None])

    def rotated(self, size: int) -> "Metric":
        """That of the same inputs once they are rotated. The damping that is in it already survives a rotation."""
        back, factor = self.order.argsort(), self.spread * self.importance[:, None] ** -0.5
        matrix = torch.cholesky_inverse(factor, upper=True)[back][:, back]
        return Metric(rotated(rotated(matrix, size).T, size), damping=DAMPING / 100)

    def divide_agreed(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """The sum of two estimates, divided by the matrix. Both are used up.

        Along each of the inputs' independent directions it keeps only the share on which the two agree.
        """
        shared, whole = torch.zeros_like(self.importance), torch.zeros_like(self.importance)
        for own, other in zip(torch.split(first, _TILE), torch.split(second, _TILE), strict=True):
            a, b = own[:, self.order] @ self.spread.T, other[:, self.order] @ self.spread.T
            shared += 4 * (a * b).sum(dim=0)
            whole += torch.add(a, b, out=own).square().sum(dim=0)
        factors = (shared / whole).nan_to_num().clamp(0, 1) / (self.importance * self._unit)
        for strip in torch.split(first, _TILE):
            strip[:, self.order] = (strip * factors) @ self.spread
        return first


def _tiles(size: int) -> list[slice]:
    return [slice(start, min(start + _TILE, size)) for start in range(0, size, _TILE)]


def _mirror(matrix: torch.Tensor) -> None:
    """From the upper triangle to the lower."""
    for tile in _tiles(len(matrix)):
        matrix[tile, tile] = matrix[tile, tile].triu() + matrix[tile, tile].triu(1).T
        matrix[tile.stop :, tile] = matrix[tile, tile.stop :].T.clone()


def _reorder(matrix: torch.Tensor, order: torch.Tensor) -> None:
    for tile in _tiles(len(matrix)):
        matrix[tile] = matrix[tile].index_select(1, order)
    for tile in _tiles(len(matrix)):
        matrix[:, tile] = matrix[:, tile].index_select(0, order)


def _factor(matrix: torch.Tensor) -> bool:
    """Cholesky's factor takes the place of the lower triangle. The upper stays, for another try if this fails."""
    for tile in _tiles(len(matrix)):
        done, width = slice(tile.start), tile.stop - tile.start
        strip = torch.addmm(matrix[tile.start :, tile], matrix[tile.start :, done], matrix[tile, done].T, alpha=-1)
        lower, failed = torch.linalg.cholesky_ex(strip[:width])
        if failed:
            return False
        matrix[tile, tile] = matrix[tile, tile].triu(1) + lower
        matrix[tile.stop :, tile] = torch.linalg.solve_triangular(lower.T, strip[width:], upper=True, left=False)
    return True


def _invert(lower: torch.Tensor) -> None:
    tiles = _tiles(len(lower))
    for number, tile in enumerate(tiles):
        identity = torch.eye(tile.stop - tile.start, device=lower.device)
        inverse = torch.linalg.solve_triangular(lower[tile, tile], identity, upper=False)
        for earlier in tiles[:number]:
            between = slice(earlier.start, tile.start)
            lower[tile, earlier] = -inverse @ (lower[tile, between] @ lower[between, earlier])
        lower[tile, tile] = inverse
