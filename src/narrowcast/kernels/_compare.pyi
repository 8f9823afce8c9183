from narrowcast.formats.bits import Array

_Side = tuple[object, ...]

def tally_rows(
    target: str, expected: _Side, actual: _Side, cols: int, relative: float, absolute: float, out: Array
) -> None: ...
