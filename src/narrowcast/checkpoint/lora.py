"""Merging low-rank adapters into a source's weights as they are read."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from narrowcast.checkpoint.lora_files import Adapter, Delta, read_adapter
from narrowcast.checkpoint.source import Component, Source
from narrowcast.codec.threads import Scratch
from narrowcast.errors import Fault, InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.models.names import ADAPTER_PREFIXES, DENOISERS
from narrowcast.weights.weight import View, Weight, common_step

LoraSpec: TypeAlias = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]

_Place: TypeAlias = tuple[Component, str]  # a weight, by its name there
_Spellings: TypeAlias = dict[tuple[str | None, str], _Place]

_STRIP_ROWS = 64  # products are taken over fixed strips, so that their rounding does not depend on the slab


@dataclass(frozen=True, eq=False)
class Merged(View):
    """A weight plus its adapters' changes, in float32. Anything but a matrix is read as one row per output."""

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

    @property
    def unedited(self) -> Weight:
        return self.base

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        yield [(delta.up.file.location, delta.key, delta.scale) for delta in self.deltas]
        yield from (delta.key for delta in self.deltas if delta.transposed)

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


def merge_adapters(source: Source, adapters: LoraSpec | Sequence[LoraSpec] | None) -> list[Component]:
    """Replace the weights that the adapters change, and return the components that hold them."""
    specs = _listed(adapters)
    names = _spellings(source) if specs else {}
    changes: dict[_Place, list[Delta]] = {}
    for path, strength in map(_path_and_strength, specs):
        adapter = read_adapter(path, strength)
        source.adapter_paths += adapter.paths
        places = {delta: place for delta in adapter.deltas if (place := _target(delta, names))}
        if lost := [delta.key for delta in adapter.deltas if delta not in places]:
            raise InvalidValueError(
                f"{path}: {len(lost)} of its {len(adapter.deltas)} changes match no weight of {source.label}, such as "
                f"'{lost[0]}'. Check that the adapter was trained on this model, or remove those keys."
            )
        for delta, (component, name) in places.items():
            delta.require_fit(component.weights[name], path)
            changes.setdefault((component, name), []).append(delta)
        changed = {component.folder for component, _ in places.values()}
        source.components[0].files.faults += _doubts(path, adapter, changed, source)
    for (component, name), deltas in changes.items():
        component.weights[name] = Merged.of(component.weights[name], deltas)
    return list(dict.fromkeys(component for component, _ in changes))


def _doubts(path: str, adapter: Adapter, changed: set[str], source: Source) -> Iterator[Fault]:
    """What the adapter's file leaves open, and was settled as diffusers settles it."""
    if adapter.lost_alpha:
        cause = "PEFT saved this adapter, but its lora_alpha is unknown, so it is taken to equal the rank."
        yield Fault("adapter", path, cause, "If it differs, put its adapter_config.json beside it.", fatal=False)
    unchanged = {component.folder for component in source.components} - changed
    if "transformer" in changed and "transformer_2" in unchanged:
        cause = "It is merged into transformer, and not into transformer_2."
        remedy = "If it is meant for the second, give that component's folder as the source."
        yield Fault("adapter", path, cause, remedy, fatal=False)


def _listed(adapters: Any) -> list[Any]:
    is_pair = isinstance(adapters, tuple) and len(adapters) == 2 and isinstance(adapters[1], Real)
    return [adapters] if is_pair or isinstance(adapters, str | os.PathLike) else list(adapters or ())


def _path_and_strength(spec: Any) -> tuple[str, float]:
    path, strength = spec if isinstance(spec, tuple | list) and len(spec) == 2 else (spec, 1.0)
    if isinstance(spec, str) and ":" in spec and not os.path.exists(os.path.expanduser(spec)):
        head, _, tail = spec.rpartition(":")
        try:
            path, strength = head, float(tail)
        except ValueError:  # the colon may be a drive's
            strength = math.nan if os.path.exists(os.path.expanduser(head)) else 1.0
    if not (isinstance(path, str | os.PathLike) and path and isinstance(strength, Real) and math.isfinite(strength)):
        raise InvalidValueError(f"--lora {spec!r} is not a path with a number as its strength. Write it as PATH:0.8.")
    return os.fspath(path), float(strength)


def _flat(name: str) -> str:
    """kohya writes underscores for dots, so names are compared that way."""
    return name.replace(".", "_")


def _spellings(source: Source) -> _Spellings:
    """Each weight under every name that an adapter may know it by, with the component's folder or None."""
    main = next((part for name in ("", *DENOISERS) for part in source.components if part.folder == name), None)
    found: _Spellings = {}
    for own_names in (True, False):  # a weight's own name beats another's alias
        for component in source.components:
            for name in component.weights:
                both = component.model.spelled(name)
                others = [both.native, *both.diffusers] if len(both.diffusers) == 1 and not both.swaps_halves else []
                others += [name.removeprefix(prefix) for prefix in ADAPTER_PREFIXES]
                for spelling in [name] if own_names else filter(None, others):
                    found.setdefault((component.folder, _flat(spelling)), (component, name))
                    if component.folder:
                        found.setdefault((None, _flat(component.prefix + spelling)), (component, name))
                    if component is main:
                        found.setdefault((None, _flat(spelling)), (component, name))
    return found


def _target(delta: Delta, names: _Spellings) -> _Place | None:
    keys = [(None, delta.target)]
    stripped = [
        (part, delta.target.removeprefix(text))
        for text, part in ADAPTER_PREFIXES.items()
        if delta.target.startswith(text)
    ]
    return next((names[part, _flat(name)] for part, name in (*keys, *stripped) if (part, _flat(name)) in names), None)
