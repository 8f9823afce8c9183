"""Rounding a matrix so that later values make up for the errors of earlier ones.

The loss is `trace(G E H Eᵀ)`, for the error `E`, the inputs' Gram matrix `H` and that of the output's gradients `G`.
"""

from dataclasses import replace

import numpy as np
import torch

from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import Array, ceil_div, pack_bits, round_up
from narrowcast.formats.format import TENSOR, Format
from narrowcast.kernels import reference
from narrowcast.kernels.feedback import PANEL_WIDTH, ROW_MULTIPLE, Panel, round_panel
from narrowcast.kernels.spec import Coding

# As shares of the mean diagonal. They keep the rounding from fitting one text, and were chosen on others.
DAMPING, _OUTPUT_DAMPING = 0.03, 0.5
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
    return width if width and fits and format.outer in (None, TENSOR) else 1


class Metric:
    """A Gram matrix, damped and factored: the order in which to round, and where each error goes.

    Runs of `group` indices stay together. What matters most goes first, while most is left to make up for it.
    """

    def __init__(self, matrix: torch.Tensor, group: int = 1, damping: float = DAMPING) -> None:
        self._unit = float(matrix.diagonal().mean()) or 1.0
        diagonal = matrix.diagonal().view(-1, group)
        within = diagonal.argsort(dim=1, descending=True, stable=True)
        groups = diagonal.sum(dim=1).argsort(descending=True, stable=True)
        self.order = (groups[:, None] * group + within[groups]).flatten()
        backward = self.order.flip(0)
        damped = matrix[backward][:, backward] / self._unit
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

    def divide(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` times the matrix's inverse."""
        quotient: torch.Tensor = (rows[:, self.order] / self._unit) @ self._factor.T @ self._factor
        return quotient[:, self.order.argsort()]


def round_matrix(
    target: torch.Tensor, encoder: SharedEncoder, inputs: Metric, gradients: torch.Tensor | None = None
) -> QuantizedTensor:
    """`inputs` must have the groups that `searched_width` gives."""
    format, (rows, cols) = encoder.encoding.format, target.shape
    group, columns = searched_width(format, cols), inputs.order.cpu().numpy()
    values, steps = target.cpu().numpy(), None
    if group > 1:
        tensor = encoder.encode(values, searching=False)
    else:
        tensor = encoder.weighted(values, inputs.importance.cpu().numpy()[columns.argsort()])
        height, width = format.block_shape(rows, cols)
        steps = tensor.steps()[np.arange(rows) // height][:, columns // width]

    outputs = None if gradients is None else Metric(gradients, damping=_OUTPUT_DAMPING)
    order = np.arange(rows) if outputs is None else outputs.order.cpu().numpy()
    band = rows if outputs is None else round_up(ceil_div(rows, _ROW_BANDS), ROW_MULTIPLE)
    remaining = target[order][:, inputs.order]
    for start in range(0, rows, band):
        here, later = slice(start, start + band), slice(start + band, rows)
        picked = order[here]
        codes, scales = _round_rows(remaining[here], encoder, tensor, inputs, None if steps is None else steps[picked])
        tensor.codes[picked] = pack_bits(codes[:, columns.argsort()], format.element.bits)
        if group > 1:
            scales = np.ascontiguousarray(scales[:, columns[::group].argsort()])
            tensor.scales[picked] = reference.stored_scales(scales, encoder.encoding.search)
        if outputs is not None and start + band < rows:
            if group > 1:
                done = replace(tensor, shape=codes.shape, codes=tensor.codes[picked], scales=tensor.scales[picked])
                rounded = done.dequantize()[:, columns]
            else:
                rounded = format.element.values[codes] * scales
            errors = remaining[here] - torch.from_numpy(rounded).to(target.device)
            own = torch.linalg.solve_triangular(outputs.spread[here, here].T, errors, upper=False)
            remaining[later].addmm_(outputs.spread[here, later].T, own, alpha=-1)
    return tensor


def _round_rows(
    target: torch.Tensor, encoder: SharedEncoder, tensor: QuantizedTensor, inputs: Metric, steps: Array | None
) -> tuple[Array, Array]:
    """Unpacked codes and float32 scales for rows whose columns are in the order of `inputs`."""
    encoding, (rows, cols) = encoder.encoding, target.shape
    group, search = searched_width(encoding.format, cols), encoding.search
    if tensor.outer_scale is not None and group > 1:
        search = search._replace(outer=float(tensor.outer_scale[0, 0]), outer_divides=encoder.outer_divides)
    coding = Coding(encoding.format.element, (1, group), encoding.rounding)
    padding = round_up(rows, ROW_MULTIPLE) - rows
    columns = torch.zeros(cols, rows + padding, device=target.device)
    columns[:, :rows] = target.T
    if steps is not None:
        steps = np.ascontiguousarray(np.pad(steps.T, ((0, 0), (0, padding)), constant_values=1))

    results, width = [], PANEL_WIDTH // group * group
    for start in range(0, cols, width):
        here, later = slice(start, start + width), slice(start + width, cols)
        arrays = (columns[here], inputs.spread[here, here], inputs.importance[here])
        panel = Panel(*(array.contiguous().cpu().numpy() for array in arrays))
        results.append(round_panel(panel, coding, search, None if steps is None else steps[here]))
        columns[later].addmm_(inputs.spread[here, later].T, torch.from_numpy(panel.values).to(target.device), alpha=-1)
    codes, scales = (np.vstack(parts).T[:rows] for parts in zip(*results, strict=True))
    return codes, scales
