"""Where mlx-lm reads a config otherwise than transformers. `python tests/sweep.py mlx-settings` records the table."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from narrowcast.models.mlx.settings import TIE, language_config, settings_for
from narrowcast.models.model_map import ModelMap
from narrowcast.models.tables import all_rows, look_up

WINDOW, SWITCH, SLIDING = "sliding_window", "use_sliding_window", "sliding_attention"
_FULL = "full_attention"
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "mrope": "default"}

# In these a window may be unused, or be followed after all. That depends on the architecture.
WINDOW_CASES: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "switched off": lambda config: SWITCH in config and not config[SWITCH],
    "no switch": lambda config: SWITCH not in config,
    "no sliding layer": lambda config: _layer_kinds(config) == {_FULL},
    "both kinds listed": lambda config: _layer_kinds(config) == {_FULL, SLIDING},
    "starts too late": lambda config: (
        not config.get("layer_types") and _reaches(config.get("max_window_layers"), config.get("num_hidden_layers"))
    ),
}


class MlxReading(msgspec.Struct, omit_defaults=True):
    kind: str
    version: str  # of mlx-lm
    inner: str = ""  # the model_type of the language model that was inside it
    only: dict[str, list[Any]] = {}  # settings that it gets wrong, with the values that it does get right
    ignores_window: bool = False
    harmless_windows: list[str] = []  # those of WINDOW_CASES in which it agrees with transformers
    assumed: dict[str, Any] = {}  # of the keys that `settings_for` adds: what it takes in their absence
    required: list[str] = []  # and those without which it fails
    derived: list[str] = []  # and those that it works out, unless they are given


class MlxClasses(msgspec.Struct):
    runtime: str
    version: str
    kinds: list[str]  # the values of model_type that it has a class for


def inner_kind(config: Mapping[str, Any]) -> str:
    language = language_config(config)
    return "" if language is config else str(language.get("model_type") or "")


def reading_of(model: ModelMap) -> MlxReading | None:
    """With another language model inside, that one's row holds, but for the head."""
    row, inner = _row(model.config.get("model_type")), inner_kind(model.config)
    if row is None or inner == row.inner or (own := _row(inner)) is None:
        return row
    assumed = {key: value for key, value in own.assumed.items() if key != TIE}
    return msgspec.structs.replace(own, assumed=assumed | {key: row.assumed[key] for key in row.assumed.keys() & {TIE}})


def _row(kind: object) -> MlxReading | None:
    return look_up(__package__, "readings.jsonl", MlxReading, kind=kind) if isinstance(kind, str) else None


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the rotary ones among them, however they are spelled. Those of sliding layers are marked."""
    flat, rope = dict(config), config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, Mapping):
        return flat
    for prefix, own in (("", rope.get(_FULL, rope)), (f"{SLIDING}.", rope.get(SLIDING))):
        if isinstance(own, Mapping):
            named = {"rope_type": own.get("type", "default"), **own}
            if _is_usual_attention_factor(own):
                del named["attention_factor"]
            if named["rope_type"] == "dynamic" and own.get("alpha") and own.get("factor") == 1:
                named["rope_type"] = "dynamic with alpha"
            if named["rope_type"] == "longrope" and own.get("short_factor") == own.get("long_factor"):
                named["rope_type"] = "longrope with equal factors"
            flat |= {prefix + key: value for key, value in named.items()}
    return flat


def misread_settings(model: ModelMap) -> Iterator[str]:
    """Each follows "mlx-lm", as do those of `lacking_settings`."""
    row, config = reading_of(model), language_config(model.config)
    if row is None:
        kind, known = model.config.get("model_type"), next(all_rows(__package__, "classes.jsonl", MlxClasses))
        if kind and kind not in known.kinds and not model.config.get("model_file"):
            yield f"{known.version} has no class for model_type={_shown(kind)}, so it will not load this"
        return
    flat = flat_settings(config)
    for key, right in row.only.items():
        value = flat.get(key)
        if value is not None and (_SYNONYMS.get(value, value) if isinstance(value, str) else value) not in right:
            yield f"does not follow {key}={_shown(value)} in {row.kind} models, so it fails or gives other answers"
    window = config.get(WINDOW)
    matters = _reaches(window, 1) and not any(WINDOW_CASES[name](config) for name in row.harmless_windows)
    if row.ignores_window and matters and not _reaches(window, config.get("max_position_embeddings")):
        yield f"ignores {WINDOW}={window} in {row.kind} models, which changes its answers only past {window} tokens"


def lacking_settings(model: ModelMap) -> Iterator[str]:
    """Of those that `settings_for` would add, the ones that make a difference."""
    row, config = reading_of(model), language_config(model.config)
    if row is None:
        return
    given = {key: model.config[key] for key in (TIE,) if key in model.config} | dict(config)
    for key, value in language_config(settings_for(model)).items():
        taken = given.get(key, row.assumed.get(key))
        is_taken = key in (*row.assumed, *row.required) or (key in row.derived and taken is not None)
        if key in row.required and key not in given:
            yield f"needs {key}={_shown(value)} in the config, and fails without it"
        elif is_taken and not _means(taken, value):
            yield f"needs {key}={_shown(value)} in the config, and now takes {_shown(taken)}"


def _means(taken: object, wanted: object) -> bool:
    """A pattern of layers is repeated."""
    if isinstance(taken, str) and isinstance(wanted, str):
        return (taken * len(wanted)).startswith(wanted)
    return taken == wanted


def _is_usual_attention_factor(rope: Mapping[str, Any]) -> bool:
    """Some configs spell out what YaRN derives anyway."""
    stated, factor = rope.get("attention_factor"), rope.get("factor")
    if not isinstance(stated, int | float) or not isinstance(factor, int | float) or factor < 1:
        return False
    return math.isclose(stated, 1 + 0.1 * math.log(factor), rel_tol=1e-4)


def _layer_kinds(config: Mapping[str, Any]) -> set[str]:
    kinds = config.get("layer_types")
    return set(map(str, kinds)) if isinstance(kinds, list) else set()


def _reaches(number: object, limit: object) -> bool:
    return isinstance(number, int) and isinstance(limit, int) and number >= limit


def _shown(value: object) -> str:
    return msgspec.json.encode(value).decode()
