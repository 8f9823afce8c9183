"""Rounding a matrix so that later values make up for the errors of earlier ones.

The loss is `trace(G E H Eᵀ)`, for the error `E`, the inputs' Gram matrix `H` and that of the output's gradients `G`.
"""

from dataclasses import replace

import numpy as np
import torch

from narrowcast.calibration.passes.metric import DAMPING, Metric
from narrowcast.calibration.passes.rounders import Rounder, rounder_for
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.formats.format import TENSOR, Format
from narrowcast.kernels.feedback import PANEL_WIDTH, ROW_MULTIPLE, Panel
from narrowcast.torch.device_codec import rotated

_OUTPUT_DAMPING = 0.5  # as a share of the mean diagonal
# And as a share of each diagonal entry, which also reaches channels far above the mean. Fitted grids want more.
_OWN_DAMPING, _FITTED_DAMPING = 0.15, 0.7
_DAMPING_PER_INPUT = 0.2
_ROW_BANDS = 12  # rows are rounded a band at a time, and make up for earlier bands only


def searched_width(format: Format, cols: int) -> int:
    """The width of the blocks whose scales are chosen as they are reached; 1 where they must be fixed beforehand."""
    height, width = format.block
    fits = height == 1 and width is not None and width <= PANEL_WIDTH and cols % width == 0
    if format.zero_point:
        fits = fits and (width or 1) % ROW_MULTIPLE == 0
    return width if width and fits and (format.is_fitted or format.outer in (None, TENSOR)) else 1


def input_metric(matrix: torch.Tensor, rows: int, format: Format) -> Metric:
    """For rounding to `format`, given the Gram matrix of so many `rows` of inputs, which is used up."""
    if not matrix.diagonal().isfinite().all():
        raise InvalidValueError("Its inputs are not finite. Check the weights before it with 'narrowcast check'.")
    # A layer may have seen fewer tokens than it has inputs, as an expert does, and is then trusted less.
    damping = max(DAMPING, _DAMPING_PER_INPUT * len(matrix) / rows)
    own_damping = _FITTED_DAMPING if format.needs_grid_search else _OWN_DAMPING
    return Metric(matrix, searched_width(format, len(matrix)), damping, own_damping)


def round_matrix(
    target: torch.Tensor, encoder: SharedEncoder, inputs: Metric, gradients: torch.Tensor | None = None
) -> QuantizedTensor:
    """`inputs` must have the groups that `searched_width` gives. The Gram matrix of the `gradients` is used up."""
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
    remaining = target[torch.as_tensor(order)[:, None], inputs.order]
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
