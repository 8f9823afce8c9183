"""One forward pass that quantizes each layer as it is reached.

A batch holds each of its windows twice. The first half meets the original weights and the second the quantized ones.
When the leading batch reaches a layer, the others are run up to it from the start of the block, for their inputs.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from narrowcast.calibration.drivers.batches import Followers, run_until
from narrowcast.calibration.drivers.experts import Unstacked
from narrowcast.calibration.drivers.language import StreamedModel, replacing_forward, states_of
from narrowcast.calibration.drivers.spool import Spool
from narrowcast.calibration.passes.aiming import Aim, Sample, spooled
from narrowcast.calibration.passes.feedback import input_metric, round_matrix
from narrowcast.calibration.passes.input_scales import sizes_of
from narrowcast.calibration.passes.metric import gram
from narrowcast.calibration.passes.residuals import ResidualStream
from narrowcast.calibration.refining import Refinement
from narrowcast.codec.tensor import joined_rows
from narrowcast.codec.threads import Scratch, row_ranges
from narrowcast.errors import naming_errors
from narrowcast.formats.bits import Array, ceil_div, round_up
from narrowcast.models.projections import single_expert
from narrowcast.torch.arrays import to_torch
from narrowcast.torch.layers.input_rounding import InputRounding
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.weight import Weight

_HEAD_BAND = 1 << 25
_LEAST_TOKENS = 256


@dataclass
class _Run:
    """One batch's way through one block."""

    shape: tuple[int, ...]  # of its ids
    fits: bool = False  # it quantizes the layers that it reaches
    leads: bool = False  # and has the other batches' inputs fetched for that
    is_observed: bool = False  # each token is, once
    seen: set[str] = field(default_factory=set)


class PairedPass:
    def __init__(
        self,
        model: StreamedModel,
        followers: Followers,
        refinement: Refinement,
        roundings: Mapping[str, InputRounding],
        gradients: Callable[[str], torch.Tensor | None],
        observe: Callable[[str, torch.Tensor], None],
    ) -> None:
        self._model, self._followers, self._refinement, self._roundings = model, followers, refinement, roundings
        self._gradients, self._observe = gradients, observe
        gain = getattr(model.model.config.get_text_config(), "residual_multiplier", None) or 1.0
        self._stream, self._done = ResidualStream(gain), set[str]()
        self._run = self._leading()
        self._aim: tuple[torch.Tensor, object, Aim] | None = None  # for these inputs, and for this use of them
        self._fitted: dict[str, tuple[float | None, int]] = {}  # the present block's layers: limit, and tokens
        self.limits: dict[str, float] = {}  # by layer, the largest input that its static scale is to hold

    def take(self, states: torch.Tensor) -> dict[str, Array]:
        """Ends the block that has just given the leader these states. Returns what a later run needs of it."""
        self._stream.saw_states(states)
        self._aim, self._run = None, self._leading()
        for batch, (shape, given, call) in enumerate(self._followers.runs()):
            with self._aside(_Run(shape, is_observed=True), given):
                self._followers.keep(batch, call(given))
        self._followers.move_on()
        found = {f"{role} writer": np.ones(1) for role in self._stream.writers}
        for layer, (limit, tokens) in self._fitted.items():
            found[f"{layer} done"] = np.ones(1)
            if limit and tokens >= _LEAST_TOKENS:  # an expert that few tokens reached has not seen its largest input
                found[f"{layer} limit"] = np.array([limit])
        self._done.update(self._fitted)
        self._fitted.clear()
        return found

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

    def run(self) -> None:
        model, stream, ids = self._model, self._stream, self._followers.leader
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
                fitting = functools.partial(self._fit_experts, experts)
                stack.enter_context(experts.module.register_forward_pre_hook(fitting, with_kwargs=True))
            if model.head is None or model.head.layer not in self._refinement.encoders:
                model.run_blocks(ids)
            elif (inputs := model.run_to_head(ids)) is not None:
                with naming_errors(model.head.layer):
                    self._quantize_head(model.head, inputs)

    def _leading(self) -> _Run:
        return _Run(self._followers.leader.shape, fits=True, leads=bool(self._followers.batches), is_observed=True)

    @contextmanager
    def _aside(self, run: _Run, states: torch.Tensor | None) -> Iterator[None]:
        before, self._run = self._run, run
        try:
            with self._stream.aside(states):
                yield
        finally:
            self._run = before

    def _from_followers(self, module: nn.Module, look: Callable[..., Any]) -> Iterator[Any]:
        """What `look` makes of each one's arguments for `module`."""
        found: list[Any] = []
        for shape, states, call in self._followers.runs():
            with self._aside(_Run(shape), states):
                run_until(module, lambda *given, **named: found.append(look(*given, **named)), call, states)
            while found:
                yield found.pop()

    def _fit_experts(
        self, experts: Unstacked, module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        """Each runs once on its tokens of all batches, which are few enough."""
        if not self._run.leads:
            return
        spool, places = Spool(self._followers.folder), defaultdict[int, list[slice]](list)

        def look(*arguments: torch.Tensor, **named: torch.Tensor) -> None:
            for number, rows in experts.routed(*arguments, **named):
                places[number].append(spool.append(rows))

        look(*given, **named)
        list(self._from_followers(module, look))
        for number, own in sorted(places.items()):
            with self._aside(_Run((0, 0), fits=True), None):
                halves = torch.cat([torch.stack(spool[place].chunk(2)) for place in own], dim=1)
                experts.expert(number, halves.flatten(0, 1))

    def _quantize_head(self, head: Weight, leading: torch.Tensor) -> None:
        """A band of rows at a time, since it is many times as large as any other layer."""
        actual = Spool(self._followers.folder)

        def note(inputs: torch.Tensor | None) -> None:
            assert inputs is not None
            original, own = inputs.flatten(0, -2).chunk(2)
            self._observe(head.layer, original)
            actual.append(own)

        note(leading)
        for inputs in self._followers.head_inputs():
            note(inputs)
        if self._refinement.kept(head.layer):
            return
        encoder, bands = self._refinement.encoders[head.layer], []
        metric = input_metric(gram(actual), len(actual), encoder.encoding.format)
        height = round_up(ceil_div(_HEAD_BAND, head.shape[1]), encoder.encoding.format.block[0] or 1)
        for span in row_ranges(head.shape[0], round_up(height, head.row_step or head.shape[0])):
            values = to_torch(head.values(0, slice(*span), Scratch())).to(leading.device, torch.float32)
            bands.append(round_matrix(values, encoder, metric))
        self._refinement.keep(head.layer, joined_rows(bands))

    def _halves(self, layer: str, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The original rows and the actual ones. Where they cannot be told apart, all count as both."""
        rows, (windows, length) = inputs.reshape(-1, inputs.shape[-1]), self._run.shape
        is_paired = (
            inputs.shape[:2] == (windows, length)
            or inputs.shape[:-1] == (windows * length,)
            or (bool(self._model.experts) and single_expert(layer) is not None)
        )
        return (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if is_paired else (rows, rows)

    def _forward(self, layer: str, module: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        run, (original, actual) = self._run, self._halves(layer, inputs)
        if run.is_observed:
            self._observe(layer, original)
        # A layer that is called again keeps its first result, and is from then on run as the original.
        is_first = layer not in self._done and layer not in run.seen and len(original) > 0
        is_ours = layer in self._fitted or (run.fits and layer in self._refinement.encoders)
        if not (is_first and is_ours) or _is_grouped(module, inputs):
            return type(module).forward(module, inputs)
        run.seen.add(layer)

        output = original.new_empty(inputs.shape[:-1].numel(), module.out_features)
        expected = torch.mm(original, module.weight.T, out=output[: len(original)])
        if layer not in self._fitted:
            with naming_errors(layer):
                self._fit(layer, module, inputs, expected)
        if original is not actual and (kept := self._refinement.kept(layer)):
            # Unrounded: later layers would learn to damp this noise, and the signal with it.
            weight = read_dense(kept).to(module.weight)
            torch.mm(actual, weight.T, out=output[len(original) :])
        if module.bias is not None:
            output += module.bias
        output = output.view(*inputs.shape[:-1], -1)
        self._stream.saw_output(layer, output)
        return output

    def _fit(self, layer: str, module: nn.Linear, inputs: torch.Tensor, expected: torch.Tensor) -> None:
        states, rounding = self._stream.states, self._roundings.get(layer)
        writes = self._stream.is_written_by(layer) and states is not None and states.numel() == 2 * expected.numel()
        use = rounding, layer if writes else None
        if self._aim is None or self._aim[0] is not inputs or self._aim[1] != use:
            self._aim, sample_of = None, functools.partial(self._sample, layer, module.weight if writes else None)
            sample = sample_of(inputs, expected)
            if self._run.leads:
                sample = spooled(
                    itertools.chain([sample], self._from_followers(module, sample_of)), self._followers.folder
                )
            self._aim = inputs, use, Aim(sample, rounding)
        aim, encoder = self._aim[2], self._refinement.encoders[layer]
        if not self._refinement.kept(layer):
            self._refinement.keep(layer, aim.quantize(module.weight, encoder, self._gradients(layer)))
        self._fitted[layer] = aim.limit, aim.tokens

    def _sample(
        self, layer: str, writer: torch.Tensor | None, inputs: torch.Tensor, expected: torch.Tensor | None = None
    ) -> Sample:
        """`writer` is the weight of a layer that adds to the stream, and so can also undo the error that it carries."""
        original, actual = self._halves(layer, inputs)
        if writer is None or (states := self._stream.states) is None:
            return Sample(actual, None if original is actual else original - actual, None)
        (before, now), gain = states.reshape(-1, len(writer)).chunk(2), self._stream.gain
        expected = original @ writer.T if expected is None else expected
        errors = ((original - actual) @ writer.T).add_(before - now, alpha=1 / gain)
        return Sample(actual, errors, sizes_of(before + expected * gain))


def _is_grouped(module: nn.Linear, inputs: torch.Tensor) -> bool:
    """A subclass may give each group of its rows other inputs. Such a layer is rounded plainly."""
    forward = type(module).forward
    return forward is not nn.Linear.forward and forward(module, inputs[:1]).shape[-1] != module.out_features
