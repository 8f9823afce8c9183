"""Finding the rows that an adapter's key means, which may be part of a fused weight or lie in several weights."""

from collections.abc import Iterator, Sequence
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
        if model.family.blocks and weight.shape:
            yield from _denoiser_names(component, weight)


def _denoiser_names(component: Component, weight: Weight) -> Iterator[tuple[str, Adapted]]:
    weights, bare = component.weights, DENOISER_PREFIX.sub("", weight.name)
    natives, both = adapter_names.denoiser_names(component.model, weight.name)
    own: tuple[Span, ...] = (_all_of(weight),)
    other = own
    if both.swaps_halves and is_shift_and_scale(weight, weights):
        half = weight.shape[0] // 2
        other = (Span(weight.name, range(half), half), Span(weight.name, range(half, 2 * half)))
    yield bare, Adapted(component, own)

    if component.model.naming != DIFFUSERS:
        fused = own
        pieces = [other] if len(both.diffusers) == 1 else _cut(weight, component, len(both.diffusers))
        for name, spans in zip(both.diffusers, pieces, strict=False):
            yield name, Adapted(component, spans)
    elif len(both.diffusers) == 1:
        fused = other
    else:
        fused = _joined([weights.get(weight.name.removesuffix(bare) + name) for name in both.diffusers])
    for name in natives if fused else ():
        yield name, Adapted(component, fused)
        if attention := adapter_names.attention_rows_name(name):
            yield attention, Adapted(component, _first_rows(fused, 3 * weight.shape[-1]))


def _cut(weight: Weight, component: Component, count: int) -> list[tuple[Span, ...]]:
    pieces = adapter_names.rows_of_pieces(weight, component.weights, count, component.model.family)
    return [(Span(weight.name, rows),) for rows in pieces]


def _joined(members: Sequence[Weight | None]) -> tuple[Span, ...]:
    """Empty unless they are all there, and make one tensor."""
    present = [member for member in members if member and member.shape]
    if len(present) < len(members) or len({member.shape[1:] for member in present}) > 1:
        return ()
    spans, first = [], 0
    for member in present:
        spans.append(_all_of(member, first))
        first += member.shape[0]
    return tuple(spans)


def _first_rows(spans: Sequence[Span], count: int) -> tuple[Span, ...]:
    return tuple(span._replace(rows=span.rows[: count - span.first]) for span in spans if span.first < count)


def _encoder_names(component: Component) -> Iterator[tuple[str, str, Adapted]]:
    for tensor in adapter_names.encoder_tensors(component.weights, component.model, component.folder):
        weight, count = component.weights[tensor.name], len(tensor.pieces)
        pieces = [(_all_of(weight),)] if count == 1 else _cut(weight, component, count)
        for name, spans in zip(tensor.pieces, pieces, strict=False):
            target = Adapted(component, spans, tensor.transposed)
            for slot in tensor.slots:
                yield slot, name, target
