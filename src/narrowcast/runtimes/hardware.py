"""Which NVIDIA GPUs the servers have kernels on, by compute capability: 90 is sm90."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from narrowcast.errors import InvalidValueError, canonical
from narrowcast.runtimes.loadable import Layer, Loadable

_GPUS = {
    70: ("v100",),
    75: ("t4", "rtx2060", "rtx2070", "rtx2080"),
    80: ("a100", "a800", "a30"),
    86: ("a10", "a10g", "a40", "a6000", "rtx3060", "rtx3070", "rtx3080", "rtx3090"),
    89: ("l4", "l20", "l40", "l40s", "rtx4060", "rtx4070", "rtx4080", "rtx4090"),
    90: ("h20", "h100", "h200", "h800", "gh200"),
    100: ("b100", "b200", "gb200"),
    103: ("b300", "gb300"),
    120: ("rtx5060", "rtx5070", "rtx5080", "rtx5090", "rtxpro6000"),
    121: ("gb10",),
}


class Needs(NamedTuple):
    """The GPUs on which a runtime has a kernel for some layers. What is empty stands for all."""

    oldest: int
    layouts: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    activations: tuple[str, ...] = ()
    newest: int | None = None

    def covers(self, layout: str, layer: Layer) -> bool:
        asked = (
            (layout, self.layouts),
            (layer.format.name, self.formats),
            (layer.scheme.activations, self.activations),
        )
        return all(not choices or value in choices for value, choices in asked)


class Gpus(NamedTuple):
    oldest: int
    newest: int | None

    def __str__(self) -> str:
        if self.newest is None:
            return f"sm{self.oldest} or newer"
        return f"sm{self.oldest}" if self.oldest == self.newest else f"sm{self.oldest} and at most sm{self.newest}"

    def has(self, capability: int) -> bool:
        return self.oldest <= capability <= (self.newest or capability)


def gpus_for(subject: Loadable, table: Sequence[Needs]) -> Gpus | None:
    """Those that have a kernel for every layer; None where the runtime's needs are not known."""
    needs = list(_needs(subject, table))
    if not needs:
        return None
    newest = [need.newest for need in needs if need.newest]
    return Gpus(max(need.oldest for need in needs), min(newest, default=None))


def _needs(subject: Loadable, table: Sequence[Needs]) -> Iterator[Needs]:
    for need in table:
        if subject.layout and any(need.covers(subject.layout.name, layer) for layer in subject.kinds):
            yield need


def capability_of(gpu: str | None) -> int | None:
    """From a name such as `h100`, `NVIDIA H100 80GB HBM3`, `RTX 4090`, `sm90` or `9.0`."""
    if gpu is None:
        return None
    name = re.sub(r"^(nvidia-|geforce-|tesla-)+", "", canonical(str(gpu)).replace(" ", "-"))
    if number := re.fullmatch(r"(?:sm-?)?(1[0-2]|[5-9])\.?(\d)[af]?", name):
        return int(number[1] + number[2])
    starts = list(itertools.accumulate(name.split("-")))  # what follows the model, such as its memory, does not matter
    for capability, names in _GPUS.items():
        if any(prefix + start in names for start in starts for prefix in ("", "rtx")) or name[4:] in names:
            return capability
    raise InvalidValueError(
        f"Unknown GPU '{gpu}'. Give an NVIDIA GPU's name, such as a100, h100, b200 or 'RTX 4090', or its compute "
        "capability, such as sm90."
    )
