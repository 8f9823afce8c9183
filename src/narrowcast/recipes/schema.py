"""The keys of one mapping in a recipe: any spelling, checked types, and errors that say where."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from narrowcast.errors import InvalidValueError, naming_errors, parse_choice

Value = TypeVar("Value")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


def key_of(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


class Options:
    """A copy of a mapping, from which each key is taken once."""

    def __init__(self, given: Mapping[Any, Any], place: str) -> None:
        self.place = place
        self._values: dict[str, Any] = {}
        for name, value in given.items():
            if key_of(name) in self._values:
                raise self.error(name, "It is given twice. Remove one.")
            self._values[key_of(name)] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def has_any(self, keys: Iterable[str]) -> bool:
        return any(key in self._values for key in keys)

    def error(self, key: object, text: str) -> InvalidValueError:
        return InvalidValueError(f"{self.place}.{key}: {text}")

    def remaining(self) -> dict[str, Any]:
        return dict(self._values)

    def raw(self, *spellings: str) -> Any:
        """The value under any of a key's spellings, which must agree."""
        found = [(key, value) for key in spellings if (value := self._values.pop(key, None)) is not None]
        for key, value in found[1:]:
            if key_of(value) != key_of(found[0][1]):
                raise self.error(key, f"It is {value!r}, but {found[0][0]} is {found[0][1]!r}. Give only one.")
        return found[0][1] if found else None

    def take(self, kind: type[Value], *spellings: str) -> Value | None:
        key = next((key for key in spellings if self._values.get(key) is not None), spellings[0])
        value = self.raw(*spellings)
        if value is not None and (not isinstance(value, kind) or (kind is int and isinstance(value, bool))):
            raise self.error(key, f"It must be {_KINDS[kind]}, not {value!r}.")
        return value

    def names(self, *spellings: str) -> list[str]:
        """The lists of names under all of a key's spellings, joined."""
        names: list[str] = []
        for key in spellings:
            value = self.raw(key)
            listed = [value] if isinstance(value, str) else [] if value is None else value
            if not isinstance(listed, list | tuple | set) or not all(isinstance(name, str) for name in listed):
                raise self.error(key, f"It must be a list of layer names, not {value!r}.")
            names += sorted(listed) if isinstance(listed, set) else listed
        return list(dict.fromkeys(names))

    def require_known(self, valid: Collection[str], tolerated: Collection[str] = ()) -> None:
        for key in self._values:
            if key not in valid and key not in tolerated:
                with naming_errors(f"{self.place}.{key}"):
                    parse_choice("key", key, valid)
