"""Settling what a user left open about a layer's scheme, from the layout's table."""

from dataclasses import replace
from typing import NamedTuple

from narrowcast.checkpoint.source import Component
from narrowcast.codec.scale_rules import Encoding
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError
from narrowcast.formats.elements import SCALE_TYPES
from narrowcast.formats.format import TENSOR, Format, Scheme
from narrowcast.formats.registry import FORMATS, meanings
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS, layouts_for, rows_for
from narrowcast.layouts.row import MODEL, LayoutRow
from narrowcast.models.names import naming_of
from narrowcast.recipes.config import ACTIVATION_MODES, LayerConfig, QuantConfig

_MXFP8 = FORMATS["mxfp8"]


class Target(NamedTuple):
    scheme: Scheme
    row: LayoutRow
    encoding: Encoding


def resolve(config: LayerConfig, layout: Layout, model_dtype: str) -> Target:
    config = replace(config, zero_point=False)  # our integers are symmetric, which a layout stores as zero points of 0
    format = next((format for format in config.formats if rows_for(layout, format)), None)
    if format is None:
        raise InvalidValueError(f"The {layout.name} layout cannot hold {config.format.label}. {way_out(config.format)}")
    format = _MXFP8 if format == _MXFP8 else format  # fp8-block in 1x32 with ue8m0 scales is stored and loaded as it
    rows = rows_for(layout, format)
    offered = dict.fromkeys(mode for row in rows for mode in row.activations)
    activations = activation_mode(config.activations or next(iter(offered)), format)
    if activations == "dynamic" and format.outer == TENSOR and activations not in offered:
        activations = "static"  # NVFP4 inputs need a measured tensor scale
    row = next((row for row in rows if activations in row.activations), None)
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
            f"The hardware for {row.tag} has only the rounding mode 'rint', not '{config.rounding}'. Leave it out."
        )
    return Target(Scheme(format, activations), row, Encoding.of(format, config.scale_rule, config.rounding))


def default_scale_type(row: LayoutRow, model_dtype: str) -> str:
    return DTYPES[model_dtype].name if row.scale_types[0] == MODEL else row.scale_types[0]


def way_out(format: Format) -> str:
    if others := layouts_for(format):
        return f"Choose --layout {' or '.join(others)}."
    return (
        "No layout holds it, so it is for narrowcast.quantize only; 'narrowcast formats' lists those that can be saved."
    )


def activation_mode(activations: str, format: Format) -> str:
    """The name of the weight's own format, as activations, means that they are quantized to it on the fly."""
    if activations in ACTIVATION_MODES:
        return activations
    given = meanings(activations)
    alike = given[0].element == format.element and (
        given[0].block == format.block if format.fixed else not given[0].fixed
    )
    return "dynamic" if alike or format.name in (known.name for known in given) else given[0].name


def default_layout(component: Component, config: QuantConfig, out: str = "", lone_source: bool = False) -> Layout:
    """The config's own, or the first that holds it of those that this kind of model is usually served from."""
    layers, model = config.layer_configs, component.model
    if out.lower().endswith(".gguf"):
        return LAYOUTS["gguf"]
    if named := config.layout or next((own.layout for _, own in config.components if own and own.layout), None):
        return LAYOUTS[named]
    names = ["compressed-tensors", "gguf"]
    if model.is_diffusion:
        is_native = naming_of(component.weights, model.family) == "native"
        one_file = lone_source or out.lower().endswith(".safetensors")
        names = ["comfyui", "lightx2v", "gguf"] if is_native or one_file else ["vllm-omni", "modelopt", "gguf"]
        names += ["vllm-omni", "compressed-tensors", "lightx2v"]
    names = [name for name, layout in LAYOUTS.items() if layout.stacks_of == model.family.name] + names

    def holds(layout: Layout) -> bool:
        try:
            schemes = {resolve(layer, layout, component.dtype).scheme for layer in layers}
        except InvalidValueError:
            return False
        asked = any(layer.activations not in (None, "none") for layer in layers)
        unmeasured = not asked and any(scheme.activations == "static" for scheme in schemes)
        is_own = layout.name != "gguf" or all(scheme.format.name.startswith("q") for scheme in schemes)
        return is_own and not unmeasured and (layout.mixes or len(schemes) == 1)

    usual = next(name for name in names if LAYOUTS[name].stacks_of is None)
    return LAYOUTS[next((name for name in names if holds(LAYOUTS[name])), usual)]
