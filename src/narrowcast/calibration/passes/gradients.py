"""How much the model's predictions depend on each layer's outputs, from one backward pass a block at a time."""

import functools
import itertools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from narrowcast.calibration.drivers.language import StreamedModel, replacing_forward, states_of
from narrowcast.calibration.drivers.predicting import ending

Observer = Callable[[str, torch.Tensor, torch.Tensor], None]  # a layer, its inputs and its outputs' gradients

_PREDICTED_ROWS = 128  # each row of logits is as long as the vocabulary, and several copies are alive at once


def backpropagate(
    model: StreamedModel,
    ids: torch.Tensor,
    layers: Collection[str],
    observe: Observer,
    scratch: Path,
) -> None:
    """Labels are drawn from the model's own predictions, so squared gradients estimate the curvature of the KL."""

    def watch(layer: str, module: Any, inputs: tuple[torch.Tensor], output: Any) -> None:
        # They have gradients only when the block is run again, on the way back. A router may return a tuple.
        if isinstance(output, torch.Tensor) and output.requires_grad and output.shape[-1] == module.out_features:
            rows = inputs[0].detach().flatten(0, -2)
            output.register_hook(lambda slope: observe(layer, rows, slope.flatten(0, -2)))  # type: ignore[no-untyped-call]

    def rerun_later(forward: Callable[..., Any], states: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        def run(given: torch.Tensor) -> Any:
            return forward(given, *arguments, **named)

        with torch.autograd.graph.saved_tensors_hooks(spill, fetch):
            return checkpoint(run, states if states.requires_grad else states.requires_grad_(), use_reentrant=True)

    def spill(tensor: torch.Tensor) -> Any:
        path = scratch / f"states-{next(numbers)}"
        tensor.detach().contiguous().cpu().view(torch.uint8).numpy().tofile(path)
        return path, tensor.shape, tensor.dtype

    def fetch(spilled: Any) -> torch.Tensor:
        path, shape, dtype = spilled
        return torch.from_file(str(path), size=shape.numel(), dtype=dtype).view(shape).to(model.device, copy=True)

    numbers = itertools.count()
    model.load_ends(head=True)
    with ExitStack() as stack, torch.enable_grad():
        for layer in layers:
            stack.enter_context(model.linears[layer].register_forward_hook(functools.partial(watch, layer)))
        for block in model.blocks:
            stack.enter_context(replacing_forward(block, functools.partial(rerun_later, block.forward)))
        output = model.run_blocks(ids)
        states = states_of(output)
        generator = torch.Generator(model.device).manual_seed(0)
        gradients = torch.empty_like(states)
        for index, (window, window_states) in enumerate(zip(ids, states.detach(), strict=True)):
            draws = torch.rand(len(window), 1, generator=generator, device=model.device)
            for start in range(0, len(window), _PREDICTED_ROWS):
                rows = slice(start, start + _PREDICTED_ROWS)
                gradients[index, rows] = _gradient(model, window[rows], window_states[rows], output, draws[rows])
        torch.autograd.backward(states, gradients)
    for path in scratch.glob("states-*"):
        path.unlink()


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
