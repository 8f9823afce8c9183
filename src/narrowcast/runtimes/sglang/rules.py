"""All that it fails on."""

from narrowcast.findings import WARNING
from narrowcast.runtimes.hardware import Needs
from narrowcast.runtimes.rules.servers import FP8_CONFIG_RULES, block_layers, has_unusual_groups
from narrowcast.runtimes.rules.transformers import T5
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks, is_expert
from narrowcast.runtimes.sglang.architectures import (
    ARCHITECTURES,
    AUTO_ROUND,
    AWQ,
    COMPRESSED,
    FP8,
    GPTQ,
    MODELOPT,
    kind_of,
)
from narrowcast.runtimes.sglang.lookups import LOOKUPS, misread_module
from narrowcast.runtimes.sglang.quirks import (
    NamingRule,
    are_integer_experts_of,
    breaks_the_indexer,
    cannot_be_absorbed,
    has_partial_mixer,
    is_dense_in_qwen3_next,
    is_left_unordered,
    is_never_quantized,
    layer_rule,
    loses_block_scales,
    stack_beside_single_experts,
    unlike_shared_expert,
)
from narrowcast.runtimes.sglang.schemes import (
    are_integer_experts_in_a_mix,
    is_fused_static_int8,
    is_mix_without_nvfp4,
    lacks_expert_scheme,
    lacks_linear_scheme,
    lacks_marlin_type,
    misfits_marlin,
    splits_a_block,
)

_BLOCKS = ("fp8-block",)
_RULES: list[Rule | ModelRule] = [
    NamingRule(
        tuple(LOOKUPS),
        "looks up a module under a name for which the config gives the wrong format, or none",
        misread_module,
        "runtime-config",
    ),
    layer_rule((), "always builds some layers dense that are quantized here", is_never_quantized),
    layer_rule(FP8, "drops this layout's block scales in Llama's loader; use compressed-tensors", loses_block_scales),
    layer_rule((), "reorders Llama 4's query and key rows, but not their scales or packed codes", is_left_unordered),
    ModelRule(
        (),
        "drops the experts of a text-only Llama 4",
        lambda subject: kind_of(subject) == "llama4_text",
        "runtime-caveat",
    ),
    layer_rule((), "cannot decode kv_b_proj from 4-bit floats or GPTQ's packing; skip it", cannot_be_absorbed),
    layer_rule((), "takes this indexer's key layer only dense or in FP8 blocks", breaks_the_indexer),
    layer_rule(MODELOPT, "builds Qwen3-Next's q, k and v dense in NVFP4; skip them", is_dense_in_qwen3_next),
    layer_rule(FP8, "refuses partial blocks down a Mamba input layer", has_partial_mixer),
    layer_rule(COMPRESSED, "takes integer experts only with a gate", are_integer_experts_of("nemotron_h")),
    layer_rule(
        GPTQ + AWQ + AUTO_ROUND,
        "may misread integer experts that have no gate",
        are_integer_experts_of("nemotron_h"),
        WARNING,
    ),
    layer_rule(
        AWQ + AUTO_ROUND,
        "has no kernel for experts with GELU in this layout",
        are_integer_experts_of("gemma4", "gemma4_text"),
    ),
    NamingRule((), "drops single experts where other blocks have dense stacks", stack_beside_single_experts),
    NamingRule(
        (),
        "needs --disable-shared-experts-fusion for a shared expert that is stored unlike the routed ones",
        unlike_shared_expert,
        severity=WARNING,
    ),
    Rule(COMPRESSED, (), "has no linear method for this format with these activations", lacks_linear_scheme),
    layer_rule(COMPRESSED, "has no method for experts in this format with these activations", lacks_expert_scheme),
    Rule(
        COMPRESSED,
        (),
        "loads the zero points of experts transposed; use --layout awq",
        lambda layer: is_expert(layer) and layer.format.zero_point,
    ),
    layer_rule(COMPRESSED, "takes packed integer experts only if all is so packed", are_integer_experts_in_a_mix),
    Rule(COMPRESSED, (), "has room for only one static INT8 input scale in a fused layer", is_fused_static_int8),
    # With unequal scales, it encodes the members of a fused layer again, and as FP8.
    Rule(COMPRESSED, ("int8-tensor",), "may misread INT8 with one scale per tensor", severity=WARNING),
    Rule(COMPRESSED + GPTQ + AUTO_ROUND, (), "takes groups of 32, 64 or 128 only", has_unusual_groups),
    Rule(AWQ, (), "takes unusual groups only with --dtype float16, and not in experts", has_unusual_groups, WARNING),
    Rule(GPTQ + AUTO_ROUND, (), "takes only symmetric GPTQ in 4 or 8 bits", lacks_marlin_type),
    Rule(GPTQ + AWQ + AUTO_ROUND, (), "refuses a short last group", has_partial_blocks),
    NamingRule(COMPRESSED + GPTQ + AUTO_ROUND, "has no integer kernel for some layers' shapes", misfits_marlin),
    Rule(COMPRESSED + FP8, _BLOCKS, "refuses partial blocks across, or down a fused layer", splits_a_block),
    Rule(
        COMPRESSED + FP8,
        _BLOCKS,
        "may have no kernel for blocks of this width",
        lambda layer: layer.format.block[1] not in (32, 64, 128),
        WARNING,
    ),
    ModelRule(MODELOPT, "takes a mix only if some of it is NVFP4", is_mix_without_nvfp4),
    *FP8_CONFIG_RULES,
    ModelRule(
        FP8,
        "copies these exponent bytes into float32 by value",
        lambda subject: any(layer.scale_dtype == "U8" for layer in block_layers(subject)),
    ),
]
_NEEDS = (
    Needs(80),
    Needs(89, MODELOPT, ("fp8-channel", "fp8-tensor", "fp8-block")),
    Needs(90, COMPRESSED, ("int4",), ("fp8-channel",)),
    Needs(100, COMPRESSED + FP8, ("mxfp8",)),
)
SGLANG = Runtime(
    "SGLang",
    _RULES,
    needs=_NEEDS,
    version="1.0.1",
    read_for=tuple(ARCHITECTURES),
    reads_params=True,
    serves_diffusion=False,
    unserved=T5,
)
