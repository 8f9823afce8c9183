"""The keys of a recipe and their types, as msgspec structs. The strings in an annotation are other spellings."""

import functools
import reprlib
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from narrowcast.errors import InvalidValueError, naming_errors, parse_choice

Spec = TypeVar("Spec", bound=msgspec.Struct)
Names: TypeAlias = str | list[str]  # those under several spellings are joined

METHOD_KEYS = ("method", "quant_method")
_FLAGS = tuple(f"is_checkpoint_{name}serialized" for name in ("", "fp8_", "int8_", "mxfp8_", "mxfp4_", "nvfp4_"))
_SKIP_LISTS = ("modules_to_not_convert", "ignore", "exclude_modules", "unquantized_modules", "skip")


class LayerSpec(msgspec.Struct):
    """The options of a method. A number type may be text or a torch dtype, and is checked by its name."""

    block_size: Annotated[Any, "weight_block_size", "group_size"] = None
    scale_type: Annotated[Any, "scale_dtype", "scale_fmt"] = None
    scale_rule: str | None = None
    rounding: Annotated[str | None, "round_mode"] = None
    activations: str | None = None
    activation_scheme: str | None = None
    zero_point: bool | None = None
    weight_quant_type: Any = None
    act_quant_type: Any = None
    per_token_scale_type: Annotated[Any, "per_token_scale_dtype"] = None


class RuleSpec(msgspec.Struct):
    match: Names = []
    method: Annotated[str | None, "quant_method", "format"] = None


class ModelSpec(msgspec.Struct):
    """What any model's recipe may have beside its method, whether that is ours or a producer's."""

    layout: str | None = None
    preset: bool = True  # a name that is both a format and one of llama.cpp's presets means the preset
    rules: list[dict[Any, Any]] | dict[Any, Any] = []
    num_bf16_fallback_layers: Annotated[int, msgspec.Meta(ge=0)] | None = None
    ignored_layers: Annotated[Names, *_SKIP_LISTS] = []
    serialized: Annotated[bool | None, *_FLAGS] = None


@functools.cache
def _fields(kind: type[msgspec.Struct]) -> list[tuple[Any, tuple[str, ...]]]:
    """The type and the spellings of each."""
    fields = []
    for name, hint in typing.get_type_hints(kind, include_extras=True).items():
        bare, *others = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
        fields.append((bare, (name, *others)))
    return fields


def keys_of(kind: type[msgspec.Struct]) -> list[str]:
    return [key for _, spellings in _fields(kind) for key in spellings]


def key_of(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


class Keys(dict[str, Any]):
    """One mapping of a recipe, with its keys in lower case. Errors name its `place`; flags have none."""

    def __init__(self, given: Mapping[Any, Any], place: str) -> None:
        self.place = place
        for name, value in given.items():
            if key_of(name) in self:
                raise self.error(name, "It is given twice. Remove one.")
            self[key_of(name)] = value

    def at(self, key: object) -> str:
        return self.place and f"{self.place}.{key}"

    def error(self, key: object, text: str) -> InvalidValueError:
        return InvalidValueError(f"{self.at(key) or key}: {text}")

    def has_any(self, keys: Iterable[str]) -> bool:
        return not self.keys().isdisjoint(keys)

    def require_known(self, valid: Collection[str], tolerated: Collection[str] = ()) -> None:
        for key in self:
            if key not in tolerated:
                with naming_errors(self.at(key)):
                    parse_choice("key", key, valid)

    def parse(self, kind: type[Spec]) -> Spec:
        values = {}
        for hint, spellings in _fields(kind):
            if (value := self.value(hint, *spellings)) is not None:
                values[spellings[0]] = value
        return kind(**values)

    def value(self, hint: Any, *spellings: str) -> Any:
        """That of any of a key's spellings, which must agree."""
        given = [key for key in spellings if self.get(key) is not None]
        if hint == Names:
            names: list[str] = []
            for key in given:
                value = self._converted(key, hint)
                if isinstance(self[key], set):
                    value.sort()
                names += [value] if isinstance(value, str) else value
            return list(dict.fromkeys(names))
        for key in given[1:]:
            if key_of(self[key]) != key_of(self[given[0]]):
                raise self.error(key, f"It is {self[key]!r}, but {given[0]} is {self[given[0]]!r}. Give only one.")
        return self._converted(given[0], hint) if given else None

    def _converted(self, key: str, hint: Any) -> Any:
        try:
            return msgspec.convert(self[key], hint)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.error(key, f"{error}. Correct the value {reprlib.repr(self[key])}.") from None
