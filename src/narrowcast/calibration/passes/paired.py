"""One forward pass that quantizes each layer as it is reached.

The batch holds every window twice. The first half meets the original weights and the second the quantized ones, so
each layer can be aimed at what the original model computes, given the inputs that it will really get.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from narrowcast.calibration.drivers.language import StreamedModel, replacing_forward, states_of
from narrowcast.calibration.passes.feedback import Metric, gram, input_metric, round_matrix, searched_width
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.codec.tensor import QuantizedTensor, joined_rows
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.errors import naming_errors
from narrowcast.formats.bits import ceil_div, round_up
from narrowcast.models.projections import single_expert
from narrowcast.torch.arrays import to_torch
from narrowcast.weights.weight import Weight

# The share of the error from earlier layers that a layer tries to undo. All of it would fit the text too closely.
_CORRECTION = 0.5
_CHUNK_ROWS, _HEAD_BAND = 2048, 1 << 25


def _product(left: torch.Tensor, right: torch.Tensor, minus: torch.Tensor, weights: Any = None) -> torch.Tensor:
    """`(left - minus)ᵀ right`, summed in float32."""
    total = torch.zeros(left.shape[1], right.shape[1], device=left.device)
    for start in range(0, len(left), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        difference = left[rows] - minus[rows]
        total += (difference if weights is None else difference.mul_(weights[rows])).T @ right[rows]
    return total


def _is_grouped(module: nn.Linear, inputs: torch.Tensor) -> bool:
    """A subclass may give each group of its rows other inputs. Such a layer is rounded plainly."""
    forward = type(module).forward
    return forward is not nn.Linear.forward and forward(module, inputs[:1]).shape[-1] != module.out_features


@dataclass
class _Inputs:
    """What the layers that read one tensor share."""

    tensor: torch.Tensor
    gram: torch.Tensor
    drift: torch.Tensor | None  # (original - actual)ᵀ actual
    metrics: dict[tuple[int, bool], Metric] = field(default_factory=dict)


class _Stream:
    """Follows the residual stream, and learns from the first blocks which layers add their output straight to it."""

    def __init__(self, gain: float) -> None:
        self.gain = gain  # what an output is multiplied by as it is added
        self.states: torch.Tensor | None = None
        self.writers: set[str] = set()
        self._last: tuple[str, torch.Tensor] | None = None

    @staticmethod
    def role(layer: str) -> str:
        return ".".join(part for part in layer.split(".") if not part.isdigit())

    def saw_output(self, layer: str, output: torch.Tensor) -> None:
        self._last = (layer, output[:1].clone()) if output.ndim == 3 else None

    def before_norm(self, _norm: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        if given:
            self.saw_states(given[0])

    def saw_states(self, states: torch.Tensor) -> None:
        if self._last and self.states is not None and states[:1].shape == self._last[1].shape == self.states[:1].shape:
            adds = torch.equal(self.states[:1] + self._last[1] * self.gain, states[:1])
            (self.writers.add if adds else self.writers.discard)(self.role(self._last[0]))
        self.states, self._last = states, None


class PairedPass:
    def __init__(
        self,
        model: StreamedModel,
        encoders: Mapping[str, SharedEncoder],
        gradients: Callable[[str], torch.Tensor | None],
        observe: Callable[[str, torch.Tensor], None],
        keep: Callable[[str, QuantizedTensor], None],
    ) -> None:
        self._model, self._encoders, self._gradients = model, encoders, gradients
        self._observe, self._keep = observe, keep
        gain = getattr(model.model.config.get_text_config(), "residual_multiplier", None) or 1.0
        self._stream, self._done = _Stream(gain), set[str]()
        self._inputs: _Inputs | None = None

    def run(self, ids: torch.Tensor) -> None:
        model, stream = self._model, self._stream
        self._batch = 2 * len(ids), ids.shape[1]
        with ExitStack() as stack, torch.no_grad():
            for layer, module in model.linears.items():
                stack.enter_context(replacing_forward(module, functools.partial(self._forward, layer, module)))
            for block in model.blocks:
                stack.enter_context(block.register_forward_hook(lambda _, __, out: stream.saw_states(states_of(out))))
                for norm in (child for child in block.children() if "Norm" in type(child).__name__):
                    stack.enter_context(norm.register_forward_pre_hook(stream.before_norm))
            for experts in model.experts:
                experts.paired = True
                stack.callback(setattr, experts, "paired", False)
            if model.head is None or model.head.layer not in self._encoders:
                model.run_blocks(ids.repeat(2, 1))
            elif (inputs := model.run_to_head(ids.repeat(2, 1))) is not None:
                with naming_errors(model.head.layer):
                    self._quantize_head(model.head, *inputs.flatten(0, -2).chunk(2))

    def _quantize_head(self, head: Weight, original: torch.Tensor, actual: torch.Tensor) -> None:
        """A band of rows at a time, since it is many times as large as any other layer."""
        self._observe(head.layer, original)
        encoder, bands = self._encoders[head.layer], []
        metric = input_metric(gram(actual), len(actual), encoder.encoding.format)
        height = round_up(ceil_div(_HEAD_BAND, head.shape[1]), encoder.encoding.format.block[0] or 1)
        for span in row_ranges(head.shape[0], round_up(height, head.row_step or head.shape[0])):
            values = to_torch(head.values(0, slice(*span), Scratch())).to(actual.device, torch.float32)
            bands.append(round_matrix(values, encoder, metric))
        self._keep(head.layer, joined_rows(bands))

    def _forward(self, layer: str, module: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        paired = (
            inputs.shape[:2] == self._batch
            or inputs.shape[:-1] == (self._batch[0] * self._batch[1],)
            or (bool(self._model.experts) and single_expert(layer) is not None)
        )
        original, actual = rows.chunk(2) if paired else (rows, rows)
        self._observe(layer, original)
        # A layer that is called again keeps its first result, and is from then on run as the original.
        if layer not in self._encoders or layer in self._done or not len(rows) or _is_grouped(module, inputs):
            return type(module).forward(module, inputs)

        output = rows.new_empty(len(rows), module.out_features)
        torch.mm(original, module.weight.T, out=output[: len(original)])
        with naming_errors(layer):
            tensor = self._quantize(layer, module.weight.float(), inputs, original, actual, output[: len(original)])
        self._keep(layer, tensor)
        self._done.add(layer)
        if paired:
            torch.mm(actual, torch.from_numpy(tensor.dequantize()).to(module.weight).T, out=output[len(original) :])
        if module.bias is not None:
            output += module.bias
        output = output.view(*inputs.shape[:-1], -1)
        self._stream.saw_output(layer, output)
        return output

    def _quantize(
        self,
        layer: str,
        weight: torch.Tensor,
        inputs: torch.Tensor,
        original: torch.Tensor,
        actual: torch.Tensor,
        expected: torch.Tensor,
    ) -> QuantizedTensor:
        states, residual, shares = self._stream.states, None, None
        if (
            _Stream.role(layer) in self._stream.writers
            and states is not None
            and states.numel() == 2 * expected.numel()
        ):
            residual = states.reshape(-1, len(weight)).chunk(2)
            # The next norm divides a token's error by its size, and a few tokens are thousands of times the rest.
            sizes = (residual[0] + expected * self._stream.gain).norm(dim=1, keepdim=True).float()
            shares = (sizes.median() / sizes).nan_to_num(1).clamp(max=1).sqrt().to(actual.dtype)
            actual_rows = actual * shares
        else:
            actual_rows = actual
        if self._inputs is None or self._inputs.tensor is not inputs:
            drift = None if original is actual else _product(original, actual_rows, actual, shares)
            self._inputs = _Inputs(inputs, gram(actual_rows), drift)
        shared, encoder = self._inputs, self._encoders[layer]
        format = encoder.encoding.format
        kind = searched_width(format, weight.shape[1]), format.needs_grid_search
        if kind not in shared.metrics:
            shared.metrics[kind] = input_metric(shared.gram, len(actual), format)
        metric = shared.metrics[kind]

        if shared.drift is not None:
            missing = weight @ shared.drift
            if residual is not None:  # it can also undo the error that the stream already carries
                missing += _product(residual[0], actual_rows, residual[1], shares) / self._stream.gain
            weight = weight + _CORRECTION * metric.divide(missing)
        return round_matrix(weight, encoder, metric, self._gradients(layer))
