"""A streamed model's logits, a few rows at a time, since those of a whole batch would not fit in memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from narrowcast.calibration.drivers.language import StreamedModel, in_place_of_blocks, refusing, states_of, with_states

Logits: TypeAlias = Callable[[int, slice], torch.Tensor]  # of some rows of one window of a batch


def by_replay(model: StreamedModel, batch: torch.Tensor) -> Logits:
    """Reads the weights once for the batch, and then gives the model's own ending a part of the last block's output."""
    output = model.run_blocks(batch)
    states = states_of(output)
    return lambda window, rows: ending(model, batch[window, None, rows], output, states[window, None, rows])[0]


def by_window(model: StreamedModel, batch: torch.Tensor) -> Logits:
    """Reads the weights for each window, and holds all of its logits."""
    whole = functools.lru_cache(maxsize=1)(lambda window: _logits(model, batch[window, None])[0])
    return lambda window, rows: whole(window)[rows]


def way_to_predict(model: StreamedModel, ids: torch.Tensor) -> Callable[[StreamedModel, torch.Tensor], Logits]:
    """Replaying needs a last block whose output is all of the model's state. A few tokens show whether it is."""
    few, outputs = ids[:1, :8], []
    with torch.no_grad():
        with refusing(model.label), model.blocks[-1].register_forward_hook(lambda *call: outputs.append(call[2])):
            expected = _logits(model, few)[:, 1:]
        try:
            replayed = ending(model, few[:, 1:], outputs[0], states_of(outputs[0])[:, 1:])
            is_same = bool((replayed - expected).abs().max() <= 1e-4 * expected.abs().max())
        except Exception:  # model code may raise anything
            is_same = False
    return by_replay if is_same else by_window


def ending(model: StreamedModel, ids: torch.Tensor, output: Any, states: torch.Tensor) -> torch.Tensor:
    """The logits, given the `states` for `ids` that are a part of the last block's `output`."""
    result = with_states(output, states)
    with in_place_of_blocks(model, lambda *_, **__: result):
        return _logits(model, ids)


def _logits(model: StreamedModel, ids: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model.model(input_ids=ids.to(model.device), use_cache=False).logits
    return logits.float()
