"""Rounding a model's activations and its KV cache as an accelerator does for a checkpoint."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.calibration.passes.recording import passing_caches_through
from narrowcast.checkpoint.source import Component
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.errors import InvalidValueError, some_of
from narrowcast.formats.elements import ELEMENTS
from narrowcast.torch import device_codec
from narrowcast.torch.arrays import to_torch
from narrowcast.torch.layers.input_rounding import InputRounding
from narrowcast.weights.weight import Weight

_LEAVE_OUT = "Leave out --with-activations to score its weights alone."


@dataclass(frozen=True)
class ServedInputs:
    """One layer's. Its decoded weight has any smoothing and rotation folded in, so they are undone again here."""

    rounding: InputRounding
    scale: torch.Tensor | None
    divides: bool
    smoothing: torch.Tensor | None
    rotation: int

    @staticmethod
    def of(weight: Weight, layout: str) -> "ServedInputs | None":
        if weight.scheme is None or weight.scheme.activations == "none":
            return None
        format, activations = weight.scheme
        try:
            rounding = InputRounding.of(format, activations, layout)
        except InvalidValueError:
            cause = f"Its activations are '{activations}', which narrowcast cannot simulate."
            raise InvalidValueError(f"{weight.layer}: {cause} {_LEAVE_OUT}") from None
        slab = weight.read(*next(weight.slabs(1)), Scratch())
        assert isinstance(slab, QuantizedTensor)
        parts = (slab.input_scale if rounding.static else None, slab.smoothing)
        scale, smoothing = (None if part is None else to_torch(part.astype(np.float32)) for part in parts)
        if rounding.static and (scale is None or not 0 < float(scale) < np.inf):
            raise InvalidValueError(f"{weight.layer}: Its input scale is missing, zero or not finite. {_LEAVE_OUT}")
        return ServedInputs(rounding, scale, "input_scale" in slab.divisors, smoothing, format.rotation)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if not len(rows):
            return inputs
        smoothing = 1 if self.smoothing is None else self.smoothing.to(rows.device)
        rows = device_codec.rotated(rows * smoothing, self.rotation) if self.rotation else rows * smoothing
        rows = self.rounding.simulate(rows, None if self.scale is None else self.scale.to(rows.device), self.divides)
        rows = device_codec.rotated(rows, self.rotation) if self.rotation else rows
        return (rows / smoothing).view(inputs.shape)


class AsServed:
    """Making one refuses what cannot be simulated."""

    def __init__(self, model: StreamedModel, component: Component) -> None:
        self._model, self._label, self._modules = model, component.files.label, dict(model.linears)
        if model.head:
            self._modules[model.head.layer] = model.model.get_output_embeddings()
        self.inputs: dict[str, ServedInputs] = {}
        for layer, module in self._modules.items():
            if (weight := model.weight_of(module)) and (own := ServedInputs.of(weight, component.layout_name)):
                self.inputs[layer] = own
        if unmet := [layer for layer in quantized_inputs(component) if model.is_rearranged(layer)]:
            cause = f"transformers splits or merges {unmet[0]}, so its inputs cannot be rounded."
            raise InvalidValueError(f"{self._label}: {cause} {_LEAVE_OUT}")
        if others := [entry.name for entry in component.contents.extras if not component.contents.is_unused(entry)]:
            raise InvalidValueError(f"{self._label}: narrowcast cannot simulate {some_of(others, 2)}. {_LEAVE_OUT}")
        self.cache_scales = {
            name.removesuffix("_scale"): to_torch(entry.read().astype(np.float32))
            for name, entry in component.contents.kv_scales.items()
        }

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """The whole model is to run in here."""
        unused = set(self.cache_scales)

        def round_inputs(own: ServedInputs, _module: Any, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return own(given[0]), *given[1:]

        def round_cache(name: str, values: torch.Tensor) -> torch.Tensor:
            if name not in self.cache_scales:
                return values
            unused.discard(name)
            scale = self.cache_scales[name].to(values.device)
            return device_codec.round_to_element((values / scale).float(), ELEMENTS["e4m3"], "rint") * scale

        with ExitStack() as stack:
            for layer, own in self.inputs.items():
                stack.enter_context(
                    self._modules[layer].register_forward_pre_hook(functools.partial(round_inputs, own))
                )
            attentions = self._model.parents_of({name.rpartition(".")[0] for name in self.cache_scales})
            stack.enter_context(passing_caches_through(attentions, round_cache))
            yield
        if unused:
            cause = f"Its model keeps no cache where {min(unused)}_scale could be applied."
            raise InvalidValueError(f"{self._label}: {cause} {_LEAVE_OUT}")


def quantized_inputs(component: Component) -> list[str]:
    return [own.layer for own in component.weights.values() if own.scheme and own.scheme.activations != "none"]
