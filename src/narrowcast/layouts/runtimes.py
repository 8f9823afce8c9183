"""Which runtimes load a set of layers, and which are known not to."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from narrowcast.formats.format import Scheme
from narrowcast.layouts.layout import Caveat, Layout


class Layer(NamedTuple):
    """What a runtime's rules look at."""

    name: str
    scheme: Scheme
    shape: tuple[int, int]
    expert: bool
    reordered: bool = False  # it has a group index

    def is_partial(self, axis: int) -> bool:
        return bool(self.shape[axis] % (self.scheme.format.block[axis] or 1))


CONDITIONS: dict[str, Callable[[Layer], bool]] = {
    "always": lambda layer: True,
    "experts": lambda layer: layer.expert,
    "experts with zero points": lambda layer: layer.expert and layer.scheme.format.zero_point,
    "zero points": lambda layer: layer.scheme.format.zero_point,
    "weights only": lambda layer: layer.scheme.activations == "none",
    "reordered groups": lambda layer: layer.reordered,
    "under four bits": lambda layer: layer.scheme.format.element.bits < 4,
    "partial blocks": lambda layer: layer.is_partial(0) or layer.is_partial(1),
    "activations on partial blocks": lambda layer: layer.scheme.activations != "none" and layer.is_partial(1),
    "blocks not 128x128": lambda layer: layer.scheme.format.block != (128, 128),
    "unusual groups": lambda layer: (
        layer.scheme.format.element.integer and layer.scheme.format.block[1] not in (32, 64, 128, None)
    ),
}


def caveats_met(layout: Layout, layers: Iterable[Layer]) -> dict[Caveat, Layer]:
    """Each caveat that applies, with the first layer that it applies to."""
    met: dict[Caveat, Layer] = {}
    kinds = {layer[1:]: layer for layer in reversed(list(layers))}
    for layer in kinds.values():
        for caveat in layout.caveats:
            if (not caveat.formats or layer.scheme.format.name in caveat.formats) and CONDITIONS[caveat.when](layer):
                met[caveat] = layer
    return met
