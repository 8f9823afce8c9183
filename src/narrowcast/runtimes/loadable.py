"""A checkpoint as a loader meets it. A plan and an opened checkpoint each give one, so that one judge serves both."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowcast.errors import CheckpointError
from narrowcast.formats.format import Format, Scheme
from narrowcast.layouts.config import StoredConfig
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packed import packed_source
from narrowcast.layouts.row import LayoutRow
from narrowcast.models import roles
from narrowcast.models.declaring import dense_names, tied_heads
from narrowcast.models.experts import module_names
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import any_expert
from narrowcast.weights.weight import Weight


class Layer(NamedTuple):
    """A quantized weight, as it is or will be stored."""

    weight: Weight  # for its name and shape
    scheme: Scheme
    row: LayoutRow
    scale_dtype: str | None  # of its tensor of block scales, where it has one
    is_encoded: bool = False  # it is yet to get new codes

    @staticmethod
    def of(weight: Weight) -> "Layer":
        """From a quantized weight of a checkpoint."""
        packed = packed_source(weight)
        assert packed is not None and weight.scheme is not None
        scales = packed.entry_of("scales")
        return Layer(weight, weight.scheme, packed.row, scales.dtype if scales else None)

    @property
    def format(self) -> Format:
        return self.scheme.format

    @property
    def is_reordered(self) -> bool:
        """GPTQ files have a group index even where it only counts upward. Reading drops such a one."""
        if self.is_encoded or "group_index" not in self.weight.parts:
            return False
        try:
            return "group_index" in next(self.weight.scan({"group_index"}))
        except CheckpointError:  # reading the values reports it
            return False

    def is_partial(self, axis: int) -> bool:
        """Whether its last block along an axis is cut short."""
        return bool(self.weight.matrix_shape[axis] % (self.format.block[axis] or 1))


@dataclass(frozen=True)
class Loadable:
    label: str
    model: ModelMap
    layout: Layout | None
    config: Mapping[str, Any]  # the layout's, as it is written
    stored_config: StoredConfig | None  # and as the layout reads it
    weights: Collection[Weight]  # all of them
    layers: Sequence[Layer]  # those in a row of the layout
    is_quantized: bool = True  # K-quants and unscaled FP8 count, though they have no row
    gpu: int | None = None  # the compute capability that it is meant for
    is_part: bool = False  # of a pipeline, whose dense parts a runtime loads as they are
    has_config_file: bool = True  # a lone file keeps its config in its header, where only we look
    is_consolidated: bool = False  # in Mistral's own form
    is_whole: bool = True  # or else layers may be absent because a file is damaged
    metadata: Mapping[str, Any] = field(default_factory=dict)  # in the header of its files

    @functools.cached_property
    def kinds(self) -> list[Layer]:
        """The layers, with the first of a block's experts standing for all that are stored like it."""
        kinds: dict[object, Layer] = {}
        for layer in self.layers:
            weight = layer.weight
            kinds.setdefault((any_expert(weight.layer), weight.shape, *layer[1:], layer.is_reordered), layer)
        return list(kinds.values())

    @functools.cached_property
    def by_layer(self) -> dict[str, Weight]:
        return {weight.layer: weight for weight in self.weights if not weight.name.endswith(".bias")}

    @functools.cached_property
    def quantized_names(self) -> dict[str, str]:
        """Of the weights, by layer."""
        return {layer.weight.layer: layer.weight.name for layer in self.layers}

    @functools.cached_property
    def as_stored(self) -> ModelMap:
        """The model under the names that its weights have here, which for a plan need not be the source's."""
        return ModelMap(self.model.config, {weight.name for weight in self.weights})

    @functools.cached_property
    def other_names(self) -> set[str]:
        """What a config may name, although no tensor has that name."""
        layers = [roles.OUTPUT_HEAD, f"language_model.{roles.OUTPUT_HEAD}", *tied_heads(self.model)]
        for weight in self.weights:
            if len(weight.shape) > 1:
                layers += module_names(weight, self.model.family) or [weight.layer]
        return set(dense_names(self.model, layers))
