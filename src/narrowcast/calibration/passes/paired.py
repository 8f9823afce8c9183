"""One forward pass that quantizes each layer as it is reached.

The batch holds every window twice. The first half meets the original weights and the second the quantized ones, so
each layer can be aimed at what the original model computes, given the inputs that it will really get.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from narrowcast.calibration.drivers.language import StreamedModel, replacing_forward, states_of
from narrowcast.calibration.passes.feedback import input_metric, round_matrix, searched_width
from narrowcast.calibration.passes.input_scales import best_limit, rounded, token_weights
from narrowcast.calibration.passes.metric import Metric, gram
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.calibration.refining import Refinement
from narrowcast.codec.tensor import QuantizedTensor, joined_rows
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.errors import naming_errors
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.models.projections import single_expert
from narrowcast.torch.arrays import to_torch
from narrowcast.torch.layers.input_rounding import InputRounding
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.weight import Weight

_CHUNK_ROWS, _HEAD_BAND = 2048, 1 << 25
_LEAST_TOKENS = 256
# Of a correction's power: in that of the plain rounding error, and as a share of the weight's.
_MOST_NOISES, _MOST_SHARE = 6, 0.08
_SAMPLED_ROWS = 128


def _products(left: Callable[[slice], torch.Tensor], right: torch.Tensor) -> list[torch.Tensor]:
    """`leftᵀ right` in float32, over each half of the tokens. `left` gives the rows that it is asked for."""
    totals, middle = [], len(right) // 2
    for first, last in ((0, middle), (middle, len(right))):
        totals.append(torch.zeros(left(slice(1)).shape[1], right.shape[1], device=right.device))
        for start in range(first, last, _CHUNK_ROWS):
            rows = slice(start, min(start + _CHUNK_ROWS, last))
            totals[-1] += left(rows).T @ right[rows]
    return totals


def _bounded(correction: torch.Tensor, weight: torch.Tensor, encoder: SharedEncoder) -> torch.Tensor:
    """No larger than lets `diff` still tell the result from another model's weight."""
    sample = weight[:: ceil_div(len(weight), _SAMPLED_ROWS)].float().cpu().numpy()
    noise = float(np.square(encoder.encode(sample, searching=False).dequantize() - sample).mean())
    most = min(_MOST_NOISES * noise, _MOST_SHARE * float(np.square(sample).mean()))
    power = float(correction.norm()) ** 2 / correction.numel()
    return correction.mul_((most / power) ** 0.5) if power > most else correction


def _is_grouped(module: nn.Linear, inputs: torch.Tensor) -> bool:
    """A subclass may give each group of its rows other inputs. Such a layer is rounded plainly."""
    forward = type(module).forward
    return forward is not nn.Linear.forward and forward(module, inputs[:1]).shape[-1] != module.out_features


@dataclass
class _Inputs:
    """What the layers that read one tensor share."""

    tensor: torch.Tensor
    original: torch.Tensor
    actual: torch.Tensor
    rounding: InputRounding | None
    rounded: torch.Tensor  # the actual ones as the layer multiplies them
    limit: float | None  # of their static scale
    drifts: list[torch.Tensor] | None = None  # (original - actual)ᵀ rounded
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
        refinement: Refinement,
        roundings: Mapping[str, InputRounding],
        gradients: Callable[[str], torch.Tensor | None],
        observe: Callable[[str, torch.Tensor], None],
    ) -> None:
        self._model, self._refinement, self._roundings = model, refinement, roundings
        self._gradients, self._observe = gradients, observe
        gain = getattr(model.model.config.get_text_config(), "residual_multiplier", None) or 1.0
        self._stream, self._done = _Stream(gain), set[str]()
        self._inputs: _Inputs | None = None
        self._found: dict[str, Array] = {}
        self.limits: dict[str, float] = {}  # by layer, the largest input that its static scale is to hold

    def take(self, states: torch.Tensor) -> dict[str, Array]:
        """What a later run needs of the block that has just given these states."""
        self._stream.saw_states(states)
        found, self._found, self._inputs = self._found, {}, None
        return found | {f"{role} writer": np.ones(1) for role in self._stream.writers}

    def add(self, taken: Mapping[str, Array]) -> None:
        self._stream.writers.clear()
        for key, values in taken.items():
            name, _, kind = key.rpartition(" ")
            if kind == "writer":
                self._stream.writers.add(name)
            elif kind == "limit":
                self.limits[name] = float(values[0])
            elif kind == "done":
                self._done.add(name)

    def run(self, ids: torch.Tensor) -> None:
        """`ids` has every window twice."""
        model, stream, self._batch = self._model, self._stream, tuple(ids.shape)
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
            if model.head is None or model.head.layer not in self._refinement.encoders:
                model.run_blocks(ids)
            elif (inputs := model.run_to_head(ids)) is not None:
                with naming_errors(model.head.layer):
                    self._quantize_head(model.head, *inputs.flatten(0, -2).chunk(2))

    def _quantize_head(self, head: Weight, original: torch.Tensor, actual: torch.Tensor) -> None:
        """A band of rows at a time, since it is many times as large as any other layer."""
        self._observe(head.layer, original)
        if self._refinement.kept(head.layer):
            return
        encoder, bands = self._refinement.encoders[head.layer], []
        metric = input_metric(gram(actual), len(actual), encoder.encoding.format)
        height = round_up(ceil_div(_HEAD_BAND, head.shape[1]), encoder.encoding.format.block[0] or 1)
        for span in row_ranges(head.shape[0], round_up(height, head.row_step or head.shape[0])):
            values = to_torch(head.values(0, slice(*span), Scratch())).to(actual.device, torch.float32)
            bands.append(round_matrix(values, encoder, metric))
        self._refinement.keep(head.layer, joined_rows(bands))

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
        if (
            layer not in self._refinement.encoders
            or layer in self._done
            or not len(rows)
            or _is_grouped(module, inputs)
        ):
            return type(module).forward(module, inputs)

        output = rows.new_empty(len(rows), module.out_features)
        expected = torch.mm(original, module.weight.T, out=output[: len(original)])
        with naming_errors(layer):
            shared = self._shared(layer, inputs, original, actual)
            if not self._refinement.kept(layer):
                self._refinement.keep(layer, self._quantize(layer, module.weight, shared, expected))
        self._done.add(layer)
        self._found[f"{layer} done"] = np.ones(1)
        if paired and (kept := self._refinement.kept(layer)):
            torch.mm(shared.rounded, read_dense(kept).to(module.weight).T, out=output[len(original) :])
        if module.bias is not None:
            output += module.bias
        output = output.view(*inputs.shape[:-1], -1)
        self._stream.saw_output(layer, output)
        return output

    def _shared(self, layer: str, inputs: torch.Tensor, original: torch.Tensor, actual: torch.Tensor) -> _Inputs:
        rounding = self._roundings.get(layer)
        if self._inputs is None or self._inputs.tensor is not inputs or self._inputs.rounding != rounding:
            self._inputs = None
            limit = best_limit(actual, rounding) if rounding and rounding.static else None
            own = rounded(actual, rounding, limit) if rounding else actual
            self._inputs = _Inputs(inputs, original, actual, rounding, own, limit)
        # An expert that few tokens reached has not seen its largest input.
        if self._inputs.limit and len(actual) >= _LEAST_TOKENS:
            self._found[f"{layer} limit"] = np.array([self._inputs.limit])
        return self._inputs

    def _quantize(self, layer: str, weight: torch.Tensor, shared: _Inputs, expected: torch.Tensor) -> QuantizedTensor:
        """Rounding the inputs adds noise, which the Gram matrix takes in. Undoing that too would only fit this text."""
        original, actual, encoder = shared.original, shared.actual, self._refinement.encoders[layer]
        states, gain, shares, missing = self._stream.states, self._stream.gain, None, None
        is_writer = _Stream.role(layer) in self._stream.writers
        if is_writer and states is not None and states.numel() == 2 * expected.numel():
            before, now = states.reshape(-1, len(weight)).chunk(2)
            weights = token_weights(before + expected * gain)
            shares = weights.sqrt()

            def errors(rows: slice) -> torch.Tensor:
                """It can also undo the error that the stream already carries."""
                own = (original[rows] - actual[rows]) @ weight.T
                return own.add_(before[rows] - now[rows], alpha=1 / gain).mul_(weights[rows])

            missing = _products(errors, shared.rounded)
        elif original is not actual:
            if shared.drifts is None:
                shared.drifts = _products(lambda rows: original[rows] - actual[rows], shared.rounded)
            missing = [weight.float() @ drift for drift in shared.drifts]

        format = encoder.encoding.format
        kind = searched_width(format, weight.shape[1]), format.needs_grid_search
        if kind not in shared.metrics:
            shared.metrics[kind] = input_metric(gram(shared.rounded, shares), len(actual), format)
        metric = shared.metrics[kind]
        target = (
            weight.float()
            if missing is None
            else _bounded(metric.divide_agreed(*missing), weight, encoder).add_(weight)
        )
        return round_matrix(target, encoder, metric, self._gradients(layer))
