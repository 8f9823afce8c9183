"""How much the model's predictions depend on each layer's outputs, from one backward pass a block at a time."""

import functools
import itertools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.drivers.language import StreamedModel, states_of
from narrowcast.calibration.drivers.predicting import ending
from narrowcast.calibration.drivers.resuming import SavedPass
from narrowcast.containers.entry import Entry
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.torch.arrays import to_numpy, to_torch

# Given a layer, its weight, its inputs and its outputs' gradients, it returns what is to be kept.
Observer = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], dict[str, Array]]

_PREDICTED_ROWS = 128  # each row of logits is as long as the vocabulary, and several copies are alive at once
_FORWARD_SHARE, _ENDING_SHARE = 0.2, 0.15  # of the time


def backpropagate(
    model: StreamedModel,
    ids: torch.Tensor,
    layers: Collection[str],
    observe: Observer,
    store: WorkStore,
    advance: Callable[[float], None] = lambda _: None,
) -> dict[str, Entry]:
    """Labels are drawn from the model's own predictions, so squared gradients estimate the curvature of the KL."""
    if (done := store.get("gradients")) is None:
        calls, output = _forward(model, ids, store, lambda share: advance(share * _FORWARD_SHARE))
        _backward(model, calls, lambda: _last_gradients(model, ids, output), layers, observe, store, advance)
        done = {"calls": np.array([len(calls)])}
        store.put("gradients", done)
        for number in range(len(calls)):
            store.drop(f"states-{number}")
    entries: dict[str, Entry] = {}
    for number in range(int(done["calls"][0])):
        entries |= store.find(f"gradients-{number}") or {}
    return entries


def _forward(
    model: StreamedModel, ids: torch.Tensor, store: WorkStore, advance: Callable[[float], None]
) -> tuple[list[Callable[[torch.Tensor], Any]], Any]:
    """Saves each block's input. Returns a way to call each block again, and the last one's output."""
    saved, numbers = SavedPass(model, ids, store, "forward", advance), itertools.count()
    calls: list[Callable[[torch.Tensor], Any]] = []

    def note(block: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if (number := next(numbers)) >= saved.skipped:
            store.put(f"states-{number}", {"states": to_numpy(arguments[0])})
        more = arguments[1:]
        calls.append(lambda states: block(states, *more, **named))

    with ExitStack() as stack, torch.no_grad(), saved.running():
        for block in model.blocks:
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        return calls, model.run_blocks(ids)


def _last_gradients(model: StreamedModel, ids: torch.Tensor, output: Any) -> torch.Tensor:
    states, generator = states_of(output), torch.Generator(model.device).manual_seed(0)
    gradients = torch.empty_like(states)
    model.load_ends(head=True)
    for index, (window, window_states) in enumerate(zip(ids, states, strict=True)):
        draws = torch.rand(len(window), 1, generator=generator, device=model.device)
        for start in range(0, len(window), _PREDICTED_ROWS):
            rows = slice(start, start + _PREDICTED_ROWS)
            gradients[index, rows] = _gradient(model, window[rows], window_states[rows], output, draws[rows])
    model.drop_tables()
    return gradients


@torch.enable_grad()
def _backward(
    model: StreamedModel,
    calls: list[Callable[[torch.Tensor], Any]],
    first_gradients: Callable[[], torch.Tensor],
    layers: Collection[str],
    observe: Observer,
    store: WorkStore,
    advance: Callable[[float], None],
) -> None:
    found: dict[str, Array] = {}

    def watch(layer: str, module: Any, inputs: tuple[torch.Tensor], output: Any) -> None:
        # A router may return a tuple.
        if isinstance(output, torch.Tensor) and output.requires_grad and output.shape[-1] == module.out_features:
            rows, weight = inputs[0].detach().flatten(0, -2), module.weight
            output.register_hook(lambda slope: found.update(observe(layer, weight, rows, slope.flatten(0, -2))))  # type: ignore[no-untyped-call]

    if place := store.get("backward-place"):
        left, gradients = int(place["left"][0]), to_torch(place["gradients"]).to(model.device)
    else:
        left, gradients = len(calls), first_gradients()
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(model.linears[layer].register_forward_hook(functools.partial(watch, layer)))
        for number in reversed(range(left)):
            advance(1 - (1 - _FORWARD_SHARE - _ENDING_SHARE) * (number + 1) / len(calls))
            states = to_torch((store.get(f"states-{number}") or {})["states"]).to(model.device).requires_grad_()
            [gradients] = torch.autograd.grad(states_of(calls[number](states)), states, gradients)
            store.put(f"gradients-{number}", found)
            store.put("backward-place", {"left": np.array([number]), "gradients": to_numpy(gradients)})
            found.clear()


def _gradient(
    model: StreamedModel, ids: torch.Tensor, states: torch.Tensor, output: Any, draws: torch.Tensor
) -> torch.Tensor:
    """The loss's gradient at some tokens' last states. Each token's draw, from 0 to 1, picks its label."""
    logits = ending(model, ids[None], output, states.requires_grad_()[None])[0]
    with torch.no_grad():
        slope = logits.softmax(-1)
        labels = torch.searchsorted(slope.cumsum(-1), draws).clamp_(max=slope.shape[1] - 1)
        slope.scatter_add_(1, labels, -torch.ones_like(draws))
    return torch.autograd.grad(logits, states, slope)[0]
