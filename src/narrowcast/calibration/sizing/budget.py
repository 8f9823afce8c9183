"""Choosing each fused group's format so as to lose least within a number of bits."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowcast.calibration.refining import Matrix, layers_of, matrices_of
from narrowcast.calibration.sizing.allocation import Option, allocate
from narrowcast.codec.quantize import quantize
from narrowcast.codec.threads import Scratch
from narrowcast.containers import gguf
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.formats.bits import Array, ceil_div
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import mixing_layouts, rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models import roles
from narrowcast.models.projections import single_expert
from narrowcast.plan.steps import ComponentPlan, LayerTarget, quantized_step
from narrowcast.plan.targets import target_for
from narrowcast.recipes.config import LayerConfig, LayerRule, QuantConfig
from narrowcast.weights.placed import Placed

_SAMPLED_ROWS = 128
# Without gradients: what a relative error in a table costs, beside the same in all other layers.
_TABLE_SHARES = {roles.HEAD: 0.3, roles.EMBEDDING: 0.02}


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
    relative: Array | None = None  # added to `columns`, once divided by the mean square of the weight


class Budget:
    """`planned` is the plan that gives every layer that can be quantized the `narrowest` format.

    With `by_tensor`, each tensor of a runtime that has its own gets a format, the embedding and the head too.
    """

    def __init__(self, planned: ComponentPlan, narrowest: LayerConfig, by_tensor: bool = False) -> None:
        assert planned.layout is not None
        _require_mixing(planned.layout)
        self.planned, self.narrowest, self._by_tensor = planned, narrowest, by_tensor and bool(planned.placement)
        self._targets = dict(_candidates(narrowest, planned.layout, planned.component.dtype))
        self._layout = planned.layout.name
        self._groups: dict[str, list[Matrix]] = {}
        self._options: dict[str, list[Option]] = {}
        if self._by_tensor:
            for step in (step for step in planned.steps if step.encoding and isinstance(step.weight, Placed)):
                self._groups[step.weight.layer] = [Matrix(step.weight, step)]
        else:
            for name, layer in layers_of(planned).items():
                if not (planned.placement and planned.component.model.table_role(name)):
                    self._groups.setdefault(planned.component.model.module_group(name), []).append(layer)
        layers = [layer for own in self._groups.values() for layer in own]
        self.values = sum(layer.weight.size for layer in layers)
        self.planned_bits = 8 * sum(step.output_bytes for step in {layer.step for layer in layers})
        self._bits = {group: dict(self._sizes(own)) for group, own in self._groups.items()}
        self.least_bits = sum(min(bits.values()) for bits in self._bits.values())

    def _sizes(self, layers: list[Matrix]) -> Iterator[tuple[LayerConfig | None, int]]:
        dense = DTYPES[self.planned.component.dtype].itemsize
        yield None, 8 * sum(w.size * dense if w.was_quantized else w.stored_bytes for w, _ in layers)
        for config, target in self._targets.items():
            if not any(target.row.misfit(target.scheme.format, *layer.weight.matrix_shape) for layer in layers):
                steps = [quantized_step(layer.weight, target, "") for layer in layers]
                yield config, 8 * sum(step.output_bytes for step in steps)

    def measure(self, sensitivity_of: Callable[[Matrix], Sensitivity | None]) -> None:
        """What each format would lose in each group."""
        for group, layers in self._groups.items():
            totals = dict.fromkeys(self._bits[group], 0.0)
            for layer, share in self._matrices(layers):
                for config, loss in self._losses(layer, totals, sensitivity_of(layer), share).items():
                    totals[config] += loss
            self._options[group] = [Option(bits, totals[config], config) for config, bits in self._bits[group].items()]

    def choose(self, bits: float) -> tuple[QuantConfig | None, int]:
        """The recipe, and the bits that it takes. None if all can stay dense."""
        chosen, model = allocate(self._options, bits), self.planned.component.model
        counts, taken = (
            Counter(own.config for own in chosen.values() if own.config),
            sum(o.bits for o in chosen.values()),
        )
        if not counts:
            return None, taken
        usual, rules = counts.most_common(1)[0][0], []
        for group, option in chosen.items():
            weights = [layer.weight for layer in self._groups[group]]
            if self._by_tensor or option.config != usual or model.role(weights[0]).is_optional:
                rules += [LayerRule(name, option.config) for name in dict.fromkeys(_pattern(w.layer) for w in weights)]
        # What the narrowest format left dense is outside the budget, and stays so.
        dense = (s.weight for s in self.planned.steps if not s.scheme and not self._by_tensor)
        rules += [LayerRule(w.layer, None) for w in dense if model.role(w) is roles.LINEAR]
        # The head's short name may also pick other layers, so it comes last.
        rules.sort(key=lambda rule: "." not in rule.match)
        return QuantConfig(usual, tuple(rules), layout=self._layout), taken

    def _matrices(self, layers: list[Matrix]) -> Iterator[tuple[Matrix, float]]:
        """The model's own, each with what its relative error counts for where nothing is measured."""
        component, model = self.planned.component, self.planned.component.model
        for weight, step in layers:
            sources = weight.sources if isinstance(weight, Placed) else ()
            matrices = [own for source in sources or [weight] for own in matrices_of(source, component)]
            for matrix in matrices:
                share = 1 / len(matrices)
                if single_expert(weight.layer):  # together they count as one layer
                    share = 3 / len(layers)
                elif role := model.table_role(matrix.layer):
                    share = len(self._groups) * _TABLE_SHARES[roles.HEAD if model.ties_head else role]
                yield Matrix(matrix, step), share

    def _losses(
        self, layer: Matrix, configs: Iterable[LayerConfig | None], sensitivity: Sensitivity | None, share: float
    ) -> dict[LayerConfig | None, float]:
        weight, rows = layer.weight, layer.weight.matrix_shape[0]
        picked = slice(None, None, ceil_div(rows, _SAMPLED_ROWS))
        with naming_errors(weight.name):
            values = weight.values(0, slice(0, rows), Scratch())[picked].astype(np.float32)
            by_row, by_column, relative = sensitivity or Sensitivity(None, np.ones(values.shape[1]))
            squares = np.square(values, dtype=np.float64)
            energy = (squares @ by_column).sum() or 1.0
            if relative is not None:
                by_column = by_column + relative / (squares.mean() or 1.0)
            losses: dict[LayerConfig | None, float] = {}
            for config in filter(None, configs):
                encoding = self._targets[config].encoding
                assert encoding is not None
                rounded = quantize(values, encoding.format, scale_rule=encoding.scale_rule, threads=1).dequantize()
                errors = np.square(rounded - values, dtype=np.float64) @ by_column
                loss = share * errors.sum() / energy if by_row is None else errors @ by_row[picked] * picked.step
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
        if layout.container is gguf.CONTAINER and name.upper() not in PRESETS:  # few of its kernels are fast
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
