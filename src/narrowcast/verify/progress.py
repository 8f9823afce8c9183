"""Counting the bytes that several threads have read, for a progress bar."""

import threading
from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], object]  # bytes done, and bytes in all


class Meter:
    def __init__(self, progress: Progress | None, total: float) -> None:
        self._progress, self._total = progress, total
        self._done, self._lock = 0.0, threading.Lock()

    def advance(self, size: float) -> None:
        if self._progress:
            with self._lock:
                self._done += size
                self._progress(round(self._done), round(self._total))
