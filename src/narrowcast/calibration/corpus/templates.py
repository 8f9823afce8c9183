"""Writing a chat out with a model's template, in a form of which the template drops nothing."""

import json
from collections.abc import Iterator
from typing import Any

from narrowcast.calibration.corpus.turns import Turn
from narrowcast.errors import InvalidValueError, first_line

_COMMON_ROLES = {"tool": "user", "function": "user", "ipython": "user", "developer": "system"}


def without_template(turns: list[Turn]) -> str:
    """For a model that was not trained on chats, each turn is a paragraph."""
    return "\n\n".join(turn["content"] for turn in _calls_as_text(turns) if turn["content"])


def apply_template(tokenizer: Any, turns: list[Turn]) -> str:
    causes = []
    for form in _forms(turns):
        for as_parts in (False, True):  # the templates of some models that take images read only lists of parts
            try:
                dropped = _dropped_turn(tokenizer, form, as_parts)
                if dropped is None:
                    return _render(tokenizer, form, as_parts)
                cause = f"drops a turn of the role '{dropped['role']}'"
            except Exception as error:  # a template may raise anything
                cause = first_line(error)
                cause = f"fails on it ({cause})"
            if not as_parts:
                causes.append(cause)
    raise InvalidValueError(
        f"The chat template {causes[-1]}. Use the roles 'user' and 'assistant' in turn, or give it as 'text'."
    )


def _forms(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The chat as it is, then with ever less that a template must know."""
    yield turns
    turns = [{"content": ""} | turn for turn in turns]
    yield turns
    turns = _calls_as_text(turns)
    yield turns
    turns = _with_roles(turns, _COMMON_ROLES)
    yield turns
    turns = _with_roles(turns, {"system": "user"})
    yield turns
    if turns[0]["role"] == "assistant":  # the later parts of a chat that was split, as in ShareGPT
        yield [{"role": "user", "content": ""}, *turns]


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    plain = []
    for turn in turns:
        lines = [turn["content"]] if turn.get("content") else []
        for call in _calls(turn):
            lines.append(json.dumps(call, ensure_ascii=False, default=str))
        rest = {key: value for key, value in turn.items() if key not in ("tool_calls", "function_call")}
        plain.append(rest | {"content": "\n".join(lines)})
    return plain


def _calls(turn: Turn) -> list[Any]:
    """Each call's name and arguments, without the envelope that OpenAI's format puts around them."""
    calls = turn.get("tool_calls", [])
    if not isinstance(calls, list):
        return [calls]
    return [call.get("function") or call if isinstance(call, dict) else call for call in calls]


def _with_roles(turns: list[Turn], roles: dict[str, str]) -> list[Turn]:
    """Neighbours that then have the same role become one turn, since many templates want the sides to alternate."""
    merged: list[Turn] = []
    for turn in turns:
        role = roles.get(turn["role"], turn["role"])
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{turn['content']}"
        else:
            merged.append(turn | {"role": role})
    return merged


def _dropped_turn(tokenizer: Any, turns: list[Turn], as_parts: bool) -> Turn | None:
    """Marks stand in for the text, which a template may rightly trim, escape or rid of its reasoning."""
    marked = []
    for number, turn in enumerate(turns):
        marked.append(turn | {"content": f"@{number}@"} if turn.get("content") else turn)
    rendered = _render(tokenizer, marked, as_parts)
    for turn in marked:
        if calls := _calls(turn):  # the words beside a call count as reasoning
            expected = [str(call.get("name") if isinstance(call, dict) else call) for call in calls]
        else:
            expected = [turn["content"]]
        if not all(words in rendered for words in expected):
            return turn
    return None


def _render(tokenizer: Any, turns: list[Turn], as_parts: bool) -> str:
    if as_parts:
        turns = [turn | {"content": [{"type": "text", "text": turn.get("content", "")}]} for turn in turns]
    return str(tokenizer.apply_chat_template(turns, tokenize=False))
