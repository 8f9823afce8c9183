"""Who does the slabs: by default, this machine's threads."""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from narrowcast.codec.threads import Item, Result, Scratch, run_all


class Executor(Protocol):
    @property
    def machines(self) -> int: ...

    def map(
        self,
        work: Callable[[Item, Scratch], Result],
        items: Iterable[Item],
        done: Callable[[Item], None] | None = None,
    ) -> list[Result]:
        """The results in order. `done` hears of each finished item, one at a time."""


class Threads:
    machines = 1

    def __init__(self, count: int) -> None:
        self._scratches = [Scratch() for _ in range(count)]
        self._lock = threading.Lock()

    def map(
        self,
        work: Callable[[Item, Scratch], Result],
        items: Iterable[Item],
        done: Callable[[Item], None] | None = None,
    ) -> list[Result]:
        def work_and_tell(item: Item, scratch: Scratch) -> Result:
            result = work(item, scratch)
            if done:
                with self._lock:
                    done(item)
            return result

        return run_all(work_and_tell, items, len(self._scratches), self._scratches)
