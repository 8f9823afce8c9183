"""Measuring the inputs of linear layers as a model runs."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.statistics import Statistics
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array

_CHUNK_ROWS = 1024


class Recorder:
    def __init__(self) -> None:
        self._maxima: dict[str, float] = {}
        self._cache_maxima: dict[str, float] = {}
        self._sums: dict[str, tuple[Any, int]] = {}

    def observe(self, layer: str, inputs: torch.Tensor) -> None:
        rows = inputs.detach().reshape(-1, inputs.shape[-1])
        if len(rows):
            _raise_maximum(self._maxima, layer, rows)
            total, count = self._sums.get(layer, (0, 0))
            squares = sum(chunk.float().square().sum(0).cpu().double() for chunk in torch.split(rows, _CHUNK_ROWS))
            self._sums[layer] = total + squares, count + len(rows)

    def take(self) -> dict[str, Array]:
        """What it has seen so far, which it then forgets."""
        found = {f"{name} input": np.array([value]) for name, value in self._maxima.items()}
        found |= {f"{name} cache": np.array([value]) for name, value in self._cache_maxima.items()}
        found |= {f"{name} sums": np.append(total.numpy(), count) for name, (total, count) in self._sums.items()}
        for seen in (self._maxima, self._cache_maxima, self._sums):
            seen.clear()
        return found

    def add(self, taken: Mapping[str, Array]) -> None:
        for key, values in sorted(taken.items()):
            name, _, kind = key.rpartition(" ")
            if kind == "sums":
                total, count = self._sums.get(name, (0, 0))
                self._sums[name] = total + torch.from_numpy(values[:-1]), count + int(values[-1])
            elif kind in ("input", "cache"):
                maxima = self._maxima if kind == "input" else self._cache_maxima
                maxima[name] = max(float(values[0]), maxima.get(name, 0))

    def statistics(self) -> Statistics:
        means = {layer: (total / count).float().numpy() for layer, (total, count) in self._sums.items()}
        # Any scale holds zeros, but it must be positive.
        maxima, cache = ({k: v or 1.0 for k, v in found.items()} for found in (self._maxima, self._cache_maxima))
        return Statistics(maxima, means, cache)

    @contextmanager
    def watching_inputs(self, linears: Mapping[str, torch.nn.Module]) -> Iterator[None]:
        def watch(layer: str, _module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            self.observe(layer, next(iter((*arguments, *named.values()))))

        with ExitStack() as stack:
            for layer, module in linears.items():
                stack.enter_context(module.register_forward_pre_hook(functools.partial(watch, layer), with_kwargs=True))
            yield

    @contextmanager
    def watching_caches(self, attentions: Mapping[str, torch.nn.Module]) -> Iterator[None]:
        """Keys are measured as a cache holds them, after any norm and rotation."""

        def measure(name: str, values: torch.Tensor) -> torch.Tensor:
            _raise_maximum(self._cache_maxima, name, values)
            return values

        with passing_caches_through(attentions, measure):
            yield


@contextmanager
def passing_caches_through(
    attentions: Mapping[str, torch.nn.Module], change: Callable[[str, torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    """`change` gets keys as `ATTENTION.k` and values as `ATTENTION.v`, and returns what attention is to use."""

    def watch(name: str, _module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
            return change(f"{name}.k", keys), change(f"{name}.v", values)

        key = next((key for key in ("cache", "past_key_values") if key in named), None)
        if key is None or named[key] is not None:
            return None
        return arguments, named | {key: SimpleNamespace(update=update)}

    with ExitStack() as stack:
        for name, module in attentions.items():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(watch, name), with_kwargs=True))
        yield


def _raise_maximum(maxima: dict[str, float], name: str, values: torch.Tensor) -> None:
    lowest, highest = float(values.amin()), float(values.amax())
    if not math.isfinite(lowest + highest):
        raise InvalidValueError(
            f"{name}: Its inputs hold NaN or infinity. Check the weights with 'narrowcast check', "
            "and run the model in bfloat16 or float32."
        )
    maxima[name] = max(-lowest, highest, maxima.get(name, 0))
