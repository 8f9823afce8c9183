"""Following a model's residual stream, to learn from the first blocks which layers add their output straight to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class ResidualStream:
    def __init__(self, gain: float) -> None:
        self.gain = gain  # what an output is multiplied by as it is added
        self.states: torch.Tensor | None = None
        self.writers: set[str] = set()
        self._last: tuple[str, torch.Tensor] | None = None

    def is_written_by(self, layer: str) -> bool:
        return _role(layer) in self.writers

    def saw_output(self, layer: str, output: torch.Tensor) -> None:
        self._last = (layer, output[:1].clone()) if output.ndim == 3 else None

    def before_norm(self, _norm: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        if given:
            self.saw_states(given[0])

    def saw_states(self, states: torch.Tensor) -> None:
        if self._last and self.states is not None and states[:1].shape == self._last[1].shape == self.states[:1].shape:
            adds = torch.equal(self.states[:1] + self._last[1] * self.gain, states[:1])
            (self.writers.add if adds else self.writers.discard)(_role(self._last[0]))
        self.states, self._last = states, None

    @contextmanager
    def aside(self, states: torch.Tensor | None) -> Iterator[None]:
        """For another batch, from which nothing is learnt."""
        before = self.states, self._last, self.writers
        self.states, self._last, self.writers = states, None, set(self.writers)
        try:
            yield
        finally:
            self.states, self._last, self.writers = before


def _role(layer: str) -> str:
    return ".".join(part for part in layer.split(".") if not part.isdigit())
