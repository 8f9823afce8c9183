"""Spending a number of bits where they save most."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from narrowcast.recipes.config import LayerConfig


class Option(NamedTuple):
    bits: int
    loss: float
    config: LayerConfig | None  # None for dense


def allocate(options: Mapping[str, list[Option]], bits: float) -> dict[str, Option]:
    """Start each group at its smallest, then keep taking the step that saves most loss for each bit, while it fits."""
    chosen = {group: min(own, key=lambda option: option[:2]) for group, own in options.items()}
    left = bits - sum(option.bits for option in chosen.values())
    steps: list[tuple[float, str, int, int]] = []

    def offer(group: str) -> None:
        now = chosen[group]
        for index, option in enumerate(options[group]):
            if option.bits > now.bits and option.loss < now.loss:
                heapq.heappush(steps, ((option.loss - now.loss) / (option.bits - now.bits), group, index, now.bits))

    for group in options:
        offer(group)
    while steps:
        _, group, index, start = heapq.heappop(steps)
        if chosen[group].bits == start and options[group][index].bits - start <= left:
            chosen[group] = options[group][index]
            left -= chosen[group].bits - start
            offer(group)
    return chosen
