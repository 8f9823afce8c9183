"""Reading ranges of files in large blocks, before they are needed and once for all who need them."""

import bisect
import functools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

    def cut(self, size: int) -> list["Range"]:
        return [Range(self.file, at, min(at + size, self.stop)) for at in range(self.start, self.stop, size)]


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
    """`spans` are in the order in which they will be wanted. Any order works, and any other range is read directly."""

    def __init__(self, spans: list[Range], room: int, blocks_ahead: int) -> None:
        self.room, self._spans, self.files = room, spans, {span.file for span in spans}
        self._size = max((span.stop - span.start for span in spans), default=0)
        self._ahead = self._size * blocks_ahead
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
            if (number := self._block_at(file, offset)) is None:
                return file.read_directly(offset, out)
            with self._holding(number, offset, out.nbytes) as piece:
                np.frombuffer(out, np.uint8)[: len(piece)] = piece
            offset, out = offset + len(piece), out[len(piece) :]
        return None

    def lend(self, file: SourceFile, offset: int, count: int) -> AbstractContextManager[Array | None]:
        number = self._block_at(file, offset)
        if number is None or offset + count > self._spans[number].stop:
            return nullcontext()
        return self._holding(number, offset, count)

    def __reduce__(self) -> tuple[object, ...]:
        return _on_a_worker, ()

    def _block_at(self, file: SourceFile, offset: int) -> int | None:
        starts = self._starts.get(file.location, [])
        place = bisect.bisect(starts, (offset, len(self._spans)))
        return starts[place - 1][1] if place and offset < self._spans[starts[place - 1][1]].stop else None

    @contextmanager
    def _holding(self, number: int, offset: int, count: int) -> Iterator[Array]:
        """As much of a range as the block has. Its buffer is not used again meanwhile."""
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
            piece = block.data[offset - block.span.start :][:count]
            piece.flags.writeable = False
            yield piece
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


def in_large_requests(ranges: Iterable[Range], room: int = USUAL_ROOM, blocks: int = _BLOCKS) -> ReadAhead:
    return ReadAhead(_in_blocks(ranges, max(1 << 16, room // blocks)), room, blocks * _BLOCKS_AHEAD // _BLOCKS)


def _in_blocks(ranges: Iterable[Range], size: int) -> list[Range]:
    """Neighbours are joined, and then cut to size."""
    joined: list[Range] = []
    for span in dict.fromkeys(ranges):
        if joined and joined[-1].file is span.file and joined[-1].stop == span.start:
            joined[-1] = joined[-1]._replace(stop=span.stop)
        else:
            joined.append(span)
    return [block for span in joined for block in span.cut(size)]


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
            reader = in_large_requests([Range(file, 0, file.size)], _ROOM_ON_A_WORKER, blocks=4)
            self._last = {key: reader}
        return reader(file, offset, out)

    def lend(self, file: SourceFile, offset: int, count: int) -> AbstractContextManager[None]:
        return nullcontext()
