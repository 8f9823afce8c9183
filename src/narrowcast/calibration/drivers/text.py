"""Turning a file of text, chats or token ids into windows of tokens."""

import functools
import os
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from narrowcast.calibration.corpus.containers import Piece, read_entries
from narrowcast.calibration.corpus.padding import SpecialIds, unpadded
from narrowcast.calibration.corpus.records import Chat, Numbered, Sample, TokenRow, read_samples
from narrowcast.calibration.corpus.templates import apply_template, without_template
from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError, file_errors, naming_errors
from narrowcast.io.locating import Location
from narrowcast.torch.loading.configs import hub_arguments


class Tokens:
    """The tokens of a file, read only as far as they are needed."""

    def __init__(self, path: Location, source: Source, config: Any, trust_remote_code: bool) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidValueError(f"The text is a {type(path).__name__}. Write it to a file, and give the path.")
        self._path, self._source, self._trust = Path(path).expanduser(), source, trust_remote_code
        self._config = config.get_text_config()

    def windows(self, count: int, length: int, least: int, flags: tuple[str, str]) -> torch.Tensor:
        """Up to `count` consecutive windows, no longer than the model's context. `flags` name the two sizes."""
        for flag, value, smallest in zip(flags, (count, length), (1, 2), strict=True):
            if isinstance(value, bool) or not isinstance(value, int) or value < smallest:
                raise InvalidValueError(f"{flag} is {value!r}. Give a whole number, {smallest} or more.")
        context = getattr(self._config, "max_position_embeddings", None)
        length = min(length, context) if isinstance(context, int) and context > 1 else length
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
        size = self._config.vocab_size
        for token in ids:
            if not 0 <= token < size:
                raise InvalidValueError(
                    f"It has the token id {token}, but the model's vocabulary has {size}. "
                    "Tokenize it with this model's tokenizer."
                )

    def _entry_ids(self, entry: Numbered | Piece) -> list[int]:
        if isinstance(entry, Piece):
            return self._encode(entry.text, special=entry.is_first)
        ids = []
        for sample in read_samples(entry.record):
            ids += self._sample_ids(sample)
        return ids

    def _sample_ids(self, sample: Sample) -> list[int]:
        match sample:
            case TokenRow():
                return unpadded(sample, lambda: self._special_ids)
            case Chat() if self._require_tokenizer().chat_template:
                return self._encode(apply_template(self._tokenizer, sample.turns), special=False)
            case Chat():
                return self._encode(without_template(sample.turns), special=True)
            case str():
                return self._encode(sample, special=True)

    def _encode(self, text: str, special: bool) -> list[int]:
        text = text.encode(errors="replace").decode()  # scraped JSON holds halves of emoji, which tokenizers refuse
        return list(self._require_tokenizer()(text, add_special_tokens=special, verbose=False)["input_ids"])

    @functools.cached_property
    def _special_ids(self) -> SpecialIds:
        def declared(name: str) -> set[int]:
            ids: set[int] = set()
            for owner in (self._config, self._tokenizer):
                value = getattr(owner, name, None)
                ids.update([value] if isinstance(value, int) else value or [])
            return ids

        last = declared("eos_token_id")
        return SpecialIds(pad=declared("pad_token_id") | last | {0}, first=declared("bos_token_id"), last=last)

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InvalidValueError(
                f"It is text, but {self._source.label} has no tokenizer that loads. Add the tokenizer's files (with "
                "--trust-remote-code if it has code of its own), or give JSON Lines with 'input_ids'."
            )
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """None where none loads."""
        try:
            arguments = hub_arguments(self._source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(**arguments, trust_remote_code=self._trust)
            # Given no files, transformers makes a tokenizer that knows its special tokens and nothing else.
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                return tokenizer
        except Exception:  # each kind of tokenizer fails in its own way
            pass
        return None
