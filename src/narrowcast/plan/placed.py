"""Choosing formats for the tensors of a runtime that has its own: by a preset, then by the user's rules."""

from dataclasses import replace
from typing import NamedTuple

from narrowcast.containers.entry import TensorSpec
from narrowcast.errors import InvalidValueError
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.gguf import presets
from narrowcast.layouts.gguf.blocks import Decoded
from narrowcast.layouts.layout import Placement
from narrowcast.layouts.packed import PackedWeight
from narrowcast.models import gguf_roles, roles
from narrowcast.models.model_map import ModelMap
from narrowcast.plan.selection import Decide
from narrowcast.plan.steps import LayerTarget, Step, quantized_step
from narrowcast.recipes.config import Decision, LayerConfig
from narrowcast.weights.placed import Placed, origin
from narrowcast.weights.weight import DenseWeight, Weight


class PlacedChoice(NamedTuple):
    weight: Weight
    decision: Decision
    dense_type: str | None = None  # that a preset gives it
    keeps_codes: bool = False


def choose_placed(
    placement: Placement, model: ModelMap, decide: Decide, preset: str | None, has_importance: bool
) -> list[PlacedChoice]:
    formats = presets.formats_of(presets.PRESETS[preset], placement, has_importance) if preset else {}
    is_tied, choices = presets.is_tied(placement), []
    for weight in placement.weights:
        why_dense, unless_named = presets.why_never_quantized(weight, placement), False
        if why_dense is None and preset is None:
            why_dense, unless_named = _why_dense_by_default(weight, model), True
        names = [weight.layer, *(gguf_roles.HEAD_NAMES if is_tied and gguf_roles.EMBEDDING.fits(weight.layer) else ())]
        decisions = [decide(source, why_dense, names, unless_named) for source in weight.sources or [weight]]
        decision = _the_same(weight, decisions)
        if preset and is_left_open(decision):
            choices.append(by_preset(weight, decision, formats[weight], preset))
        else:
            choices.append(PlacedChoice(weight, decision))
    return choices


def is_left_open(decision: Decision) -> bool:
    """Whether no pattern of the recipe has settled it. A pipeline's key for the component is no pattern."""
    return decision.by_recipe and decision.rule not in decision.patterns and not decision.is_excluded


def kept_step(weight: Weight) -> Step | None:
    """For a tensor of blocks that goes from one GGUF file to the next: the step that keeps its bytes."""
    stored, reason = weight.base if isinstance(weight, Placed) else None, "same codes and scales"
    if not isinstance(stored, PackedWeight | Decoded) or stored.name != weight.name:
        return None
    entry = stored.entries[0]
    if entry.block_type is None:
        return None
    if isinstance(stored, PackedWeight) and stored.scheme:
        return quantized_step(weight, LayerTarget(stored.scheme, stored.row), reason)
    return Step(DenseWeight.of(entry), "copy", reason, (TensorSpec(entry.name, "U8", entry.shape, entry.block_type),))


def _why_dense_by_default(weight: Placed, model: ModelMap) -> str | None:
    for role in (gguf_roles.EMBEDDING, gguf_roles.HEAD):
        if role.fits(weight.layer):
            return role.description
    # Of a tensor that has no other name than GGUF's, the model knows nothing.
    role = roles.LINEAR if origin(weight).name == weight.name else model.role(origin(weight))
    return None if role is roles.LINEAR else role.description


def _the_same(weight: Placed, decisions: list[Decision]) -> Decision:
    for source, decision in zip(weight.sources, decisions, strict=False):
        if decision.layer != decisions[0].layer:
            raise InvalidValueError(
                f"{origin(weight).layer} and {source.layer} are given different formats, but are stored as one "
                f"tensor, {weight.name}. Give them one."
            )
    return decisions[0]


def by_preset(weight: Weight, decision: Decision, format: str, preset: str) -> PlacedChoice:
    stored = weight.scheme.format if weight.scheme else None
    # llama.cpp's converter leaves experts that were trained in MXFP4 as they are. Any type as wide would only lose.
    is_native = stored == FORMATS["mxfp4"] and gguf_roles.EXPERTS.fits(weight.layer)
    if is_native and (format not in FORMATS or FORMATS[format].element.bits >= 4):
        return PlacedChoice(weight, Decision(LayerConfig("mxfp4")), keeps_codes=True)
    if decision.layer is None:
        return PlacedChoice(weight, Decision(None, f"{preset} is a dense type"), format)
    if weight.matrix_shape[1] % 32:
        why = f"width {weight.matrix_shape[1]} is not a multiple of 32"
        return PlacedChoice(weight, Decision(None, why, by_recipe=False), presets.LAST_FALLBACK)
    layer = replace(decision.layer, format_name=format)
    layer = replace(layer, rounding="rint") if FORMATS[format].is_fitted else layer
    return PlacedChoice(weight, decision._replace(layer=layer), keeps_codes=stored == FORMATS[format])
