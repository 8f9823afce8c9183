"""Choosing each fused group's format so as to lose least within an average size. Needs no torch."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from narrowcast.calibration.refining import Matrix, layers_of
from narrowcast.codec.quantize import quantize
from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.formats.bits import Array, ceil_div
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import mixing_layouts, rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models import roles
from narrowcast.models.projections import single_expert
from narrowcast.plan.steps import ComponentPlan, LayerTarget, quantized_step
from narrowcast.plan.targets import target_for
from narrowcast.recipes.config import LayerConfig, LayerRule, QuantConfig

_SAMPLED_ROWS = 128


def narrowest_format(layout: Layout | None) -> str:
    """Where none is named."""
    if layout:
        _require_mixing(layout)
    names = ("nvfp4", "affine4", "mxfp4", "int4")
    return next((name for name in names if layout and rows_for(layout, FORMATS[name])), names[0])


def _require_mixing(layout: Layout) -> None:
    if not layout.mixes:
        raise InvalidValueError(f"The {layout.name} layout cannot mix formats. Choose --layout {mixing_layouts()}.")


class Sensitivity(NamedTuple):
    """An error `E` in a layer's weight costs `rows · E² · columns`."""

    rows: Array | None
    columns: Array


class Option(NamedTuple):
    bits: int
    loss: float
    config: LayerConfig | None  # None for dense


@dataclass
class Budget:
    """`planned` is the plan that gives every layer that can be quantized the `narrowest` format."""

    planned: ComponentPlan
    narrowest: LayerConfig
    target_bits: float

    def __post_init__(self) -> None:
        """Refuses, from headers, what cannot be met."""
        layout = self.planned.layout
        assert layout is not None
        _require_mixing(layout)
        self._targets = dict(_candidates(self.narrowest, layout, self.planned.component.dtype))
        self._groups: dict[str, list[Matrix]] = {}
        for name, layer in layers_of(self.planned).items():
            self._groups.setdefault(self.planned.component.model.module_group(name), []).append(layer)
        self._size = sum(layer.weight.size for layers in self._groups.values() for layer in layers)
        self._bits = {group: dict(self._sizes(layers)) for group, layers in self._groups.items()}
        least = sum(min(bits.values()) for bits in self._bits.values()) / self._size
        if least > self.target_bits:
            raise InvalidValueError(
                f"--target-bits {self.target_bits:g} is too few: {self.narrowest.format_name} throughout takes "
                f"{ceil_div(round(least * 1e6), 1000) / 1000:g}. Give at least that, or a narrower --format."
            )

    def _sizes(self, layers: list[Matrix]) -> Iterator[tuple[LayerConfig | None, int]]:
        dense = DTYPES[self.planned.component.dtype].itemsize
        yield None, 8 * sum(w.size * dense if w.was_quantized else w.stored_bytes for w, _ in layers)
        for config, target in self._targets.items():
            if not any(target.row.misfit(target.scheme.format, *layer.weight.matrix_shape) for layer in layers):
                steps = [quantized_step(layer.weight, target, "") for layer in layers]
                yield config, 8 * sum(step.output_bytes for step in steps)

    def choose(self, sensitivity_of: Callable[[Matrix], Sensitivity | None]) -> tuple[QuantConfig, float]:
        """The recipe, and its average bits for each weight that can be quantized."""
        options = {}
        for group, layers in self._groups.items():
            losses = [self._losses(layer, self._bits[group], sensitivity_of(layer)) for layer in layers]
            options[group] = [Option(b, sum(loss[c] for loss in losses), c) for c, b in self._bits[group].items()]
        chosen = allocate(options, self.target_bits * self._size)
        counts = Counter(option.config for option in chosen.values() if option.config)
        if not counts:
            raise InvalidValueError(f"The model already fits --target-bits {self.target_bits:g}. Give fewer.")
        usual, model = counts.most_common(1)[0][0], self.planned.component.model
        rules = [
            LayerRule(name, option.config)
            for group, option in chosen.items()
            for name in dict.fromkeys(_pattern(layer.weight.layer) for layer in self._groups[group])
            if option.config != usual or model.role(self._groups[group][0].weight).is_optional
        ]
        # What the narrowest format left dense is outside the budget, and stays so.
        dense = (s.weight for s in self.planned.steps if not s.scheme)
        rules += [LayerRule(w.layer, None) for w in dense if model.role(w) is roles.LINEAR]
        layout = self.planned.layout.name if self.planned.layout else None
        return QuantConfig(usual, tuple(rules), layout=layout), sum(o.bits for o in chosen.values()) / self._size

    def _losses(
        self, layer: Matrix, configs: Mapping[LayerConfig | None, int], sensitivity: Sensitivity | None
    ) -> dict[LayerConfig | None, float]:
        """Without gradients, every layer's relative error is taken to cost the same."""
        weight, rows = layer.weight, layer.weight.matrix_shape[0]
        picked = slice(None, None, ceil_div(rows, _SAMPLED_ROWS))
        with naming_errors(weight.name):
            values = weight.values(0, slice(0, rows), Scratch())[picked].astype(np.float32)
            by_row, by_column = sensitivity or (None, np.ones(values.shape[1]))
            energy = (np.square(values, dtype=np.float64) @ by_column).sum() or 1.0
            if expert := single_expert(weight.layer):  # together they count as one layer
                energy *= len(self._groups[expert[0]]) / 3
            losses: dict[LayerConfig | None, float] = {None: 0.0}
            for config in filter(None, configs):
                encoding = self._targets[config].encoding
                assert encoding is not None
                rounded = quantize(values, encoding.format, scale_rule=encoding.scale_rule, threads=1).dequantize()
                errors = np.square(rounded - values, dtype=np.float64) @ by_column
                loss = errors.sum() / energy if by_row is None else errors @ by_row[picked] * picked.step
                losses[config] = float(loss)
        return losses


def _pattern(layer: str) -> str:
    return expert[0] if (expert := single_expert(layer)) else layer


def _candidates(narrowest: LayerConfig, layout: Layout, dtype: str) -> Iterator[tuple[LayerConfig, LayerTarget]]:
    """The narrowest format, and the wider ones that each of its runtimes also loads."""
    first = target_for(narrowest, layout, dtype)
    yield narrowest, first
    for name, format in FORMATS.items():
        rows = rows_for(layout, format)
        if not rows or format.element.bits <= first.scheme.format.element.bits or format.granularity == "tensor":
            continue
        if format.rotation:  # only when asked for: a loader too old to know of it would skip it without a word
            continue
        # The losses are those of the weights, so activations are left alone where the layout allows it.
        offered = by_activations(rows)
        mode = next((mode for mode in (narrowest.activations, "none", "dynamic") if mode in offered), None)
        rounding = "rint" if format.is_fitted else narrowest.rounding
        config = replace(LayerConfig.of(name), activations=mode, rounding=rounding)
        if mode and set((target := target_for(config, layout, dtype)).row.runtimes) >= set(first.row.runtimes):
            yield config, target


def allocate(options: Mapping[str, list[Option]], bits: float) -> dict[str, Option]:
    """Start each group at its smallest, then keep taking the step that saves most loss for each bit, while it fits."""
    chosen = {group: min(own, key=lambda option: option[:2]) for group, own in options.items()}
    left = bits - sum(option.bits for option in chosen.values())
    steps: list[tuple[float, str, int, int]] = []

    def offer(group: str) -> None:
        now = chosen[group]
        for index, option in enumerate(options[group]):
            if option.bits > now.bits and option.loss < now.loss:
                heapq.heappush(steps, ((option.loss - now.loss) / (option.bits - now.bits), group, index, now.bits))

    for group in options:
        offer(group)
    while steps:
        _, group, index, start = heapq.heappop(steps)
        if chosen[group].bits == start and options[group][index].bits - start <= left:
            chosen[group] = options[group][index]
            left -= chosen[group].bits - start
            offer(group)
    return chosen
