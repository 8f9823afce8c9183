"""Reading ranges of files in large blocks, before they are needed and once for all who need them."""

import bisect
import functools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from narrowcast.formats.bits import Array
from narrowcast.io.file import SourceFile

USUAL_ROOM = 256 << 20
_BLOCKS, _BLOCKS_AHEAD = 32, 7  # in the room; the rest keep what a second pass or a second output reads again
_SMALL = 8  # a range under this part of a block gets a buffer of its own size
_MOST_AHEAD = 32  # requests, however small
_ROOM_ON_A_WORKER = 32 << 20


class Range(NamedTuple):
    file: SourceFile
    start: int
    stop: int


class _Block:
    """A range on its way into memory."""

    def __init__(self, span: Range, buffer: Array) -> None:
        self.span, self.buffer, self.data, self.readers = span, buffer, buffer[: span.stop - span.start], 0
        self.arrived = threading.Event()
        self.error: BaseException | None = None

    def fetch(self) -> None:
        try:
            self.span.file.read_directly(self.span.start, self.data.data)
        except BaseException as error:
            self.error = error
        self.arrived.set()


class ReadAhead:
    """`ranges` are in the order in which they will be wanted. Any order works, and any other range is read directly."""

    def __init__(self, ranges: Iterable[Range], room: int = USUAL_ROOM, blocks: int = _BLOCKS) -> None:
        self.room, self._size = room, max(1 << 16, room // blocks)
        self._ahead = self._size * (blocks * _BLOCKS_AHEAD // _BLOCKS)
        self._spans = _in_blocks(ranges, self._size)
        self._starts: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)  # with each block's number
        for number, span in enumerate(self._spans):
            self._starts[span.file.location].append((span.start, number))
        for starts in self._starts.values():
            starts.sort()
        self._held: OrderedDict[int, _Block] = OrderedDict()  # the least lately wanted first
        self._spares: list[Array] = []
        self._lock, self._bytes = threading.Lock(), 0

    def __call__(self, file: SourceFile, offset: int, out: memoryview) -> None:
        while out.nbytes:
            starts = self._starts.get(file.location, [])
            place = bisect.bisect(starts, (offset, len(self._spans)))
            if not place or offset >= self._spans[number := starts[place - 1][1]].stop:
                return file.read_directly(offset, out)
            count = self._copy(number, offset, out)
            offset, out = offset + count, out[count:]
        return None

    def __reduce__(self) -> tuple[object, ...]:
        return _on_a_worker, ()

    def _copy(self, number: int, offset: int, out: memoryview) -> int:
        with self._lock:
            block = self._wanted(number)
            block.readers += 1
            room = self._ahead
            for later in range(number + 1, min(number + 1 + _MOST_AHEAD, len(self._spans))):
                room -= self._spans[later].stop - self._spans[later].start
                if room < 0:
                    break
                self._wanted(later)
        try:
            block.arrived.wait()
            if block.error:
                raise block.error
            piece = block.data[offset - block.span.start :][: out.nbytes]
            np.frombuffer(out, np.uint8)[: len(piece)] = piece
            return len(piece)
        finally:
            with self._lock:
                block.readers -= 1
                if block.error and self._held.get(number) is block:  # so that it is asked for again
                    self._bytes -= len(self._held.pop(number).buffer)

    def _wanted(self, number: int) -> _Block:
        if number not in self._held:
            span = self._spans[number]
            self._held[number] = block = _Block(span, self._buffer(span.stop - span.start))
            # A daemon, so that an interrupted run does not wait for the network.
            threading.Thread(target=block.fetch, daemon=True).start()
        self._held.move_to_end(number)
        return self._held[number]

    def _buffer(self, size: int) -> Array:
        """Large ones are all alike and are used again, since touching fresh memory costs as much as filling it."""
        size = self._size if size > self._size // _SMALL else size
        self._bytes += size
        for number, block in list(self._held.items()):
            if self._bytes <= self.room:
                break
            if block.arrived.is_set() and not block.readers:
                self._bytes -= len(self._held.pop(number).buffer)
                if len(block.buffer) == self._size:
                    self._spares.append(block.buffer)
        if size == self._size and self._spares:
            return self._spares.pop()
        return np.empty(size, np.uint8)


def _in_blocks(ranges: Iterable[Range], size: int) -> list[Range]:
    """Neighbours are joined, and then cut to size."""
    joined: list[Range] = []
    for span in dict.fromkeys(ranges):
        if joined and joined[-1].file is span.file and joined[-1].stop == span.start:
            joined[-1] = joined[-1]._replace(stop=span.stop)
        else:
            joined.append(span)
    return [Range(file, at, min(at + size, stop)) for file, start, stop in joined for at in range(start, stop, size)]


@functools.cache
def _on_a_worker() -> "_Nearby":
    return _Nearby()


class _Nearby:
    """A cluster's worker does not know its next task, but the slabs of one task are neighbours."""

    def __init__(self) -> None:
        self._last: dict[object, ReadAhead] = {}

    def __call__(self, file: SourceFile, offset: int, out: memoryview) -> None:
        if not file.is_remote:
            return file.read_directly(offset, out)
        if (reader := self._last.get(key := (file.location, file.version))) is None:
            reader = ReadAhead([Range(file, 0, file.size)], _ROOM_ON_A_WORKER, blocks=4)
            self._last = {key: reader}
        return reader(file, offset, out)
