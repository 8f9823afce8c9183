"""Reading LoRA files in the spellings of PEFT, diffusers and kohya."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from narrowcast.containers import safetensors
from narrowcast.containers.entry import DENSE_DTYPES, DTYPES, Entry
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.io.file import SourceFile, parse_json
from narrowcast.matching.matchers import Matcher, expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.names import without_processor
from narrowcast.weights.weight import Weight

_HALF = re.compile(
    r"(?P<layer>.+?)(?:\.lora_(?P<peft>[AB])(?:\.[^.]+?)??|(?:\.lora_|_lora\.|\.lora\.|\.lora_linear_layer\.)(?P<side>up|down))"
    r"(?:\.weight)?"
)
_WHOLE_CHANGES = {".diff": ".weight", ".diff_b": ".bias", ".diff_m": ".modulation"}
_OTHER_KINDS = {
    "DoRA": ("dora_scale", "lora_magnitude_vector"),
    "LoHa": ("hada_",),
    "LoKr": ("lokr_",),
    "a Tucker decomposition": ("lora_mid",),
    "OFT": ("oft_",),
    "IA3": ("ia3_",),
    "an embedding adapter": ("lora_embedding_",),
}
_FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


@dataclass(frozen=True, eq=False)
class Delta:
    """`scale * up @ down`, or `scale * up` where there is no `down`."""

    key: str
    target: str  # the tensor's name, as the adapter spells it
    up: Entry
    down: Entry | None
    scale: float
    transposed: bool = False  # the layer stores [in, out]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.up.shape[0], *self.down.shape[1:]) if self.down else self.up.shape
        return shape[::-1] if self.transposed else shape

    def require_fit(self, weight: Weight, path: str) -> None:
        same = [size for size in self.shape if size != 1] == [size for size in weight.shape if size != 1]
        if not same or weight.size == 0 or (len(weight.shape) > 2 and weight.scheme):
            raise InvalidValueError(
                f"{path}: '{self.key}' changes a {list(self.shape)} tensor, but {weight.name} is {list(weight.shape)}. "
                "Check that the adapter was trained on this model."
            )

    def add_to(self, rows: Array, first_row: int, strip: int) -> None:
        scale = np.float32(self.scale)
        if self.down is None:
            stored = np.empty(rows.shape, DTYPES[self.up.dtype])
            rows += _finite(self.up, self.up.read_into(first_row * stored.strides[0], stored)) * scale
            return
        up, down = (_finite(half, half.read()).reshape(half.shape[0], -1) for half in (self.up, self.down))
        up, down = (down.T, up.T) if self.transposed else (up, down)
        for start in range(0, len(rows), strip):
            held = rows[start : start + strip]
            held += up[first_row + start : first_row + start + len(held)] @ down * scale


def _finite(entry: Entry, stored: Array) -> Array:
    values = stored.astype(np.float32)
    if not np.isfinite(values).all():
        raise InvalidValueError(f"{entry.file}: '{entry.name}' holds NaN or infinity. Use a sound copy of the adapter.")
    return values


class Adapter(NamedTuple):
    deltas: list[Delta]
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

    halves: dict[str, dict[str, Entry]] = {}
    deltas = []
    for entry in entries:
        for kind, marks in _OTHER_KINDS.items():
            if any(f".{mark}" in entry.name for mark in marks):
                raise _unsupported(path, f"{kind} ('{entry.name}')")
        stem, dot, last = entry.name.rpartition(".")
        if last == "alpha":
            halves.setdefault(stem, {})["alpha"] = entry
        elif entry.dtype not in (*DENSE_DTYPES, "F64"):
            raise _unsupported(path, f"{entry.dtype} values ('{entry.name}')")
        elif dot + last in _WHOLE_CHANGES:
            deltas.append(Delta(entry.name, stem + _WHOLE_CHANGES[dot + last], entry, None, strength))
        elif half := _HALF.fullmatch(entry.name) if last != "bias" else None:
            side = half["side"] or {"A": "down", "B": "up"}[half["peft"]]
            if halves.setdefault(half["layer"], {}).setdefault(side, entry) is not entry:
                raise _unsupported(path, f"several adapters in one file ('{entry.name}')")
        else:
            raise _unsupported(path, f"the key '{entry.name}', which is no part of a LoRA")
    settings = _Settings(config, path)
    deltas += [_delta(layer, found, settings, strength, path) for layer, found in halves.items()]
    if not deltas:
        raise InvalidValueError(f"{path} holds no adapter weights. Check the path.")
    has_alpha = bool(config) or any("alpha" in found for found in halves.values())
    return Adapter(deltas, [given, path], is_pefts and not has_alpha)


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
        if (name == "peft_type" and str(value).upper() != "LORA") or (
            name in ("use_dora", "alora_invocation_tokens") and value
        ):
            raise _unsupported(path, "DoRA" if name == "use_dora" else f"{name} {value}")
        if name == "init_lora_weights" and str(value).lower().startswith(("pissa", "olora", "corda", "loftq")):
            raise _unsupported(path, f"{value}, which also changed the base weights")
    return config


class _Settings:
    """An adapter's config, in which a key after a component's name counts for that component's layers."""

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        self._config, self._path = config, path
        self._alphas: dict[str, tuple[PatternSet, list[Any]]] = {}

    def get(self, layer: str, key: str) -> Any:
        return self._config.get(self._key_for(layer, key))

    def alpha(self, layer: str) -> Any:
        """That of the first pattern that matches the end of the layer's name, or else the usual one."""
        key = self._key_for(layer, "alpha_pattern")
        if key not in self._alphas:
            given = self._config[key] if isinstance(self._config.get(key), dict) else {}
            self._alphas[key] = PatternSet(given, _as_ending, str(self._path), key), list(given.values())
        patterns, alphas = self._alphas[key]
        positions = patterns.matching(layer)
        return alphas[positions[0]] if positions else self.get(layer, "lora_alpha")

    def _key_for(self, layer: str, key: str) -> str:
        own = f"{layer.partition('.')[0]}.{key}"
        return own if own in self._config else key


def _as_ending(pattern: str) -> list[Matcher]:
    return [expression(rf"(.*\.)?({pattern.removeprefix('^')})", whole=True)]


def _ranks_agree(up: Entry, down: Entry) -> bool:
    return len(up.shape) > 1 and len(down.shape) > 1 and math.prod(up.shape[1:]) == down.shape[0] > 0


def _delta(layer: str, found: dict[str, Entry], settings: _Settings, strength: float, path: Path) -> Delta:
    up, down = found.get("up"), found.get("down")
    if not (up and down and _ranks_agree(up, down)):
        raise InvalidValueError(
            f"{path}: '{layer}' lacks its up or down matrix, or their ranks differ. Download it again."
        )
    rank, alpha = down.shape[0], settings.alpha(layer)
    if "alpha" in found and found["alpha"].nbytes:
        alpha = float(found["alpha"].read().ravel()[0]) or None
    if not isinstance(alpha, int | float | None) or not math.isfinite(alpha or 0):
        raise InvalidValueError(f"{path}: The alpha of '{layer}' is {alpha!r}, not a number. Repair it.")
    scale = 1.0 if alpha is None else alpha / (math.sqrt(rank) if settings.get(layer, "use_rslora") else rank)
    target = without_processor(layer)
    return Delta(up.name, f"{target}.weight", up, down, scale * strength, bool(settings.get(layer, "fan_in_fan_out")))


def _unsupported(path: Path, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{path}: It uses {what}. narrowcast merges plain LoRA only; merge this one with its own tool first."
    )
