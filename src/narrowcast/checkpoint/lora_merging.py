"""A weight with adapters' changes, which are made as its rows are read."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast.checkpoint.lora_kinds import Delta
from narrowcast.checkpoint.lora_targets import Span
from narrowcast.checkpoint.lora_terms import finite
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.formats.bits import Array
from narrowcast.weights.weight import WHOLE, DenseWeight, View, Weight, common_step

_STRIP_ROWS = 64  # products are taken over fixed strips, so that their rounding does not depend on the slab
_LEAST_LENGTH = np.finfo(np.float32).eps  # added to a length before DoRA divides by it


class Patch(NamedTuple):
    """A change, and the rows of one weight that it goes to."""

    delta: Delta
    spans: tuple[Span, ...]

    @property
    def strip(self) -> int:
        mixed = self.delta.term.mixed_rows
        return WHOLE if self.spans[0].rows.start % mixed else math.lcm(_STRIP_ROWS, mixed)

    def strips(self, values: Array, top: int) -> Iterator[tuple[Array, range]]:
        """The runs of `values` that it changes, each with the change's rows. `top` is the weight's row of the first."""
        step = self.strip or len(values)
        for start in range(top, top + len(values), step):
            for span in self.spans:
                first, last = max(start, span.rows.start), min(start + step, top + len(values), span.rows.stop)
                shift = span.first - span.rows.start
                if first < last:
                    yield values[first - top : last - top], range(first + shift, last + shift)


@dataclass(frozen=True, eq=False)
class Merged(View):
    """A weight after its adapters' changes, in float32. Anything but a matrix is read as one row per output."""

    patches: tuple[Patch, ...]

    @staticmethod
    def of(base: Weight, patches: Sequence[Patch]) -> "Merged":
        shape = base.shape
        if widths := [patch.delta.term.shape[1] for patch in patches if patch.delta.widens]:
            shape = (shape[0], max(shape[1], *widths), *shape[2:]) if len(shape) == 2 else shape
        return Merged(
            base.name,
            shape,
            base,
            tuple(patches),
            dtype="F32",
            decoded=base.was_quantized,
            row_step=common_step([base.row_step, *(patch.strip for patch in patches)]),
            stored_bytes=base.stored_bytes,
        )

    @property
    def count(self) -> int:
        return 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return (self.shape[0], self.size // self.shape[0]) if len(self.shape) > 1 else (1, self.size)

    @property
    def unedited(self) -> Weight:
        return self.base

    def settings(self) -> Iterator[object]:
        yield from super().settings()
        for delta, spans in self.patches:
            is_transposed = getattr(delta.term, "transposed", False)
            yield delta.entry.file.location, delta.key, delta.scale, delta.strength, is_transposed, spans

    def original(self, rows: slice, scratch: Scratch) -> Array:
        base, cols = self.base, self.matrix_shape[1]
        if len(self.shape) <= 2:
            values = base.values(0, rows, scratch)
            return values if base.shape == self.shape else np.pad(values, ((0, 0), (0, cols - values.shape[1])))
        if isinstance(base, DenseWeight):
            out = scratch.array("dense", (rows.stop - rows.start, cols), DTYPES[base.entry.dtype])
            return base.entry.read_into(rows.start * cols * out.itemsize, out)
        return np.asarray(base.load()).reshape(self.matrix_shape)[rows]

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        return self._patched(rows, scratch, self._column_lengths)

    def _patched(self, rows: slice, scratch: Scratch, lengths: Sequence[Array | None]) -> Array:
        """With as many of the patches as there are `lengths`."""
        values = self.original(rows, scratch)
        out = scratch.array("merged", values.shape, np.float32)
        out[:] = values
        by_output = out if len(self.shape) > 1 else out.reshape(-1, 1)
        for patch, own in zip(self.patches, lengths, strict=False):
            _apply(patch, by_output, rows.start, own)
        return out

    @functools.cached_property
    def _column_lengths(self) -> list[Array | None]:
        """For each patch that scales whole columns, their lengths after its change. That takes a pass of its own."""
        lengths: list[Array | None] = []
        for patch in self.patches:
            delta, scratch = patch.delta, Scratch()
            if not (delta.magnitudes and delta.magnitudes.by_column):
                lengths.append(None)
                continue
            make, squares = delta.term.maker(), np.zeros(self.matrix_shape[1])
            for _, rows in self.slabs():
                for held, own in patch.strips(self._patched(rows, scratch, lengths), rows.start):
                    squares += np.square(held + make(own, held) * np.float32(delta.scale), dtype=np.float64).sum(axis=0)
            lengths.append(np.sqrt(squares.reshape(self.shape[1], -1).sum(axis=1)).astype(np.float32))
        return lengths


def _apply(patch: Patch, values: Array, top: int, column_lengths: Array | None) -> None:
    delta, strips = patch.delta, list(patch.strips(values, top))
    if not strips:
        return
    make = delta.term.maker()
    if delta.magnitudes is None:
        for held, rows in strips:
            if delta.replaces:
                held[:] = make(rows, held)
            else:
                held += make(rows, held) * np.float32(delta.scale * delta.strength)
        return

    magnitudes = finite(delta.magnitudes.entry).ravel()
    for held, rows in strips:
        changed = held + make(rows, held) * np.float32(delta.scale)
        if column_lengths is not None:
            changed *= (magnitudes / (column_lengths + _LEAST_LENGTH)).repeat(held.shape[1] // len(magnitudes))
        else:
            lengths = np.linalg.norm(changed if delta.magnitudes.are_pefts else held, axis=1)
            changed *= (magnitudes[rows.start : rows.stop] / (lengths + _LEAST_LENGTH))[:, None]
        held += (changed - held) * np.float32(delta.strength)
