"""Finding the rows that an adapter's key means, which may be part of a fused weight or lie in several weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from narrowcast.checkpoint.source import Component, Source
from narrowcast.formats.bits import Shape
from narrowcast.models.diffusion import adapter_names
from narrowcast.models.diffusion.adapter_names import ADAPTER_PREFIXES
from narrowcast.models.diffusion.renaming import DIFFUSERS, is_shift_and_scale
from narrowcast.models.names import DENOISER_PREFIX, DENOISERS
from narrowcast.weights.weight import Weight


class Span(NamedTuple):
    """Rows of a weight, and the row of the adapter's tensor that goes to the first of them."""

    name: str
    rows: range
    first: int = 0


class Adapted(NamedTuple):
    """A tensor as an adapter sees it."""

    component: Component
    spans: tuple[Span, ...]
    transposed: bool = False  # the checkpoint holds it as [in, out]

    @property
    def shape(self) -> Shape:
        own = self.component.weights[self.spans[0].name].shape
        return (sum(len(span.rows) for span in self.spans), *own[1:])

    def piece(self, rows: range, first: int = 0) -> "Adapted":
        """Some of its rows, counted from `first`."""
        spans = []
        for span in self.spans:
            start = max(rows.start - span.first, 0)
            if kept := span.rows[start : max(rows.stop - span.first, 0)]:
                spans.append(Span(span.name, kept, first + span.first + start - rows.start))
        return self._replace(spans=tuple(spans))

    def cut(self, count: int) -> list["Adapted"]:
        """The layers that it fuses."""
        weights, family = self.component.weights, self.component.model.family
        if count == 1:
            return [self]
        fused = replace(weights[self.spans[0].name], shape=self.shape)
        return [self.piece(rows) for rows in adapter_names.rows_of_pieces(fused, weights, count, family)]

    def with_halves_swapped(self) -> "Adapted":
        half = self.shape[0] // 2
        return self._replace(spans=self.piece(range(half, 2 * half)).spans + self.piece(range(half), half).spans)


class Targets:
    """Every name that an adapter may know a source's tensors by."""

    def __init__(self, source: Source) -> None:
        self._main = next(
            (part for name in ("", *DENOISERS) for part in source.components if part.folder == name), None
        )
        self._found: dict[tuple[str | None, str], Adapted] = {}  # by the component's folder or None, and the name
        for names_in in (_own_names, _other_names):  # a weight's own name beats another's alias
            for component in source.components:
                for name, target in names_in(component):
                    self._add(name, target)
        for component in source.components:
            for slot, name, target in _encoder_names(component):
                self._found.setdefault((slot, _flat(name)), target)

    def _add(self, name: str, target: Adapted) -> None:
        component = target.component
        if component.folder:
            self._found.setdefault((component.folder, _flat(name)), target)
            self._found.setdefault((None, _flat(component.prefix + name)), target)
        if component is self._main:
            self._found.setdefault((None, _flat(name)), target)

    def find(self, name: str) -> Adapted | None:
        for own in (name, name.removesuffix(".weight")):  # a parameter that is no layer's weight has no such ending
            for slot, rest in _readings(own):
                if target := self._found.get((slot, _flat(rest))):
                    return target
        return None


def _flat(name: str) -> str:
    """kohya writes underscores for dots, so names are compared that way."""
    return name.replace(".", "_")


def _readings(name: str) -> Iterator[tuple[str | None, str]]:
    yield None, name
    for prefix, slot in ADAPTER_PREFIXES.items():
        if name.startswith(prefix):
            yield slot, name.removeprefix(prefix)
    if found := adapter_names.OTHER_ENCODER.match(name):
        yield adapter_names.THIRD, name[found.end() :]


def _all_of(weight: Weight, first: int = 0) -> Span:
    return Span(weight.name, range(weight.shape[0] if weight.shape else 1), first)


def _own_names(component: Component) -> Iterator[tuple[str, Adapted]]:
    for name, weight in component.weights.items():
        yield name, Adapted(component, (_all_of(weight),))


def _other_names(component: Component) -> Iterator[tuple[str, Adapted]]:
    model = component.model
    for name, weight in component.weights.items():
        if model.is_bundled(name):
            continue
        whole = Adapted(component, (_all_of(weight),))
        for prefix in ADAPTER_PREFIXES:
            if name.startswith(prefix):
                yield name.removeprefix(prefix), whole
        if model.family.blocks and weight.shape and weight.size:
            yield from _denoiser_names(component, weight)


def _denoiser_names(component: Component, weight: Weight) -> Iterator[tuple[str, Adapted]]:
    yield DENOISER_PREFIX.sub("", weight.name), Adapted(component, (_all_of(weight),))
    if not (spans := _as_native(component, weight)):
        return
    native = Adapted(component, spans)
    known = adapter_names.denoiser_names(component.model, weight.name)
    for name in known.natives:
        yield name, native
        if attention := adapter_names.attention_rows_name(name):
            yield attention, native.piece(range(3 * weight.shape[-1]))
    for both in known.spellings:
        if both.swaps_halves and is_shift_and_scale(weight, component.weights):
            yield both.diffusers[0], native.with_halves_swapped()
        else:
            yield from zip(both.diffusers, native.cut(len(both.diffusers)), strict=False)


def _as_native(component: Component, weight: Weight) -> tuple[Span, ...]:
    """The rows of the native tensor that a weight is, or is part of. Empty if the other parts do not fit it."""
    both, own = component.model.spelled(weight.name), Adapted(component, (_all_of(weight),))
    if component.model.naming != DIFFUSERS:
        return own.spans
    if len(both.diffusers) == 1:
        is_swapped = both.swaps_halves and is_shift_and_scale(weight, component.weights)
        return own.with_halves_swapped().spans if is_swapped else own.spans
    prefix, spans, first = weight.name.removesuffix(DENOISER_PREFIX.sub("", weight.name)), [], 0
    for name in both.diffusers:
        member = component.weights.get(prefix + name)
        if member is None or not member.shape or member.shape[1:] != weight.shape[1:]:
            return ()
        spans.append(_all_of(member, first))
        first += member.shape[0]
    return tuple(spans)


def _encoder_names(component: Component) -> Iterator[tuple[str, str, Adapted]]:
    for tensor in adapter_names.encoder_tensors(component.weights, component.model, component.folder):
        whole = Adapted(component, (_all_of(component.weights[tensor.name]),), tensor.transposed)
        for name, target in zip(tensor.pieces, whole.cut(len(tensor.pieces)), strict=False):
            for slot in tensor.slots:
                yield slot, name, target
