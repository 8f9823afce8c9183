"""DeepSeek-V4's FP8 layers and FP4 experts mean to us what they mean to transformers."""

import json
import re

import ml_dtypes
import numpy as np
import torch
import transformers

import narrowcast as nc
from narrowcast.torch import load_model

from support import FP8, relative_error, save, stored

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 128, "head_dim": 128}
SIZES |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hash_layers": 0}
SIZES |= {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "compress_ratios": [4, 128]}
SIZES |= {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 4}
SCHEME = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}


def as_published(folder):
    torch.manual_seed(0)
    transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**SIZES)).bfloat16().save_pretrained(
        folder / "bf16"
    )
    tensors, rng = {}, np.random.default_rng(0)
    for name, tensor in stored(folder / "bf16").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        tensors[name] = tensor
        if re.search(r"\.experts\.\d+\.w.\.weight", name):
            tensors[name] = rng.integers(-128, 128, (len(tensor), tensor.shape[1] // 2), np.int8)
            exponents = rng.integers(-8, -5, (len(tensor), tensor.shape[1] // 32))
        elif re.search(r"(attn\.w\w+|wq_b|shared_experts\.w.)\.weight", name):
            tensors[name] = rng.normal(scale=60, size=tensor.shape).astype(FP8)
            exponents = rng.integers(-12, -9, [size // 128 for size in tensor.shape])
        else:
            continue
        tensors[name.replace(".weight", ".scale")] = (2.0**exponents).astype(ml_dtypes.float8_e8m0fnu)
    config = json.loads((folder / "bf16" / "config.json").read_text())
    return save(folder / "source", tensors, config=config | {"expert_dtype": "fp4", "quantization_config": SCHEME})


def test_transformers_decodes_the_same_weights(tmp_path):
    source, tokens = as_published(tmp_path), torch.arange(16)[None]
    assert nc.check_checkpoint(source)["findings"] == []
    nc.dequantize_checkpoint(source, tmp_path / "dense")
    theirs, ours = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (source, tmp_path / "dense"))
    expected = theirs.state_dict()
    for name, tensor in ours.state_dict().items():
        assert torch.equal(tensor.float(), expected[name].float()), name
    with torch.no_grad():
        logits = load_model(source, quantize_activations=False)(tokens).logits
        assert relative_error(logits.float(), ours(tokens).logits.float()) < 0.02
