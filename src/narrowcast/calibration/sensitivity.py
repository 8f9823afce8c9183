"""How much the model's predictions depend on each layer's outputs, from one backward pass a block at a time."""

import functools
import itertools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from narrowcast.calibration.streaming import StreamedModel, replacing_forward, states_of

Observer = Callable[[str, torch.Tensor, torch.Tensor], None]  # a layer, its inputs and its outputs' gradients


def backpropagate(
    model: StreamedModel,
    ids: torch.Tensor,
    layers: Collection[str],
    observe: Observer,
    scratch: Path,
) -> None:
    """Labels are drawn from the model's own predictions, so squared gradients estimate the curvature of the KL."""

    def watch(layer: str, _module: Any, inputs: tuple[torch.Tensor], output: Any) -> None:
        # They have gradients only when the block is run again, on the way back. A router may return a tuple.
        if isinstance(output, torch.Tensor) and output.requires_grad:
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
        windows = zip(torch.split(ids, 1), torch.split(states.detach(), 1), strict=True)
        gradients = torch.cat([_gradient(model, *window, output, generator) for window in windows])
        torch.autograd.backward(states, gradients)
    for path in scratch.glob("states-*"):
        path.unlink()


def _gradient(
    model: StreamedModel, ids: torch.Tensor, states: torch.Tensor, output: Any, generator: torch.Generator
) -> torch.Tensor:
    logits = model.logits(ids, output, states.requires_grad_())[0]
    with torch.no_grad():
        slope = logits.softmax(-1)
        draws = torch.rand(len(slope), 1, generator=generator, device=slope.device)
        labels = torch.searchsorted(slope.cumsum(-1), draws).clamp_(max=slope.shape[1] - 1)
        slope.scatter_add_(1, labels, -torch.ones_like(draws))
    return torch.autograd.grad(logits, states, slope)[0]
