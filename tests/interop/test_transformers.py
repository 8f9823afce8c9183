"""transformers, with compressed-tensors, loads what we write and holds the weights that we decode."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast as nc

from support import (
    BF16,
    FIXTURES,
    SMOLLM2,
    decoded,
    needs_shared,
    quantization_config,
    quantized_names,
    relative_error,
    save_llama,
    stored,
    to_torch,
)

CT_FORMATS = ["int8", "int8-tensor", "fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int4"]
TOKENS = torch.arange(3, 19)[None]

pytestmark = pytest.mark.filterwarnings("ignore")


def load(folder, kind=AutoModelForCausalLM):
    """The model after one forward pass, which is when compressed-tensors expands its weights."""
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"] and not info["unexpected_keys"]
    with torch.no_grad():
        assert torch.isfinite(model(TOKENS)[0]).all()
    return model


def assert_holds(weights, folder):
    for name, ours in decoded(folder).items():
        expected = torch.from_numpy(ours).to(weights[name].dtype)
        assert torch.equal(weights[name], expected), name


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in CT_FORMATS),
        *((format, {"activations": "none"}) for format in CT_FORMATS[:6]),
        ("fp8-block", {"block_size": "32x64", "scale_rule": "search"}),
        ("fp8-block", {"block_size": "1x64"}),
        ("fp8-block", {"scale_type": "ue8m0"}),
        ("mxfp4", {"activations": "mxfp4"}),
        ("mxfp4", {"activations": "mxfp8"}),
        ("mxfp6", {"activations": "dynamic"}),
        ("mxfp6", {"activations": "mxfp8"}),
        ("int4", {"activations": "fp8"}),
        ("fp8-block", {"layout": "hf-fp8"}),
        ("fp8-block", {"layout": "hf-fp8", "scale_type": "ue8m0"}),
        ("mxfp8", {"layout": "hf-fp8"}),
    ],
    ids=str,
)
def test_llama(tmp_path, format, options):
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", format, **options)
    assert report["quantized_layers"] == len(quantized_names(tmp_path / "out")) == 7
    assert "transformers" in report["components"][0]["runtimes"] or "block_size" in options
    assert_holds(load(tmp_path / "out").state_dict(), tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_scales_suit_the_model_type(tmp_path, dtype, format):
    AutoModelForCausalLM.from_pretrained(save_llama(tmp_path / "bf16"), dtype=dtype).save_pretrained(tmp_path / "src")
    nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", format)
    assert_holds(load(tmp_path / "out").state_dict(), tmp_path / "out")


@pytest.mark.parametrize("format", CT_FORMATS)
def test_smollm2(tmp_path, smollm2, format):
    report = nc.quantize_checkpoint(smollm2, tmp_path / "out", format, block_size=64 if format == "int4" else None)
    assert report["quantized_layers"] == (120 if format == "fp8-block" else 210)  # its q, k and v end inside a block
    assert "lm_head.weight" not in stored(tmp_path / "out")
    assert_holds(load(tmp_path / "out").state_dict(), tmp_path / "out")


def test_smollm2_answers_a_question(tmp_path, smollm2):
    nc.quantize_checkpoint(SMOLLM2, tmp_path / "out", "nvfp4")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**inputs, max_new_tokens=12)
    assert "Paris" in tokenizer.decode(answer[0])


def test_partial_hf_fp8_blocks_follow_the_definition(tmp_path, smollm2):
    report = nc.quantize_checkpoint(smollm2, tmp_path / "out", "fp8-block", layout="hf-fp8")
    assert any(warning.startswith("transformers") and "partial" in warning for warning in report["warnings"])
    assert "transformers" not in report["components"][0]["runtimes"]
    raw, ours = stored(tmp_path / "out"), decoded(tmp_path / "out")
    names = [name for name in raw if name + "_scale_inv" in raw]
    assert len(names) == 120
    for name in names:
        scales = raw[name + "_scale_inv"].repeat(128, 0).repeat(128, 1)[: len(raw[name]), : raw[name].shape[1]]
        np.testing.assert_array_equal(ours[name], raw[name].astype(np.float32) * scales)


def stacked(weights):
    """Our per-expert weights, in the stacks that transformers holds."""
    result = {name: value for name, value in weights.items() if ".experts." not in name}
    experts = "model.layers.0.mlp.experts."
    parts = {p: np.stack([weights[f"{experts}{e}.{p}_proj.weight"] for e in range(2)]) for p in ("gate", "up", "down")}
    result[experts + "gate_up_proj"] = np.concatenate([parts["gate"], parts["up"]], axis=1)
    return result | {experts + "down_proj": parts["down"]}


@needs_shared
@pytest.mark.parametrize("on_disk", ["per expert", "stacked"])
@pytest.mark.parametrize(
    ("format", "layout"), [*((f, "compressed-tensors") for f in CT_FORMATS), ("fp8-block", "hf-fp8")]
)
def test_qwen3_moe(tmp_path, format, layout, on_disk):
    source, out = FIXTURES / "qwen3-moe/source", tmp_path / "out"
    if on_disk == "stacked":
        AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "src", save_original_format=False)
        source = tmp_path / "src"
        assert "model.layers.0.mlp.experts.gate_up_proj" in stored(source)
    report = nc.quantize_checkpoint(source, out, format, layout=layout)
    assert report["quantized_layers"] == 10
    ours = decoded(out)
    for name, original in stored(FIXTURES / "qwen3-moe/source").items():
        assert relative_error(ours[name], original) < 0.3, name  # any other expert's weight is 1.0 away

    at_fault = layout != "hf-fp8" and format in ("nvfp4", "int8", "int8-tensor", "mxfp8", "fp8-block")
    assert any(warning.startswith("transformers") for warning in report["warnings"]) == at_fault
    if not at_fault:
        held = load(out).state_dict()
        for name, value in stacked(ours).items():
            assert torch.equal(held[name], to_torch(value.astype(BF16))), name
        return
    scheme = QuantizationConfig.model_validate(quantization_config(out)).config_groups["group_0"]
    raw = stored(out)
    for name in quantized_names(out):
        layer = name.removesuffix("weight")
        tensors = {key.removeprefix(layer): to_torch(value) for key, value in raw.items() if key.startswith(layer)}
        theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
        assert torch.equal(theirs, to_torch(ours[name].astype(BF16))), name


def tiny(kind, **options):
    torch.manual_seed(0)
    return kind(kind.config_class(vocab_size=96, **options)).to(torch.bfloat16).eval()


SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SMALL, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
OTHER_MODELS = {
    "bert": (lambda: tiny(transformers.BertForMaskedLM, **SMALL), 6),
    "t5": (
        lambda: tiny(transformers.T5ForConditionalGeneration, d_model=64, d_ff=128, d_kv=32, num_layers=1, num_heads=2),
        16,
    ),
    "llava": (
        lambda: tiny(
            transformers.LlavaForConditionalGeneration,
            text_config={**SMALL, "model_type": "llama", "vocab_size": 96},
            vision_config=VISION,
        ),
        7,
    ),
    "mixtral": (lambda: tiny(transformers.MixtralForCausalLM, **SMALL, num_key_value_heads=2, num_local_experts=2), 10),
}


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("name", OTHER_MODELS)
@torch.no_grad()
def test_other_architectures_compute_the_right_thing(tmp_path, name, format):
    build, count = OTHER_MODELS[name]
    model = build()
    model.save_pretrained(tmp_path / "src")
    options, loading = {"activations": "none"}, {}
    if (name, format) == ("t5", "mxfp4"):
        with pytest.raises(nc.NarrowcastError, match=r"fails to load T5.*dequantize=True"):
            nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", format)
        options["layout"] = "compressed-tensors"
        loading["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    report = nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", format, **options)
    assert report["quantized_layers"] == count
    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if name == "t5" else {})
    loaded, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True, **loading)
    assert not info["missing_keys"]
    logits = loaded(**inputs).logits
    assert torch.equal(logits, type(model).from_pretrained(tmp_path / "dense")(**inputs).logits)
    assert relative_error(logits.float(), model(**inputs).logits.float()) < 0.3


@torch.no_grad()
def test_an_encoder_loads_without_its_prefix(tmp_path):
    tiny(transformers.BertForPreTraining, **SMALL).save_pretrained(tmp_path / "src")
    nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", "mxfp4", skip="intermediate.dense")
    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    ours, dense = (transformers.AutoModel.from_pretrained(tmp_path / name)(TOKENS) for name in ("out", "dense"))
    assert torch.equal(ours.pooler_output, dense.pooler_output)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1"])
def test_a_quantized_embedding_arrives_with_its_values(tmp_path, kind):
    """llama-quantize rounds the embedding too, and transformers would start a packed one from random numbers."""
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "ours.gguf", "q8_0")
    reader, writer = gguf.GGUFReader(tmp_path / "ours.gguf"), gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        data, stored_as = tensor.data, tensor.tensor_type
        if tensor.name == "token_embd.weight":
            values, stored_as = gguf.dequantize(data, stored_as), gguf.GGMLQuantizationType[kind]
            data = gguf.quantize(values, stored_as)
            expected = gguf.dequantize(data, stored_as)
        writer.add_tensor(tensor.name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    report = nc.convert_checkpoint(tmp_path / "theirs.gguf", tmp_path / "out", "compressed-tensors")
    assert report["quantized_layers"] == 8 and "embed_tokens.weight, are written as float32" in report["warnings"][0]
    np.testing.assert_array_equal(stored(tmp_path / "out")["model.embed_tokens.weight"], expected)
    held = load(tmp_path / "out").get_input_embeddings().weight
    assert torch.equal(held, torch.from_numpy(expected).to(held.dtype))


def test_gpt2_is_refused_with_the_reason(tmp_path):
    tiny(transformers.GPT2LMHeadModel, n_embd=64, n_layer=1, n_head=2).save_pretrained(tmp_path / "src")
    with pytest.raises(nc.NarrowcastError, match="Conv1D"):
        nc.quantize_checkpoint(tmp_path / "src", tmp_path / "out", "fp8")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("inner", [32, 64, 96], ids=["square gate and up", "square down", "oblong"])
def test_dequantized_qwen3_vl_experts_lie_the_right_way(tmp_path, inner):
    text = {"hidden_size": 64, "moe_intermediate_size": inner, "num_experts": 2, "num_experts_per_tok": 1}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    torch.manual_seed(0)
    original = transformers.Qwen3VLMoeForConditionalGeneration(config)
    original.save_pretrained(tmp_path / "src")
    nc.quantize_checkpoint(tmp_path / "src", tmp_path / "int8", "int8")
    nc.dequantize_checkpoint(tmp_path / "int8", tmp_path / "dense")
    loaded = type(original).from_pretrained(tmp_path / "dense").state_dict()
    stacks = {name: value for name, value in original.state_dict().items() if ".experts." in name}
    assert len(stacks) == 2
    for name, expected in stacks.items():
        assert relative_error(loaded[name].float(), expected) < 0.02, name
