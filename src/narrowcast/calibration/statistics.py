"""What was measured of each layer's inputs, and the safetensors file that keeps it. Needs no torch."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from narrowcast.containers import gguf, safetensors
from narrowcast.containers.entry import TensorSpec
from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.formats.bits import Array
from narrowcast.io.disk import replace_file
from narrowcast.io.file import SourceFile
from narrowcast.io.locating import Location
from narrowcast.models.names import DENOISERS
from narrowcast.models.projections import single_expert
from narrowcast.plan.extra_scales import MAXIMUM_SUFFIX, read_input_maxima

VERSION_KEY, VERSION = "narrowcast.statistics_version", "1"
IMATRIX_TYPE = "imatrix"  # general.type of llama.cpp's kind of statistics
_MEAN_SQUARE_SUFFIX, _CACHE_SUFFIX = ".input_mean_square", "_absmax"


@dataclass
class Statistics:
    maxima: dict[str, float] = field(default_factory=dict)  # by layer
    mean_squares: dict[str, Array] = field(default_factory=dict)  # by layer, one for each input channel
    cache_maxima: dict[str, float] = field(default_factory=dict)  # by `ATTENTION.k` and `ATTENTION.v`

    def cover_experts(self, layers: list[str]) -> None:
        """Give an expert that no token reached the largest input that any of its siblings had."""
        siblings: dict[tuple[str, str], float] = {}
        for layer, maximum in self.maxima.items():
            if expert := single_expert(layer):
                siblings[expert[::2]] = max(maximum, siblings.get(expert[::2], 0))
        for layer in layers:
            if (expert := single_expert(layer)) and expert[::2] in siblings:
                self.maxima.setdefault(layer, siblings[expert[::2]])

    @property
    def denoisers(self) -> list[str]:
        """The folders that start the layers' names, if a pipeline was measured."""
        starts = {layer.partition(".")[0] for layer in self.maxima}
        return sorted(starts) if starts <= set(DENOISERS) else []

    def within(self, folder: str) -> "Statistics":
        """Those of one of a pipeline's models, under the names that it has alone."""
        prefix, own = f"{folder}.", Statistics()
        for layer, maximum in self.maxima.items():
            if layer.startswith(prefix):
                own.maxima[layer.removeprefix(prefix)] = maximum
        for layer, squares in self.mean_squares.items():
            if layer.startswith(prefix):
                own.mean_squares[layer.removeprefix(prefix)] = squares
        return own

    def save(self, path: Location, announce: Callable[[bytes], object] | None = None) -> None:
        if not self.maxima:
            raise InvalidValueError(f"{path}: No linear layer was run, so there is nothing to save. Run the model.")
        tensors = {name + MAXIMUM_SUFFIX: np.asarray(value) for name, value in self.maxima.items()}
        tensors |= {name + _CACHE_SUFFIX: np.asarray(value) for name, value in self.cache_maxima.items()}
        tensors |= {name + _MEAN_SQUARE_SUFFIX: values for name, values in self.mean_squares.items()}
        specs = [TensorSpec(name, "F32", values.shape) for name, values in tensors.items()]
        header, offsets, _ = safetensors.build_header(specs, {VERSION_KEY: VERSION})
        in_order = sorted(offsets, key=offsets.__getitem__)
        save_bytes(path, header + b"".join(tensors[name].astype("<f4").tobytes() for name in in_order), announce)

    @staticmethod
    def read(path: Location) -> "Statistics":
        """Any file of input maxima will do; only ours hold the rest."""
        statistics, file = Statistics(read_input_maxima(path)), SourceFile.local(Path(path).expanduser())
        if file.location.lower().endswith(".json"):
            return statistics
        entries, metadata = safetensors.read_header(file)
        if metadata.get(VERSION_KEY, VERSION) != VERSION:
            raise InvalidValueError(
                f"{file}: These statistics have version {metadata[VERSION_KEY]}. Upgrade narrowcast."
            )
        for entry in entries if VERSION_KEY in metadata else ():
            values = entry.read().astype(np.float32)
            if not (values.size and np.isfinite(values).all() and values.min() >= 0):
                raise InvalidValueError(f"{file}: {entry.name} is empty, negative or not finite. Measure it again.")
            if entry.name.endswith(_MEAN_SQUARE_SUFFIX):
                statistics.mean_squares[entry.name.removesuffix(_MEAN_SQUARE_SUFFIX)] = values
            elif entry.name.endswith((f".k{_CACHE_SUFFIX}", f".v{_CACHE_SUFFIX}")):
                statistics.cache_maxima[entry.name.removesuffix(_CACHE_SUFFIX)] = float(values.max())
        return statistics


def save_bytes(path: Location, data: bytes, announce: Callable[[bytes], object] | None) -> None:
    """`announce` is shown them before they are written."""
    target = Path(path).expanduser()
    if announce:
        announce(data)
    with file_errors(target, "write"):
        replace_file(target, data)


def is_imatrix_path(path: Location) -> bool:
    return Path(path).suffix == gguf.CONTAINER.suffix


def require_statistics_path(path: Location, overwrite: bool, may_be_imatrix: bool = False) -> None:
    """Refuse, before the long work, a path that the statistics could not be saved to."""
    target = Path(path).expanduser()
    if target.suffix != ".safetensors" and not (may_be_imatrix and is_imatrix_path(target)):
        other = ", or in .gguf for llama.cpp's importance matrix" if may_be_imatrix else ""
        raise InvalidValueError(
            f"{target}: Statistics are a safetensors file. Give a name that ends in .safetensors{other}."
        )
    with file_errors(target, "write"), tempfile.TemporaryFile(dir=target.parent):
        pass
    if not target.exists():
        return
    if not target.is_file() or not _holds_statistics(target):
        raise InvalidValueError(f"{target} exists and holds no statistics, so it is kept. Choose another name.")
    if not overwrite:
        raise InvalidValueError(f"{target} exists. Pass --overwrite to replace it, or choose another name.")


def _holds_statistics(path: Path) -> bool:
    if is_imatrix_path(path):
        return gguf.read_header(SourceFile.local(path))[1].get("general.type") == IMATRIX_TYPE
    return VERSION_KEY in safetensors.read_header(SourceFile.local(path))[1]
