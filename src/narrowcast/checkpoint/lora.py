"""Merging adapters into a source's weights: which change goes where, and what is reported or refused."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypeAlias

from narrowcast.checkpoint.lora_files import Adapter, read_adapter
from narrowcast.checkpoint.lora_kinds import Delta, unmergeable
from narrowcast.checkpoint.lora_merging import Merged, Patch
from narrowcast.checkpoint.lora_targets import Adapted, Targets
from narrowcast.checkpoint.lora_terms import LowRank
from narrowcast.checkpoint.source import Component, Source
from narrowcast.errors import Fault, InvalidValueError
from narrowcast.formats.bits import Shape
from narrowcast.io.file_kinds import TRANSFORMS_FILE

LoraSpec: TypeAlias = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]

_SAME_MODEL = "Check that the adapter was trained on this model."


def merge_adapters(source: Source, adapters: LoraSpec | Sequence[LoraSpec] | None) -> list[Component]:
    """Replace the weights that the adapters change, and return the components that hold them."""
    specs = [path_and_strength(spec) for spec in listed(adapters)]
    if not specs:
        return []
    targets, faults = Targets(source), source.components[0].files.faults
    patches: dict[tuple[Component, str], list[Patch]] = {}
    for path, strength in specs:
        adapter = read_adapter(path, strength)
        source.adapter_paths += adapter.paths
        placed = _placed(adapter, targets, path)
        if not placed:
            raise InvalidValueError(
                f"{path}: Its {len(adapter.deltas)} changes match no weight of {source.label}, such as "
                f"'{adapter.deltas[0].key}'. {_SAME_MODEL}"
            )
        for delta, target in placed.items():
            fitted = _fitted(delta, target, path)
            for name in dict.fromkeys(span.name for span in target.spans):
                spans = tuple(span for span in target.spans if span.name == name)
                patches.setdefault((target.component, name), []).append(Patch(fitted, spans))
        faults += _left_out(path, adapter, placed, source)
        faults += _doubts(path, adapter, {target.component.folder for target in placed.values()}, source)
    if TRANSFORMS_FILE in source.side_files:
        cause = "It is smoothed, so an adapter that was trained on its source gives noise."
        faults.append(Fault("adapter", source.label, cause, "Merge such a one into that source.", fatal=False))
    for (component, name), own in patches.items():
        component.weights[name] = _merged(component, name, own)
    return list(dict.fromkeys(component for component, _ in patches))


def _placed(adapter: Adapter, targets: Targets, path: str) -> dict[Delta, Adapted]:
    for name, error in adapter.damaged.items():
        if targets.find(name):
            raise error
    for key in adapter.spare:
        target = targets.find(key)
        # Loaders of diffusion models pass over such a tensor, but PEFT puts it in the weight's place.
        if target and not target.component.model.is_diffusion:
            raise unmergeable(path, f"the key '{key}', which is no part of a LoRA but a whole new weight")
    placed: dict[Delta, Adapted] = {}
    spellings: dict[Adapted, str] = {}
    for delta in adapter.deltas:
        target = targets.find(delta.target)
        # A file that spells each layer twice, to suit two loaders, means its change once.
        if target and spellings.setdefault(target, delta.target) == delta.target:
            placed[delta] = target
    return placed


def _fitted(delta: Delta, target: Adapted, path: str) -> Delta:
    """The change as the target takes it."""
    weight, shape, term = target.component.weights[target.spans[0].name], target.shape, delta.term
    is_turned = target.transposed or getattr(term, "transposed", False)
    if target.transposed and isinstance(term, LowRank) and not delta.magnitudes:
        delta = replace(delta, term=replace(term, transposed=True))
    elif target.transposed or (is_turned and delta.magnitudes):
        raise unmergeable(path, f"more than a plain LoRA ('{delta.key}') on {weight.name}, which is stored transposed")
    if delta.widens and len(shape) == len(term.shape) == 2 and term.shape[1] > shape[1]:
        if target.component.files.config:
            raise InvalidValueError(
                f"{path}: '{delta.key}' gives {weight.name} more inputs, which its config.json would not declare. "
                "Merge it into the model's single file."
            )
        shape = term.shape
    if not delta.term.fits(shape) or weight.size == 0 or (len(shape) > 2 and weight.scheme):
        raise _misfit(path, delta.key, delta.term.shape, weight.name, shape)

    by_column = delta.magnitudes is not None and delta.magnitudes.by_column
    if delta.magnitudes and math.prod(delta.magnitudes.entry.shape) != shape[by_column]:
        raise _misfit(path, delta.magnitudes.entry.name, delta.magnitudes.entry.shape, weight.name, shape)
    is_split = len({span.name for span in target.spans}) > 1
    if (by_column and is_split) or (term.mixed_rows > 1 and len(target.spans) > 1):
        raise InvalidValueError(
            f"{path}: '{delta.key}' joins rows that {weight.name} holds apart or in another order. "
            "Merge it into a checkpoint that has the adapter's own layer names."
        )
    return delta


def _misfit(path: str, key: str, own: Shape, name: str, shape: Shape) -> InvalidValueError:
    return InvalidValueError(
        f"{path}: '{key}' changes a {list(own)} tensor, but what it names in {name} is {list(shape)}. {_SAME_MODEL}"
    )


def _merged(component: Component, name: str, patches: list[Patch]) -> Merged:
    merged = Merged.of(component.weights[name], patches)
    for delta, _ in patches if merged.shape != merged.base.shape else ():
        if not delta.term.fits(merged.shape):  # another adapter has widened it
            raise _misfit(str(delta.entry.file), delta.key, delta.term.shape, name, merged.shape)
    return merged


def _left_out(path: str, adapter: Adapter, placed: dict[Delta, Adapted], source: Source) -> Iterator[Fault]:
    if lost := [delta.key for delta in adapter.deltas if delta not in placed]:
        cause = (
            f"{len(lost)} of its {len(adapter.deltas)} changes are left out, such as '{lost[0]}': they match no weight "
            f"of {source.label}, or repeat another under a second name."
        )
        remedy = "If they are for a text encoder that has a file of its own, merge the adapter into that too."
        yield Fault("adapter", path, cause, remedy, fatal=False)
    if adapter.spare:
        cause = f"{len(adapter.spare)} keys that are no part of a LoRA are left out, such as '{adapter.spare[0]}'."
        yield Fault("adapter", path, cause, "If they matter, merge it with the tool that made it.", fatal=False)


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


def listed(adapters: Any) -> list[Any]:
    """The values of a flag that may be repeated. An adapter with its strength is one."""
    is_pair = isinstance(adapters, tuple) and len(adapters) == 2 and isinstance(adapters[1], Real)
    return [adapters] if is_pair or isinstance(adapters, str | os.PathLike) else list(adapters or ())


def path_and_strength(spec: Any) -> tuple[str, float]:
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
