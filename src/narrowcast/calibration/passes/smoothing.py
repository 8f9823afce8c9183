"""Evening out the channels of layers' inputs, so that rounding those inputs costs less.

Rounding adds to each channel noise of about its block's size. With `p` a channel's power and `c` the cost of noise in
it, a block costs `sum(p) * sum(c)`. That is least when each channel is multiplied by `(c / p) ** 0.25`, and when all
blocks have the same share of the channels that matter.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from narrowcast.calibration.drivers.language import StreamedModel, in_place_of_blocks, states_of
from narrowcast.calibration.passes.survey import Survey
from narrowcast.checkpoint.transforms import Fold, folded
from narrowcast.containers.entry import DTYPES
from narrowcast.formats.bits import Array
from narrowcast.models.smoothing.junctions import Junction, junctions
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.weight import Weight

_POWER = 0.2  # as good for the inputs as 0.25, and kinder to the weights
_LARGEST_FACTOR = 16  # which keeps float16 in range
_FLOOR = 0.01  # of the median; a channel that this text leaves silent may not be so on another
_LEAST_TOKENS = 256
_TOLERANCE, _FLOAT_ERROR = 1e-5, 2e-6  # as shares of what a block adds to the states, and of the states
_WHOLE_TOLERANCE = 2e-4  # rounding errors grow from block to block


class Smoother:
    """`widths` has the layers whose inputs are worth it, each with the width of its inputs' blocks, or 1."""

    def __init__(self, weights: Mapping[str, Weight], survey: Survey, widths: Mapping[str, int]) -> None:
        self._weights, self._survey, self._widths = weights, survey, widths

    def choose(self, model: StreamedModel, ids: torch.Tensor) -> list[Fold]:
        """The folds that leave the outputs of `model`, which must run in float32, as they are."""
        homes = {module: block for block in model.blocks for module in block.modules()}
        by_block: defaultdict[Any, defaultdict[str, list[Junction]]] = defaultdict(lambda: defaultdict(list))
        for junction in junctions(self._weights, model.size("num_attention_heads")):
            if layers := self._measured(junction):
                by_block[homes[model.linears[layers[0]]]][junction.kind].append(junction)
        folds: list[Fold] = []

        def trying(block: Any, forward: Callable[..., Any], states: torch.Tensor, *more: Any, **named: Any) -> Any:
            def run(trial: list[Fold]) -> Any:
                with model.substituting(folded(self._weights, map(_exaggerated, trial))):
                    return forward(states.clone(), *more, **named)

            output, claimed = run([]), set[str]()
            for alike in by_block.pop(block, {}).values():
                for trial in self._trials(alike) if claimed.isdisjoint(alike[0].readers) else ():
                    if _unmoved(states_of(run(trial)), states_of(output), states, _TOLERANCE).all():
                        folds.extend(trial)
                        claimed.update(name for fold in trial for name in fold.readers)
                        break
            return output

        model.load_ends(head=False)
        with torch.no_grad():
            with in_place_of_blocks(model, trying):
                expected = states_of(model.run_blocks(ids))
            # A block may hand more than its output to later ones.
            with model.substituting(folded(self._weights, map(_exaggerated, folds))):
                actual = states_of(model.run_blocks(ids))
        # Over many blocks some router has a tie, which may fall either way.
        unmoved = _unmoved(actual, expected, torch.zeros_like(expected), _WHOLE_TOLERANCE)
        return folds if unmoved.float().mean() > 0.5 else []

    def _measured(self, junction: Junction) -> list[str]:
        layers = [self._weights[name].layer for name in junction.readers]
        return [layer for layer in layers if layer in self._widths and self._survey.tokens(layer) >= _LEAST_TOKENS]

    def _trials(self, alike: list[Junction]) -> Iterator[list[Fold]]:
        """A norm may add one to its gains, and channels that cannot change places may still be scaled."""
        offsets = (0, 1) if alike[0].is_norm else (0,)
        for offset, may_move in itertools.product(offsets, (True, False) if alike[0].gates else (False,)):
            yield [self._fold(junction, offset, may_move) for junction in alike]

    def _fold(self, junction: Junction, offset: float, may_move: bool) -> Fold:
        layers = self._measured(junction)
        powers, costs = (self._pooled(junction, layers, part) for part in ("power", "cost"))
        factors = (costs / powers) ** _POWER
        factors = (factors / np.median(factors)).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR).astype("<f4")
        if junction.is_norm:
            factors = _as_a_norm_holds(self._weights[junction.scaled[0][0]], factors, offset)
        width = self._widths[layers[0]]
        if may_move and width > 1 and junction.size % width == 0:
            order = _dealt(powers * costs, width)
            arrays = factors[order].tobytes(), order.astype("<u4").tobytes()
            return Fold(junction.scaled, junction.readers, *arrays, junction.gates)
        return Fold(junction.scaled, junction.readers, factors.tobytes(), offset=offset, head_size=junction.head_size)

    def _pooled(self, junction: Junction, layers: list[str], part: str) -> Array:
        total = np.sum([self._survey.read(layer, part) for layer in layers], axis=0, dtype=np.float64)
        if size := junction.head_size:
            total = total.reshape(junction.size // size, -1, size).sum(axis=1).ravel()
        return np.asarray(total + (_FLOOR * np.median(total) or total.mean() or 1))


def _as_a_norm_holds(norm: Weight, factors: Array, offset: float) -> Array:
    """The nearest factors that give gains of the norm's own type, so that storing those rounds nothing."""
    gains = read_dense(norm).float().numpy() + offset
    with np.errstate(all="ignore"):
        stored = (gains * factors - offset).astype(DTYPES[norm.unedited.dtype or "F32"]).astype(np.float32)
        held = (stored + offset) / gains
    return np.where(np.isfinite(held) & (held > 0), held, 1).astype("<f4")


def _exaggerated(fold: Fold) -> Fold:
    """With each factor taken outward to a power of two. Those round nothing, so only a wrong fold moves the output.

    Attention with scores in the thousands, as in Pythia, would magnify the rounding of any others.
    """
    exponents = np.log2(fold.channels.factors)
    factors = np.exp2(np.sign(exponents) * np.ceil(np.abs(exponents)))
    return msgspec.structs.replace(fold, factors=factors.astype("<f4").tobytes())


def _dealt(importance: Array, width: int) -> Array:
    """Channels are dealt to the blocks like cards, there and back."""
    rounds = importance.argsort(kind="stable").reshape(width, -1)
    rounds[1::2] = rounds[1::2, ::-1].copy()
    return rounds.T.ravel()


def _unmoved(actual: torch.Tensor, expected: torch.Tensor, before: torch.Tensor, tolerance: float) -> torch.Tensor:
    """For each token."""
    added = expected - before if expected.shape == before.shape else expected
    bound = tolerance * added.norm(dim=-1) + _FLOAT_ERROR * expected.norm(dim=-1)
    return torch.as_tensor((actual - expected).norm(dim=-1) <= bound)
