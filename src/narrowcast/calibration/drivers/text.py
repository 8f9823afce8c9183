"""Turning a file of text, chats or token ids into windows of tokens."""

import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from narrowcast.calibration.corpus.containers import Piece, read_entries
from narrowcast.calibration.corpus.records import Numbered, read_samples
from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.calibration.drivers.own_samples import write_samples
from narrowcast.calibration.drivers.tokenizer import Tokenizer
from narrowcast.calibration.samples_file import is_self
from narrowcast.errors import InvalidValueError, file_errors, naming_errors
from narrowcast.execute.work import WorkStore
from narrowcast.io.locating import Location


def window_shape(count: int, length: int, config: Any, flags: tuple[str, str]) -> tuple[int, int]:
    """No longer than the model's context. `flags` name the two sizes."""
    for flag, value, smallest in zip(flags, (count, length), (1, 2), strict=True):
        if isinstance(value, bool) or not isinstance(value, int) or value < smallest:
            raise InvalidValueError(f"{flag} is {value!r}. Give a whole number, {smallest} or more.")
    context = getattr(config, "max_position_embeddings", None)
    return count, min(length, context) if isinstance(context, int) and context > 1 else length


class Text:
    """The windows that a model is run on. A file is read at once, and the model's own samples when they are needed."""

    def __init__(
        self, text: Location, tokenizer: Tokenizer, count: int, length: int, least: int, flags: tuple[str, str]
    ) -> None:
        self.tokenizer, self.is_own = tokenizer, is_self(text)
        self._ids = None if self.is_own else Tokens(text, tokenizer).windows(count, length, least, flags)
        if self._ids is not None:
            count, length = self._ids.shape
        self.shape = window_shape(count, length, tokenizer.config, flags)

    @property
    def identity(self) -> object:
        return self.shape, None if self.is_own or self._ids is None else self._ids.tolist()

    def ids(
        self, writer: Callable[[], StreamedModel], seed: int, store: WorkStore, advance: Callable[[float], None]
    ) -> torch.Tensor:
        if self._ids is None:
            self._ids = write_samples(writer(), self.tokenizer, self.shape, seed, store, advance)
        return self._ids


class Tokens:
    """The tokens of a file, read only as far as they are needed."""

    def __init__(self, path: Location, tokenizer: Tokenizer) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidValueError(f"The text is a {type(path).__name__}. Write it to a file, and give the path.")
        self._path, self._tokenizer = Path(path).expanduser(), tokenizer

    def windows(self, count: int, length: int, least: int, flags: tuple[str, str]) -> torch.Tensor:
        """Up to `count` consecutive windows."""
        count, length = window_shape(count, length, self._tokenizer.config, flags)
        with file_errors(self._path, "read"), naming_errors(self._path):
            ids = self._first_ids(count * length)
            if not ids:
                raise InvalidValueError("It is empty. Give a file of plain text, or a data set.")
            if len(ids) < least * length:
                raise InvalidValueError(
                    f"It has {len(ids):,} tokens, too few for {least} x {length}. "
                    f"Give more text, or lower {' or '.join(flags[least == 1 :])}."
                )
        return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)

    def _first_ids(self, most: int) -> list[int]:
        ids: list[int] = []
        with closing(read_entries(self._path)) as entries:
            for entry in entries:
                with naming_errors(entry.place) if isinstance(entry, Numbered) else nullcontext():
                    more = self._entry_ids(entry)[: most - len(ids)]
                    self._require_vocabulary(more)
                ids += more
                if len(ids) == most:
                    break
        return ids

    def _require_vocabulary(self, ids: list[int]) -> None:
        size = self._tokenizer.config.vocab_size
        for token in ids:
            if not 0 <= token < size:
                raise InvalidValueError(
                    f"It has the token id {token}, but the model's vocabulary has {size}. "
                    "Tokenize it with this model's tokenizer."
                )

    def _entry_ids(self, entry: Numbered | Piece) -> list[int]:
        if isinstance(entry, Piece):
            return self._tokenizer.encode(entry.text, special=entry.is_first)
        ids = []
        for sample in read_samples(entry.record):
            ids += self._tokenizer.ids_of(sample)
        return ids
