"""`narrowcast.resolve_quant_config_from_disk`: the config that a caller asked for, against the checkpoint's own."""

from collections.abc import Mapping
from typing import Any

from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.recipes.build import build_quant_config
from narrowcast.recipes.config import LayerConfig, QuantConfig
from narrowcast.recipes.dialects import is_mx_data
from narrowcast.recipes.schema import key_of

_FAMILIES = {"fp8": "e4m3", "int8": "int8"}


def resolve_quant_config_from_disk(config: Any, on_disk: Any) -> QuantConfig | None:
    """The config to load with. Weights that are already quantized are never quantized a second time by accident."""
    active = build_quant_config(config)
    with naming_errors("The checkpoint's quantization config"):
        disk = build_quant_config(on_disk or None)
    if disk is None or active is None:
        return active or disk

    keys = {key_of(key): value for key, value in on_disk.items()} if isinstance(on_disk, Mapping) else {}
    is_mx = is_mx_data(keys)
    same_producer = active.layout is not None and active.layout == disk.layout
    if same_producer and disk.names_no_format and not disk.ignored:
        return active
    if not _same_formats(active, disk):
        # AutoRound's `bits` alone reads as integers, and leaves open that they are MX floats.
        leaves_mx_open = is_mx and all(layer.format.element.integer for layer in active.layer_configs)
        if same_producer and (active.names_no_format or leaves_mx_open):
            return disk
        raise InvalidValueError(
            f"The checkpoint's quant_method is {_formats(disk)}, but {_formats(active)} was asked for. Ask for no "
            "quantization to load it as it is, or run 'narrowcast quantize' to change its format."
        )

    lists_skips = disk.serialized or bool(disk.ignored) or "ignored_layers" in keys
    if is_mx or (lists_skips and set(disk.ignored) != set(active.ignored)):
        return disk
    return disk if disk.serialized and not (active.serialized and _says_the_same(active, disk)) else active


def _agree(one: LayerConfig, other: LayerConfig) -> bool:
    """Whether two layers have one number format. What either leaves open matches anything."""
    for short, full in ((one, other), (other, one)):
        if short.format_name in _FAMILIES:
            return full.format.element.name == _FAMILIES[short.format_name] and not full.format.fixed
    sizes_differ = one.block_size and other.block_size and one.block_size != other.block_size
    return not sizes_differ and not {f.name for f in one.formats}.isdisjoint(f.name for f in other.formats)


def _same_formats(active: QuantConfig, disk: QuantConfig) -> bool:
    ours, theirs = active.layer_configs, disk.layer_configs
    # With components, it speaks of other models too.
    return _covers(ours, theirs) and (bool(active.components) or _covers(theirs, ours))


def _covers(offered: list[LayerConfig], layers: list[LayerConfig]) -> bool:
    return all(any(_agree(own, layer) for own in offered) for layer in layers)


def _says_the_same(active: QuantConfig, disk: QuantConfig) -> bool:
    if active.rules != disk.rules or disk.layout not in (None, active.layout):
        return False
    if active.default is None or disk.default is None:
        return active.default is disk.default
    activations = {layer.activations for layer in (active.default, disk.default)} - {None}
    return active.default.format == disk.default.format and len(activations) < 2


def _formats(config: QuantConfig) -> str:
    names = [layer.format.label if layer.block_size else layer.format_name for layer in config.layer_configs]
    described = " and ".join(dict.fromkeys(names)) or "no format"
    return f"{config.method} ({described})" if config.method not in ("", described) else described
