from collections.abc import Sequence

from narrowcast.formats.bits import Array

def fit(
    target: str,
    values: Array,
    type: int,
    importance: Array,
    element: tuple[object, ...],
    search: tuple[object, ...],
    codes: Array,
    grids: Array,
) -> float: ...
def round_panel(
    target: str,
    values: Array,
    spread: Array,
    importance: Array,
    element: tuple[object, ...],
    search: tuple[object, ...],
    codes: Array,
    grids: Array,
) -> None: ...
def to_planes(target: str, stream: Array, bits: int, planes: Sequence[tuple[int, ...]], records: Array) -> None: ...
def from_planes(target: str, records: Array, bits: int, planes: Sequence[tuple[int, ...]], stream: Array) -> None: ...
