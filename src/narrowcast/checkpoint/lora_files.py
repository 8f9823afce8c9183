"""Reading adapters' files, in the spellings of PEFT, diffusers, kohya, LyCORIS and ComfyUI."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.checkpoint.lora_kinds import COMPANIONS, ROLES, Delta, Trained, deltas_of, has_factors, unmergeable
from narrowcast.containers import safetensors
from narrowcast.containers.entry import DENSE_DTYPES, Entry
from narrowcast.errors import InvalidValueError
from narrowcast.io.file import SourceFile, parse_json
from narrowcast.matching.matchers import Matcher, expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.diffusion.adapter_names import usual_keys, widened_layer
from narrowcast.models.names import without_processor

# The roles that have several spellings. PEFT may put the adapter's own name after any of its keys.
_SPELLED_ROLES = {
    role: re.compile(rf"(.+?)(?:{ending})")
    for role, ending in {
        "up_bias": r"\.lora_B(\.[^.]+)?\.bias",
        "up": r"(\.lora_B(\.(?!bias)[^.]+?)??|(\.lora_|_lora\.|\.lora\.|\.lora_linear_layer\.)up)(\.weight)?",
        "down": r"(\.lora_A(\.(?!bias)[^.]+?)??|(\.lora_|_lora\.|\.lora\.|\.lora_linear_layer\.)down)(\.weight)?",
        "mid": r"\.lora_mid\.weight",
        "magnitude": r"\.lora_magnitude_vector(\.[^.]+?)??(\.weight)?",
    }.items()
}
_OTHER_KINDS = {
    "PEFT's or an early form of OFT": ("oft_R", "oft_r", "oft_diag", "boft_"),
    "IA3": ("ia3_", "on_input"),
    "AdaLoRA": ("lora_E",),
    "VeRA": ("vera_",),
    "an embedding adapter": ("lora_embedding_",),
}
_FP8 = ("F8_E4M3", "F8_E5M2")
_PEFT_TYPES = ("LORA", "LOHA", "LOKR")
_FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


class Adapter(NamedTuple):
    deltas: list[Delta]
    spare: list[str]  # keys that are no part of any change
    damaged: dict[str, InvalidValueError]  # by the weight that each is for, which a model may not have
    paths: list[Path]  # those that it is read from
    lost_alpha: bool  # PEFT saved it, and its config is gone


def read_adapter(location: str, strength: float) -> Adapter:
    path = given = Path(location).expanduser()
    if given.is_dir():
        present = [file.name for file in given.glob("*.safetensors")]
        names = [name for name in _FILE_NAMES if name in present] or present
        if len(names) != 1:
            raise InvalidValueError(f"{given} holds {len(names)} .safetensors files. Name the adapter's file itself.")
        path = given / names[0]
    entries, metadata = safetensors.read_header(SourceFile.local(path))
    is_pefts = any(entry.name.startswith("base_model.model.") for entry in entries)
    config = _config(path, metadata, is_pefts)

    layers, spare = _by_layer(entries, path)
    settings, widened = _Settings(config, path), widened_layer([entry.name for entry in entries])
    deltas: list[Delta] = []
    damaged: dict[str, InvalidValueError] = {}
    for name, parts in layers.items():
        layer = Trained(str(path), name, parts, functools.partial(settings.get, name), strength)
        try:
            deltas += list(deltas_of(layer, widens=name == widened))
        except InvalidValueError as error:
            damaged[f"{without_processor(name)}.weight"] = error
            spare += [entry.name for entry in parts.values()]
            continue
        if not has_factors(layer):
            spare += [parts[role].name for role in COMPANIONS if role in parts]
    if damaged and not deltas:
        raise next(iter(damaged.values()))
    if not deltas:
        example = f": '{spare[0]}' is no part of a LoRA" if spare else ""
        raise InvalidValueError(f"{path} holds no adapter weights{example}. Check the path.")
    has_alpha = bool(config) or any("alpha" in parts for parts in layers.values())
    return Adapter(deltas, spare, damaged, [given, path], is_pefts and not has_alpha)


def _by_layer(entries: list[Entry], path: Path) -> tuple[dict[str, dict[str, Entry]], list[str]]:
    """Each layer's tensors by role, and the keys that have none."""
    layers: dict[str, dict[str, Entry]] = {}
    spare, keys = [], usual_keys([entry.name for entry in entries])
    for entry in entries:
        for kind, marks in _OTHER_KINDS.items():
            if any(f".{mark}" in entry.name for mark in marks):
                raise unmergeable(path, f"{kind} ('{entry.name}')")
        layer, role = _layer_and_role(keys[entry.name])
        if not layer:
            spare.append(entry.name)
        elif role not in ("alpha", "reshape_weight") and entry.dtype not in (*DENSE_DTYPES, "F64", *_FP8):
            raise unmergeable(path, f"{entry.dtype} values ('{entry.name}')")
        elif layers.setdefault(layer, {}).setdefault(role, entry) is not entry:
            raise unmergeable(path, f"several adapters in one file ('{entry.name}')")
    scales = [key for key in spare if "scale" in key]
    if scales and any(entry.dtype in _FP8 for entry in entries):
        raise unmergeable(path, f"FP8 values with scales ('{scales[0]}')")
    return layers, spare


def _layer_and_role(key: str) -> tuple[str, str]:
    """Both are empty for a key that is no part of an adapter."""
    for count in (1, 2):
        layer, *ending = key.rsplit(".", count)
        if (role := ".".join(ending)) in ROLES and role not in _SPELLED_ROLES:
            return layer, role
    for role, pattern in _SPELLED_ROLES.items():
        if found := pattern.fullmatch(key):
            return found[1], role
    return "", ""


def _config(path: Path, metadata: dict[str, str], is_pefts: bool) -> dict[str, Any]:
    beside = path.with_name("adapter_config.json")
    in_header = "lora_adapter_metadata" in metadata
    if beside.is_file() and (path.name.startswith("adapter_model") or (is_pefts and not in_header)):
        config = SourceFile.local(beside).read_json()
    elif path.name == _FILE_NAMES[0] and not in_header:
        raise InvalidValueError(
            f"{path}: Its adapter_config.json, which holds lora_alpha, is missing. Put it beside it."
        )
    else:  # diffusers keeps PEFT's config in the header, each key after its component's name
        config = parse_json(metadata.get("lora_adapter_metadata", "{}"), f"{path} (lora_adapter_metadata)")
    for key, value in config.items():
        name = key.rpartition(".")[2]
        if (name == "peft_type" and str(value).upper() not in _PEFT_TYPES) or (
            name == "alora_invocation_tokens" and value
        ):
            raise unmergeable(path, f"{name} {value}")
        if name == "init_lora_weights" and str(value).lower().startswith(("pissa", "olora", "corda", "loftq")):
            raise unmergeable(path, f"{value}, which also changed the base weights")
    return config


class _Settings:
    """An adapter's config, in which a key after a component's name counts for that component's layers."""

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        self._config, self._path = config, path
        self._patterns: dict[str, tuple[PatternSet, list[Any]]] = {}

    def get(self, layer: str, key: str) -> Any:
        if key == "alpha":  # PEFT has one name for it in a LoRA's config, and another in the rest
            has_own = self._key_for(layer, "lora_alpha") in self._config
            return self._by_pattern(layer, "alpha_pattern", "lora_alpha" if has_own else "alpha")
        if key == "r":
            return self._by_pattern(layer, "rank_pattern", key)
        return self._config.get(self._key_for(layer, key))

    def _by_pattern(self, layer: str, patterns_key: str, usual_key: str) -> Any:
        """The value of the first pattern that matches the end of the layer's name, or else the usual one."""
        key = self._key_for(layer, patterns_key)
        if key not in self._patterns:
            given = self._config[key] if isinstance(self._config.get(key), dict) else {}
            self._patterns[key] = PatternSet(given, _as_ending, str(self._path), key), list(given.values())
        patterns, values = self._patterns[key]
        positions = patterns.matching(layer)
        return values[positions[0]] if positions else self._config.get(self._key_for(layer, usual_key))

    def _key_for(self, layer: str, key: str) -> str:
        own = f"{layer.partition('.')[0]}.{key}"
        return own if own in self._config else key


def _as_ending(pattern: str) -> list[Matcher]:
    return [expression(rf"(.*\.)?({pattern.removeprefix('^')})", whole=True)]
