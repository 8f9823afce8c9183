from narrowcast.formats.bits import Array

_Form = tuple[object, ...]
_Parts = tuple[Array | None, ...]

class LinearTarget:
    def multiply(
        self,
        form: _Form,
        parts: _Parts,
        tokens: int,
        values: Array,
        type: int,
        bias: Array | None,
        bias_type: int,
        out: Array,
        out_type: int,
        threads: int,
        openmp: int,
    ) -> None: ...
    def decode(
        self, form: _Form, parts: _Parts, first_row: int, rows: int, out: Array, type: int, threads: int, openmp: int
    ) -> None: ...

def targets() -> dict[str, LinearTarget]: ...
