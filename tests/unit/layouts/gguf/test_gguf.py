"""What the GGUF layout refuses or warns of, and its row order."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, decoded, llama_config, llama_tensors, save, save_llama, weight

K = LAYER + "self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, "the architecture 'falcon'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' RoPE scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, "beta_fast = 8"),
        ({"num_key_value_heads": 1}, "k_proj.weight: .* declares 1 rotary heads"),
        ({"num_attention_heads": "two"}, "num_attention_heads"),
    ],
)
def test_a_model_that_llama_cpp_would_misread_is_refused(changes, message, tmp_path):
    source = save(tmp_path / "in", llama_tensors(), config=llama_config(**changes))
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.extra.weight": weight(4)}, "model.extra.weight: llama.cpp's llama model has no such tensor"),
        ({K: np.where(np.arange(128)[:, None] == 65, np.nan, weight(128, 128, dtype="f4"))}, r"k_proj.*\[65, 0\]"),
    ],
)
def test_errors_speak_of_the_source(tensors, message, tmp_path):
    source = save(tmp_path / "in", llama_tensors() | tensors, config=llama_config())
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")


def test_warnings(tmp_path):
    tensors = {name: value for name, value in llama_tensors().items() if name != "lm_head.weight"}
    source = save(tmp_path / "in", tensors, config=llama_config(model_type="mistral", sliding_window=16))
    warnings = " ".join(nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q4_0")["warnings"])
    assert all(text in warnings for text in ("no tokenizer", "beyond 16 tokens", "no lm_head.weight"))


BYTES = {"type": "ByteLevel", "add_prefix_space": False}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "this pre-tokenizer"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, "this pre-tokenizer"),
        ({"normalizer": {"type": "Lowercase"}}, "this normalizer"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "this Unigram tokenizer"),
        ({"model": {"vocab": {"a": 64}}}, "ids up to 64, but its embedding has 64 rows"),
        ({"model": 3}, "not a valid tokenizer"),
    ],
)
def test_a_tokenizer_is_never_guessed(changes, message, tmp_path):
    source = save_llama(tmp_path / "in")
    (source / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}, "pre_tokenizer": BYTES} | changes))
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    source = save_llama(tmp_path / "in")
    (source / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(nc.NarrowcastError, match=r"tokenizer\.model: It is not a SentencePiece model"):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")


@pytest.mark.parametrize("out", ["folder", "a.gguf"])
def test_a_base_model_keeps_its_names_and_config(out, tmp_path):
    tensors = {name.removeprefix("model."): value for name, value in llama_tensors().items()}
    config = llama_config(model_type="mistral", architectures=["MistralModel"])
    nc.quantize_checkpoint(save(tmp_path / "in", tensors, config=config), tmp_path / out, "q8_0", layout="gguf")
    nc.dequantize_checkpoint(tmp_path / out, tmp_path / "back")
    assert decoded(tmp_path / "back").keys() == tensors.keys()
    assert json.loads((tmp_path / "back/config.json").read_text()) == config


@pytest.mark.parametrize("first", ["fp8-block", "nvfp4", "q4_0"])
def test_a_quantized_source_is_reordered_too(first, tmp_path):
    middle = tmp_path / "middle"
    layout = "gguf" if first == "q4_0" else "compressed-tensors"
    nc.quantize_checkpoint(save_llama(tmp_path / "in", hidden=384), middle, first, layout=layout)
    nc.quantize_checkpoint(middle, tmp_path / "a.gguf", "q8_0")
    expected = nc.quantize(decoded(middle)[K], "q8_0").dequantize()
    np.testing.assert_array_equal(decoded(tmp_path / "a.gguf")[K], expected)


@pytest.mark.parametrize(
    ("model_type", "tensors", "message"),
    [("qwen2", {}, "ignores in qwen2"), ("llama", {LAYER + "mlp.up_proj.bias": weight(256)}, "up_proj.*the bias too")],
)
def test_nvfp4_is_refused_where_llama_cpp_misapplies_its_scale(model_type, tensors, message, tmp_path):
    source = save(tmp_path / "in", llama_tensors() | tensors, config=llama_config(model_type=model_type))
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "nvfp4")
    nc.quantize_checkpoint(source, tmp_path / "a.gguf", "nvfp4", skip="*.mlp.*")
    assert nc.open_checkpoint(tmp_path / "a.gguf")[K].format.name == "nvfp4"
