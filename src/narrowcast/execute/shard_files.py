"""A weight file while it is written, and what the journal knows of it."""

import time
from pathlib import Path

from narrowcast.containers.shards import Shard
from narrowcast.errors import file_errors
from narrowcast.execute.journal import Journal
from narrowcast.io.disk import create, flush
from narrowcast.plan.steps import Step

_SECONDS_AT_STAKE = 30  # one GGUF file may take hours


class ShardFile:
    def __init__(self, shard: Shard, steps: list[Step], folder: Path, journal: Journal | None) -> None:
        self.shard, self.steps, self.path, self._journal = shard, steps, folder / shard.name, journal
        self.is_whole = bool(journal and journal.has(shard.name, shard.size))
        done = journal.steps_done(shard.name, shard.size) if journal else set()
        self.left = set() if self.is_whole else set(range(len(steps))) - done
        self._is_recorded = self._exists = self.is_whole or bool(done)
        self._unrecorded: list[int] = []
        self._since = 0.0

    def open(self) -> None:
        self._since = self._since or time.monotonic()
        if not self._exists:
            self._exists = True
            with file_errors(self.path, "write"):
                create(self.path, self.shard.header, self.shard.size)

    def finish_step(self, number: int) -> None:
        self.left.remove(number)
        self._unrecorded.append(number)

    def save(self) -> None:
        """Tell the journal, if the file is whole or much of it is at stake."""
        if self.is_whole or (self.left and time.monotonic() - self._since < _SECONDS_AT_STAKE):
            return
        self.is_whole = not self.left
        if self._journal:
            flush(self.path)
            self._journal.record(self.shard.name, None if self.is_whole else self._unrecorded)
        self._is_recorded, self._unrecorded, self._since = True, [], time.monotonic()

    def abandon(self) -> None:
        """On a full disk, this is the room to go on."""
        if not self._is_recorded:
            self.path.unlink(missing_ok=True)
