"""Turning a plan's steps into ones that write what calibration chose. Needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.calibration.statistics import Statistics
from narrowcast.checkpoint.source import Component
from narrowcast.codec.encode import NotFiniteError, tensor_scales
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.codec.threads import Scratch, run_all
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.formats.format import TENSOR
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models import roles
from narrowcast.models.experts import split_experts, stack_experts
from narrowcast.models.projections import SELF_ATTENTION, attention_module, stacked_experts
from narrowcast.plan.extra_scales import KV_SCALE, PENDING, maxima_for
from narrowcast.plan.steps import ComponentPlan, Step, dense_step
from narrowcast.weights.placed import Placed, origin
from narrowcast.weights.spilled import Spilled
from narrowcast.weights.weight import ArrayWeight, Weight

# Leaves block scales room above the largest weight's, for the search and for what feedback adds.
_HEADROOM = 1.75
_DIVIDES = " divides"


class Matrix(NamedTuple):
    """One matrix that is to be quantized: a step's weight, or one expert of it."""

    weight: Weight
    step: Step


def layers_of(planned: ComponentPlan) -> dict[str, Matrix]:
    """By the model's own names. A matrix whose rows go to several tensors is rounded as the first of them asks."""
    component, layers = planned.component, dict[str, Matrix]()
    for step in (step for step in planned.steps if step.encoding):
        wholes: Sequence[Weight] = [step.weight]
        if isinstance(step.weight, Placed):
            sources = step.weight.sources if step.weight.keeps_rows else ()
            wholes = [source for source in sources if _is_fitted(source, component)]
        for whole in wholes:
            for weight in matrices_of(whole, component):
                layers.setdefault(weight.layer, Matrix(weight, step))
    return layers


def _is_fitted(weight: Weight, component: Component) -> bool:
    """Whether it multiplies inputs, as a tied embedding also does."""
    model, table = component.model, component.model.table_role(weight.layer)
    return model.role(weight) is roles.LINEAR or table is roles.HEAD or (table is not None and model.ties_head)


def matrices_of(weight: Weight, component: Component) -> list[Weight]:
    return split_experts(weight, component.weights, component.model) if len(weight.shape) > 2 else [weight]


def values_of(weight: Weight) -> Array:
    return weight.values(0, slice(0, weight.matrix_shape[0]), Scratch())


def mean_squares_of(planned: ComponentPlan, weight: Weight, statistics: Statistics) -> Array | None:
    """Found under any of the layer's names."""
    component = planned.component
    names = component.names_of(weight.layer)
    found = next((statistics.mean_squares[name] for name in names if name in statistics.mean_squares), None)
    if found is not None and found.shape != weight.matrix_shape[1:]:
        raise InvalidValueError(
            f"{weight.layer}: It has {weight.matrix_shape[1]} inputs, but its statistics have {found.size}. "
            "Measure them on this model."
        )
    return found


class Refinement:
    """Collects the quantized layers of one plan in a store, under its `number`."""

    def __init__(self, planned: ComponentPlan, store: WorkStore, number: int = 0) -> None:
        self.planned, self._store, self._number, self.layers = planned, store, number, layers_of(planned)
        self._numbers = {name: number for number, name in enumerate(self.layers)}
        self._kept: dict[str, Spilled] = {}
        groups: dict[str, list[Matrix]] = {}
        for layer in self.layers.values():
            # The experts of a stack each have a tensor scale of their own.
            group = layer.step.scale_group and planned.component.model.fused_group(layer.weight.layer)
            groups.setdefault(group or layer.weight.layer, []).append(layer)
        self.encoders: dict[str, SharedEncoder] = {}
        for members in groups.values():  # reads every weight, so a NaN is found before the long work
            self.encoders |= dict.fromkeys((member.weight.layer for member in members), _encoder(members))

    def kept(self, name: str) -> Spilled | None:
        """What feedback made of a layer, in this run or in an interrupted one."""
        if name not in self._kept and (entries := self._store.find(self._record(name, "fitted"))):
            self._note(name, "fitted", entries)
        return self._kept.get(name)

    def keep(self, name: str, tensor: QuantizedTensor, kind: str = "fitted") -> None:
        weight, step = self.layers[name]
        assert step.scheme is not None
        if step.scheme.activations == "static" and step.input_maximum is None:  # the source's own scale travels
            source = weight.load()
            assert isinstance(source, QuantizedTensor)
            divisors = tensor.divisors | (source.divisors & {"input_scale"})
            tensor = replace(tensor, input_scale=source.input_scale, divisors=divisors)
        parts = {part + _DIVIDES * (part in tensor.divisors): values for part, values in tensor.parts.items()}
        self._note(name, kind, self._store.put(self._record(name, kind), parts))

    def _record(self, name: str, kind: str) -> str:
        return f"{kind}-{self._number}-{self._numbers[name]}"

    def _note(self, name: str, kind: str, entries: Mapping[str, Entry]) -> None:
        weight, step = self.layers[name]
        assert step.scheme is not None
        places = {key.removesuffix(_DIVIDES): (DTYPES[e.dtype], e.shape, e.offset) for key, e in entries.items()}
        divisors = frozenset(key.removesuffix(_DIVIDES) for key in entries if key.endswith(_DIVIDES))
        self._kept[name] = Spilled(
            weight.name,
            weight.matrix_shape,
            self._store.path(self._record(name, kind)),
            places,
            divisors,
            scheme=step.scheme,
            parts=frozenset(places),
            row_step=step.scheme.format.block[0] or 1,
            stored_bytes=weight.stored_bytes,
        )

    def finish(self, statistics: Statistics, threads: int) -> tuple[ComponentPlan, list[str]]:
        """Encode what is left by weighted search. Returns the new plan, and the layers that had no statistics."""

        def encode(name: str, _: Scratch) -> bool:
            weight, encoder = self.layers[name].weight, self.encoders[name]
            squares = mean_squares_of(self.planned, weight, statistics)
            with naming_errors(weight.name):
                values = values_of(weight)
                tensor = encoder.encode(values) if squares is None else encoder.weighted(values, squares)
                self.keep(name, tensor, "searched")
            return squares is not None or bool(self.planned.component.model.table_role(name))  # ids have no statistics

        left = [name for name in self.layers if not self.kept(name)]
        measured = run_all(encode, left, threads)
        unreached = [name for name, found in zip(left, measured, strict=True) if not found]
        weights = self._placed_again() if self.planned.placement else self._stacked_again()

        component, layout = self.planned.component, self.planned.layout
        maxima = maxima_for(weights.values(), statistics.maxima, component, bool(layout and layout.fuses))

        def refined(step: Step) -> Step:
            step = replace(step, weight=weights[step], action="repack", encoding=None, scale_group=None)
            if step.input_maximum != PENDING:
                return step
            if step.weight.layer not in maxima:
                raise InvalidValueError(
                    f"{origin(step.weight).layer}: No token reached it, so its static activation scale is unknown. "
                    "Leave it dense with --skip, or choose other --activations."
                )
            return replace(step, input_maximum=maxima[step.weight.layer])

        steps = [refined(step) if step in weights else step for step in self.planned.steps]
        return replace(self.planned, steps=steps), unreached

    def _placed_again(self) -> dict[Step, Weight]:
        """For the steps whose tensors can be made of the codes that were kept."""
        component, layout, weights = self.planned.component, self.planned.layout, dict[str, Weight]()
        assert layout is not None
        for name, weight in component.weights.items():
            is_stack = stacked_experts(weight) and component.model.role(weight) is roles.LINEAR
            kept = [self._kept.get(own.layer) for own in (matrices_of(weight, component) if is_stack else [weight])]
            weights |= {own.name: own for own in kept if own} if all(kept) else {name: weight}
        placement = layout.place(weights, component.files, component.model)
        assert placement is not None
        placed = {(weight.side_file, weight.name): weight for weight in placement.weights}
        again = {step: placed["", step.weight.name] for step in self.planned.steps if step.encoding}
        return {
            step: own for step, own in again.items() if own.scheme == step.scheme and isinstance(origin(own), Spilled)
        }

    def _stacked_again(self) -> dict[Step, Weight]:
        pieces: dict[Step, list[Weight]] = {}
        for name, layer in self.layers.items():
            pieces.setdefault(layer.step, []).append(self._kept[name])
        experts = [piece for step, own in pieces.items() if len(step.weight.shape) > 2 for piece in own]
        stacks = {stack.layer: stack for stack in stack_experts(experts, self.planned.component.model)}
        return {
            step: replace(stacks.get(step.weight.layer, own[0]), name=step.weight.name) for step, own in pieces.items()
        }


def _encoder(members: list[Matrix]) -> SharedEncoder:
    step = members[0].step
    encoding = step.encoding
    assert encoding is not None

    def survey(groups: Sequence[int], measure: Callable[[int, Array], Array]) -> list[list[Array]]:
        def look(group: int, weight: Weight) -> Array:
            try:
                with naming_errors(weight.name):
                    return measure(group, values_of(weight))
            except NotFiniteError as error:
                name, position = weight.locate(0, error.row, error.column)
                raise InvalidValueError(f"{name}: {error.at(position)}") from None

        return [[look(group, member.weight) for member in members] for group in groups]

    [scale] = tensor_scales([0], lambda _: encoding, survey)
    if encoding.format.outer == TENSOR:
        divides = step.divides("outer_scale")
        return SharedEncoder(encoding, scale * _HEADROOM, divides)
    return SharedEncoder(encoding, scale if encoding.format.block == TENSOR else None)


def attention_modules(planned: ComponentPlan) -> list[str]:
    matrices = (weight for weight in planned.component.weights.values() if len(weight.shape) == 2)
    return [module for weight in matrices if (module := attention_module(weight.layer))]


def with_cache_scales(planned: ComponentPlan, maxima: dict[str, float]) -> ComponentPlan:
    """The plan with FP8 KV-cache scales for these maxima, in place of any that it has."""
    layout = planned.layout
    if layout is None or not layout.kv_scales:
        holders = " or ".join(name for name, known in LAYOUTS.items() if known.kv_scales)
        raise InvalidValueError(f"This layout holds no KV-cache scales. Choose --layout {holders}, or no --kv-cache.")
    if not maxima:
        raise InvalidValueError(
            f"{planned.component.files.label}: No keys or values were measured, so there are no KV-cache scales. "
            f"They need --calibrate, and modules named {SELF_ATTENTION} with a layer that makes the keys, which latent "
            "attention lacks. Else leave out --kv-cache."
        )
    steps = []
    for name, maximum in maxima.items():
        module, _, kind = name.rpartition(".")
        scale = np.full(layout.kv_scale_shape, maximum / FORMATS["fp8-tensor"].element.highest, DTYPES["F32"])
        weight = ArrayWeight.of(module + layout.kv_scales[f".{kind}_scale"], scale)
        steps.append(dense_step(weight, KV_SCALE, "F32"))
    others = planned.steps[: len(planned.steps) - len(planned.cache_steps)]
    return replace(planned, steps=[*others, *steps], cache_steps=steps)
