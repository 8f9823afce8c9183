"""A forward pass that saves its place after each block, and takes it up again."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.drivers.language import StreamedModel, in_place_of_blocks, states_of
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.torch.arrays import to_numpy, to_torch

_BARE = -1  # as the length of what follows the states: they come in no tuple


class SavedPass:
    """Blocks are counted by their calls, since a model may call one several times."""

    def __init__(
        self,
        model: StreamedModel,
        ids: torch.Tensor,
        store: WorkStore,
        name: str,
        advance: Callable[[float], None],
        may_skip: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """It may run the model on a few tokens, so it is made before anything watches that."""
        self._model, self._store, self._name, self._advance = model, store, name, advance
        self.findings: list[dict[str, Array]] = []  # of each call so far
        self.skipped, self._output = self._place(ids, may_skip)

    @contextmanager
    def running(self, take: Callable[[torch.Tensor], dict[str, Array]] = lambda _: {}) -> Iterator[None]:
        """The model is to be called once in here. Given a block's output, `take` gives what was found in it."""
        model, store, numbers = self._model, self._store, itertools.count()

        def call(block: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            model.drop_tables()
            if (number := next(numbers)) < self.skipped:
                return self._output
            self._output = None
            with model.loaded(block):
                result = forward(*arguments, **named)
                self.findings.append(take(states_of(result)))
            store.put(f"{self._name}-findings-{number}", self.findings[-1])
            rest = result[1:] if isinstance(result, tuple | list) else None
            if all(part is None for part in rest or ()):
                place = np.array([number + 1, _BARE if rest is None else len(rest)])
                store.put(f"{self._name}-place", {"states": to_numpy(states_of(result)), "place": place})
            self._advance((number + 1) / len(model.blocks))
            return result

        model.load_ends(head=False)
        with in_place_of_blocks(model, call):
            yield

    def _place(self, ids: torch.Tensor, may_skip: Callable[[int], bool]) -> tuple[int, Any]:
        """How many calls to skip, and the output of the last of them."""
        saved = self._store.get(f"{self._name}-place")
        if saved is None:
            return 0, None
        count, rest = saved["place"].tolist()
        findings = [self._store.get(f"{self._name}-findings-{number}") for number in range(count)]
        if None in findings or not may_skip(count) or not _hands_on_only_states(self._model, ids[:1, :8], count):
            return 0, None
        self.findings = [own for own in findings if own is not None]
        states = to_torch(saved["states"]).to(self._model.device)
        return count, states if rest == _BARE else (states, *[None] * rest)


def _hands_on_only_states(model: StreamedModel, ids: torch.Tensor, count: int) -> bool:
    """Whether the later blocks do without the first `count`, given their output. Some models share keys and values."""
    outputs: list[Any] = []
    numbers = itertools.count()

    def recording(_block: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        outputs.append(forward(*arguments, **named))
        return outputs[-1]

    def skipping(_block: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return outputs[count - 1] if next(numbers) < count else forward(*arguments, **named)

    model.load_ends(head=False)
    with torch.no_grad():
        with in_place_of_blocks(model, recording):
            expected = states_of(model.run_blocks(ids))
        try:
            with in_place_of_blocks(model, skipping):
                return torch.equal(states_of(model.run_blocks(ids)), expected)
        except Exception:  # model code may raise anything
            return False
