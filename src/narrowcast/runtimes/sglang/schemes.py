"""Its schemes and kernels."""

import collections
from collections.abc import Mapping
from typing import Any

from narrowcast.formats.bits import ceil_div
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import is_expert
from narrowcast.runtimes.sglang.architectures import COMPRESSED, MEMBERS, fused_name, is_mix, last_part, served_layers


def _is_float8(layer: Layer) -> bool:
    return layer.format.element.name == "e4m3"


def lacks_linear_scheme(layer: Layer) -> bool:
    if is_expert(layer):
        return False
    if layer.scheme.activations == "none":
        return _is_float8(layer) and layer.format.block[1] is not None
    return layer.format.element.name == "int4"


def lacks_expert_scheme(subject: Loadable, layer: Layer) -> bool:
    if not is_expert(layer):
        return False
    format, activations = layer.format, layer.scheme.activations
    if format.element.integer:
        is_w4a8 = format.element.bits == 4 and format.block == (1, 128) and not format.zero_point
        return activations != "none" and not is_w4a8
    if not _is_float8(layer):
        return False
    if activations == "none" or format.granularity == "group":
        return True
    inputs = {"tensor": "tensor", "channel": "token"}.get(format.granularity)
    return inputs is not None and inputs not in _input_strategies(subject.config, format.granularity)


def is_fused_static_int8(layer: Layer) -> bool:
    is_static_int8 = layer.format.element.name == "int8" and layer.scheme.activations.startswith("static")
    return is_static_int8 and fused_name(layer.weight.layer) != layer.weight.layer


def _input_strategies(config: Mapping[str, Any], of_weights: str) -> list[object]:
    """A scheme does not say whether its inputs have a scale for each token or one for all."""
    strategies = []
    for group in (config.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        if weights.get("type") == "float" and weights.get("strategy") == of_weights:
            strategies.append(inputs.get("strategy"))
    return strategies or ["tensor", "token"]


def are_integer_experts_in_a_mix(subject: Loadable, layer: Layer) -> bool:
    """Their methods look at the format of the whole config, not at their group's."""
    is_packed = layer.row.tag == "pack-quantized"
    return is_expert(layer) and is_packed and subject.config.get("format", layer.row.tag) != layer.row.tag


def lacks_marlin_type(layer: Layer) -> bool:
    """layers.quantization.gptq has no other kernel than Marlin."""
    is_gptq = layer.format.element.integer and "awq" not in layer.row.tag
    return is_gptq and (layer.format.zero_point or layer.format.element.bits < 4)


def misfits_marlin(subject: Loadable) -> str | None:
    """layers.quantization.marlin_utils has tiles of 64x128. compressed-tensors pads rows, and also has 128x64."""
    assert subject.layout is not None
    rows: collections.Counter[str] = collections.Counter()
    columns = {}
    for layer in served_layers(subject):
        if layer.format.element.integer and layer.scheme.activations == "none" and not is_expert(layer):
            module = fused_name(layer.weight.layer)
            rows[module] += layer.weight.matrix_shape[0]
            columns[module] = layer.weight.matrix_shape[1]
    for module, width in columns.items():
        if subject.layout.name in COMPRESSED:
            fits = width % 128 == 0 or (width % 64 == 0 and ceil_div(rows[module], 64) % 2 == 0)
        else:
            fits = width % 128 == 0 and rows[module] % 64 == 0
        if not fits:
            return module
    return None


def splits_a_block(layer: Layer) -> bool:
    """Inputs are quantized in whole groups, and a merged matrix must join at a block's edge. Others may end short."""
    name = layer.weight.layer
    is_merged = last_part(name) in MEMBERS or (fused_name(name) != name and last_part(name) != "kv_a_proj_with_mqa")
    return layer.is_partial(1) or (layer.is_partial(0) and is_merged)


def is_mix_without_nvfp4(subject: Loadable) -> bool:
    """configs.model_config takes such a one for DeepSeek's W4A8."""
    return is_mix(subject) and not any(layer.format.name == "nvfp4" for layer in subject.kinds)
