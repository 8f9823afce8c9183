from narrowcast.formats.bits import Array

def round_panel(
    target: str,
    values: Array,
    spread: Array,
    importance: Array,
    group: int,
    element: tuple[object, ...],
    rounding: int,
    search: tuple[object, ...],
    scales: Array,
    codes: Array,
) -> None: ...
