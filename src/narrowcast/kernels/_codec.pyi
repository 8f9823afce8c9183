from narrowcast.formats.bits import Array

_Block = tuple[int, int]
_Fields = tuple[object, ...]

class Target:
    def maxima(self, values: Array, type: int, block: _Block, out: Array) -> None: ...
    def errors(
        self, values: Array, type: int, block: _Block, element: _Fields, rounding: int, steps: Array, out: Array
    ) -> None: ...
    def encode(
        self, values: Array, type: int, block: _Block, element: _Fields, rounding: int, steps: Array, out: Array
    ) -> None: ...
    def quantize(
        self,
        values: Array,
        type: int,
        block: _Block,
        element: _Fields,
        rounding: int,
        search: _Fields,
        out: Array,
        scales: Array,
    ) -> float: ...
    def quantize_nested(
        self,
        values: Array,
        type: int,
        block: _Block,
        element: _Fields,
        rounding: int,
        search: _Fields,
        width: int,
        smallest: float,
        out: Array,
        scales: Array,
        outer_scales: Array,
    ) -> float: ...
    def decode(
        self,
        codes: Array,
        block: _Block,
        element: _Fields,
        steps: Array,
        zero_points: Array | None,
        minima: Array | None,
        out: Array,
        type: int,
    ) -> float: ...

def targets() -> dict[str, Target]: ...
