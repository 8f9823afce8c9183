"""What happens to a tensor on its way into GGUF, each with its inverse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Array, Shape
from narrowcast.models.gguf.settings import Settings
from narrowcast.weights.rearranged import Gathered, GatheredColumns, Piled, Recomputed, turned
from narrowcast.weights.views import Rows
from narrowcast.weights.weight import Weight


def mismatch(weight: Weight, declared: str) -> FaultError:
    cause = f"Its shape is {list(weight.shape)}, but the model declares {declared}."
    return FaultError(Fault("config-mismatch", weight.name, cause, "Repair the config, or download the model again."))


class Edit:
    """One weight becomes one or more tensors. This one changes nothing."""

    def forward(self, weight: Weight, settings: Settings) -> list[Weight]:
        return [weight]

    def back(self, tensors: Sequence[Weight], settings: Settings) -> Weight:
        return tensors[0]

    def keeps_rows(self, number: int, settings: Settings) -> bool:
        """Whether each row of that tensor is a row of the weight."""
        return True

    def columns(self, settings: Settings) -> Array | None:
        """Their order, if all that it does is to move them."""
        return None


@dataclass(frozen=True)
class Move(Edit):
    """Each tensor is some of the weight's rows, in any order. Together they hold each row once."""

    size: Callable[[Settings], tuple[int, int]]  # how many `what` the weight has, and the rows of each
    what: str
    orders: Callable[[Array, Settings], Sequence[Array]]  # from the numbers of those rows, in that shape
    along_columns: bool = False

    def forward(self, weight: Weight, settings: Settings) -> list[Weight]:
        return [self._gather([weight], order) for order in self._orders([weight], settings)]

    def back(self, tensors: Sequence[Weight], settings: Settings) -> Weight:
        orders = self._orders(tensors, settings)
        for tensor, order in zip(tensors, orders, strict=True):
            if self._length(tensor) != len(order) or self._across(tensor) != self._across(tensors[0]):
                raise mismatch(tensor, f"{len(order)} of these {self.what}' rows")
        return self._gather(tensors, np.argsort(np.concatenate(orders)))

    def keeps_rows(self, number: int, settings: Settings) -> bool:
        return self.columns(settings) is None

    def columns(self, settings: Settings) -> Array | None:
        if not self.along_columns:
            return None
        numbers = np.arange(math.prod(self.size(settings)))
        order = np.ravel(self.orders(numbers.reshape(self.size(settings)), settings)[0])
        return None if np.array_equal(order, numbers) else order

    def _length(self, weight: Weight) -> int:
        return weight.shape[-1 if self.along_columns else 0]

    def _across(self, weight: Weight) -> Shape:
        return weight.shape[:-1] if self.along_columns else weight.shape[1:]

    def _orders(self, weights: Sequence[Weight], settings: Settings) -> list[Array]:
        count, rows = self.size(settings)
        misfit = mismatch(weights[0], f"{count} {self.what} of {rows} {'columns' if self.along_columns else 'rows'}")
        if any(len(weight.shape) not in (1, 2) or not weight.size for weight in weights):
            raise misfit
        if sum(map(self._length, weights)) != count * rows:
            raise misfit
        try:
            return [np.ravel(order) for order in self.orders(np.arange(count * rows).reshape(count, rows), settings)]
        except ValueError:  # such as an odd number of rows that are to be paired
            raise misfit from None

    def _gather(self, weights: Sequence[Weight], order: Array) -> Weight:
        is_last_axis = self.along_columns or len(weights[0].shape) == 1
        return (GatheredColumns if is_last_axis else Gathered).of(weights, order)


@dataclass(frozen=True)
class Change(Edit):
    """Of every value. Both are among `weights.rearranged.CHANGES`."""

    there: str
    inverse: str

    def forward(self, weight: Weight, settings: Settings) -> list[Weight]:
        return [Recomputed.of(weight, weight.shape, self.there)]

    def back(self, tensors: Sequence[Weight], settings: Settings) -> Weight:
        return Recomputed.of(tensors[0], tensors[0].shape, self.inverse)

    def keeps_rows(self, number: int, settings: Settings) -> bool:
        return False


@dataclass(frozen=True)
class Reshape(Edit):
    """Of a small tensor. Each shape follows from the other one, and may have a -1."""

    there: Callable[[Shape, Settings], Shape]
    inverse: Callable[[Shape, Settings], Shape]

    def forward(self, weight: Weight, settings: Settings) -> list[Weight]:
        return [_reshaped(weight, self.there(weight.shape or (1,), settings))]

    def back(self, tensors: Sequence[Weight], settings: Settings) -> Weight:
        return _reshaped(tensors[0], self.inverse(tensors[0].shape or (1,), settings))

    def keeps_rows(self, number: int, settings: Settings) -> bool:
        return False


def _reshaped(weight: Weight, shape: Shape) -> Weight:
    known = abs(math.prod(shape))
    if not weight.size or weight.size % known:
        raise mismatch(weight, f"{known} groups of its values")
    return Recomputed.of(weight, tuple(weight.size // known if size < 0 else size for size in shape))


class SplitLatent(Edit):
    """Latent attention's expansion becomes two stacks with a matrix for each head: keys, transposed, and values."""

    def forward(self, weight: Weight, settings: Settings) -> list[Weight]:
        heads, keys, both = settings.num_attention_heads, settings.qk_nope_head_dim, self._rows(settings)
        if weight.shape != (heads * both, settings.kv_lora_rank) or not 0 < keys < both:
            raise mismatch(weight, f"{heads} heads of {both} rows and {settings.kv_lora_rank} columns")
        starts = range(0, heads * both, both)
        return [
            Piled.of([turned(Rows.of(weight.name, weight, 0, range(start, start + keys))) for start in starts]),
            Piled.of([Rows.of(weight.name, weight, 0, range(start + keys, start + both)) for start in starts]),
        ]

    def back(self, tensors: Sequence[Weight], settings: Settings) -> Weight:
        (keys, values), heads, rank = tensors, settings.num_attention_heads, settings.kv_lora_rank
        shapes = (heads, rank, settings.qk_nope_head_dim), (heads, settings.v_head_dim, rank)
        for tensor, shape in zip(tensors, shapes, strict=True):
            if tensor.shape != shape or not tensor.size:
                raise mismatch(tensor, str(list(shape)))
        members = []
        for head in range(heads):
            members.append(turned(Rows.of(keys.name, keys, head, range(rank))))
            members.append(Rows.of(values.name, values, head, range(settings.v_head_dim)))
        return Gathered.of(members, np.arange(heads * self._rows(settings)))

    def keeps_rows(self, number: int, settings: Settings) -> bool:
        return number == 1

    def _rows(self, settings: Settings) -> int:
        return settings.qk_nope_head_dim + settings.v_head_dim
