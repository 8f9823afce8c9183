"""`narrowcast.open_checkpoint`: logical weights by name, read when asked for."""

from collections.abc import Iterator, Mapping

from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import naming_errors
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location


class Checkpoint(Mapping[str, Array | QuantizedTensor]):
    """A read-only mapping. It keeps no file open and caches no weight."""

    def __init__(self, source: Source) -> None:
        self._label = source.label
        self._weights = {
            component.prefix + name: weight
            for component in source.components
            for name, weight in component.weights.items()
        }

    def __getitem__(self, name: str) -> Array | QuantizedTensor:
        with naming_errors(name):
            return self._weights[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"Checkpoint({self._label!r}, {len(self)} weights)"

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing is held open; `with` is allowed because other readers of weights ask for it."""


def open_checkpoint(src: Location, *, from_layout: str | None = None) -> Checkpoint:
    """Map each weight's name in the dense model to a NumPy array or a `QuantizedTensor`, whatever the layout."""
    return Checkpoint(open_source(src, from_layout).require_sound().fetch_and_warn())
