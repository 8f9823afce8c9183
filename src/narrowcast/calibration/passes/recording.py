"""Measuring the inputs of linear layers as a model runs."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from narrowcast.calibration.statistics import Statistics
from narrowcast.errors import InvalidValueError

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

        def watch(name: str, _module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            key = next((key for key in ("cache", "past_key_values") if key in named), None)
            if key is None or named[key] is not None:
                return None
            return arguments, named | {key: _MeasuringCache(name, self._cache_maxima)}

        with ExitStack() as stack:
            for name, module in attentions.items():
                stack.enter_context(module.register_forward_pre_hook(functools.partial(watch, name), with_kwargs=True))
            yield


class _MeasuringCache:
    """Stands where a forward pass has no cache, and keeps nothing."""

    def __init__(self, name: str, maxima: dict[str, float]) -> None:
        self._name, self._maxima = name, maxima

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        _raise_maximum(self._maxima, f"{self._name}.k", keys)
        _raise_maximum(self._maxima, f"{self._name}.v", values)
        return keys, values


def _raise_maximum(maxima: dict[str, float], name: str, values: torch.Tensor) -> None:
    lowest, highest = float(values.amin()), float(values.amax())
    if not math.isfinite(lowest + highest):
        raise InvalidValueError(
            f"{name}: Its inputs hold NaN or infinity. Check the weights with 'narrowcast check', "
            "and run the model in bfloat16 or float32."
        )
    maxima[name] = max(-lowest, highest, maxima.get(name, 0))
