"""Bringing the turns of a chat, under whatever keys, into the form that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from narrowcast.errors import InvalidValueError, naming_errors

Turn = dict[str, Any]  # a `role`, a string of `content` (a tool call may have none), and whatever else a template uses

_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "utterance", "parts")
_INSTEAD_OF_CONTENT = ("tool_calls", "function_call", "reasoning_content", "thinking")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "ai", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "function-call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function-response"), "tool"),
    "system": "system",
}
# An exchange is a question and its answer in one object, each under the name of its side.
_EXCHANGE_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "instruction", "input", "prompt", "question", "query"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "output", "response", "completion", "answer"), "assistant"),
}
_SIDES = ("user", "assistant")
_SERIALIZED_OBJECT = re.compile(r'\{\s*"')


def with_plain_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Case and space around a key never matter, though a key that is already plain wins."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        plain = str(key).strip().lower()
        if key == plain or plain not in fields:
            fields[plain] = value
    return fields


def rows_of_columns(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None unless all values are lists of one length."""
    values = list(columns.values())
    if not all(isinstance(column, list) and len(column) == len(values[0]) for column in values):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _first_key(with_plain_keys(value), _ROLE_KEYS) is not None


def read_turns(chat: list[Any] | dict[str, Any]) -> list[Turn]:
    if isinstance(chat, dict):  # a list for each key, as `datasets` stores a sequence of objects; or one turn
        chat = rows_of_columns(chat) or [chat]
    turns: list[Turn] = []
    for number, item in enumerate(chat, 1):
        with naming_errors(f"turn {number}"):
            turns += _turns_of(item, _SIDES[len(turns) % 2])
    has_own_roles = any(isinstance(item, dict) and item.get("role") for item in chat)
    if not has_own_roles and not any(turn["role"] in _SIDES for turn in turns):
        _assign_sides(turns)
    return turns


def _assign_sides(turns: list[Turn]) -> None:
    """Where people talk under their own names, whoever starts is the user."""
    spoken = [turn for turn in turns if turn["role"] not in _ROLES]
    names = [turn["role"] for turn in spoken]
    for turn in spoken:
        turn["role"] = "user" if turn["role"] == names[0] else "assistant"


def _turns_of(item: Any, side: str) -> list[Turn]:
    """`side` is whose turn it is, for an item that does not say."""
    if isinstance(item, str) and _SERIALIZED_OBJECT.match(item):  # a table may hold each turn as JSON
        with suppress(ValueError, RecursionError):
            item = json.loads(item)
    match item:
        case str():
            return [{"role": side, "content": item}]
        case [str(question), str(answer)]:
            return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        case dict() if is_turn(item):
            return [_turn(with_plain_keys(item))]
        case dict():
            return _exchange(with_plain_keys(item))
    raise InvalidValueError("It is neither text nor an object. Give each turn a 'role' and a 'content'.")


def _turn(fields: dict[str, Any]) -> Turn:
    role_key, content_key = _first_key(fields, _ROLE_KEYS), _first_key(fields, _CONTENT_KEYS)
    assert role_key is not None
    if fields.keys().isdisjoint(_CONTENT_KEYS + _INSTEAD_OF_CONTENT):
        raise _unknown_keys(fields)
    speaker = fields[role_key]
    if isinstance(speaker, dict):
        speaker = speaker.get("role")
    turn = {key: value for key, value in fields.items() if value is not None and key not in (role_key, content_key)}
    turn["role"] = _ROLES.get(str(speaker).strip().lower(), str(speaker))
    if "function_call" in turn and not turn.get("tool_calls"):
        turn["tool_calls"] = [{"type": "function", "function": turn["function_call"]}]
    if not turn.get("tool_calls"):  # some templates take the mere key for a call
        turn.pop("tool_calls", None)
    if content_key:
        turn["content"] = _text_of(fields[content_key])
    elif "tool_calls" not in turn:
        turn["content"] = ""
    return turn


def _exchange(fields: dict[str, Any]) -> list[Turn]:
    turns = []
    for key, role in _EXCHANGE_ROLES.items():
        if fields.get(key):
            turns.append({"role": role, "content": _text_of(fields[key])})
    if not turns:
        raise _unknown_keys(fields)
    return turns


def _text_of(content: Any) -> str:
    """Of a list of parts, images and sounds are left out: the model is run on text alone."""
    if isinstance(content, str):
        return content
    if isinstance(content, dict) and (key := _first_key(content, _CONTENT_KEYS)):
        return _text_of(content[key])
    if isinstance(content, list):
        return "".join(_text_of(part) for part in content if not _is_media(part))
    return json.dumps(content, ensure_ascii=False, default=str)  # a number, or a tool's result


def _is_media(part: Any) -> bool:
    if not isinstance(part, dict):
        return part is None
    kind = str(part.get("type") or " ".join(key for key, value in part.items() if value is not None))
    return bool(re.search("image|audio|video|file|document|inline_?data", kind, re.IGNORECASE))


def _first_key(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)


def _unknown_keys(fields: dict[str, Any]) -> InvalidValueError:
    return InvalidValueError(f"It has the keys {list(fields)}. Give each turn a 'role' and a 'content'.")
