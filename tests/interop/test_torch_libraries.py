"""Quantizing while transformers and diffusers load, saving, and offloading."""

import copy
import json
import pickle

import accelerate
import diffusers
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import narrowcast as nc
import narrowcast.diffusers
from narrowcast.torch import QuantExperts, QuantLinear, load_model, quantize_model
from narrowcast.transformers import NarrowcastConfig

from support import (
    LAYER,
    assert_same_tensors,
    decoded,
    llama_config,
    llama_tensors,
    quantization_config,
    relative_error,
    save,
    save_llama,
    stored,
)

TOKENS = torch.arange(1, 25).reshape(2, 12)
MIXED = {"method": "mxfp4", "rules": [{"match": "*.down_proj", "method": "mxfp8"}]}
SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
MOE = SIZES | {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 64, "num_experts_per_tok": 2}
MODELS = {
    "llama": {"intermediate_size": 256, "tie_word_embeddings": True, "attention_bias": True} | SIZES,
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 128} | MOE,
    "mixtral": {"num_local_experts": 3} | MOE,
    "gpt_oss": {"num_local_experts": 3} | MOE,
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 64, "pad_token_id": 0} | MOE,
    "gpt_neox": {"intermediate_size": 256} | SIZES,
    "falcon": SIZES,
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 16, "state_size": 16} | SIZES,  # its config holds infinity
}
WAN = {"attention_head_dim": 32, "num_attention_heads": 2, "ffn_dim": 128, "num_layers": 2, "text_dim": 32}
WAN |= {"in_channels": 4, "out_channels": 4, "freq_dim": 32, "rope_max_seq_len": 32}


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def make_wan(folder):
    diffusers.WanTransformer3DModel(**WAN).save_pretrained(folder)
    return folder


def denoise(model):
    latents, text = torch.ones(1, 4, 1, 4, 4).cumsum(3), torch.ones(1, 4, 32).cumsum(2).sin()
    return model(latents.to(model.dtype), torch.tensor([500]), text.to(model.dtype)).sample


def packed(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantLinear)}


def assert_same_checkpoint(actual, expected):
    assert_same_tensors(stored(actual), stored(expected))
    documents = [{path.name for path in folder.glob("*quant*.json")} for folder in (actual, expected)]
    assert documents[0] == documents[1]
    if "quantization_config" in json.loads((expected / "config.json").read_text()):
        assert quantization_config(actual) == quantization_config(expected)


@pytest.mark.parametrize(
    ("kind", "spec", "layout"),
    [
        ("llama", "fp8-block", None),
        ("llama", "nvfp4", None),
        ("llama", "nvfp4", "modelopt"),
        ("llama", {"method": "fp8-tensor", "scale_rule": "search"}, "hf-fp8"),
        ("llama", "int4", "gptq"),
        ("llama", "mxfp4", "ascend"),
        ("llama", MIXED, None),
        ("qwen3_moe", "nvfp4", None),
        ("mixtral", "int8", None),
        ("gpt_oss", "mxfp4", None),
        ("gpt_oss", "fp8", "compressed-tensors"),
        ("llama4_text", "fp8", None),
        ("gpt_neox", "mxfp6", None),
        ("falcon", "int8", None),
        ("mamba2", "int8", None),
    ],
)
def test_every_way_of_quantizing_gives_the_tensors_of_the_command(kind, spec, layout, tmp_path):
    source, expected = make(kind, tmp_path / "source"), tmp_path / "expected"
    nc.quantize_checkpoint(source, expected, spec, layout=layout)
    loaded = load_model(expected)
    models = {
        "loading": AutoModelForCausalLM.from_pretrained(
            source, quantization_config=NarrowcastConfig(spec, layout=layout)
        ),
        "in-place": quantize_model(AutoModelForCausalLM.from_pretrained(source), spec, layout=layout),
        "again": loaded,
    }
    for name, model in models.items():
        assert torch.equal(model(TOKENS).logits, loaded(TOKENS).logits), name
        model.save_pretrained(tmp_path / name)
        assert_same_checkpoint(tmp_path / name, expected)

    nc.dequantize_checkpoint(expected, tmp_path / "dense", dtype="float32")
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    exact = load_model(expected, dtype="float32", quantize_activations=False)
    assert relative_error(exact(TOKENS).logits, twin(TOKENS).logits) < 2e-5
    assert any(isinstance(module, QuantExperts) for module in exact.modules()) == ("head_dim" in MODELS[kind])


def test_what_is_saved_loads_without_narrowcast(tmp_path):
    config = NarrowcastConfig("mxfp4")
    model = AutoModelForCausalLM.from_pretrained(make("llama", tmp_path / "source"), quantization_config=config)
    (tmp_path / "out").mkdir()
    for name in ("tokenizer.json", "model-00001-of-00009.safetensors", "hf_quant_config.json"):
        (tmp_path / "out" / name).write_text("{}")
    model.save_pretrained(tmp_path / "out")
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert left == {"tokenizer.json", "config.json", "generation_config.json", "model.safetensors"}
    judge = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not packed(judge)
    assert relative_error(judge(TOKENS).logits.float(), model(TOKENS).logits.float()) < 0.02
    with pytest.raises(nc.NarrowcastError, match="variant"):
        model.save_pretrained(tmp_path / "out", variant="fp16")


def test_skipped_modules_and_those_kept_in_float32_stay_dense(tmp_path):
    config = NarrowcastConfig("int8", modules_to_not_convert=["mlp"])
    model = AutoModel.from_pretrained(make("llama", tmp_path / "llama"), quantization_config=config)
    assert packed(model) == {f"layers.0.self_attn.{name}_proj" for name in "qkvo"}
    model.save_pretrained(tmp_path / "base")
    assert torch.equal(load_model(tmp_path / "base")(TOKENS)[0], model(TOKENS)[0])

    kind = transformers.T5ForConditionalGeneration
    kind(transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, num_layers=1)).save_pretrained(tmp_path / "t5")
    model = kind.from_pretrained(tmp_path / "t5", dtype=torch.float16, quantization_config=NarrowcastConfig("int8"))
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    assert isinstance(feed_forward.wi, QuantLinear)
    assert (type(feed_forward.wo), feed_forward.wo.weight.dtype) == (torch.nn.Linear, torch.float32)
    assert model(TOKENS, decoder_input_ids=TOKENS).logits.isfinite().all()


def test_a_state_dict_in_place_of_files_is_quantized_after_loading(tmp_path):
    dense = AutoModelForCausalLM.from_pretrained(make("llama", tmp_path))
    options = {"config": dense.config, "state_dict": dense.state_dict(), "quantization_config": NarrowcastConfig("fp8")}
    assert len(packed(type(dense).from_pretrained(None, **options))) == 7


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("placement", ["map", "auto"])
def test_offloading_to_disk_changes_no_logit(kind, placement, tmp_path):
    source, checkpoint = make(kind, tmp_path / "source"), tmp_path / "q"
    nc.quantize_checkpoint(source, checkpoint, "nvfp4")
    expected = load_model(checkpoint)(TOKENS).logits
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": device_map | {"model.layers": "disk"}, "offload_folder": tmp_path / "offload"}
    if placement == "auto":
        options |= {"device_map": "auto", "max_memory": {"cpu": 50_000}, "offload_buffers": True}
    for model in (
        load_model(checkpoint, **options),
        AutoModelForCausalLM.from_pretrained(source, quantization_config=NarrowcastConfig("nvfp4"), **options),
    ):
        assert "disk" in model.hf_device_map.values()
        for _ in range(2):
            assert torch.equal(model(TOKENS).logits, expected)
        assert not any(name.endswith("codes") for name, _ in model.named_parameters())
        model.save_pretrained(tmp_path / "saved")
        assert_same_checkpoint(tmp_path / "saved", checkpoint)


def test_automatic_placement_counts_packed_sizes(tmp_path):
    source = save_llama(tmp_path, layers=4)
    options = {"device_map": "auto", "max_memory": {"cpu": (source / "model.safetensors").stat().st_size // 2}}
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=NarrowcastConfig("int4"), **options)
    assert sum(name.endswith("codes") for name, _ in model.named_parameters()) == 28


def test_a_loaded_model_generates_and_can_be_copied(tmp_path):
    nc.quantize_checkpoint(make("qwen3_moe", tmp_path / "source"), tmp_path / "q", "mxfp4")
    model = load_model(tmp_path / "q")
    expected = model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.generate(TOKENS, max_new_tokens=3, do_sample=False), expected)
        other.load_state_dict(model.state_dict())


def test_a_request_must_agree_with_a_quantized_checkpoint(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "q", "nvfp4", layout="modelopt")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "q", quantization_config=NarrowcastConfig("nvfp4"))
    assert torch.equal(model(TOKENS).logits, load_model(tmp_path / "q")(TOKENS).logits)
    for load in (load_model, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(nc.NarrowcastError, match=r"nvfp4.*mxfp4 was asked for"):
            load(tmp_path / "q", quantization_config=NarrowcastConfig("mxfp4"))


def damaged(tmp_path, change):
    nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "q", "fp8")
    tensors, config = stored(tmp_path / "q"), json.loads((tmp_path / "q/config.json").read_text())
    change(tensors, config, LAYER + "mlp.down_proj.weight")
    return save(tmp_path / "damaged", tensors, config=config)


def make_dense(tensors, config, name):
    del tensors[name + "_scale"]
    tensors[name] = llama_tensors()[name]


def declare_static(tensors, config, name):
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] |= {
        "dynamic": False,
        "strategy": "tensor",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, _, name: tensors.pop(name + "_scale"), "down_proj.*scale is missing"),
        (make_dense, "down_proj.*dense, but the config declares it quantized"),
        (lambda _, config, name: config["quantization_config"]["ignore"].append(name[:-7]), "declares it dense"),
        (lambda tensors, _, name: tensors[name].view(np.uint8).put(5, 0xFF), "down_proj.*codes hold NaN"),
        (lambda tensors, _, name: tensors[name + "_scale"].put(5, np.inf), "down_proj.*scales hold NaN"),
        (lambda tensors, *_: tensors.pop("model.norm.weight"), "are missing, such as model.norm.weight"),
        (lambda _, config, __: config.update(intermediate_size=128), "another shape"),
        (lambda _, config, __: config.pop("model_type"), "Pass config="),
        (lambda _, config, __: config.update(model_type="novel"), "has no model novel"),
        (declare_static, "input scale.*quantize_activations=False"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
def test_a_checkpoint_that_contradicts_itself_is_refused(change, message, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=message):
        load_model(damaged(tmp_path, change))


def test_a_quantized_embedding_is_decoded_with_a_warning(tmp_path):
    tensors, name = llama_tensors(), "model.embed_tokens.weight"
    nc.quantize_checkpoint(save(tmp_path / "source", tensors, config=llama_config()), tmp_path / "q", "int8")
    config, embedding = json.loads((tmp_path / "q/config.json").read_text()), nc.quantize(tensors[name], "int8")
    config["quantization_config"]["ignore"] = ["lm_head"]
    parts = {name: embedding.codes.view(np.int8), name + "_scale": embedding.scales}
    folder = save(tmp_path / "all", stored(tmp_path / "q") | parts, config=config)
    with pytest.warns(UserWarning, match="embed_tokens.weight, cannot stay packed"):
        model = load_model(folder, dtype="float32")
    np.testing.assert_array_equal(model.model.embed_tokens.weight, decoded(folder)[name])


@pytest.mark.parametrize(("spec", "layout"), [("mxfp8", None), ("mxfp4-dualscale", None), ("nvfp4", "comfyui")])
@pytest.mark.filterwarnings("ignore:The model has no more than")
def test_a_diffusers_model_gives_the_tensors_of_the_command(spec, layout, tmp_path):
    source, expected, kind = make_wan(tmp_path / "source"), tmp_path / "expected", diffusers.WanTransformer3DModel
    nc.quantize_checkpoint(source, expected, spec, layout=layout)
    config = narrowcast.diffusers.NarrowcastConfig(spec, layout=layout)
    offload = {"device_map": "auto", "max_memory": {"cpu": 170_000}, "offload_folder": tmp_path / "offload"}
    models = {
        "loading": kind.from_pretrained(source, quantization_config=config),
        "in-place": quantize_model(kind.from_pretrained(source), spec, layout=layout),
        "again": load_model(expected),
        "offloaded": load_model(expected, **offload),
        "offloaded-loading": kind.from_pretrained(source, quantization_config=config, **offload),
    }
    for name, model in models.items():
        assert len(packed(model)) == 20
        assert ("disk" in getattr(model, "hf_device_map", {}).values()) == name.startswith("offloaded")
        assert torch.equal(denoise(model), denoise(models["again"])), name
        model.save_pretrained(tmp_path / name)
        assert_same_checkpoint(tmp_path / name, expected)


def test_a_pipeline_is_quantized_per_component(tmp_path):
    text = transformers.UMT5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1], temperal_downsample=[True]),
        scheduler=diffusers.UniPCMultistepScheduler(),
        transformer=diffusers.WanTransformer3DModel(**WAN),
        transformer_2=diffusers.WanTransformer3DModel(**WAN),
    ).save_pretrained(tmp_path / "source")
    spec = {"transformer": "mxfp8", "text_encoder": "int8", "vae": None}
    mapping = {"transformer": narrowcast.diffusers.NarrowcastConfig("mxfp8"), "text_encoder": NarrowcastConfig("int8")}
    for number, options in enumerate(
        [{"quant_mapping": mapping}, {"quant_backend": "narrowcast", "quant_kwargs": {"spec": spec}}]
    ):
        config = diffusers.PipelineQuantizationConfig(**options)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "source", quantization_config=config)
        pipeline.save_pretrained(tmp_path / str(number))
        for each in (pipeline, load_model(tmp_path / str(number))):
            counts = [
                len(packed(getattr(each, name))) for name in ("transformer", "transformer_2", "text_encoder", "vae")
            ]
            assert counts == [20, 0, 6, 0]
            assert torch.equal(denoise(each.transformer), denoise(pipeline.transformer))
        assert "quantization_config" not in json.loads((tmp_path / f"{number}/vae/config.json").read_text())


def test_weights_that_the_config_has_no_place_for_are_reported(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "source", layers=2), tmp_path / "q", "nvfp4")
    with pytest.warns(UserWarning, match=r"9 weights, such as model.layers.1.* are left out") as caught:
        model = load_model(tmp_path / "q", config=llama_config(layers=1))
    assert not any("decoded" in str(warning.message) for warning in caught)
    with pytest.warns(UserWarning, match="9 tensors.* are not saved"):
        model.save_pretrained(tmp_path / "saved")

    nc.quantize_checkpoint(make_wan(tmp_path / "wan"), tmp_path / "wan-q", "mxfp8")
    config = json.loads((tmp_path / "wan/config.json").read_text()) | {"num_layers": 1}
    with pytest.warns(UserWarning, match=r"such as blocks.1.* are left out"):
        load_model(tmp_path / "wan-q", config=config)


def test_no_option_of_load_model_is_ignored(tmp_path):
    source = save_llama(tmp_path / "source")
    assert load_model(source, use_cache=False, revision=None).config.use_cache is False
    for options, message in [
        ({"torch_dtype": torch.float32}, "Give it as dtype"),
        ({"revision": "v2"}, "name@revision"),
        ({"subfolder": "other"}, "path of that folder"),
        ({"quantization_config": "fp8"}, "NarrowcastConfig"),
        ({"config": llama_config(num_attention_heads=3)}, "source: transformers refuses its config.*attention heads"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            load_model(source, **options)
    with pytest.raises(nc.NarrowcastError, match="no use_cache for a diffusers model"):
        load_model(make_wan(tmp_path / "wan"), use_cache=False)


@pytest.mark.parametrize("kind", [NarrowcastConfig, narrowcast.diffusers.NarrowcastConfig])
def test_a_config_takes_a_recipe_file_and_either_name_for_skipping(kind, tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(MIXED))
    config = kind(recipe, skip="self_attn", modules_to_not_convert=["gate_proj", "up_proj"])
    model = AutoModelForCausalLM.from_pretrained(save_llama(tmp_path / "source"), quantization_config=config)
    assert packed(model) == {LAYER + "mlp.down_proj"}
    assert model.model.layers[0].mlp.down_proj.format.name == "mxfp8"


def test_a_models_decoder_and_a_model_offloaded_afterwards_save_a_standard_layout(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "q", "nvfp4")
    model = load_model(tmp_path / "q")
    model.model.save_pretrained(tmp_path / "decoder")
    decoder = {name.removeprefix("model."): t for name, t in stored(tmp_path / "q").items() if "lm_head" not in name}
    assert_same_tensors(stored(tmp_path / "decoder"), decoder)
    accelerate.disk_offload(model, tmp_path / "offload", execution_device="cpu")
    model.save_pretrained(tmp_path / "offloaded")
    assert_same_checkpoint(tmp_path / "offloaded", tmp_path / "q")


def test_a_diffusers_single_file_is_quantized_and_can_be_cast(tmp_path):
    source, kind, config = make_wan(tmp_path / "source"), diffusers.WanTransformer3DModel, NarrowcastConfig("mxfp8")
    options = {"config": str(source), "quantization_config": narrowcast.diffusers.NarrowcastConfig("mxfp8")}
    model = kind.from_single_file(str(source / "diffusion_pytorch_model.safetensors"), **options)
    assert torch.equal(denoise(model), denoise(kind.from_pretrained(source, quantization_config=config)))
    layer = model.blocks[0].attn1.to_q
    before = layer.dequantize(torch.float32)
    assert model.to(torch.float16).dtype == torch.float16 and torch.equal(layer.dequantize(torch.float32), before)

    nc.quantize_checkpoint(source, tmp_path / "q.safetensors", "fp8-tensor", layout="comfyui")
    with pytest.raises(nc.NarrowcastError, match=r"would misread.*load_model"):
        kind.from_single_file(str(tmp_path / "q.safetensors"), **options)
