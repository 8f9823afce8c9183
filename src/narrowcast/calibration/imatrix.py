"""llama.cpp's importance matrices: the mean square of each input of each of its tensors. Needs no torch."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from narrowcast.calibration.refining import matrices_of, mean_squares_of
from narrowcast.calibration.statistics import IMATRIX_TYPE, Statistics
from narrowcast.codec.weighted import importance_of
from narrowcast.containers import gguf
from narrowcast.containers.entry import TensorSpec
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.io.file import SourceFile
from narrowcast.io.locating import Location
from narrowcast.layouts.layout import Placement
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models import gguf_roles
from narrowcast.models.projections import stacked_experts
from narrowcast.plan.steps import ComponentPlan, Step
from narrowcast.runtimes.defaults import LAST_RESORT
from narrowcast.weights.placed import Placed
from narrowcast.weights.weight import Weight

# By GGUF's name of a tensor: one row for each of its matrices, of zeros where no token reached that one.
Imatrix = dict[str, Array]

_SUMS, _COUNTS = ".in_sum2", ".counts"
_AGAIN = "Give a file that llama-imatrix or --save-stats wrote, or make it again."


def read_imatrix(path: Location) -> Imatrix:
    """From GGUF, or from the older .dat form."""
    file = SourceFile.local(Path(path).expanduser())
    found = _from_gguf(file) if file.read(0, 4) == b"GGUF" else _from_dat(file)
    if not found:
        raise InvalidValueError(f"{file} holds no importance matrix. {_AGAIN}")
    for name, values in found.items():
        if not (values.size and np.isfinite(values).all() and values.min() >= 0):
            raise InvalidValueError(f"{file}: The entry for {name} is empty, negative or not finite. {_AGAIN}")
    return _with_joined(found)


def _with_joined(imatrix: Imatrix) -> Imatrix:
    """Some files join tensors that have one input, and the matrix may have been made from a file of the other kind."""
    from narrowcast.models.gguf.table import ARCHITECTURES  # slow to import

    found = dict(imatrix)
    groups = {(merge.name, *merge.pieces) for row in ARCHITECTURES for merge in row.merges}
    for name, means in imatrix.items():
        for group in groups:
            for own in group:
                if name.endswith(f".{own}"):
                    found = {name.removesuffix(own) + other: means for other in group} | found
    return found


def _from_gguf(file: SourceFile) -> Imatrix:
    entries, found = {entry.name: entry for entry in gguf.read_header(file)[0]}, {}
    for name in (name.removesuffix(_SUMS) for name in entries if name.endswith(_SUMS)):
        sums, counts = entries[name + _SUMS].read().astype(np.float32), entries.get(name + _COUNTS)
        tokens = counts.read().astype(np.float32).reshape(-1, 1) if counts else np.zeros(0)
        if not len(tokens) or sums.size % len(tokens):
            raise InvalidValueError(f"{file}: The sums for {name} have no counts that fit them. {_AGAIN}")
        found[name] = sums.reshape(len(tokens), -1) / np.where(tokens > 0, tokens, np.float32(np.inf))
    return found


def _from_dat(file: SourceFile) -> Imatrix:
    """| entries | then for each: | length | name | calls | count | float32 sums |, with int32 numbers."""
    position, found = 0, {}

    def take(size: int) -> bytes:
        nonlocal position
        if not 0 <= size <= file.size - position:
            raise InvalidValueError(f"{file} is no importance matrix, or is cut short. {_AGAIN}")
        position += size
        return file.read(position - size, size)

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    for _ in range(number()):
        name, calls = take(number()).decode(errors="replace"), number()
        found[name] = np.frombuffer(take(4 * number()), "<f4")[None] / np.float32(max(calls, 1))
    return found


def imatrix_bytes(imatrix: Imatrix, text: str, windows: int, length: int) -> bytes:
    """Means are stored as sums over all the tokens, since llama.cpp only divides the two."""
    tensors: dict[str, Array] = {}
    for name, means in imatrix.items():
        tensors[name + _SUMS] = means * np.float32(windows * length)
        tensors[name + _COUNTS] = np.asarray(means.any(axis=1, keepdims=True), np.float32) * (windows * length)
    metadata = {"general.type": IMATRIX_TYPE, "imatrix.datasets": [text]}
    sizes = {"imatrix.chunk_count": windows, "imatrix.chunk_size": length}
    specs = [TensorSpec(name, "F32", values.shape) for name, values in tensors.items()]
    header, offsets, size = gguf.build_header(specs, metadata | sizes)
    data = bytearray(header.ljust(size, b"\0"))
    for name, values in tensors.items():
        data[offsets[name] : offsets[name] + 4 * values.size] = values.astype("<f4").tobytes()
    return bytes(data)


def placement_of(planned: ComponentPlan) -> Placement:
    """How llama.cpp names the model's tensors, whichever layout it is written in."""
    component = planned.component
    placement = planned.placement or LAYOUTS[LAST_RESORT].place(component.weights, component.files, component.model)
    if placement is None:
        raise InvalidValueError(
            f"{component.files.label}: llama.cpp has importance matrices for language models only. "
            "Use statistics in a .safetensors file."
        )
    return placement


def _inputs_of(weight: Placed, planned: ComponentPlan) -> list[list[Weight]]:
    """For each of its matrices, the model's own that have the same inputs."""
    if len(weight.shape) < 2 or weight.side_file or not (weight.keeps_rows or weight.columns is not None):
        return []
    own: list[Weight] = []
    for source in weight.sources:
        own += matrices_of(source, planned.component) if stacked_experts(source) else [source]
    each = len(own) // weight.count
    if not each or any(matrix.matrix_shape[1] != weight.matrix_shape[1] for matrix in own):
        return []
    return [own[start : start + each] for start in range(0, each * weight.count, each)]


def from_statistics(planned: ComponentPlan, statistics: Statistics) -> Imatrix:
    found = {}
    for weight in placement_of(planned).weights:
        rows = [mean_squares_of(planned, own[0], statistics) for own in _inputs_of(weight, planned)]
        if any(row is not None for row in rows):
            means = np.stack([np.zeros(weight.matrix_shape[1], np.float32) if row is None else row for row in rows])
            found[weight.name] = means if weight.columns is None else means[:, weight.columns]
    return found


def to_statistics(planned: ComponentPlan, imatrix: Imatrix) -> Statistics:
    statistics = Statistics()
    for weight in placement_of(planned).weights:
        means = _means_of(weight, imatrix)
        for own, row in zip(_inputs_of(weight, planned), () if means is None else means, strict=False):
            row = row if weight.columns is None else row[weight.columns.argsort()]
            statistics.mean_squares |= {matrix.layer: row for matrix in own if row.any()}
    return statistics


def _means_of(weight: Weight, imatrix: Mapping[str, Array]) -> Array | None:
    means, cols = imatrix.get(weight.name), weight.matrix_shape[1]
    if means is None:
        return None
    if means.size not in (cols, weight.count * cols):
        raise InvalidValueError(
            f"{weight.name}: It has {weight.count * cols} inputs, but the importance matrix has {means.size}. "
            "Give one that was made for this model."
        )
    return np.broadcast_to(means.reshape(-1, cols), (weight.count, cols))


def with_importance(planned: ComponentPlan, imatrix: Imatrix) -> tuple[ComponentPlan, list[str]]:
    """The plan of placed weights, with each search guided where it can be. Also the layers for which it cannot."""
    steps: list[Step] = []
    lacking = []
    for step in planned.steps:
        means = _means_of(step.weight, imatrix) if step.encoding else None
        steps.append(step if means is None else replace(step, importance=tuple(map(importance_of, means))))
        is_table = gguf_roles.EMBEDDING.fits(step.weight.layer) or gguf_roles.HEAD.fits(step.weight.layer)
        if step.encoding and not is_table and (means is None or not means.any(axis=1).all()):
            lacking.append(step.weight.layer)
    return replace(planned, steps=steps), lacking
