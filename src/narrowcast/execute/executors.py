"""Who does the slabs: by default, this machine's threads."""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from narrowcast.codec.threads import Item, Result, Scratch, run_all

Kept = TypeVar("Kept")


class Executor(Protocol):
    machines: int
    sees_output: bool  # or else it hands back what is to be written

    def map(
        self, work: Callable[[Item, Scratch], Result], items: Iterable[Item], then: Callable[[Item, Result], Kept]
    ) -> list[Kept]:
        """What `then` makes of each result, in order. It runs in this process, for one result at a time."""


class Threads:
    machines, sees_output = 1, True

    def __init__(self, count: int) -> None:
        self._scratches = [Scratch() for _ in range(count)]
        self._lock = threading.Lock()

    def map(
        self, work: Callable[[Item, Scratch], Result], items: Iterable[Item], then: Callable[[Item, Result], Kept]
    ) -> list[Kept]:
        def both(item: Item, scratch: Scratch) -> Kept:
            result = work(item, scratch)
            with self._lock:
                return then(item, result)

        return run_all(both, items, len(self._scratches), self._scratches)
