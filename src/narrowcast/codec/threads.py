"""Threads, and the buffers that each one reuses."""

import gc
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from numbers import Integral
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, Shape, aligned_empty

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], object]  # bytes done, and bytes in all


class Scratch:
    """Named buffers that are reused, since first touching fresh memory costs more than the arithmetic.

    An array is valid until its name is asked for again.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def array(self, name: str, shape: Shape, dtype: npt.DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = aligned_empty((size,), np.uint8)
        return self._buffers[name][:size].view(dtype).reshape(shape)


def thread_count(asked: int | None) -> int:
    if asked is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(asked, Integral) or asked < 1:
        raise InvalidValueError(f"Cannot work on {asked!r} threads. Give 1 or more, or leave it out to use every core.")
    return int(asked)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A plan is millions of small objects and no garbage, which the cycle collector would walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():  # unless the host keeps objects frozen, skip their first walks too
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def row_ranges(rows: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def run_all(
    work: Callable[[Item, Scratch], Result], items: Iterable[Item], threads: int, scratches: Sequence[Scratch] = ()
) -> list[Result]:
    """Results in the items' order. After a failure no new item starts, and the earliest item's error is raised."""
    queue = enumerate(items)
    lock, stop = threading.Lock(), threading.Event()
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}

    def drain(number: int) -> None:
        scratch = scratches[number] if scratches else Scratch()
        while not stop.is_set():
            with lock:
                taken = next(queue, None)
            if taken is None:
                return
            try:
                results[taken[0]] = work(taken[1], scratch)
            except Exception as error:
                failures[taken[0]] = error
                stop.set()

    with ThreadPoolExecutor(threads) as pool:
        try:
            helpers = [pool.submit(drain, number) for number in range(1, threads)]
            drain(0)
            wait(helpers)
        finally:
            stop.set()
    for helper in helpers:
        helper.result()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(results))]


class Meter:
    def __init__(self, progress: Progress | None, total: float) -> None:
        self._progress, self._total = progress, total
        self._done, self._lock = 0.0, threading.Lock()

    def advance(self, size: float) -> None:
        if self._progress:
            with self._lock:
                self._done += size
                self._progress(round(self._done), round(self._total))
