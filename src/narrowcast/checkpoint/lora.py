"""Merging low-rank adapters into a source's weights as they are read."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from narrowcast.checkpoint.adapters import Delta, read_adapter
from narrowcast.checkpoint.source import Component, Source
from narrowcast.codec.workers import Scratch
from narrowcast.errors import InvalidValueError
from narrowcast.formats.arrays import Array
from narrowcast.layouts.weights import Weight, common_step
from narrowcast.recipes.families import DENOISERS
from narrowcast.recipes.naming import rename

LoraSpec: TypeAlias = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]

_STRIP_ROWS = 64  # products are taken over fixed strips, so that their rounding does not depend on the slab

# What trainers put before a layer's name, and the component that each means; None for the main model.
_PREFIXES = {
    "base_model.model.": None,
    "model.diffusion_model.": None,
    "diffusion_model.": None,
    "transformer.": None,
    "unet.": None,
    "model.": None,
    "lora_unet_": None,
    "lora_transformer_": None,
    "lycoris_": None,
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}


@dataclass(frozen=True, eq=False)
class Merged(Weight):
    """A weight plus its adapters' changes, in float32. Anything but a matrix is read as one row per output."""

    base: Weight
    deltas: tuple[Delta, ...]

    @staticmethod
    def of(base: Weight, deltas: Sequence[Delta]) -> "Merged":
        step = common_step([base.row_step, _STRIP_ROWS])
        return Merged(
            base.name,
            base.shape,
            base,
            tuple(deltas),
            dtype="F32",
            decoded=base.was_quantized,
            row_step=step,
            stored_bytes=base.stored_bytes,
        )

    @property
    def count(self) -> int:
        return 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return (self.shape[0], self.size // self.shape[0]) if len(self.shape) > 1 else (1, self.size)

    def original(self, rows: slice, scratch: Scratch) -> Array:
        if len(self.shape) > 2:
            return np.asarray(self.base.load()).reshape(self.matrix_shape)[rows]
        return self.base.values(0, rows, scratch)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        values = self.original(rows, scratch)
        out = scratch.array("merged", values.shape, np.float32)
        out[:] = values
        for delta in self.deltas:
            delta.add_to(out, rows.start, _STRIP_ROWS)
        return out


def merge_adapters(source: Source, adapters: LoraSpec | Sequence[LoraSpec]) -> list[Component]:
    """Replace the weights that the adapters change, and return the components that hold them."""
    single = isinstance(adapters, str | os.PathLike) or (
        isinstance(adapters, tuple) and len(adapters) == 2 and isinstance(adapters[1], int | float)
    )
    specs: Sequence[LoraSpec] = [adapters] if single else adapters  # type: ignore[list-item, assignment]
    names = _spellings(source) if specs else {}
    changes: dict[tuple[Component, str], list[Delta]] = {}
    for path, strength in map(_path_and_strength, specs):
        deltas, paths = read_adapter(path, strength)
        source.paths += paths
        targets = {delta: _target(delta, names) for delta in deltas}
        if lost := [delta.key for delta, target in targets.items() if target is None]:
            raise InvalidValueError(
                f"{path}: {len(lost)} of its {len(deltas)} changes match no weight of {source.label}, such as "
                f"'{lost[0]}'. Check that the adapter was trained on this model, or remove those keys."
            )
        for delta, (component, name) in ((delta, target) for delta, target in targets.items() if target):
            delta.require_fit(component.weights[name], path)
            changes.setdefault((component, name), []).append(delta)
    for (component, name), deltas in changes.items():
        component.weights[name] = Merged.of(component.weights[name], deltas)
    return list(dict.fromkeys(component for component, _ in changes))


def _path_and_strength(spec: LoraSpec) -> tuple[str, float]:
    path, strength = (os.fspath(spec[0]), spec[1]) if isinstance(spec, tuple | list) else (os.fspath(spec), 1.0)
    head, colon, tail = path.rpartition(":")
    if isinstance(spec, str) and colon and not os.path.exists(path) and os.path.exists(os.path.expanduser(head)):
        try:
            path, strength = head, float(tail)
        except ValueError:
            strength = math.nan
    if not math.isfinite(strength):
        raise InvalidValueError(f"--lora {spec}: The strength is not a number. Write it as PATH:0.8.")
    return path, strength


def _flat(name: str) -> str:
    """kohya writes underscores for dots, so names are compared that way."""
    return name.replace(".", "_")


def _spellings(source: Source) -> dict[tuple[str | None, str], tuple[Component, str]]:
    """Each weight under every name that an adapter may know it by, with the component's folder or None."""
    main = next((part for name in ("", *DENOISERS) for part in source.components if part.folder == name), None)
    found: dict[tuple[str | None, str], tuple[Component, str]] = {}
    for own_names in (True, False):  # a weight's own name beats another's alias
        for component in source.components:
            for name in component.weights:
                others = [rename(name, component.model.family, naming) for naming in ("native", "diffusers")]
                others += [name.removeprefix(prefix) for prefix in _PREFIXES]
                for spelling in [name] if own_names else filter(None, others):
                    found.setdefault((component.folder, _flat(spelling)), (component, name))
                    if component.folder:
                        found.setdefault((None, _flat(component.prefix + spelling)), (component, name))
                    if component is main:
                        found.setdefault((None, _flat(spelling)), (component, name))
    return found


def _target(delta: Delta, names: dict[tuple[str | None, str], tuple[Component, str]]) -> tuple[Component, str] | None:
    keys = [(None, delta.target)]
    stripped = [
        (part, delta.target.removeprefix(text)) for text, part in _PREFIXES.items() if delta.target.startswith(text)
    ]
    return next((names[part, _flat(name)] for part, name in (*keys, *stripped) if (part, _flat(name)) in names), None)
