"""Zeros where no model has any, as a download leaves them that was given its full size and then cut short.

Models do have zeros: layers that start at zero, padded vocabularies and widths, pruned heads. Those are whole rows of
certain layers. A cut falls anywhere, and so nearly always inside a row.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import CheckpointError, Fault
from narrowcast.findings import ZERO_FILLED
from narrowcast.formats.bits import Array
from narrowcast.io.file import SourceFile
from narrowcast.layouts.packed import PackedWeight
from narrowcast.models import roles
from narrowcast.models.projections import looks_like_experts
from narrowcast.weights.weight import WHOLE, DenseWeight, Weight

_LEAST_RUN = 2048  # bytes
_LEAST_END = 128  # bytes, at the end of a tensor
_LEAST_RAGGED = 8  # values of a row that is only partly zero
_PROBE_WORDS = 64  # so that any run of half the least length is met twice
# Codes that were zero bytes in the file, or that stand for zero: 0x88 in INT4, and 0x80 in offset INT8.
_BLANK_BYTES = (0x00, 0x80, 0x88)
_BLANK_WORDS = np.array([[byte] * 8 for byte in _BLANK_BYTES], np.uint8).view(np.uint64)
_TWINS_READ = 4

_NUMBER = re.compile(r"\d+")
_STARTS_AT_ZERO, _NEVER_ZERO, _TABLE = map(re.compile, (roles.STARTS_AT_ZERO, roles.NEVER_ZERO, roles.TABLES))


class Zeros(NamedTuple):
    cause: str
    is_certain: bool  # no training and no padding could have left them


def looks_blank(slab: Array | QuantizedTensor) -> bool:
    """Whether a slab is worth a closer look. It costs next to nothing, and misses no run that would be reported."""
    data = np.ascontiguousarray(slab.codes if isinstance(slab, QuantizedTensor) else slab).reshape(-1).view(np.uint8)
    words = data[data.size % 8 :].view(np.uint64)
    blank = (words[::-_PROBE_WORDS] == _BLANK_WORDS).any(axis=0)
    return bool(blank[:1].any() or (blank[1:] & blank[:-1]).any())


class _Rows(NamedTuple):
    """For each row of a stack: how many of its items are not zero, and how many zeros it starts and ends with."""

    filled: Array
    leading: Array
    trailing: Array
    width: int
    row_bytes: int

    @staticmethod
    def of(weight: Weight) -> "_Rows":
        parts, scratch, width, row_bytes = [], Scratch(), 0, 0
        for index, rows in weight.slabs():
            slab = weight.read(index, rows, scratch)
            data = slab.codes if isinstance(slab, QuantizedTensor) else slab
            width, row_bytes = data.shape[1], data.shape[1] * data.itemsize
            if not looks_blank(slab):
                parts.append(np.repeat([[width], [0], [0]], len(data), axis=1))
                continue
            is_codes = isinstance(slab, QuantizedTensor)
            full = ~np.isin(data, _BLANK_BYTES) if is_codes else data.view(f"u{data.itemsize}") != 0
            parts.append(np.stack([full.sum(axis=1), full.argmax(axis=1), full[:, ::-1].argmax(axis=1)]))
        filled, leading, trailing = np.concatenate(parts, axis=1)
        return _Rows(filled, leading, trailing, width, row_bytes)

    def runs(self) -> Iterator[tuple[int, int]]:
        """The spans of rows that are all zero, and an empty one at the end if the last row is not."""
        edges = np.flatnonzero(np.diff(self.filled == 0, prepend=False, append=False))
        yield from zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
        if self.filled[-1]:
            yield len(self.filled), len(self.filled)

    def overhang(self, row: int, step: int) -> int:
        """The zeros by which a run reaches into the row beside it, whose other neighbour is `step` further."""
        count, zeros = len(self.filled), self.trailing if step < 0 else self.leading
        if not 0 <= row < count:
            return 0
        padding = zeros[row + step] if 0 <= row + step < count else 0  # whole columns of zeros
        is_dense = self.filled[row] >= max(_LEAST_RAGGED / 2, 0.4 * (self.width - zeros[row]))
        return int(zeros[row]) if is_dense and zeros[row] - padding >= _LEAST_RAGGED else 0


class ZeroFinder:
    """Judges the zeros in one model's weights, by the layer's role and by the same layer in other blocks."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._alike: dict[str, list[Weight]] = {}

    def examine(self, weight: Weight) -> Zeros | None:
        is_parameter = weight.was_quantized or weight.name.endswith("weight") or looks_like_experts(weight)
        if not is_parameter or weight.size < 16 or (weight.dtype and DTYPES[weight.dtype].kind in "biuc"):
            return None
        try:
            return self._examine(weight)
        except CheckpointError:  # damage that has a finding of its own
            return None

    def _examine(self, weight: Weight) -> Zeros | None:
        rows = _Rows.of(_in_rows(weight))
        if not rows.filled.any():
            return Zeros("All its values are zero.", False) if self._is_never_zero(weight) else None
        if found := _cut_run(rows, "It"):
            return found
        # Some layouts store a weight column by column, and a scale may be lost under sound codes.
        for field, entry in weight.stored if isinstance(weight, PackedWeight) else ():
            if field.part == "scales" or (field.part == "codes" and weight.row_step == WHOLE):
                stored = _Rows.of(_in_rows(DenseWeight.of(entry)))
                if not stored.filled.any():
                    return Zeros(f"All bytes of {entry.name} are zero.", False)
                # Whole rows of zeros there stand for rows of zeros in the weight, or pad a tile.
                is_unexplained = bool(rows.filled.all()) and field.packing.row_step in (1, WHOLE)
                is_unexplained &= not field.packing.pads_with_rows
                if found := _cut_run(stored, entry.name, also_whole_rows=is_unexplained):
                    return found
        return self._aligned_run(weight, rows)

    def _is_never_zero(self, weight: Weight) -> bool:
        name = f".{weight.layer}."
        if len(weight.shape) > 1 and _NEVER_ZERO.search(name):
            return True
        if _STARTS_AT_ZERO.search(name) or (len(weight.shape) < 2 and not roles.NORM.fits(weight.layer)):
            return False
        return any(_Rows.of(_in_rows(twin)).filled.any() for twin in self._twins(weight))

    def _aligned_run(self, weight: Weight, rows: _Rows) -> Zeros | None:
        count, name = len(rows.filled), f".{weight.layer}."
        least_rows = count / 2 if _TABLE.search(name) else count / 8
        for start, stop in rows.runs():
            is_last = stop == count and not _TABLE.search(name)
            is_long = stop - start > least_rows
            if (stop - start) * rows.row_bytes < _LEAST_RUN or not (is_long or is_last):
                continue
            twins = self._twins(weight)
            is_padding = any(not _Rows.of(_in_rows(twin)).filled[start:stop].any() for twin in twins)
            if not is_padding and (twins or (is_long and _NEVER_ZERO.search(name))):
                return Zeros(f"Its rows {start:,} to {stop - 1:,}, of {count:,}, are all zero.", False)
        return None

    def _twins(self, weight: Weight) -> list[Weight]:
        """The same layer in other blocks; for a final norm, the blocks' norms."""
        if not self._alike:
            alike: dict[str, list[Weight]] = {}
            for other in self._weights.values():
                alike.setdefault(_NUMBER.sub("", other.name), []).append(other)
            self._alike = alike
        others = [other for other in self._alike.get(_NUMBER.sub("", weight.name), ()) if other.name != weight.name]
        if not others and len(weight.shape) == 1:
            parent = weight.layer.rpartition(".")[0]
            for name, group in self._alike.items():
                if name.startswith(f"{parent}.") and name.endswith(f"{roles.BLOCK_NORM}.weight"):
                    others += group
        others = [other for other in others if other.shape == weight.shape]
        return others[:: math.ceil(len(others) / _TWINS_READ) or 1]


def _in_rows(weight: Weight) -> Weight:
    """A convolution as one row for each output."""
    if isinstance(weight, DenseWeight) and len(weight.shape) > 2 and not looks_like_experts(weight):
        return DenseWeight.of(weight.entry._replace(shape=(weight.shape[0], weight.size // weight.shape[0])))
    return weight


def _cut_run(rows: _Rows, subject: str, also_whole_rows: bool = False) -> Zeros | None:
    count, item_bytes = len(rows.filled), rows.row_bytes // rows.width
    for start, stop in rows.runs():
        before, after = rows.overhang(start - 1, -1), rows.overhang(stop, 1)
        length = (stop - start) * rows.row_bytes + (before + after) * item_bytes
        if (before or after or also_whole_rows) and length >= (_LEAST_END if stop == count else _LEAST_RUN):
            first = f"the middle of row {start - 1:,}" if before else f"row {start:,}"
            last = "its end" if stop == count else f"the middle of row {stop:,}" if after else f"row {stop - 1:,}"
            # One row alone may be a vector with a padded end.
            return Zeros(f"{subject} is zero from {first} to {last}.", count > 1)
    return None


def _is_unexplained(weight: Weight) -> bool:
    return len(weight.shape) > 1 and weight.name.endswith(".weight") and not _STARTS_AT_ZERO.search(f".{weight.layer}.")


def cut_files(weights: Mapping[str, Weight]) -> list[Fault]:
    """A fault for each file that ends in zeros which its weights cannot hold. A sound file costs one small read."""
    by_file: dict[SourceFile, list[tuple[Entry, Weight]]] = {}
    for weight in weights.values():
        for entry in weight.entries:
            by_file.setdefault(entry.file, []).append((entry, weight))

    faults, finder = [], ZeroFinder(weights)
    for file, held in by_file.items():
        if file.is_remote:
            continue
        tail = []
        for entry, weight in sorted(held, key=lambda pair: -pair[0].offset):
            length = min(entry.nbytes, _LEAST_END)
            if any(file.read(entry.offset + entry.nbytes - length, length)):
                break
            tail.append((entry, weight))
            if any(file.read(entry.offset, length)):
                break
        # Whatever they are called, several layers in a row are not zero unless they start so.
        layers = {weight for _, weight in tail[:-1] if _is_unexplained(weight)}
        if (layers and len(tail) > 2) or any(finder.examine(weight) for _, weight in tail):
            cause = f"It ends in zeros, which begin in {tail[-1][0].name} and fill {len(tail) - 1:,} more tensors."
            remedy = "A download or a copy was cut short. Delete the file, and get it again."
            faults.append(Fault(ZERO_FILLED, str(file), cause, remedy, fatal=False))
    return faults
