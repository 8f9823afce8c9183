"""A model in memory, presented as a checkpoint is so that the same planning serves both, and the reverse."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowcast.checkpoint.source import Component, Source
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPE_NAMES
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import naming_errors
from narrowcast.extras import require
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Scheme
from narrowcast.io.locating import Located
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.torch.arrays import numpy_type, to_numpy, to_torch
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.weights.weight import Weight

_FETCHING = threading.Lock()  # slabs of one layer are read by several threads, and fetching changes the layer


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
        layer = self.layers[index]
        with _FETCHING, fetched(layer):
            packed = layer._packed()
        return packed.rows(rows.start, rows.stop).numpy()


def fetched(module: nn.Module) -> AbstractContextManager[Any]:
    """Inside it, a module that accelerate offloaded has its own tensors."""
    if not any(tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
        return nullcontext()
    return require("accelerate").utils.align_module_device(module, "cpu")  # type: ignore[no-any-return]


def read_dense(weight: Weight) -> torch.Tensor:
    """A checkpoint's weight as it is stored, or in float32 if it is quantized."""
    with naming_errors(weight.name):
        value = weight.load()
        return to_torch(value.dequantize() if isinstance(value, QuantizedTensor) else value)


def component_of(label: str, config: dict[str, Any], weights: Iterable[Weight], layout: Layout | None) -> Component:
    files = ModelFiles(label, {}, ["model.safetensors"], config=config)
    return Component("", files, layout, None, Contents({weight.name: weight for weight in weights}))


def source_of(component: Component) -> Source:
    return Source(component.files.label, [component], Located({}, Path()))
