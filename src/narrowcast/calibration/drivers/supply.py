"""Which weights of a checkpoint make each tensor of a transformers model, by that library's own conversions."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from narrowcast.calibration.drivers.experts import Unstacked, is_stacked
from narrowcast.checkpoint.source import Component
from narrowcast.models.experts import split_experts
from narrowcast.models.projections import EXPERT_PROJECTIONS, single_expert, stacked_experts
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.weight import Weight

_BLOCK = re.compile(r".*?\.\d+\.")


@dataclass(eq=False)
class _Conversion:
    """Weights that the loader merges, splits or turns."""

    converter: Any
    target: str
    sources: list[tuple[str, Weight]] = field(default_factory=list)  # each with the pattern that it matched

    def run(self, model: Any, read: Callable[[Weight], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, weight in self.sources:
            converter.add_tensor(self.target, weight.name, pattern, read(weight))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


class Supply:
    """Making one reads no weight. It gives the model's experts one linear layer each, where the files name them so."""

    def __init__(self, model: Any, component: Component) -> None:
        self._model, rules = model, get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.direct: dict[str, Weight] = {}  # by the model's names
        self.substitutes: Mapping[str, Weight] = {}  # by the checkpoint's
        self.experts: list[Unstacked] = []
        self._converted: dict[str, _Conversion] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of all that the files give
        self._place(list(self._place_experts(component)))
        self.shapes |= {name: weight.shape for name, weight in self.direct.items()}
        self._tie()

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        conversions: dict[_Conversion, list[str]] = {}
        for name in names:
            if name in self.direct:
                yield name, self._read(self.direct[name])
            else:
                conversions.setdefault(self._converted[name], []).append(name)
        for conversion, wanted in conversions.items():
            made = conversion.run(self._model, self._read)
            yield from ((name, made[name]) for name in wanted)

    def _read(self, weight: Weight) -> torch.Tensor:
        return read_dense(self.substitutes.get(weight.name, weight))

    def is_rearranged(self, layer: str) -> bool:
        return any(weight.layer == layer for own in set(self._converted.values()) for _, weight in own.sources)

    def _place_experts(self, component: Component) -> Iterator[Weight]:
        """Yields all other weights."""
        homes: dict[str, list[str]] = {}  # the experts' modules in each block, with and without the model's prefix
        prefix = f"{self._model.base_model_prefix}."
        for path, module in self._model.named_modules():
            if is_stacked(module) and (block := _BLOCK.match(path)):
                for name in {block[0], prefix + block[0], block[0].removeprefix(prefix)}:
                    homes.setdefault(name, []).append(path)
        used = set()
        for weight in component.weights.values():
            is_stack = stacked_experts(weight) is not None
            own = single_expert(weight.layer) if len(weight.shape) == 2 else None
            is_expert = is_stack or (own is not None and own[2] in EXPERT_PROJECTIONS)
            block = _BLOCK.match(rename_source_key(weight.name, self._renamings, [])[0]) if is_expert else None
            if not block or len(paths := homes.get(block[0], [])) != 1:
                yield weight
                continue
            used.add(paths[0])
            for piece in split_experts(weight, component.weights, component.model) if is_stack else [weight]:
                *_, number, projection = piece.layer.split(".")
                self.direct[f"{paths[0]}.{number}.{EXPERT_PROJECTIONS[projection]}.weight"] = piece
        self.experts += [Unstacked(self._model.get_submodule(path)) for path in sorted(used)]

    def _place(self, weights: list[Weight]) -> None:
        known, prefix = self._model.state_dict(), self._model.base_model_prefix
        conversions: dict[str, _Conversion] = {}
        for weight in sorted(weights, key=lambda weight: dot_natural_key(weight.name)):
            name, pattern = rename_source_key(weight.name, self._renamings, self._converters, prefix, known)
            if name not in known and weight.name in known:  # saved under the model's own names
                name, pattern = weight.name, None
            if pattern is None or name not in known:
                self.direct[name if pattern is None else weight.name] = weight
                continue
            converter = next(rule for rule in self._converters if pattern in rule.source_patterns)
            conversions.setdefault(name, _Conversion(converter, name)).sources.append((pattern, weight))
        for conversion in conversions.values():
            made = conversion.run(self._model, lambda weight: torch.empty(weight.shape, device="meta"))
            for name, tensor in made.items():
                self._converted[name], self.shapes[name] = conversion, tuple(tensor.shape)

    def _tie(self) -> None:
        pairs = list(self._model.get_expanded_tied_weights_keys(all_submodels=True).items())
        head, table = self._model.get_output_embeddings(), self._model.get_input_embeddings()
        if head is not None and getattr(self._model.config.get_text_config(), "tie_word_embeddings", False):
            paths = {module: path for path, module in self._model.named_modules()}
            pairs.append((f"{paths[head]}.weight", f"{paths[table]}.weight"))
        for absent, stored in (*pairs, *(pair[::-1] for pair in pairs)):
            if absent not in self.shapes and stored in self.direct:
                self.direct[absent], self.shapes[absent] = self.direct[stored], self.shapes[stored]
