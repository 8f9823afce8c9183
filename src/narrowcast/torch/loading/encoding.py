"""Carrying out a plan's steps into memory, a matrix at a time."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.quantize import empty_tensor
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import Scratch, run_all
from narrowcast.errors import naming_errors
from narrowcast.execute.run import Group
from narrowcast.execute.slabs import Slab, cut, encoded, naming
from narrowcast.formats.bits import Array
from narrowcast.formats.format import TENSOR
from narrowcast.plan.steps import Step, scale_partners
from narrowcast.torch import device_codec
from narrowcast.torch.loading.live_weights import TensorWeight
from narrowcast.torch.packed import Packed
from narrowcast.weights.views import Rows, Transposed
from narrowcast.weights.weight import Weight


class StepEncoder:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._partners = scale_partners(steps)
        self._scales: dict[Group, float] = {}

    def matrix(self, step: Step, index: int) -> Packed:
        weight = step.weight
        if step.encoding is None:
            with naming_errors(weight.name):
                stored = weight.read(index, slice(0, weight.matrix_shape[0]), Scratch())
                assert isinstance(stored, QuantizedTensor)
                return Packed.of(stored)
        scale = self._tensor_scale((self._partners[step], index)) if step in self._partners else None
        if step.encoding.format.needs_grid_search or (values := _on_accelerator(weight, index)) is None:
            return Packed.of(_encode(step, index, step.encoding, scale))
        with naming(Slab(step, index, 0, len(values))):
            divides = step.divides("outer_scale")
            return device_codec.quantize(values, step.encoding, scale, divides)

    def _tensor_scale(self, group: Group) -> float:
        if group not in self._scales:
            self._scales[group] = tensor_scales([group], _encoding_of, _survey)[0]
        return self._scales[group]


def _encode(step: Step, index: int, encoding: Encoding, scale: float | None) -> QuantizedTensor:
    out = empty_tensor(encoding.format, step.weight.matrix_shape)

    def encode(slab: Slab, scratch: Scratch) -> frozenset[str]:
        with naming(slab):
            done = encoded(slab, step.weight.read(index, slab.rows, scratch), scale, scratch)
        for name, part in out.rows(slab.rows).parts.items():
            part[:] = getattr(done, name)
        return done.divisors

    slabs = _slabs(step, index)
    divisors = run_all(encode, slabs, min(torch.get_num_threads(), len(slabs)))[0]
    return out.with_parts(out.shape, {"divisors": divisors})


def _slabs(step: Step, index: int) -> list[Slab]:
    return [slab for slab in cut(step, SLAB_VALUES) if slab.matrix == index]


def _encoding_of(group: Group) -> Encoding:
    encoding = group[0][0].encoding
    assert encoding is not None
    return encoding


def _survey(groups: Sequence[Group], measure: Callable[[Group, Array], Array]) -> list[list[Array]]:
    def look(group: Group, step: Step) -> list[Array]:
        encoding, values = _encoding_of(group), _on_accelerator(step.weight, group[1])
        # Short of a search for the only scale, the largest magnitude is all that is asked.
        if values is not None and not (encoding.format.block == TENSOR and encoding.search.offsets):
            largest = np.full((1, 1), float(values.abs().amax()), np.float32)
            if np.isfinite(largest).all():
                return [measure(group, largest)]
        scratch, results = Scratch(), []
        for slab in _slabs(step, group[1]):
            with naming(slab):
                results.append(measure(group, step.weight.values(slab.matrix, slab.rows, scratch)))
        return results

    return [[result for step in group[0] for result in look(group, step)] for group in groups]


def _on_accelerator(weight: Weight, index: int) -> torch.Tensor | None:
    """A matrix as the torch tensor it is, if that lies where the native kernels cannot reach."""
    if isinstance(weight, TensorWeight):
        return weight.matrix(index) if is_accelerated(weight.tensor()) else None
    if isinstance(weight, Rows) and (base := _on_accelerator(weight.base, weight.index)) is not None:
        return base[weight.picked.start : weight.picked.stop : weight.picked.step]
    if isinstance(weight, Transposed) and (base := _on_accelerator(weight.base, index)) is not None:
        return base.T
    return None


def is_accelerated(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu
