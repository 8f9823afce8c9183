"""What a data set's record holds for a model to read: text, a chat or token ids."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowcast.calibration.corpus.turns import Turn, is_turn, read_turns, with_plain_keys
from narrowcast.errors import InvalidValueError

CHAT_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
# All that a record has of these make the user's turn, in this order.
_PROMPT_KEYS = ("instruction", "context", "input", "inputs", "prompt", "question", "query", "problem", "user", "human")
# The first that a record has is the answer.
_ANSWER_KEYS = (
    *("output", "outputs", "response", "completion", "chosen", "solution", "canonical_solution", "response_j"),
    *("answer", "answers", "target", "targets", "assistant", "gpt"),
)
_DOCUMENT_KEYS = ("content", "raw_content", "body", "article", "document", "passage", "story", "sentence", "code")
_ID_KEYS = ("input_ids", "attention_mask", "labels")
WORDED_KEYS = ("text", *_PROMPT_KEYS, *_ANSWER_KEYS, *_DOCUMENT_KEYS)
_KNOWN_KEYS = frozenset((*WORDED_KEYS, *CHAT_KEYS, *_SYSTEM_KEYS, *_ID_KEYS, "history", "caption"))
_SERIALIZED_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")
_PRINTED_TURNS = re.compile(r"\[\{'(role|content|from|value)': .*\}\]", re.DOTALL)  # by NumPy, with no commas


class Numbered(NamedTuple):
    """A record as its container gives it, and the words that say where in the file it is."""

    place: str
    record: Any


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]


@dataclass(frozen=True)
class TokenRow:
    """Token ids that may be padded. `mask` and `labels` are as long as `ids`."""

    ids: list[int]
    mask: list[Any] | None = None
    labels: list[Any] | None = None


Sample = str | Chat | TokenRow


def is_ultrachat(record: Any) -> bool:
    """It has an `id`, and its turns as bare strings under `data`."""
    match record:
        case {"id": _, "data": [str(), *_]}:
            return True
    return False


def is_known_key(key: str) -> bool:
    return key.strip().lower() in _KNOWN_KEYS


def starts_one_record(first: Any) -> bool:
    """Whether a list that starts so is one chat or one row of ids, rather than a list of records."""
    return type(first) is int or (is_turn(first) and ("content" in first or "value" in first))


def no_text(keys: Iterable[str]) -> InvalidValueError:
    return InvalidValueError(
        f"It has no text under the keys {list(keys)[:12]}. Give each record 'text', 'messages', "
        "'prompt' and 'completion', or 'input_ids'."
    )


def read_samples(record: Any) -> list[Sample]:
    """Nothing for a blank `text`, which is how WikiText and its like keep their empty lines."""
    match record:
        case str():
            fields = {"text": record}
        case dict():
            fields = with_plain_keys(record)
        case [first, *_] if type(first) is int:
            return list(_token_rows({"input_ids": record}))
        case [dict(), *_]:
            return [_chat(read_turns(record), {})]
        case _:
            raise InvalidValueError(f"It has no text: it is {reprlib.repr(record)}. Make it an object with 'text'.")

    text = fields.get("text")
    if is_ultrachat(record):
        return [_chat(read_turns(record["data"]), {})]
    if _id_rows(fields.get("input_ids")) is not None:
        return list(_token_rows(fields))
    if isinstance(text, str) and text.strip():
        return [text]
    if isinstance(text, list) and text and all(isinstance(line, str) for line in text):
        return [line for line in text if line]
    if sample := _conversation(fields) or _question_and_answer(fields) or _document(fields):
        return [sample]
    if isinstance(text, str):
        return [text] if text else []
    if fields.get("input_ids") is not None:
        raise _not_whole_numbers()
    raise no_text(record)


def _decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON, or from pandas as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return decode(value.strip())
    return value


def _as_rows(value: Any) -> list[Any] | None:
    """A batch as it is, and one row as a batch."""
    value = _decoded(value)
    if not isinstance(value, list):
        return None
    is_batch = bool(value) and all(isinstance(row, list) for row in value)
    return value if is_batch else [value]


def _id_rows(value: Any) -> list[list[int]] | None:
    rows = _as_rows(value)
    for row in rows or []:
        if not all(type(token) is int for token in row):
            return None
    return rows


def _not_whole_numbers() -> InvalidValueError:
    return InvalidValueError("It has no text, and its ids are no list of whole numbers. Give them as a tokenizer does.")


def _token_rows(fields: dict[str, Any]) -> list[TokenRow]:
    rows = _id_rows(fields["input_ids"])
    if rows is None:
        raise _not_whole_numbers()
    lengths = list(map(len, rows))
    masks, labels = _as_rows(fields.get("attention_mask")), _as_rows(fields.get("labels"))
    if fields.get("attention_mask") not in (None, "") and not _are_numbers(masks, lengths):
        raise InvalidValueError("Its 'attention_mask' does not have a number for each id. Tokenize it again.")
    if not _are_numbers(labels, lengths):  # they may be a class, or the ids of a translation
        labels = None
    absent = [None] * len(rows)
    return [TokenRow(*row) for row in zip(rows, masks or absent, labels or absent, strict=True)]


def _are_numbers(rows: list[Any] | None, lengths: list[int]) -> bool:
    if rows is None or list(map(len, rows)) != lengths:
        return False
    return all(isinstance(value, int | float) for row in rows for value in row)


def _conversation(fields: dict[str, Any]) -> Sample | None:
    for key in CHAT_KEYS:
        value = _decoded(fields.get(key))
        if isinstance(value, list | dict) and value:
            turns = read_turns(value)
            if turns[-1]["role"] != "assistant":  # a preference set keeps the last turn apart
                turns = _answered(turns, _first(fields, _ANSWER_KEYS))
            return _chat(turns, fields)
        if isinstance(value, str) and _SERIALIZED_TURNS.match(value):
            raise _undecodable(value)
    return None


def _undecodable(cell: str) -> InvalidValueError:
    return InvalidValueError(f"Its turns, {cell[:30]!r}..., cannot be decoded. Save the data as JSON Lines or Parquet.")


def _question_and_answer(fields: dict[str, Any]) -> Sample | None:
    answer = _first(fields, _ANSWER_KEYS)
    turns: list[Turn] = []
    asked: list[str] = []
    for key in _PROMPT_KEYS:
        if prompt_turns := _as_turns(fields.get(key)):
            turns = turns or prompt_turns
        elif words := _words(fields.get(key)):
            asked.append(words)
    if not turns and not any(
        _is_worded(fields.get(key)) or isinstance(fields.get(key), list | dict) for key in WORDED_KEYS
    ):
        return None  # numbers alone are a table's, not a question and its answer
    if asked and not turns:
        system = _first(fields, _SYSTEM_KEYS)
        if asked == [fields.get("prompt")] and isinstance(fields.get("completion"), str) and not system:
            return _continued(asked[0], fields["completion"])
        documents = [fields[key] for key in _DOCUMENT_KEYS if _is_worded(fields.get(key))]
        history = _decoded(fields.get("history"))
        turns = read_turns(history) if isinstance(history, list) else []
        turns.append({"role": "user", "content": "\n\n".join(dict.fromkeys(documents + asked))})
    if turns or _as_turns(answer):
        return _chat(_answered(turns, answer), fields)
    return None


def _continued(prompt: str, completion: str) -> str:
    """A completion carries on its prompt's text, which has any template in it already."""
    is_spaced = prompt[-1].isspace() or completion[:1].isspace() or not completion
    return prompt + completion if is_spaced else f"{prompt}\n{completion}"


def _answered(turns: list[Turn], answer: Any) -> list[Turn]:
    if answer_turns := _as_turns(answer):
        if any(turn["role"] == "user" for turn in answer_turns):  # it is the whole chat, with the prompt again
            return answer_turns
        return turns + answer_turns
    if words := _words(answer):
        return [*turns, {"role": "assistant", "content": words}]
    return turns


def _chat(turns: list[Turn], fields: dict[str, Any]) -> Chat:
    if not any("tool_calls" in turn or turn["content"].strip() for turn in turns):
        raise InvalidValueError("It has no text: all its turns are empty. Remove it, or fill them in.")
    system = _first(fields, _SYSTEM_KEYS)
    if _is_worded(system) and turns[0]["role"] not in ("system", "developer"):
        turns = [{"role": "system", "content": system}, *turns]
    return Chat(turns)


def _document(fields: dict[str, Any]) -> str | None:
    """Text that stands alone: an article, a transcript, or the preferred one of two whole dialogues."""
    for key in (*_DOCUMENT_KEYS, *CHAT_KEYS, *_ANSWER_KEYS):
        if _is_worded(fields.get(key)) and _decoded(fields[key]) != []:
            return str(fields[key])
    return None


def _as_turns(value: Any) -> list[Turn]:
    if isinstance(value, str) and _SERIALIZED_TURNS.match(value):
        value = _decoded(value)
    if isinstance(value, str) and _PRINTED_TURNS.fullmatch(value):
        raise _undecodable(value)
    if is_turn(value) or (isinstance(value, list) and value and is_turn(value[0])):
        return read_turns(value)
    return []


def _words(value: Any) -> str:
    """A field as text. Of a list or an object, such as SQuAD's answers, that is each different string in it."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        found = [_words(item) for item in value if isinstance(item, str | list | dict)]
        return "\n".join(dict.fromkeys(filter(None, found)))
    is_number = isinstance(value, int | float) and value == value  # pandas writes NaN for an empty cell
    return str(value) if is_number or _is_worded(value) else ""


def _is_worded(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if _words(fields.get(key))), None)
