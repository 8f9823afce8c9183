"""A model's tokenizer, which is loaded only once there is text to encode."""

import functools
from typing import Any

import transformers

from narrowcast.calibration.corpus.padding import SpecialIds, unpadded
from narrowcast.calibration.corpus.records import Chat, Sample, TokenRow
from narrowcast.calibration.corpus.templates import apply_template, without_template
from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError
from narrowcast.torch.loading.configs import hub_arguments

_WORD_TOKENS = 30_000  # the commonest, in most vocabularies
_ANSWER = "Certainly"


class Tokenizer:
    def __init__(self, source: Source, config: Any, trust_remote_code: bool) -> None:
        self._source, self._trust, self.config = source, trust_remote_code, config.get_text_config()

    @property
    def loads(self) -> bool:
        return self._loaded is not None

    @property
    def has_template(self) -> bool:
        return self.loads and bool(self._loaded.chat_template)

    @functools.cached_property
    def size(self) -> int:
        """Without the rows that only pad the model's tables."""
        return int(min(self.config.vocab_size, len(self._loaded)) if self.loads else self.config.vocab_size)

    def ids_of(self, sample: Sample) -> list[int]:
        match sample:
            case TokenRow():
                return unpadded(sample, lambda: self.special_ids)
            case Chat() if self._required().chat_template:
                return self.encode(apply_template(self._loaded, sample.turns), special=False)
            case Chat():
                return self.encode(without_template(sample.turns), special=True)
            case str():
                return self.encode(sample, special=True)

    def encode(self, text: str, special: bool) -> list[int]:
        text = text.encode(errors="replace").decode()  # scraped JSON holds halves of emoji, which tokenizers refuse
        return list(self._required()(text, add_special_tokens=special, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._loaded.decode(ids)) if self.loads else ""

    def request(self, text: str) -> list[int]:
        """A chat as far as the answer to `text`, or the bare text if the template cannot write one."""
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": _ANSWER}]
        try:
            return self.encode(apply_template(self._loaded, turns).rpartition(_ANSWER)[0] or text, special=False)
        except InvalidValueError:
            return self.encode(text, special=True)

    @functools.cached_property
    def words(self) -> list[str]:
        """Tokens that look like whole words."""
        count = min(self.size, _WORD_TOKENS) if self.loads else 0
        pieces = [self.decode([token]).strip() for token in range(count)]
        return [piece for piece in pieces if len(piece) > 5 and piece.isalpha()] or ["example"]

    @functools.cached_property
    def special_ids(self) -> SpecialIds:
        def declared(name: str) -> set[int]:
            ids: set[int] = set()
            for owner in (self.config, self._loaded):
                value = getattr(owner, name, None)
                ids.update([value] if isinstance(value, int) else value or [])
            return ids

        last = declared("eos_token_id")
        return SpecialIds(pad=declared("pad_token_id") | last | {0}, first=declared("bos_token_id"), last=last)

    def _required(self) -> Any:
        if self._loaded is None:
            raise InvalidValueError(
                f"It is text, but {self._source.label} has no tokenizer that loads. Add the tokenizer's files (with "
                "--trust-remote-code if it has code of its own), or give JSON Lines with 'input_ids'."
            )
        return self._loaded

    @functools.cached_property
    def _loaded(self) -> Any:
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
