"""Finding the records in a JSON object that holds a whole data set."""

from typing import Any

from narrowcast.calibration.corpus.records import CHAT_KEYS, WORDED_KEYS, starts_one_record
from narrowcast.calibration.corpus.turns import rows_of_columns, with_plain_keys

_LIST_KEYS = ("train", "data", "records", "examples", "instances", "samples", "rows", "items", "texts", "prompts")


def wrapped_records(value: Any) -> list[Any] | None:
    """None where `value` is itself a record, or nothing that is known."""
    if not isinstance(value, dict):
        return None
    fields = with_plain_keys(value)
    if isinstance(fields.get("text"), str) or isinstance(fields.get("input_ids"), list):
        return None
    if not fields.keys().isdisjoint(WORDED_KEYS + CHAT_KEYS):
        return _listed_chats(fields) or _table_rows(fields)
    records = _only_list(fields)
    if records and starts_one_record(records[0]):
        return [records]
    return records


def _listed_chats(fields: dict[str, Any]) -> list[Any] | None:
    """`{"conversations": [...]}` may hold many chats rather than the turns of one."""
    for key in CHAT_KEYS:
        match fields.get(key):
            case [[dict(), *_], *_]:
                return list(fields[key])
            case [dict(first), *_] if any(isinstance(first.get(inner), list) for inner in CHAT_KEYS):
                return list(fields[key])
    return None


def _table_rows(fields: dict[str, Any]) -> list[Any] | None:
    """A table that is saved column by column: each as a list, or as pandas does, by row number."""
    columns = {}
    for key, column in fields.items():
        is_numbered = isinstance(column, dict) and all(map(str.isdigit, column))
        columns[key] = list(column.values()) if is_numbered else column
    rows = rows_of_columns(columns)
    if not rows:
        return None
    was_numbered = all(isinstance(column, dict) for column in fields.values())
    has_words = any(isinstance(rows[0].get(key), str) for key in WORDED_KEYS)
    return rows if was_numbered or has_words else None


def _only_list(fields: dict[str, Any]) -> list[Any] | None:
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
    for key in _LIST_KEYS:
        if key in lists:
            return lists[key]
    # Beside other keys, a list of strings is more likely a record's tags than a data set.
    candidates = [items for items in lists.values() if isinstance(items[0], dict) or len(fields) == 1]
    return candidates[0] if len(candidates) == 1 else None
