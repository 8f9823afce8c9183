"""What nvidia-modelopt exports decodes to the weights that it computes with."""

import copy

import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.torch import load_model

from support import decoded, relative_error, stored, to_torch

mtq = pytest.importorskip("modelopt.torch.quantization")
export = pytest.importorskip("modelopt.torch.export")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "llama4": lambda: transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**SIZES, **EXPERTS)),
    "gpt_oss": lambda: transformers.GptOssForCausalLM(transformers.GptOssConfig(**SIZES, **EXPERTS)),
}
TOKENS = torch.arange(64).reshape(2, 32)


def calibrated(kind, *presets):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    model.config.architectures = [type(model).__name__]
    dense, recipe = copy.deepcopy(model), copy.deepcopy(getattr(mtq, f"{presets[0]}_CFG"))
    for more in presets[1:]:
        recipe["quant_cfg"] += getattr(mtq, f"{more}_CFG")["quant_cfg"]
    with torch.no_grad():
        return dense, mtq.quantize(model, recipe, lambda own: own(TOKENS))


def exported(model, folder):
    with torch.no_grad():
        export.export_hf_checkpoint(model, export_dir=folder)
    assert nc.check_checkpoint(folder)["findings"] == []
    return folder


def simulated_weight(layer):
    """What ModelOpt multiplies a layer's inputs by. W4A8 then rounds that to FP8, as its kernels do."""
    quantizer = layer.weight_quantizer
    weight = (quantizer[0] if isinstance(quantizer, torch.nn.Sequential) else quantizer)(layer.weight).detach()
    smoothing = layer.input_quantizer.pre_quant_scale
    return (weight if smoothing is None else weight * smoothing).numpy()


def decoded_stack(tensors, name, preset):
    """By ModelOpt's own decoders, as [expert, in, out]."""
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    codes, scales = to_torch(tensors[name]), to_torch(tensors[f"{name}_weight_scale"])
    if preset.startswith("FP8"):
        return from_quantized_weight(codes, scales.reshape(-1, 1, 1), "fp8", torch.float32)
    if preset.startswith("MXFP8"):
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
    if preset.startswith("NVFP4"):
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
    shape = torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]])
    options = {"block_sizes": {-1: shape[-1] // scales.shape[-1]}}
    if "MXFP4" in preset:
        return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales.reshape(-1, 1), **options)
    outer = to_torch(tensors[f"{name}_weight_scale_2"])
    values = NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, double_scale=outer, **options)
    return values.mT if preset.startswith("NVFP4") else values


@pytest.mark.parametrize(
    "preset",
    [
        "INT8_DEFAULT",
        "INT8_SMOOTHQUANT",
        "INT8_WEIGHT_ONLY",
        "INT4_AWQ",
        "INT4_BLOCKWISE_WEIGHT_ONLY",
        "W4A8_AWQ_BETA",
    ],
)
def test_integers(tmp_path, preset):
    dense, model = calibrated("llama", preset)
    # The exporter moves the other layers' smoothing into their neighbours.
    expected = simulated_weight(model.model.layers[0].mlp.down_proj)
    folder = exported(model, tmp_path / "out")
    np.testing.assert_allclose(decoded(folder)["model.layers.0.mlp.down_proj.weight"], expected, rtol=1e-6)
    with torch.no_grad():
        error = relative_error(load_model(folder)(TOKENS).logits, dense(TOKENS).logits)
    assert error < (0.05 if "INT8" in preset else 0.25)


@pytest.mark.parametrize("kind", ["llama4", "gpt_oss"])
@pytest.mark.parametrize(
    "preset",
    [
        "FP8_DEFAULT",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "NVFP4_DEFAULT",
        "MXFP8_DEFAULT",
        "MXFP4_DEFAULT",
        "W4A8_MXFP4_FP8",
        "W4A8_NVFP4_FP8",
    ],
)
def test_stacked_experts(tmp_path, kind, preset):
    dense, model = calibrated(kind, preset)
    dense.save_pretrained(tmp_path / "source")
    folder = exported(model, tmp_path / "out")
    tensors, ours = stored(folder), decoded(folder)
    stacks = [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert len(stacks) == 2
    for name in stacks:
        np.testing.assert_allclose(ours[name], decoded_stack(tensors, name, preset).numpy(), rtol=1e-6)
    assert nc.diff_checkpoints(tmp_path / "source", folder)["ok"]
    if preset.startswith(("FP8", "NVFP4")):
        nc.convert_checkpoint(folder, tmp_path / "moved", "compressed-tensors")
        assert nc.diff_checkpoints(folder, tmp_path / "moved", exact=True)["ok"]


def test_fp8_blocks_in_a_stack_are_unsupported(tmp_path):
    export.export_hf_checkpoint(calibrated("llama4", "FP8_2D_BLOCKWISE_WEIGHT_ONLY")[1], export_dir=tmp_path)
    with pytest.raises(nc.NarrowcastError, match="FP8 blocks in a stack of experts, which narrowcast cannot read"):
        nc.check_checkpoint(tmp_path)


@pytest.mark.parametrize("presets", [("FP8_DEFAULT", "FP8_AFFINE_KV"), ("NVFP4_DEFAULT", "NVFP4_AFFINE_KV")])
def test_kv_biases_are_neither_weights_nor_dropped_in_silence(tmp_path, presets):
    folder = exported(calibrated("llama", *presets)[1], tmp_path / "out")
    assert "model.layers.0.self_attn.k_proj.k_bias" in stored(folder)
    report = nc.dequantize_checkpoint(folder, tmp_path / "dense")
    assert any("KV-cache tensors" in warning for warning in report["warnings"])
    assert not any(name.endswith("_bias") for name in stored(tmp_path / "dense"))
    with pytest.raises(nc.NarrowcastError, match="k_bias: The compressed-tensors layout has no place"):
        nc.convert_checkpoint(folder, tmp_path / "moved", "compressed-tensors")


def test_a_scale_for_fp8_inputs_is_not_taken_for_nvfp4_ones(tmp_path):
    folder = exported(calibrated("llama", "W4A8_NVFP4_FP8")[1], tmp_path / "out")
    nc.quantize_checkpoint(folder, tmp_path / "again", "nvfp4")
    assert not any("input" in name and "scale" in name for name in stored(tmp_path / "again"))
