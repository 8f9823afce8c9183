"""fbgemm's FP8 as transformers stores it. fbgemm's own kernels need a GPU, so torch stands in for them."""

import numpy as np
import pytest
import torch
import transformers
from every_command import assert_every_command_works
from transformers.integrations import fbgemm_fp8

import narrowcast as nc

from support import LAYER, llama_config, relative_error, save, save_llama, stored, to_numpy, to_torch, weight

CONFIG = transformers.FbgemmFp8Config(modules_to_not_convert=["lm_head"]).to_dict()


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    def by_rows(values, *_, **__):
        scales = values.float().abs().amax(1) / 448
        return (values / scales[:, None]).to(torch.float8_e4m3fn), scales

    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", by_rows, raising=False)
    monkeypatch.setattr(fbgemm_fp8, "_is_torch_xpu_available", True)  # where it multiplies with torch._scaled_mm


def quantized(module, name, dense):
    parts = fbgemm_fp8.FbgemmFp8Quantize(None).convert({name: [to_torch(dense)]}, module)
    module.load_state_dict(parts, strict=False)
    return {key: to_numpy(part) for key, part in parts.items()}


def fbgemm_llama(folder):
    source = save_llama(folder / "src")
    tensors, expected = stored(source), {}
    for name in [name for name in tensors if "_proj" in name]:
        rows, cols = tensors[name].shape
        layer = fbgemm_fp8.FbgemmFp8Linear(cols, rows, bias=False).requires_grad_(False)
        parts = quantized(layer, "weight", tensors[name]) | {"input_scale_ub": np.float32([1200])}
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        expected[name] = (layer(448 * torch.eye(cols)) / 448).T.numpy()
    return source, save(folder / "theirs", tensors, config=llama_config(quantization_config=CONFIG)), expected


def test_every_command(tmp_path):
    assert_every_command_works(*fbgemm_llama(tmp_path), "fbgemm-fp8", "compressed-tensors")
    report = nc.convert_checkpoint(tmp_path / "theirs", tmp_path / "again", "compressed-tensors")
    assert "input_scale_ub" in str(report["warnings"])


def test_llama_4s_stacks(tmp_path):
    config = transformers.Llama4TextConfig(num_local_experts=2, hidden_size=128, intermediate_size=128)
    module, prefix = (
        fbgemm_fp8.FbgemmFp8Llama4TextExperts(config).requires_grad_(False),
        f"{LAYER}feed_forward.experts.",
    )
    dense = {"gate_up_proj": weight(2, 128, 256), "down_proj": weight(2, 128, 128, seed=1)}
    tensors = {prefix + key: part for name in dense for key, part in quantized(module, name, dense[name]).items()}
    theirs = save(tmp_path / "theirs", tensors, config={"model_type": "llama4_text", "quantization_config": CONFIG})
    nc.convert_checkpoint(theirs, tmp_path / "moved", "compressed-tensors")
    for folder in (theirs, tmp_path / "moved"):
        nc.dequantize_checkpoint(folder, out := tmp_path / f"{folder.name}-dense", dtype="float32")
        for name, values in dense.items():
            assert relative_error(stored(out)[prefix + name], values) < 0.03
