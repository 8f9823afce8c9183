"""A model in memory, presented as a checkpoint is, so that the same planning serves both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from narrowcast.checkpoint.source import Component, Source
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.workers import Scratch
from narrowcast.containers.bundle import Bundle
from narrowcast.containers.files import DTYPE_NAMES
from narrowcast.formats.arrays import Array
from narrowcast.layouts.fields import Scheme
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.weights import Weight
from narrowcast.torch.arrays import numpy_type, to_numpy
from narrowcast.torch.linear import QuantLinear


@dataclass(frozen=True, eq=False)
class TensorWeight(Weight):
    tensor: Callable[[], torch.Tensor]  # asked for late, so that a replaced parameter's memory can go

    @staticmethod
    def of(name: str, tensor: Callable[[], torch.Tensor]) -> "TensorWeight":
        now = tensor()
        dtype = DTYPE_NAMES[numpy_type(now.dtype)]
        return TensorWeight(name, tuple(now.shape), tensor, dtype=dtype, stored_bytes=now.nbytes)

    def matrix(self, index: int) -> torch.Tensor:
        return self.tensor().detach().reshape(-1, *self.matrix_shape)[index]

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        return to_numpy(self.matrix(index)[rows])


@dataclass(frozen=True, eq=False)
class LayerWeight(Weight):
    """The packed weights of one layer, or of a stack's."""

    layers: Sequence[QuantLinear]

    @staticmethod
    def of(name: str, layers: Sequence[QuantLinear], stacked: bool = False, transposed: bool = False) -> "LayerWeight":
        first, parts = layers[0], frozenset(layers[0]._held)
        rows, cols = first.out_features, first.in_features
        shape = (len(layers),) * stacked + ((cols, rows) if transposed else (rows, cols))
        return LayerWeight(
            name,
            shape,
            layers,
            scheme=Scheme(first.format, first.activations),
            transposed=transposed,
            row_step=first.format.block[0] or 1,
            parts=parts,
            stored_bytes=sum(part.nbytes for layer in layers for part in layer._packed().parts.values()),
        )

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        return self.layers[index]._packed().rows(rows.start, rows.stop).numpy()


def config_of(model: nn.Module) -> dict[str, Any]:
    """What the model's config.json would say, if it is one of transformers or diffusers."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_diff_dict"):
        document = config.to_diff_dict() | {"architectures": [type(model).__name__]}
    elif isinstance(config, Mapping):
        document = {**config, "_class_name": type(model).__name__}
    else:
        document = {}
    return {key: value for key, value in document.items() if key != "quantization_config"}


def component_of(label: str, config: dict[str, Any], weights: Iterable[Weight], layout: Layout | None) -> Component:
    bundle = Bundle(label, {}, ["model.safetensors"], config=config)
    return Component("", bundle, layout, None, Contents({weight.name: weight for weight in weights}))


def source_of(component: Component) -> Source:
    return Source(component.bundle.label, [], False, [component], {}, {}, False)
