"""Rounding a matrix so that later values make up for the errors of earlier ones.

The loss is `trace(G E H Eᵀ)`, for the error `E`, the inputs' Gram matrix `H` and that of the output's gradients `G`.
"""

from dataclasses import replace

import numpy as np
import torch

from narrowcast.calibration.passes.rounders import Rounder, rounder_for
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.formats.format import TENSOR, Format
from narrowcast.kernels.feedback import PANEL_WIDTH, ROW_MULTIPLE, Panel
from narrowcast.torch.device_codec import rotated

# As shares of the mean diagonal. They keep the rounding from fitting one text, and were chosen on others.
DAMPING, _OUTPUT_DAMPING = 0.03, 0.5
# And as a share of each diagonal entry, which also reaches channels far above the mean. Chosen for fitted grids alone.
FITTED_DAMPING = 0.7
_DAMPING_PER_INPUT = 0.2
_ROW_BANDS = 12  # rows are rounded a band at a time, and make up for earlier bands only
_STRIP_ROWS, _STRIPS = 4096, 4


def gram(rows: torch.Tensor) -> torch.Tensor:
    """`rowsᵀ rows` in float32, computing little more than one triangle."""
    size = rows.shape[1]
    total = torch.zeros(size, size, device=rows.device)
    width = round_up(ceil_div(size, _STRIPS), 16)
    for chunk in torch.split(rows, _STRIP_ROWS):
        chunk = chunk.float()
        for start in range(0, size, width):
            total[start : start + width, start:].addmm_(chunk[:, start : start + width].T, chunk[:, start:])
    return total.triu() + total.triu(1).T


def searched_width(format: Format, cols: int) -> int:
    """The width of the blocks whose scales are chosen as they are reached; 1 where they must be fixed beforehand."""
    height, width = format.block
    fits = height == 1 and width is not None and width <= PANEL_WIDTH and cols % width == 0
    if format.zero_point:
        fits = fits and (width or 1) % ROW_MULTIPLE == 0
    return width if width and fits and (format.is_fitted or format.outer in (None, TENSOR)) else 1


class Metric:
    """A Gram matrix, damped and factored: the order in which to round, and where each error goes.

    Runs of `group` indices stay together. What matters most goes first, while most is left to make up for it.
    """

    def __init__(self, matrix: torch.Tensor, group: int = 1, damping: float = DAMPING, own_damping: float = 0) -> None:
        self._unit = float(matrix.diagonal().mean()) or 1.0
        diagonal = matrix.diagonal().view(-1, group)
        within = diagonal.argsort(dim=1, descending=True, stable=True)
        groups = diagonal.sum(dim=1).argsort(descending=True, stable=True)
        self.order = (groups[:, None] * group + within[groups]).flatten()
        backward = self.order.flip(0)
        damped = matrix[backward][:, backward] / self._unit
        damped.diagonal().mul_(1 + own_damping)
        while True:
            damped.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                break
            damping *= 4
        identity = torch.eye(len(lower), device=lower.device)
        # The damped matrix's inverse is factorᵀ factor.
        self._factor = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
        self.importance = self._factor.diagonal() ** -2
        self.spread = (self._factor / self._factor.diagonal()[:, None]).contiguous()

    def rotated(self, size: int) -> "Metric":
        """That of the same inputs once they are rotated. The damping that is in it already survives a rotation."""
        back = self.order.argsort()
        matrix = torch.cholesky_inverse(self._factor, upper=True)[back][:, back]
        return Metric(rotated(rotated(matrix, size).T, size), damping=DAMPING / 100)

    def divide(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` times the matrix's inverse."""
        quotient: torch.Tensor = (rows[:, self.order] / self._unit) @ self._factor.T @ self._factor
        return quotient[:, self.order.argsort()]


def input_metric(matrix: torch.Tensor, rows: int, format: Format) -> Metric:
    """For rounding to `format`, given the Gram matrix of so many `rows` of inputs."""
    if not matrix.isfinite().all():
        raise InvalidValueError("Its inputs are not finite. Check the weights before it with 'narrowcast check'.")
    # A layer may have seen fewer tokens than it has inputs, as an expert does, and is then trusted less.
    damping = max(DAMPING, _DAMPING_PER_INPUT * len(matrix) / rows)
    own_damping = FITTED_DAMPING if format.needs_grid_search else 0
    return Metric(matrix, searched_width(format, len(matrix)), damping, own_damping)


def round_matrix(
    target: torch.Tensor, encoder: SharedEncoder, inputs: Metric, gradients: torch.Tensor | None = None
) -> QuantizedTensor:
    """`inputs` must have the groups that `searched_width` gives."""
    if size := encoder.encoding.format.rotation:
        plain = replace(encoder, encoding=encoder.encoding.unrotated)
        tensor = round_matrix(rotated(target, size), plain, inputs.rotated(size), gradients)
        return replace(tensor, format=encoder.encoding.format)
    rows, columns = len(target), inputs.order.cpu().numpy()
    group = searched_width(encoder.encoding.format, len(columns))
    kind = rounder_for(encoder.encoding.format, group)
    rounder = kind(target.cpu().numpy(), encoder, columns, group, inputs.importance.cpu().numpy()[columns.argsort()])

    outputs = None if gradients is None else Metric(gradients, damping=_OUTPUT_DAMPING)
    order = np.arange(rows) if outputs is None else outputs.order.cpu().numpy()
    band = rows if outputs is None else round_up(ceil_div(rows, _ROW_BANDS), ROW_MULTIPLE)
    remaining = target[order][:, inputs.order]
    for start in range(0, rows, band):
        here, later = slice(start, start + band), slice(start + band, rows)
        _round_rows(remaining[here], order[here], rounder, inputs)
        if outputs is not None and start + band < rows:
            errors = remaining[here] - torch.from_numpy(rounder.decoded(order[here])).to(target.device)
            own = torch.linalg.solve_triangular(outputs.spread[here, here].T, errors, upper=False)
            remaining[later].addmm_(outputs.spread[here, later].T, own, alpha=-1)
    return rounder.tensor


def _round_rows(target: torch.Tensor, picked: Array, rounder: Rounder, inputs: Metric) -> None:
    """`target` has the `picked` rows, with their columns in the order of `inputs`."""
    rows, cols = target.shape
    padded = np.resize(picked, round_up(rows, ROW_MULTIPLE))
    columns = torch.zeros(cols, len(padded), device=target.device)
    columns[:, :rows] = target.T
    results, width = [], PANEL_WIDTH // rounder.group * rounder.group
    for start in range(0, cols, width):
        here, later = slice(start, start + width), slice(start + width, cols)
        arrays = (columns[here], inputs.spread[here, here], inputs.importance[here])
        panel = Panel(*(array.contiguous().cpu().numpy() for array in arrays))
        results.append(rounder.round_panel(panel, padded, here))
        columns[later].addmm_(inputs.spread[here, later].T, torch.from_numpy(panel.values).to(target.device), alpha=-1)
    rounder.keep(picked, *(np.vstack(parts).T[:rows] for parts in zip(*results, strict=True)))
