_Span = tuple[int, int]
_Form = tuple[object, ...]
_Parts = tuple[_Span | None, ...]

class LinearTarget:
    def multiply(
        self,
        form: _Form,
        parts: _Parts,
        tokens: int,
        values: _Span,
        type: int,
        bias: _Span | None,
        bias_type: int,
        out: _Span,
        out_type: int,
        threads: int,
        openmp: int,
    ) -> None: ...
    def decode(
        self, form: _Form, parts: _Parts, first_row: int, rows: int, out: _Span, type: int, threads: int, openmp: int
    ) -> None: ...

def targets() -> dict[str, LinearTarget]: ...
