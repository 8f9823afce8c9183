"""What the gradients say of each layer: which of its inputs and outputs the predictions depend on."""

from collections.abc import Callable

import numpy as np
import torch

from narrowcast.calibration.drivers.batches import batches_of
from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.calibration.passes.gradients import backpropagate
from narrowcast.calibration.passes.input_scales import sizes_of, weights_by_size
from narrowcast.calibration.passes.metric import column_squares, gram
from narrowcast.calibration.sizing.budget import Sensitivity
from narrowcast.containers.entry import Entry
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.torch.arrays import to_torch

_CHEAP_WIDTH = 4096
_UNFITTED = 3  # feedback takes about so much off the loss of the other layers, and none off that of an embedding


class Survey:
    """Its findings stay on disk until they are asked for."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._tables: dict[str, Array] = {}

    def measure(
        self,
        model: StreamedModel,
        ids: torch.Tensor,
        store: WorkStore,
        for_smoothing: bool,
        advance: Callable[[float], None],
    ) -> None:
        batches = len(batches_of(model, ids))

        def observe(
            layer: str, weight: torch.Tensor, inputs: torch.Tensor, gradients: torch.Tensor
        ) -> dict[str, torch.Tensor]:
            if not len(gradients) or not 0 < float((sizes := sizes_of(gradients).square()).sum()) < float("inf"):
                return {}
            found = {
                "rows": column_squares(gradients, torch.ones_like(sizes)),
                "columns": column_squares(inputs, sizes),
            }
            evenly = sizes.clamp(min=1e-30) ** -0.25  # so that no few tokens decide
            # Wide outputs feed a gate, which leaves little in common between them: too little for a large matrix.
            if gradients.shape[1] <= min(batches * len(gradients) / 2, max(2 * inputs.shape[1], _CHEAP_WIDTH)):
                found["gram"] = gram(gradients, evenly)
            if for_smoothing:
                found["tokens"] = torch.tensor([len(inputs)])
                found["power"] = column_squares(inputs, weights_by_size(sizes_of(inputs)).square())
                found["cost"] = column_squares(gradients @ weight, evenly.square())
            return {f"{layer} {part}": values for part, values in found.items()}

        self._entries = backpropagate(model, ids, model.linears, observe, store, advance)
        self._tables = store.get("gradients") or {}

    def read(self, layer: str, part: str) -> Array:
        return self._entries[f"{layer} {part}"].read()

    def tokens(self, layer: str) -> int:
        return int(self.read(layer, "tokens")[0]) if f"{layer} tokens" in self._entries else 0

    def gram(self, layer: str) -> torch.Tensor | None:
        return to_torch(self.read(layer, "gram")).float() if f"{layer} gram" in self._entries else None

    def of_table(self, shape: tuple[int, int], is_head: bool, is_embedding: bool) -> Sensitivity | None:
        """Every row counts alike, since other text has other words."""
        head, embedding = (self._tables.get(key, np.zeros(0)) for key in ("head", "embedding"))
        if not self._tables:
            return None
        columns = head if is_head and len(head) == shape[1] else np.zeros(shape[1])
        relative = _UNFITTED * embedding if is_embedding and len(embedding) == shape[1] else None
        return Sensitivity(np.full(shape[0], 1 / shape[0]), columns, relative)

    def sensitivity(self, layer: str, shape: tuple[int, int]) -> Sensitivity | None:
        """None without gradients. A layer that no token reached costs nothing."""
        if f"{layer} rows" in self._entries:
            rows = self.read(layer, "rows")
            return Sensitivity(rows, self.read(layer, "columns") / rows.sum())
        return Sensitivity(np.zeros(shape[0]), np.zeros(shape[1])) if self._entries else None
