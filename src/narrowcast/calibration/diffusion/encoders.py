"""Encoding every prompt before denoising starts, so that the text encoders need not stay in memory."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from narrowcast.errors import InvalidValueError
from narrowcast.torch.layers.lazy_weight import LazyWeight

TEXT_ENCODER = "text_encoder"  # how the names of a pipeline's encoders start


class _Freed:
    def __init__(self, label: str) -> None:
        self._label = label

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        raise InvalidValueError(
            f"{self._label}: The pipeline uses this encoder after denoising has begun, when narrowcast has freed it. "
            "To calibrate it, give --activation-stats from narrowcast.record_activations."
        )


class Encodings:
    """Stands in for a pipeline's `encode_prompt`: it first notes the results for each sample, and then repeats them."""

    def __init__(self, pipeline: Any, label: str, dtype: torch.dtype) -> None:
        self._label, self._dtype = label, dtype
        self._encoders = {
            name: model
            for name, model in pipeline.components.items()
            if name.startswith(TEXT_ENCODER) and isinstance(model, nn.Module)
        }
        self._results: dict[int, list[Any]] = {}
        self._needed: set[str] = set()  # encoders that also run outside `encode_prompt`, as to rewrite a prompt
        self._is_encoding = False
        self._sample = self._calls = 0
        self._encode: Callable[..., Any] | None = getattr(pipeline, "encode_prompt", None)
        if self._encode:
            pipeline.encode_prompt = self._encoded

    def start(self, sample: int) -> None:
        self._sample, self._calls = sample, 0

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Leaving it frees the encoders."""
        with ExitStack() as stack:
            for name, encoder in self._encoders.items():
                for module in encoder.modules():
                    stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self._saw(name)))
            yield
        for name, encoder in self._encoders.items():
            if self._encode and name not in self._needed:
                self._free(name, encoder)

    def _saw(self, encoder: str) -> None:
        if not self._is_encoding:
            self._needed.add(encoder)

    def _free(self, name: str, encoder: nn.Module) -> None:
        """Pipelines go on asking an encoder for its config, its type and its device."""
        freed = _Freed(f"{self._label}/{name}")
        for module in encoder.modules():
            for attribute, tensor in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
                stand_in: Any = LazyWeight(freed, tuple(tensor.shape), dtype, tensor.device)
                module._parameters[attribute] = stand_in

    def _encoded(self, *arguments: Any, **named: Any) -> Any:
        assert self._encode is not None
        if self._is_encoding:  # it calls itself, as for the negative prompt
            return self._encode(*arguments, **named)
        results = self._results.setdefault(self._sample, [])
        if self._calls == len(results):
            self._is_encoding = True
            try:
                results.append(tree_map_only(torch.Tensor, self._cast, self._encode(*arguments, **named)))
            finally:
                self._is_encoding = False
        self._calls += 1
        return copy.deepcopy(results[self._calls - 1])

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Encoders run in the type that they are stored in. A copy, since a view may hold all their hidden states."""
        return tensor.to(self._dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
