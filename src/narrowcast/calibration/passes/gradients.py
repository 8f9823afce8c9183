"""How much the model's predictions depend on each layer's outputs, from one backward pass a block at a time."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.drivers.batches import Call, batches_of
from narrowcast.calibration.drivers.language import StreamedModel, states_of
from narrowcast.calibration.drivers.predicting import ending
from narrowcast.calibration.drivers.resuming import SavedPass
from narrowcast.calibration.pace import part_of
from narrowcast.calibration.passes.input_scales import sizes_of
from narrowcast.calibration.passes.metric import column_squares
from narrowcast.containers.entry import Entry
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.torch.arrays import to_numpy, to_torch

# Given a layer, its weight, its inputs and its outputs' gradients, it returns terms that are summed over the batches.
# A sum that is a matrix is kept in bfloat16.
Observer = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], dict[str, torch.Tensor]]

_PREDICTED_ROWS = 128  # each row of logits is as long as the vocabulary, and several copies are alive at once
_FORWARD_SHARE = 0.35  # of the time, with the head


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
        batches = batches_of(model, ids)
        calls = []
        for batch, own in enumerate(batches):
            going = part_of(lambda share: advance(share * _FORWARD_SHARE), batch, len(batches))
            calls.append(_forward(model, own, batch, store, going))
        _backward(model, calls, layers, observe, store, advance)
        done = {"calls": np.array([len(calls[0])])} | _of_tables(store, len(batches))
        store.put("gradients", done)
        for batch, number in itertools.product(range(len(batches)), range(len(calls[0]) + 1)):
            store.drop(f"states-{batch}-{number}")
            store.drop(f"slopes-{batch}-{number}")
    entries: dict[str, Entry] = {}
    for number in range(int(done["calls"][0])):
        entries |= store.find(f"gradients-{number}") or {}
    return entries


def _forward(
    model: StreamedModel, ids: torch.Tensor, batch: int, store: WorkStore, advance: Callable[[float], None]
) -> list[tuple[torch.nn.Module, Call]]:
    """Saves each block's input, and the gradients after the last. Returns a way to call each block again."""
    saved = SavedPass(model, ids, store, f"forward-{batch}", advance)
    calls: list[tuple[torch.nn.Module, Call]] = []

    def note(block: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if len(calls) >= saved.skipped:
            store.put(f"states-{batch}-{len(calls)}", {"states": to_numpy(arguments[0])})
        more = arguments[1:]
        calls.append((block, lambda states: block(states, *more, **named)))

    with ExitStack() as stack, torch.no_grad(), saved.running():
        for block in model.blocks:
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        output = model.run_blocks(ids)
    if not store.find(f"head-{batch}"):
        with _watching_head(model) as costs:
            store.put(f"slopes-{batch}-{len(calls)}", {"slopes": to_numpy(_last_gradients(model, ids, output, batch))})
        store.put(f"head-{batch}", {"head": to_numpy(torch.stack(costs).sum(dim=0))} if costs else {"none": np.ones(1)})
    return calls


@contextmanager
def _watching_head(model: StreamedModel) -> Iterator[list[torch.Tensor]]:
    costs: list[torch.Tensor] = []

    def watch(_head: Any, given: tuple[torch.Tensor], logits: torch.Tensor) -> None:
        rows = given[0].detach().flatten(0, -2)
        logits.register_hook(lambda slope: costs.append(_by_lengths(rows, slope.flatten(0, -2))))  # type: ignore[no-untyped-call]

    head = model.model.get_output_embeddings()
    with head.register_forward_hook(watch) if model.head else nullcontext():
        yield costs


def _of_tables(store: WorkStore, batches: int) -> dict[str, Array]:
    """What a squared error costs in each column of the head, and a relative one in each column of the embedding."""
    totals: dict[str, Array] = {}
    for batch in range(batches):
        terms = {key: own for key, own in (store.get(f"head-{batch}") or {}).items() if key == "head"}
        states, slopes = (to_torch((store.get(f"{kind}-{batch}-0") or {})[kind]) for kind in ("states", "slopes"))
        terms["embedding"] = to_numpy(_by_lengths(slopes.flatten(0, -2), states.flatten(0, -2)) / states.shape[-1])
        totals = {key: totals.get(key, 0) + term for key, term in terms.items()}
    return totals


def _by_lengths(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each row counts as the squared length of that row of `weights`."""
    return column_squares(rows, sizes_of(weights).square())


@torch.enable_grad()
def _last_gradients(model: StreamedModel, ids: torch.Tensor, output: Any, seed: int) -> torch.Tensor:
    states, generator = states_of(output), torch.Generator(model.device).manual_seed(seed)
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
    calls: list[list[tuple[torch.nn.Module, Call]]],
    layers: Collection[str],
    observe: Observer,
    store: WorkStore,
    advance: Callable[[float], None],
) -> None:
    sums: dict[str, torch.Tensor] = {}

    def add(layer: str, weight: torch.Tensor, rows: torch.Tensor, slope: torch.Tensor) -> None:
        for key, term in observe(layer, weight, rows, slope.flatten(0, -2)).items():
            sums[key] = sums[key].add_(term) if key in sums else term

    def watch(layer: str, module: Any, inputs: tuple[torch.Tensor], output: Any) -> None:
        # A router may return a tuple.
        if isinstance(output, torch.Tensor) and output.requires_grad and output.shape[-1] == module.out_features:
            output.register_hook(functools.partial(add, layer, module.weight, inputs[0].detach().flatten(0, -2)))  # type: ignore[no-untyped-call]

    def read(kind: str, batch: int, number: int) -> torch.Tensor:
        return to_torch((store.get(f"{kind}-{batch}-{number}") or {})[kind]).to(model.device)

    count, place = len(calls[0]), store.get("backward-place")
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(model.linears[layer].register_forward_hook(functools.partial(watch, layer)))
        for number in reversed(range(int(place["left"][0]) if place else count)):
            advance(1 - (1 - _FORWARD_SHARE) * (number + 1) / count)
            with model.loaded(calls[0][number][0]):
                for batch, own in enumerate(calls):
                    states, later = read("states", batch, number).requires_grad_(), read("slopes", batch, number + 1)
                    [slopes] = torch.autograd.grad(states_of(own[number][1](states)), states, later)
                    store.put(f"slopes-{batch}-{number}", {"slopes": to_numpy(slopes)})
            kept = {key: to_numpy(total.bfloat16() if total.ndim == 2 else total) for key, total in sums.items()}
            store.put(f"gradients-{number}", kept)
            store.put("backward-place", {"left": np.array([number])})
            for batch in range(len(calls)):
                store.drop(f"slopes-{batch}-{number + 1}")
            sums.clear()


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
