"""The valid checkpoints that vLLM fails on, whatever their architecture."""

from narrowcast.findings import WARNING
from narrowcast.formats.format import Format
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.facts import DENSE
from narrowcast.models.facts import VLLM as FACTS
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import experts_module, fused_group
from narrowcast.runtimes.hardware import Needs
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.rules.consolidated import misorders_rows
from narrowcast.runtimes.rules.servers import FP8_CONFIG_RULES, block_layers, has_unusual_groups
from narrowcast.runtimes.rules.transformers import T5
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks, is_expert
from narrowcast.weights.weight import Weight

_COMPRESSED, _FP8, _MODELOPT, _GPTQ = ("compressed-tensors",), ("hf-fp8",), ("modelopt",), ("gptq",)
_FP8_BLOCKS, _INTEGERS = _COMPRESSED + _FP8, ("compressed-tensors", "gptq", "awq", "auto-round")
_CAVEAT = "runtime-caveat"
_BLOCK = 128, 128

# The activations that its experts take in compressed-tensors, where that is not all that its linear layers do.
_EXPERT_ACTIVATIONS = {
    "int8-channel": ("dynamic", "none"),
    "int8-tensor": (),
    "fp8-channel": ("dynamic",),
    "fp8-tensor": ("static",),
    "fp8-block": ("dynamic",),
    "int4": ("none", "fp8-channel"),
}


def _runs_blocks_as_mxfp8(subject: Loadable) -> bool:
    return "deepseek_v41" in subject.model.kinds and subject.config.get("weight_block_size") == [32, 32]


def _lacks_expert_method(layer: Layer) -> bool:
    taken = _EXPERT_ACTIVATIONS.get(layer.format.name)
    return is_expert(layer) and taken is not None and layer.scheme.activations not in taken


def _ends_inside_a_block(model: ModelMap, weight: Weight, format: Format) -> bool:
    """A merged matrix must join at a block's edge. Its last member, and any other layer, may end short."""
    if not weight.matrix_shape[0] % (format.block[0] or 1):
        return False
    group = model.fused_group(weight.layer)
    return group != weight.layer and not group.endswith(f",{weight.layer.rpartition('.')[2]}}}")


def _splits_a_block(subject: Loadable) -> bool:
    return any(_ends_inside_a_block(subject.model, layer.weight, layer.format) for layer in block_layers(subject))


def would_split_a_block(model: ModelMap, weight: Weight, format: Format, row: LayoutRow) -> bool:
    """Whether leaving this layer dense is what lets vLLM load the model. Experts are too much of a model for that."""
    is_meant = format.block == _BLOCK and FACTS in row.runtimes and model.loaders[FACTS].is_known
    return is_meant and _ends_inside_a_block(model, weight, format) and not experts_module(weight.layer)


def _misfits_w4a8(layer: Layer) -> bool:
    if layer.format.name != "int4" or layer.scheme.activations != "fp8-channel":
        return False
    multiple = 256 if is_expert(layer) else 128
    return layer.format.block != (1, 128) or any(size % multiple for size in layer.weight.matrix_shape)


def _is_asymmetric_w4a8(layer: Layer) -> bool:
    return layer.format.zero_point and layer.scheme.activations == "fp8-channel"


def _quantizes_a_dense_module(subject: Loadable) -> bool:
    for layer in subject.kinds:
        place = subject.model.loaders[FACTS].place(layer.weight.layer)
        is_widened = layer.weight.layer.endswith(".indexer.wk") and layer.format.element.name == "e4m3"
        if place and place.kind == DENSE and not is_widened and not subject.model.is_draft(layer.weight.name):
            return True
    return False


def _lacks_nvfp4_keys(subject: Loadable) -> bool:
    own, keys = subject.config.get("quantization"), {"kv_cache_quant_algo", "group_size", "exclude_modules"}
    return isinstance(own, dict) and own.get("quant_algo") == "NVFP4" and not keys <= own.keys()


def _catch_all_wins(subject: Loadable) -> bool:
    usual = subject.stored_config and subject.stored_config.usual
    if not usual:
        return False
    fused = (layer.format for layer in subject.kinds if fused_group(layer.weight.layer) != layer.weight.layer)
    return any((own.element, own.block) != (usual.format.element, usual.format.block) for own in fused)


_RULES: list[Rule | ModelRule] = [
    Rule(_COMPRESSED, (), "has no method for experts in this format with these activations", _lacks_expert_method),
    ModelRule(_FP8_BLOCKS, "refuses FP8 blocks that end inside a fused layer", _splits_a_block, _CAVEAT),
    ModelRule(
        (), "misorders the rows of consolidated queries and keys in this format; use fp8", misorders_rows, _CAVEAT
    ),
    ModelRule((), "always builds some layers dense that are quantized here", _quantizes_a_dense_module, _CAVEAT),
    Rule(
        _FP8_BLOCKS,
        ("fp8-block",),
        "has kernels for 128x128 blocks only",
        lambda layer: layer.format.block != _BLOCK,
        unless=_runs_blocks_as_mxfp8,
    ),
    Rule(_COMPRESSED, (), "needs groups and multiples of 128 in W4A8, and of 256 in experts", _misfits_w4a8),
    Rule(_COMPRESSED, ("int4",), "takes no zero points with FP8 activations", _is_asymmetric_w4a8),
    Rule(_GPTQ, (), "may refuse a short last group", has_partial_blocks, WARNING),
    Rule(_INTEGERS, (), "takes groups of 32, 64 or 128 only", has_unusual_groups),
    *FP8_CONFIG_RULES,
    ModelRule(
        _FP8,
        "copies these exponent bytes into float32 by value",
        lambda subject: block_layers(subject) and any(layer.scale_dtype == "U8" for layer in subject.kinds),
    ),
    Rule(_GPTQ, (), "takes only symmetric GPTQ; convert to awq instead", lambda layer: layer.format.zero_point),
    Rule(_GPTQ, (), "refuses reordered groups (desc_act)", lambda layer: layer.is_reordered),
    Rule(_GPTQ, (), "takes GPTQ in 4 or 8 bits only", lambda layer: layer.format.element.bits < 4),
    Rule(_MODELOPT, ("fp8-channel",), "has no per-channel FP8 for experts in this layout", is_expert),
    Rule(
        _MODELOPT,
        ("fp8-block",),
        "may refuse FP8 blocks for experts in this layout",
        is_expert,
        WARNING,
    ),
    Rule(_MODELOPT, ("mxfp4",), "has no MXFP4 in this layout; use compressed-tensors"),
    ModelRule(
        _MODELOPT,
        "needs kv_cache_quant_algo, group_size and exclude_modules in hf_quant_config.json, even where null",
        _lacks_nvfp4_keys,
    ),
    ModelRule(_COMPRESSED, "gives fused layers the catch-all group's scheme", _catch_all_wins),
]
_NEEDS = (
    Needs(75),
    Needs(80, _MODELOPT, ("fp8-channel", "fp8-tensor", "fp8-block", "mxfp8")),
    Needs(80, (*_COMPRESSED, "gpt-oss"), ("mxfp4",)),
    Needs(90, _COMPRESSED, ("int4",), ("fp8-channel",), newest=90),
)
VLLM = Runtime("vLLM", _RULES, needs=_NEEDS, is_judged=True, reads_params=True, serves_diffusion=False, unserved=T5)
