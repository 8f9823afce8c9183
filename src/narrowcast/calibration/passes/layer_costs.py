"""The KL divergence that each layer of a checkpoint would cause, were it the only one that is quantized."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.calibration.passes.gradients import backpropagate
from narrowcast.calibration.passes.serving import ServedInputs
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.rescaled import Rescaled
from narrowcast.weights.weight import Weight


class QuantizedLayer(NamedTuple):
    weight: Weight
    inputs: ServedInputs | None
    transform: Rescaled | None  # that lies between the source's weight and this one


def layer_costs(
    source: StreamedModel, checkpoints: Sequence[Mapping[str, QuantizedLayer]], ids: torch.Tensor, store: WorkStore
) -> list[dict[str, float]]:
    """To second order: half the mean square of each token's output error along its gradient."""

    def observe(
        layer: str, weight: torch.Tensor, inputs: torch.Tensor, gradients: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        found, exact = {}, (gradients @ weight * inputs).sum(dim=1)
        for number, layers in enumerate(checkpoints):
            if own := layers.get(layer):
                rows, slopes = inputs, gradients
                if own.transform:
                    rows, slopes = _undone(inputs, *own.transform.columns), _undone(gradients, *own.transform.rows)
                rows = own.inputs(rows) if own.inputs else rows
                errors = (slopes @ read_dense(own.weight).to(weight) * rows).sum(dim=1) - exact
                found[f"{layer} {number}"] = errors.square().sum()[None] / 2 / ids.numel()
        return found

    costs: list[dict[str, float]] = [{} for _ in checkpoints]
    for key, entry in backpropagate(source, ids, source.linears, observe, store).items():
        layer, _, number = key.rpartition(" ")
        costs[int(number)][layer] = float(entry.read()[0])
    return costs


def _undone(rows: torch.Tensor, order: Array, factors: Array) -> torch.Tensor:
    return rows[:, order] / torch.from_numpy(factors).to(rows.device)
