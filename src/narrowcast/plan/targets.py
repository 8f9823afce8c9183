"""Settling what a user left open about a layer's scheme, from the layout's table."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from narrowcast.checkpoint.source import Component
from narrowcast.codec.scale_rules import Encoding
from narrowcast.containers import safetensors
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.format import TENSOR, Format, Scheme
from narrowcast.formats.registry import FORMATS, meanings
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS, layouts_for, rows_for
from narrowcast.layouts.row import MODEL, LayoutRow, by_activations
from narrowcast.models.diffusion.encoders import is_encoder
from narrowcast.plan.steps import LayerTarget
from narrowcast.recipes.config import ACTIVATION_MODES, LayerConfig, QuantConfig
from narrowcast.runtimes.defaults import GENERAL, LAST_RESORT, trade_for, usual_layouts

_MXFP8 = FORMATS["mxfp8"]


def target_for(config: LayerConfig, layout: Layout, model_dtype: str) -> LayerTarget:
    """Without the zero points that were asked for, if only they stand in the way."""
    if stand_in := layout.stand_ins.get(config.format.name):
        config = replace(config, format_name=stand_in, zero_point=False)
    if config.zero_point:
        with suppress(InvalidValueError):
            return _target(config, layout, model_dtype)
    return _target(replace(config, zero_point=False), layout, model_dtype)


def _target(config: LayerConfig, layout: Layout, model_dtype: str) -> LayerTarget:
    held = [format for format in config.formats if rows_for(layout, format)]
    if not held:
        raise InvalidValueError(
            f"The {layout.name} layout cannot hold {config.format.label}. {_way_out(config.format)}"
        )
    format = _MXFP8 if held[0] == _MXFP8 else held[0]  # fp8-block in 1x32 with ue8m0 scales is stored and loaded as it
    offered = by_activations(rows_for(layout, format))
    activations = activation_mode(config.activations or next(iter(offered)), format)
    if activations == "dynamic" and format.outer == TENSOR and activations not in offered:
        activations = "static"  # NVFP4 inputs need a measured tensor scale
    row = offered.get(activations)
    if row is None:
        raise InvalidValueError(
            f"The {layout.name} layout has no '{activations}' activations for {format.name}. "
            f"Give --activations one of: {', '.join(offered)}."
        )

    if config.scale_type is None and format.scale_type.name == "float32":
        format = replace(format, scale_type=SCALE_TYPES[default_scale_type(row, model_dtype)])
    if not row.takes_scale_type(format.scale_type.name):
        raise InvalidValueError(
            f"The {layout.name} layout cannot hold {format.name} with {format.scale_type.name} scales. "
            f"Leave out --scale-type to get {default_scale_type(row, model_dtype)}."
        )
    if config.rounding not in row.roundings:
        raise InvalidValueError(
            f"In the {layout.name} layout, {format.name} has only the rounding mode 'rint', not '{config.rounding}'. "
            "Leave it out."
        )
    return LayerTarget(Scheme(format, activations), row, Encoding.of(format, config.scale_rule, config.rounding))


def default_scale_type(row: LayoutRow, model_dtype: str) -> str:
    return DTYPES[model_dtype].name if row.scale_types[0] == MODEL else row.scale_types[0]


def _way_out(format: Format) -> str:
    if others := layouts_for(format):
        return f"Choose --layout {' or '.join(others)}."
    return (
        "No layout holds it, so it is for narrowcast.quantize only; 'narrowcast formats' lists those that can be saved."
    )


def activation_mode(activations: str, format: Format) -> str:
    """The name of the weight's own format, as activations, means that they are quantized to it on the fly."""
    if activations in ACTIVATION_MODES:
        return activations
    given, *_ = every = meanings(activations)
    has_like_blocks = given.block == format.block if format.fixed else not given.fixed
    if (given.element == format.element and has_like_blocks) or any(other.name == format.name for other in every):
        return "dynamic"
    return given.name


def default_layout(component: Component, config: QuantConfig, out: str = "", lone_source: bool = False) -> Layout:
    """The config's own, or the first that holds it of those that this kind of model is usually served from."""
    for layout in LAYOUTS.values():
        if layout.container is not safetensors.CONTAINER and out.lower().endswith(layout.container.suffix):
            return layout
    for own in (config, *config.nested):
        if own.layout:
            return LAYOUTS[own.layout]
    if config.preset and not config.layer_configs:
        return LAYOUTS[LAST_RESORT]
    to_one_file = out.lower().endswith(safetensors.CONTAINER.suffix)
    ends_without_config = to_one_file or (lone_source and not component.files.config)  # so no library will load it
    is_lone_encoder = ends_without_config and is_encoder(component.weights)
    usual = usual_layouts(component.model, lone_source or to_one_file, is_lone_encoder)
    for layout in usual:
        if _holds(layout, config.layer_configs, component.dtype):
            return layout
    return next(layout for layout in usual if layout.stacks_of is None)  # which will say why it does not


class Better(NamedTuple):
    layout: Layout
    runtime: str  # that it is chosen for
    warning: str


def better_layout(component: Component, config: QuantConfig, usual: Layout) -> Better | None:
    """For a model that some runtime cannot load from its usual layout."""
    layers = config.layer_configs
    if usual.name != GENERAL or config.layout or len(layers) != 1 or not _holds(usual, layers, component.dtype):
        return None
    format = target_for(layers[0], usual, component.dtype).scheme.format
    trades = [(layout, trade_for(component.model, format.name, usual, layout)) for layout in LAYOUTS.values()]
    for layout, trade in sorted(trades, key=lambda pair: len(pair[1].lost)):
        if trade.is_worth_it(format.name) and _holds(layout, layers, component.dtype):
            cause = f"{' and '.join(trade.gained)} cannot load this model's {format.name} from {usual.name}"
            other = f"For {trade.lost[0]}, give --layout {usual.name}" if trade.lost else "--layout chooses another"
            return Better(layout, trade.gained[-1], f"The layout is {layout.name}, because {cause}. {other}.")
    return None


def _holds(layout: Layout, layers: list[LayerConfig], model_dtype: str) -> bool:
    try:
        schemes = {target_for(layer, layout, model_dtype).scheme for layer in layers}
    except InvalidValueError:
        return False
    asks_for_activations = any(layer.activations not in (None, "none") for layer in layers)
    for format, activations in schemes:
        if activations == "static" and not asks_for_activations:
            return False
        if layout.name == LAST_RESORT and layouts_for(format) != [LAST_RESORT]:
            return False
    return layout.mixes or len(schemes) == 1
