"""The values that a loaded vLLM model holds, decoded with vLLM's own reference functions."""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.scalar_type import scalar_types


def needed_parameters(model):
    """All but those that may be absent: KV-cache scales, weight-only NVFP4's input scales, unused expert biases."""
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        drops = getattr(method, "use_a16", False) or getattr(getattr(method, "spec", None), "activation", 1) is None
        no_bias = isinstance(module, RoutedExperts) and not module.moe_config.has_bias
        if not isinstance(method, BaseKVCacheMethod):
            for name, parameter in module.named_parameters(recurse=False):
                optional = (drops and "input_" in name) or (no_bias and name in ("w13_bias", "w2_bias"))
                if parameter.numel() and not optional:
                    yield f"{path}.{name}", parameter


def decode(parts, heights, width):
    """One [out, in] matrix in float32. `heights` are those of the layers that were fused into it."""
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import _unpack_and_dequant_int4_awq
    from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp4_utils, mxfp8_utils, quant_utils
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

    def first(*names):
        return next((parts[name] for name in names if name in parts), None)

    codes, scales = first("weight_packed", "qweight", "weight"), first("weight_scale", "weight_scale_inv", "scales")
    height = sum(heights)
    if scales is None:
        return codes.float()
    if codes.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
        # vLLM keeps one tensor scale for a fused layer, so unequal ones come out wrong here too.
        outer = parts["weight_scale_2"].max() if "weight_scale_2" in parts else 1 / parts["weight_global_scale"].max()
        return dequantize_to_dtype(codes, scales, outer, torch.float32, swizzle=False)
    if codes.dtype == torch.uint8:
        return mxfp4_utils.dequantize_mxfp4_e8m0(codes, scales, torch.float32)
    if codes.dtype == torch.int32:
        if "qweight" in parts and codes.shape == (width, height // 8):
            zeros = parts["qzeros"]
            return _unpack_and_dequant_int4_awq(codes[None], scales[None], zeros[None], True, torch.float32)[0]
        if parts["in_by_out"]:
            codes, scales = codes.T, scales.T
        kind = scalar_types.uint4b8 if codes.shape[1] * 8 == width else scalar_types.uint8b128
        values = quant_utils.unpack_quantized_values_into_int32(codes, kind, 1) - kind.bias
        if (zeros := first("weight_zero_point")) is not None:
            zeros = zeros.T if parts["in_by_out"] else zeros
            zeros = quant_utils.unpack_quantized_values_into_int32(zeros, kind, 0)[: len(values)] - kind.bias
            values = values - zeros.repeat_interleave(width // zeros.shape[1], 1)
        return quant_utils.scaled_dequantize(values, scales)
    if scales.dtype == torch.uint8:
        return mxfp8_utils.dequant_mxfp8_to_bf16(codes, scales).float()
    if scales.numel() == height:
        return quant_utils.scaled_dequantize(codes, scales.reshape(-1, 1))
    if scales.ndim <= 1:
        each = scales.reshape(-1).expand(len(heights)).repeat_interleave(torch.tensor(heights))
        # A layer that was stored fused fills one slot, and vLLM takes the largest.
        return quant_utils.scaled_dequantize(codes, each.nan_to_num(each[0].item())[:, None])
    return fp8_utils.dequant_block_fp8(codes, scales.reshape(scales.shape[0], -1), parts["block"])


def values_of(model):
    """Every parameter as dense values, by vLLM's name for it."""
    found = {name: parameter.data for name, parameter in needed_parameters(model)}
    for path, layer in model.named_modules():
        is_table = isinstance(layer, VocabParallelEmbedding) and any("scale" in name for name in layer._parameters)
        if not (is_table or isinstance(layer, LinearBase | RoutedExperts)) or not layer._parameters.keys() - {"bias"}:
            continue
        own = {name: found.pop(f"{path}.{name}") for name in layer._parameters if f"{path}.{name}" in found}
        found |= {f"{path}.{name}": value for name, value in own.items() if "bias" in name}
        block = getattr(layer, "weight_block_size", None) or (128, 128)
        if is_table:
            parts = own | {"block": block, "in_by_out": "qweight" in own}
            found[f"{path}.weight"] = decode(parts, [layer.num_embeddings_per_partition], layer.embedding_dim)
            continue
        if isinstance(layer, LinearBase):
            heights = getattr(layer, "output_partition_sizes", None) or [layer.output_size]
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            found[f"{path}.weight"] = decode(own | {"block": block, "in_by_out": "qweight" in own}, heights, width)
            continue
        inner, hidden = layer.moe_config.intermediate_size_per_partition, layer.moe_config.hidden_dim
        gated = 2 if layer.moe_config.is_act_and_mul else 1
        for stem, heights, width in (("w13_", [inner] * gated, hidden), ("w2_", [hidden], inner)):
            stacks = {name.removeprefix(stem): value for name, value in own.items() if name.startswith(stem)}
            turned = any(getattr(p, "is_transposed", False) for p in layer.parameters(recurse=False))
            experts = [{name: stack[n] for name, stack in stacks.items()} for n in range(layer.local_num_experts)]
            found[f"{path}.{stem}weight"] = torch.stack(
                [decode(parts | {"block": block, "in_by_out": turned}, heights, width) for parts in experts]
            )
    return found
