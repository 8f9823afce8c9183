"""Rounding one layer toward what the original model computes, given the inputs that it will really get."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from narrowcast.calibration.drivers.spool import Rows, Spool, chunks, spans
from narrowcast.calibration.passes.feedback import input_metric, round_matrix, searched_width
from narrowcast.calibration.passes.input_scales import best_limit, rounded, weights_by_size
from narrowcast.calibration.passes.metric import Metric, gram
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.formats.bits import ceil_div
from narrowcast.torch.layers.input_rounding import InputRounding

# Of a correction's power: in that of the plain rounding error, and as a share of the weight's.
_MOST_NOISES, _MOST_SHARE = 6, 0.08
_SAMPLED_ROWS = 128


class Sample(NamedTuple):
    """One row for each token."""

    inputs: Rows  # in the quantized model
    drift: Rows | None  # how far they fall short of the original's; with `sizes`, how far the outputs do
    sizes: torch.Tensor | None  # of the residual stream, for a layer that adds to it


def spooled(samples: Iterable[Sample], folder: Path) -> Sample:
    inputs, drift, sizes = Spool(folder), Spool(folder), []
    for sample in samples:
        inputs.append(sample.inputs[:])
        if sample.drift is not None:
            drift.append(sample.drift[:])
        if sample.sizes is not None:
            sizes.append(sample.sizes)
    return Sample(inputs, drift if len(drift) else None, torch.cat(sizes) if sizes else None)


class Aim:
    """What the layers that read one tensor share.

    Rounding the inputs adds noise, which the Gram matrix takes in. Undoing that too would only fit this text.
    """

    def __init__(self, sample: Sample, rounding: InputRounding | None) -> None:
        self._sample, self._rounding, self.tokens = sample, rounding, len(sample.inputs)
        self.limit = best_limit(sample.inputs, rounding) if rounding and rounding.static else None
        self._weights = None if sample.sizes is None else weights_by_size(sample.sizes)
        self._drifts: list[torch.Tensor] | None = None
        self._metrics: dict[tuple[int, bool], Metric] = {}

    def quantize(self, weight: torch.Tensor, encoder: SharedEncoder, gradients: torch.Tensor | None) -> QuantizedTensor:
        if self._rounding:
            self._sample = self._sample._replace(inputs=_rounded(self._sample.inputs, self._rounding, self.limit))
            self._rounding = None
        format = encoder.encoding.format
        kind = searched_width(format, weight.shape[1]), format.needs_grid_search
        if kind not in self._metrics:
            shares = None if self._weights is None else self._weights.sqrt()
            self._metrics[kind] = input_metric(gram(self._sample.inputs, shares), self.tokens, format)
        return round_matrix(self._target(weight, encoder, self._metrics[kind]), encoder, self._metrics[kind], gradients)

    def _target(self, weight: torch.Tensor, encoder: SharedEncoder, metric: Metric) -> torch.Tensor:
        if (drift := self._sample.drift) is None:
            return weight.float()
        if (weights := self._weights) is not None:
            missing = self._products(lambda rows: drift[rows].clone().mul_(weights[rows]))
        elif self._drifts is None and weight.shape[1] > 2 * len(weight):  # two more square matrices would be too large
            missing = self._products(lambda rows: drift[rows] @ weight.T)
        else:
            self._drifts = self._drifts or self._products(drift.__getitem__)
            missing = [weight.float() @ own for own in self._drifts]
        return _bounded(metric.divide_agreed(*missing), weight, encoder).add_(weight)

    def _products(self, left: Callable[[slice], torch.Tensor]) -> list[torch.Tensor]:
        """`leftᵀ inputs` in float32, over each half of the tokens. `left` gives the rows that it is asked for."""
        inputs, totals = self._sample.inputs, []
        for first, last in ((0, self.tokens // 2), (self.tokens // 2, self.tokens)):
            total = torch.zeros(left(slice(1)).shape[1], inputs[:1].shape[1], device=inputs[:1].device)
            for rows in spans(first, last):
                total += left(rows).T @ inputs[rows]
            totals.append(total)
        return totals


def _rounded(rows: Rows, rounding: InputRounding, limit: float | None) -> Rows:
    if not isinstance(rows, Spool):
        return rounded(rows, rounding, limit)
    out = Spool(rows.folder)
    for chunk in chunks(rows):
        out.append(rounded(chunk, rounding, limit))
    return out


def _bounded(correction: torch.Tensor, weight: torch.Tensor, encoder: SharedEncoder) -> torch.Tensor:
    """No larger than lets `diff` still tell the result from another model's weight."""
    sample = weight[:: ceil_div(len(weight), _SAMPLED_ROWS)].float().cpu().numpy()
    noise = float(np.square(encoder.encode(sample, searching=False).dequantize() - sample).mean())
    most = min(_MOST_NOISES * noise, _MOST_SHARE * float(np.square(sample).mean()))
    power = float(correction.norm()) ** 2 / correction.numel()
    return correction.mul_((most / power) ** 0.5) if power > most else correction
