"""GGUF files, judged by the gguf package and by transformers' loader."""

import json

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import narrowcast as nc

from support import FIXTURES, LAYER, decoded, llama_config, llama_tensors, needs_shared, save, stored, weight

ENDS = ["embed_tokens", "lm_head"]  # which llama.cpp's presets quantize too
FORMATS = ("q8_0", "q4_0", "mxfp4", "nvfp4")
TYPES = gguf.GGMLQuantizationType
K = LAYER + "self_attn.k_proj.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5}}),
    "other factors": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 64, "sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 128}),
}


def write(path, architecture, tensors, metadata=()):
    """Each tensor is an array, or bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def tiny_model(folder, kind, options):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 64, "max_position_embeddings": 16384}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **json.loads(json.dumps(options))))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(48)[None]).logits


@needs_shared
@pytest.mark.parametrize("format", FORMATS[:3])
def test_fixture(format, tmp_path):
    folder = FIXTURES / f"llama/gguf-{format}"
    nc.dequantize_checkpoint(folder, tmp_path / "out", dtype="float32")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    for name, expected in stored(folder.with_name(f"{folder.name}.expected.safetensors")).items():
        np.testing.assert_array_equal(decoded(folder)[name], expected)
        np.testing.assert_array_equal(model.state_dict()[name].numpy(), expected)


@pytest.mark.parametrize("kind", list(gguf.quants._type_traits), ids=lambda kind: kind.name)
def test_every_type_decodes_as_in_the_package(kind, tmp_path):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (8192, size), np.uint8)
    with np.errstate(all="ignore"):
        sound = np.abs(gguf.dequantize(blocks, kind)).max(axis=1) < 1e30
    if kind == TYPES.NVFP4:  # llama.cpp and the package disagree on this scale, which nothing writes
        sound &= (blocks[:, :4] != 0xFF).all(axis=1)
    blocks = blocks[sound][: 8 * 512 // values].reshape(8, -1)
    sizes = {"embedding_length": 512, "feed_forward_length": 8, "block_count": 1, "attention.head_count": 2}
    metadata = {f"llama.{key}": value for key, value in (sizes | {"attention.key_length": 4}).items()}
    path = write(tmp_path / "a.gguf", "llama", {"blk.0.attn_k.weight": (blocks, kind)}, metadata)
    expected = gguf.dequantize(blocks, kind)[[0, 2, 1, 3, 4, 6, 5, 7]]
    np.testing.assert_array_equal(decoded(path)[K], expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_package_decodes_what_we_write(format, tmp_path):
    source = save(tmp_path / "in", llama_tensors(), config=llama_config(model_type="qwen3", head_dim=64))
    nc.quantize_checkpoint(source, tmp_path / "a.gguf", format, skip=ENDS)
    theirs, names = tensors_of(tmp_path / "a.gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    rounded = {}
    for fused in (["q", "k", "v"], ["o"], ["gate", "up"], ["down"]):  # each group has one tensor scale
        ends = tuple(f".{part}_proj.weight" for part in fused)
        group = {name: value for name, value in llama_tensors().items() if name.endswith(ends)}
        values = nc.quantize(np.vstack(list(group.values())), format).dequantize()
        rounded |= zip(group, np.split(values, len(fused)), strict=True)
    for name, original in llama_tensors().items():
        tensor = theirs[names.get_name(name, [".weight"])]
        kind = format.upper() if "proj" in name else "BF16" if original.ndim > 1 else "F32"
        assert tensor.tensor_type.name == kind
        scale = theirs.get(tensor.name.replace(".weight", ".scale"))
        expected = rounded.get(name, original.astype(np.float32))
        # llama.cpp applies the tensor scale last, which may round the other way.
        actual = values_of(tensor) * (scale.data if scale else 1)
        np.testing.assert_allclose(actual, expected, rtol=2**-22 if scale else 0)
        np.testing.assert_array_equal(decoded(tmp_path / "a.gguf")[name], expected)


@pytest.mark.parametrize("format", FORMATS)
def test_codes_and_scales_follow_the_rotary_order(format, tmp_path):
    """One head of four rows, each with a scale of its own. Qwen3 keeps the order, so it shows the bytes unmoved."""
    tensors = llama_tensors() | {K: weight(4, 128, dtype=np.float32) * np.float32([[1], [4], [16], [64]])}
    tensors[LAYER + "self_attn.q_proj.weight"] = weight(8, 128)
    paths = {kind: tmp_path / f"{kind}.gguf" for kind in ("llama", "qwen3")}
    for kind, path in paths.items():
        config = llama_config(model_type=kind, head_dim=4, num_key_value_heads=1)
        nc.quantize_checkpoint(save(tmp_path / kind, tensors, config=config), path, format)
    moved, unmoved = (tensors_of(path)["blk.0.attn_k.weight"].data for path in paths.values())
    assert len({row[:2].tobytes() for row in unmoved}) == 4
    np.testing.assert_array_equal(moved, unmoved[[0, 2, 1, 3]])
    back, direct = nc.open_checkpoint(paths["llama"])[K], nc.quantize(tensors[K], format)
    assert (back.codes.tobytes(), back.scales.tobytes()) == (direct.codes.tobytes(), direct.scales.tobytes())


@pytest.mark.parametrize(
    ("model", "format"), [("mistral", "q4_0"), ("mistral", "mxfp4"), ("qwen2", "q8_0"), ("qwen3", "q8_0")]
)
def test_transformers_loads_what_we_write(model, format, tmp_path):
    expected = tiny_model(tmp_path / "in", *MODELS[model])
    nc.quantize_checkpoint(tmp_path / "in", tmp_path / "a.gguf", format, skip=ENDS)
    for name, parameter in expected.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data = torch.from_numpy(nc.quantize(parameter.data, format).dequantize())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf", dtype=torch.float32)
    torch.testing.assert_close(logits(loaded), logits(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_the_config_is_rebuilt_from_metadata_alone(model, tmp_path):
    expected = tiny_model(tmp_path / "in", *MODELS[model])
    nc.quantize_checkpoint(tmp_path / "in", tmp_path / "gguf", "q8_0", layout="gguf", skip=ENDS)
    nc.dequantize_checkpoint(tmp_path / "gguf/model.gguf", tmp_path / "out")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    for name, parameter in expected.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data = torch.from_numpy(nc.quantize(parameter.data, "q8_0").dequantize())
    torch.testing.assert_close(logits(loaded), logits(expected), atol=1e-3, rtol=0)
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, expected.model.rotary_emb.inv_freq, atol=0, rtol=1e-5)


def test_a_diffusion_model_is_written_for_comfyui(tmp_path):
    expected = {
        "blocks.0.self_attn.q.weight": ((64, 64), "Q8_0"),
        "blocks.0.self_attn.q.bias": ((64,), "F32"),
        "blocks.0.modulation": ((1, 6, 256), "F32"),
        "patch_embedding.weight": ((64, 16, 1, 2, 2), "F32"),
        "text_embedding.0.weight": ((64, 64), "BF16"),
        "head.head.weight": ((16, 64), "F32"),
    }
    source = save(tmp_path / "in", {name: weight(*shape) for name, (shape, _) in expected.items()})
    nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")
    theirs, ours = tensors_of(tmp_path / "a.gguf"), decoded(tmp_path / "a.gguf")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["general.architecture"].contents() == "wan"
    assert {name: (tuple(t.shape[::-1]), t.tensor_type.name) for name, t in theirs.items()} == expected
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(values_of(tensor), ours[name])
        np.testing.assert_allclose(ours[name], weight(*expected[name][0]).astype(np.float32), atol=2e-3)
    with pytest.raises(nc.NarrowcastError, match="ComfyUI-GGUF would ignore NVFP4's tensor scales"):
        nc.quantize_checkpoint(source, tmp_path / "b.gguf", "nvfp4")


def test_comfyui_shapes_are_restored(tmp_path):
    blocks = gguf.quantize(weight(9, 256, dtype=np.float32), TYPES.Q8_0)
    shapes = {"conv.weight": [16, 16, 3, 3], "linear.weight": [48, 48]}
    metadata = {f"comfy.gguf.orig_shape.{name}": shape for name, shape in shapes.items()}
    path = write(tmp_path / "a.gguf", "sdxl", dict.fromkeys(shapes, (blocks, TYPES.Q8_0)), metadata)
    nc.dequantize_checkpoint(path, tmp_path / "out", dtype="float32")
    for name, shape in shapes.items():
        np.testing.assert_array_equal(
            stored(tmp_path / "out")[name], gguf.dequantize(blocks, TYPES.Q8_0).reshape(shape)
        )


def test_another_architecture_keeps_its_names_and_says_so(tmp_path):
    path = write(tmp_path / "a.gguf", "falcon", {"output_norm.weight": np.ones(4, np.float32)})
    assert list(nc.open_checkpoint(path)) == ["output_norm.weight"]
    for document in (nc.inspect_checkpoint(path), nc.dequantize_checkpoint(path, tmp_path / "out")):
        assert "no map of names for the architecture 'falcon'" in " ".join(document["warnings"])


def test_a_setting_left_out_of_the_config_is_named(tmp_path):
    sizes = {"embedding_length": 4, "feed_forward_length": 8, "block_count": 1, "attention.head_count": 2}
    metadata = {f"qwen2.{key}": value for key, value in (sizes | {"rope.scaling.yarn_beta_fast": 8.0}).items()}
    path = write(tmp_path / "a.gguf", "qwen2", {"output_norm.weight": np.ones(4, np.float32)}, metadata)
    assert "yarn_beta_fast" in " ".join(nc.inspect_checkpoint(path)["warnings"])


def test_the_tokenizer_is_written_and_survives_a_gguf_source(tmp_path):
    source = save(tmp_path / "in", llama_tensors(), config=llama_config())
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [{"id": 3, "content": "<end>", "special": True}, {"id": 4, "content": "<think>"}],
    }
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": "old"}))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")
    nc.quantize_checkpoint(tmp_path / "a.gguf", tmp_path / "b.gguf", "q4_0")
    for name in ("a.gguf", "b.gguf"):
        fields = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / name).fields.items()}
        assert fields["tokenizer.ggml.tokens"][:6] == ["a", "b", "ab", "<end>", "<think>", "[PAD5]"]
        kinds = [gguf.TokenType(kind).name for kind in fields["tokenizer.ggml.token_type"]]
        assert kinds == ["NORMAL"] * 3 + ["CONTROL", "USER_DEFINED"] + ["UNUSED"] * 59
        assert (fields["tokenizer.ggml.merges"], fields["tokenizer.ggml.eos_token_id"]) == (["a b"], 3)
        assert fields["tokenizer.chat_template"] == "{{ messages }}"
