"""Changes to several weights that together leave a model's function as it is, and the file that records them."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
import numpy as np

from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError
from narrowcast.io.file_kinds import TRANSFORMS_FILE
from narrowcast.weights.rescaled import Channels, Rescaled
from narrowcast.weights.weight import Weight

TRANSFORMS_VERSION = 1
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Fold(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some channels are scaled and reordered where they are made, and each layer that reads them undoes that.

    Tensors that make them are given with their first row, since a merged layer makes others too.
    """

    scaled: list[tuple[str, _Count]]
    readers: list[str]
    factors: bytes  # little-endian float32, in the new order
    order: bytes = b""  # little-endian uint32
    moved: list[tuple[str, _Count]] = []  # a gate, which follows the order and keeps its size
    offset: float = 0  # what a norm adds to its stored gains
    head_size: _Count = 0  # where several query heads read each head of these channels

    @property
    def channels(self) -> Channels:
        factors = np.frombuffer(self.factors, "<f4")
        order = np.frombuffer(self.order, "<u4").astype(np.int64) if self.order else np.arange(len(factors))
        return Channels(order, factors)


class _Record(msgspec.Struct):
    version: int
    folds: list[Fold] = []


def record_bytes(folds: list[Fold]) -> bytes:
    return msgspec.json.encode(_Record(TRANSFORMS_VERSION, folds))


def parse_record(data: bytes, label: str) -> list[Fold]:
    try:
        if (version := msgspec.json.decode(data, type=dict).get("version")) != TRANSFORMS_VERSION:
            raise InvalidValueError(f"{label}: This record of transforms has version {version}. Upgrade narrowcast.")
        folds = msgspec.json.decode(data, type=_Record).folds
        for order, factors in (fold.channels for fold in folds):
            is_order = len(factors) and np.array_equal(np.sort(order), np.arange(len(factors)))
            if not (is_order and np.isfinite(factors).all() and factors.min() > 0):
                raise ValueError("a change in it cannot be undone")
    except InvalidValueError:
        raise
    except (ValueError, msgspec.MsgspecError) as error:
        raise InvalidValueError(
            f"{label}: This record of transforms is damaged ({error}). Download it again."
        ) from None
    return folds


def folds_of(source: Source) -> list[Fold]:
    """Those that made it from another model."""
    file = source.side_files.get(TRANSFORMS_FILE)
    return parse_record(file.read(0, file.size), str(file)) if file else []


def folded(weights: Mapping[str, Weight], folds: Iterable[Fold]) -> dict[str, Rescaled]:
    """The weights that change, in float32."""
    changed: dict[str, Rescaled] = {}

    def weight_named(name: str) -> Weight:
        if name not in weights or len(weights[name].shape) not in (1, 2):
            raise InvalidValueError(f"The record of transforms names {name}, which is no matrix or vector here.")
        return weights[name]

    def change(weight: Weight, axis: int, start: int, own: Channels, offset: float = 0) -> None:
        sizes, span = weight.matrix_shape, slice(start, start + len(own.order))
        if span.stop > sizes[axis]:
            raise InvalidValueError(f"The record of transforms has more channels than {weight.name} has.")
        whole, before = Channels.unchanged(sizes[axis]), changed.get(weight.name)
        whole.order[span], whole.factors[span] = own.order + start, own.factors
        axes = [before.rows, before.columns] if before else [Channels.unchanged(size) for size in sizes]
        axes[axis] = axes[axis].then(whole)
        changed[weight.name] = Rescaled.of(weight, axes[0], axes[1], offset)

    for fold in folds:
        order, factors = fold.channels
        for spans, own in ((fold.scaled, factors), (fold.moved, np.ones_like(factors))):
            for name, start in spans:
                weight = weight_named(name)
                change(weight, 2 - len(weight.shape), start, Channels(order, own), fold.offset)
        for name in fold.readers:
            weight = weight_named(name)
            change(weight, 1, 0, _as_read(Channels(order, 1 / factors), fold.head_size, weight))
    return changed


def _as_read(channels: Channels, head_size: int, reader: Weight) -> Channels:
    count, width = len(channels.order), reader.matrix_shape[1]
    if count == width:
        return channels
    if not head_size or count % head_size or width % count or channels.moves:
        raise InvalidValueError(f"The record of transforms has {count} channels for the {width} of {reader.name}.")
    return Channels(np.arange(width), channels.factors.reshape(-1, head_size).repeat(width // count, axis=0).ravel())
