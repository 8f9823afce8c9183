"""Taking the windows a few at a time, so that a block's activations need little more room than its weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from narrowcast.calibration.drivers.language import Finished, StreamedModel, in_place_of_blocks, states_of, with_states
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import ceil_div
from narrowcast.models.projections import single_expert
from narrowcast.torch.arrays import to_numpy, to_torch

# One activation may take so many bytes, or a quarter of a block's, since several are alive at once.
_LEAST_BYTES, _BLOCK_SHARE = 1 << 27, 0.25

Call = Callable[[torch.Tensor], Any]  # a block with all of its arguments but the states


def batches_of(model: StreamedModel, ids: torch.Tensor, copies: int = 1) -> list[torch.Tensor]:
    """By its shapes alone, so that no result depends on the machine's memory. Each window is run `copies` times."""
    widest = max((max(linear.weight.shape) for linear in model.linears.values()), default=1)
    room = max(_LEAST_BYTES, int(_BLOCK_SHARE * max(map(model.bytes_of, model.blocks))))
    windows = max(1, room // (copies * ids.shape[1] * widest * model.dtype.itemsize))
    return list(ids.tensor_split(ceil_div(len(ids), windows)))


class Followers:
    """The model runs one batch, the `leader`. The others follow it from block to block, with their states on disk.

    Every batch has each of its windows twice. Where the blocks cannot be called apart, the leader is all there is.
    """

    def __init__(self, model: StreamedModel, ids: torch.Tensor, store: WorkStore) -> None:
        """It may run the model on a few tokens, so it is made before anything watches that."""
        self._model, self._store, self.folder = model, store, store.folder
        # Followers run a block several times, which is not worth the room of one more batch.
        self._outputs = _blank_outputs(model, ids[:2, :8]) if len(batches_of(model, ids, 2)) > 2 else []
        # The leader's activations stay while the others run, so it is small.
        batches = [ids[:1], *batches_of(model, ids[1:], 2)] if self._outputs else [ids]
        self.leader, *self.batches = (batch.repeat(2, 1) for batch in batches)
        self._calls: list[list[Call]] = []
        self._number = 0  # of the call that is under way

    def have_reached(self, number: int) -> bool:
        return all(self._store.find(_record(batch, number)) for batch in range(len(self.batches)))

    def start_at(self, number: int) -> None:
        self._number = number
        self._model.load_ends(head=False)
        for batch, ids in enumerate(self.batches):
            states, calls = _calls(self._model, ids, self._outputs)
            self._calls.append(calls)
            if not number:
                self._store.put(_record(batch, 0), {"states": to_numpy(states)})

    def runs(self) -> Iterator[tuple[torch.Size, torch.Tensor, Call]]:
        """For each batch: the shape of its ids, the states that the present block gets, and the call of that block."""
        for batch, (ids, calls) in enumerate(zip(self.batches, self._calls, strict=True)):
            yield ids.shape, self._states(batch), calls[self._number]

    def keep(self, batch: int, output: Any) -> None:
        """The states before the present block stay too, until the pass has saved its place."""
        self._store.drop(_record(batch, self._number - 1))
        self._store.put(_record(batch, self._number + 1), {"states": to_numpy(states_of(output))})

    def move_on(self) -> None:
        self._number += 1

    def head_inputs(self) -> Iterator[torch.Tensor | None]:
        """Once all blocks have run."""
        for batch, ids in enumerate(self.batches):
            output = with_states(self._outputs[-1], self._states(batch))
            with in_place_of_blocks(self._model, lambda *_, output=output, **__: output):
                inputs = self._model.run_to_head(ids)
            yield inputs

    def _states(self, batch: int) -> torch.Tensor:
        return to_torch((self._store.get(_record(batch, self._number)) or {})["states"]).to(self._model.device)


def run_until(module: nn.Module, look: Callable[..., None], call: Call, states: torch.Tensor) -> None:
    """`look` gets the arguments for `module`, and the block goes no further."""

    def stop(_module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        look(*arguments, **named)
        raise Finished

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(Finished):
        call(states)


def _record(batch: int, number: int) -> str:
    return f"following-{batch}-{number}"


def _calls(model: StreamedModel, ids: torch.Tensor, outputs: list[Any]) -> tuple[torch.Tensor, list[Call]]:
    """The first block's states, and each call, from a pass in which the blocks do nothing."""
    calls: list[Call] = []

    def note(_block: nn.Module, forward: Callable[..., Any], states: torch.Tensor, *more: Any, **named: Any) -> Any:
        calls.append(lambda given: forward(given, *more, **named))
        return with_states(outputs[len(calls) - 1], states)

    with in_place_of_blocks(model, note):
        return states_of(model.run_blocks(ids)), calls


def _blank_outputs(model: StreamedModel, ids: torch.Tensor) -> list[Any]:
    """What each call returns, without its states. Nothing, unless the calls alone give what the model gives."""
    # Experts that the model's own code picks are not all reached by the leader.
    if not model.experts and any(map(single_expert, model.linears)):
        return []
    outputs: list[Any] = []

    def note(_block: nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        output = forward(*arguments, **named)
        outputs.append((None,) * len(output) if isinstance(output, tuple | list) else None)
        return output

    model.load_ends(head=False)
    with in_place_of_blocks(model, note):
        expected = states_of(model.run_blocks(ids))
    try:
        states, calls = _calls(model, ids, outputs)
        for call in calls:
            states = states_of(call(states))
        return outputs if torch.equal(states, expected) else []
    except Exception:  # model code may raise anything
        return []
