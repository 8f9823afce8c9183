"""Layers that AutoAWQ's and GPTQModel's own code packed."""

import importlib

import numpy as np
import pytest
import torch
import transformers
from every_command import assert_every_command_works, assert_values

import narrowcast as nc
from narrowcast.torch import load_model

from support import llama_config, relative_error, save, save_llama, stored, to_numpy, weight

pytestmark = pytest.mark.filterwarnings("ignore")


def producer(module):
    pytest.importorskip(package := module.partition(".")[0], reason=f"{package} is not installed")
    return importlib.import_module(module)


def on_a_grid(dense, bits, size, is_symmetric):
    """A linear layer whose weight is exactly on the grid, and that grid's scales and zero points as [out, groups]."""
    highest, groups = 2**bits - 1, torch.from_numpy(dense.astype(np.float32)).view(len(dense), -1, size)
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((2 * torch.maximum(high, -low) if is_symmetric else high - low) / highest).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(0, highest)
    layer = torch.nn.Linear(*dense.shape[::-1], bias=False)
    layer.weight.data = ((((groups / scales).round() + zeros).clamp(0, highest) - zeros) * scales).view(dense.shape)
    return layer, scales[..., 0], zeros[..., 0]


def packed_llama(folder, pack, config):
    source = save_llama(folder / "src")
    tensors, expected = stored(source), {}
    for name in [name for name in tensors if "_proj" in name]:
        parts, expected[name] = pack(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: to_numpy(part) for key, part in parts.items()}
    return source, save(folder / "theirs", tensors, config=llama_config(quantization_config=config)), expected


def by_autoawq(version, size):
    """It has no decoder for these on a CPU, so the values are those that it was given to pack."""
    kind = {"gemv": "GEMV", "gemv_fast": "GEMVFast", "marlin": "Marlin"}[version]
    module = getattr(producer("awq.modules.linear"), f"WQLinear_{kind}")

    def pack(dense):
        width = size if size > 0 else dense.shape[1]
        layer, scales, zeros = on_a_grid(dense, 4, width, version == "marlin")
        packed = module.from_linear(layer, 4, width, scales=scales, zeros=None if version == "marlin" else zeros)
        return packed.state_dict(), layer.weight.detach().numpy()

    return pack


@pytest.mark.parametrize(
    ("version", "size"),
    [
        *((version, size) for version in ("gemv", "gemv_fast") for size in (32, 64, 128)),
        ("marlin", 128),
        ("marlin", -1),
    ],
)
def test_autoawqs_packings(tmp_path, version, size):
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": version}
    config["zero_point"] = version != "marlin"
    assert_every_command_works(*packed_llama(tmp_path, by_autoawq(version, size), config), "awq", "awq")


@pytest.mark.parametrize("version", ["gemv", "gemv_fast"])
def test_slabs_of_a_large_layer(tmp_path, version):
    parts, values = by_autoawq(version, 64)(weight(1032, 1088))
    config = {"quantization_config": {"quant_method": "awq", "group_size": 64, "version": version}}
    theirs = save(tmp_path / "theirs", {f"a.{key}": to_numpy(part) for key, part in parts.items()}, config=config)
    nc.dequantize_checkpoint(theirs, tmp_path / "out", dtype="float32", max_memory="1MB")
    assert_values(tmp_path / "out", {"a.weight": values})


@pytest.mark.parametrize(
    "label", [{"is_marlin_format": True}, {"checkpoint_format": "marlin"}, {"quant_method": "marlin"}]
)
def test_marlin_under_its_authors_names(tmp_path, label):
    def pack(dense):
        parts, values = by_autoawq("marlin", 128)(dense)
        return {"B": parts["qweight"], "s": parts["scales"], "workspace": torch.zeros(16, dtype=torch.int32)}, values

    config = {"quant_method": "gptq", "group_size": 128} | label
    assert_every_command_works(*packed_llama(tmp_path, pack, config), "gptq", "gptq")


def test_llm_awq(tmp_path):
    kind = producer("gptqmodel.nn_modules.qlinear.gemv_fast_awq").LLMAwqLinear

    def pack(dense):
        layer, scales, zeros = on_a_grid(dense, 4, 128, False)
        packed = kind.__new__(kind)  # its constructor asks for a GPU
        torch.nn.Module.__init__(packed)
        vars(packed).update(bits=4, group_size=128, in_features=dense.shape[1], pack_factor=8)
        packed.pack(layer, scales, zeros)
        return packed.state_dict(), layer.weight.detach().numpy()

    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv", "backend": "llm-awq"}
    assert_every_command_works(*packed_llama(tmp_path, pack, config), "awq", "awq")


def by_gptqmodel(config, change_zeros=lambda zeros: None, kind="TorchLinear"):
    """It packs, lowers the zero points as it does to save them, and decodes what it loads again."""
    versions, module = producer("gptqmodel.utils.model"), getattr(producer("gptqmodel.nn_modules.qlinear.torch"), kind)

    def pack(dense):
        (rows, cols), bits, words = dense.shape, config.bits, config.pack_dtype
        layer, scales, zeros = on_a_grid(dense, bits, 32, config.sym)
        change_zeros(zeros)
        packed = module(bits, 32, config.sym, False, cols, rows, pack_dtype=words, format=config.format)
        if kind == "TorchQuantEmbeddings":
            layer = torch.nn.Embedding.from_pretrained(layer.weight.T)
        packed.pack_original(layer, scales, zeros, packed.g_idx)
        if config.format == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(packed, config)
        parts = {key: part.clone() for key, part in packed.state_dict().items()}
        if config.format == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(packed, bits, words)
        packed.scales = packed.scales.float()
        return parts, packed.dequantize_weight().T.numpy()

    return pack


def gptqmodel_config(**settings):
    config = producer("gptqmodel").QuantizeConfig(group_size=32, offload_to_disk=False, **settings)
    config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
    return config


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(
    ("format", "bits", "words"),
    [
        *((format, bits, "int32") for format in ("gptq", "gptq_v2", "gptq_p") for bits in range(2, 9)),
        *((format, bits, words) for format in ("gptq", "gptq_v2") for bits in (2, 4, 8) for words in ("int8", "int16")),
    ],
)
def test_gptqmodels_widths_and_words(tmp_path, format, bits, words, sym):
    def with_a_zero_of_0(zeros):
        zeros[1::5, 0] *= sym

    config = gptqmodel_config(bits=bits, sym=sym, format=format, pack_dtype=getattr(torch, words))
    parts, values = by_gptqmodel(config, with_a_zero_of_0)(weight(64, 96))
    tensors = {f"a.{key}": to_numpy(part) for key, part in parts.items()}
    theirs = save(tmp_path / "theirs", tensors, config={"quantization_config": config.to_dict()})
    assert_values(theirs, {"a.weight": values})


@pytest.mark.parametrize(
    ("settings", "target"), [({"sym": False}, "awq"), ({"pack_dtype": torch.int16}, "gptq"), ({"bits": 5}, None)]
)
def test_every_command_takes_gptqmodels(tmp_path, settings, target):
    config = gptqmodel_config(**settings)
    assert_every_command_works(*packed_llama(tmp_path, by_gptqmodel(config), config.to_dict()), "gptq", target)


def test_gptqmodels_token_table(tmp_path):
    config = gptqmodel_config()
    parts, values = by_gptqmodel(config, kind="TorchQuantEmbeddings")(weight(64, 96))
    tensors = {f"model.embed_tokens.{key}": to_numpy(part) for key, part in parts.items()}
    theirs = save(tmp_path / "theirs", tensors, config={"quantization_config": config.to_dict()})
    nc.dequantize_checkpoint(theirs, tmp_path / "out", dtype="float32")
    np.testing.assert_array_equal(stored(tmp_path / "out")["model.embed_tokens.weight"], values.T)


@pytest.mark.parametrize(("packed", "dense"), [("c_proj", "c_fc"), ("c_fc", "c_proj")])
def test_a_model_with_scaled_activations_computes_as_autoawqs_does(tmp_path, packed, dense):
    scaling, gemm = producer("awq.quantize.scale"), producer("awq.modules.linear").WQLinear_GEMM
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Starcoder2Config(**sizes, num_hidden_layers=1, vocab_size=64, use_bias=False)
    model, tokens = transformers.Starcoder2ForCausalLM(config).eval(), torch.arange(8)[None]
    mlp = model.model.layers[0].mlp
    mlp.act = torch.nn.GELU("tanh")
    scaling.apply_scale(mlp, [("act", ["c_proj"], torch.linspace(0.25, 4, 128))])
    layer, scales, zeros = on_a_grid(getattr(mlp, packed).weight.detach().numpy(), 4, 128, False)
    setattr(mlp, packed, layer)
    wanted = model(tokens).logits.detach()
    setattr(mlp, packed, gemm.from_linear(layer, 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()))
    model.config.quantization_config = {"quant_method": "awq", "modules_to_not_convert": ["self_attn", dense]}
    model.save_pretrained(theirs := tmp_path / "theirs")

    nc.dequantize_checkpoint(theirs, tmp_path / "dense", dtype="float32")
    for ours in (load_model(theirs), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")):
        assert relative_error(ours(tokens).logits.detach(), wanted) < 1e-4
