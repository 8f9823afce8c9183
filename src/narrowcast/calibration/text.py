"""Turning a file of text, chats or token ids into windows of tokens."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from narrowcast.checkpoint.source import Location, Source
from narrowcast.errors import InvalidValueError, about, file_errors
from narrowcast.torch.configs import hub_arguments

_PIECE_CHARACTERS = 1 << 20
_RECORD = re.compile(r'\s*\{\s*"')
_KINDS = "Each line needs 'text', 'messages' or 'input_ids'."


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
        with file_errors(self._path, "read"), about(self._path):
            ids = list(itertools.islice(itertools.chain.from_iterable(self._pieces()), count * length))
            if not ids:
                raise InvalidValueError("It is empty. Give a file of plain text, or of JSON Lines.")
            if len(ids) < least * length:
                raise InvalidValueError(
                    f"It has {len(ids):,} tokens, too few for {least} x {length}. "
                    f"Give more text, or lower {' or '.join(flags[least == 1 :])}."
                )
            if not 0 <= min(ids) <= max(ids) < self._config.vocab_size:
                raise InvalidValueError(
                    f"It has the token id {min(ids) if min(ids) < 0 else max(ids)}, but the model's vocabulary has "
                    f"{self._config.vocab_size}. Tokenize it with this model's tokenizer."
                )
        return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)

    def _pieces(self) -> Iterator[list[int]]:
        try:
            with open(self._path, encoding="utf-8-sig") as stream:
                first = stream.readline(_PIECE_CHARACTERS)
                if self._path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _RECORD.match(first):
                    first += "" if first.endswith("\n") else stream.readline()
                    for number, line in enumerate(itertools.chain([first], stream), 1):
                        with about(f"line {number}"):
                            ids = self._record(line) if line.strip() else []
                        yield ids
                    return
                text, starts = first + stream.read(_PIECE_CHARACTERS), True
                while text:
                    if "\0" in text:
                        raise UnicodeError
                    if text.strip():
                        yield self._encode(text, special=starts)
                    text, starts = stream.read(_PIECE_CHARACTERS), False
        except UnicodeError:
            raise InvalidValueError("It is not UTF-8 text. Save it as plain text or JSON Lines, in UTF-8.") from None

    def _record(self, line: str) -> list[int]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise InvalidValueError(f"It is not one JSON object. {_KINDS}") from None
        match record:
            case {"input_ids": list(ids)} if all(type(token) is int for token in ids):
                return ids
            case {"text": str(text)}:
                return self._encode(text, special=True)
            case {"messages": list(messages)}:
                tokenizer = self._tokenizer
                try:
                    text = tokenizer.apply_chat_template(messages, tokenize=False)
                except Exception as error:  # a template may raise anything
                    cause = str(error).partition("\n")[0].rstrip(".")
                    raise InvalidValueError(f"The chat template fails on it ({cause}). Give it as 'text'.") from None
                return self._encode(text, special=False)
        raise InvalidValueError(f"It has no text, list of messages or list of whole numbers. {_KINDS}")

    def _encode(self, text: str, special: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            arguments = hub_arguments(self._source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(**arguments, trust_remote_code=self._trust)
            # Given no files, transformers makes a tokenizer that knows its special tokens and nothing else.
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                return tokenizer
        except Exception:  # each kind of tokenizer fails in its own way
            pass
        raise InvalidValueError(
            f"It is text, but {self._source.label} has no tokenizer that loads. Add the tokenizer's files (with "
            "--trust-remote-code if it has code of its own), or give JSON Lines with 'input_ids'."
        )
