import json
import math
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import narrowcast as nc
from narrowcast.calibration.drivers.language import StreamedModel, load_config
from narrowcast.checkpoint.source import open_source

from support import FIXTURES, LAYER, decoded, file_bytes, llama_config, llama_tensors, needs_shared, save, stored
from tiny_language import COMMON, IDS, SMALL, load, save_model

KINDS = {
    "gemma2": {"final_logit_softcapping": 0.5, "sliding_window": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "phi3": {},
    "phimoe": {"num_local_experts": 4},  # its router is a linear layer that returns a tuple
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 16, "state_size": 16},  # its config holds infinity
}


def kl(source, quantized, text):
    return nc.evaluate_checkpoint(source, quantized, text=text, length=64)["kl"]["value"]


@pytest.mark.parametrize(
    ("format", "layout"),
    [("nvfp4", None), ("nvfp4", "modelopt"), ("mxfp4", None), ("int4", "gptq"), ("fp8-tensor", None), ("q4_0", "gguf")],
)
def test_calibrating_keeps_the_layout_and_loses_less(format, layout, llama, text, tmp_path):
    plain, tuned = tmp_path / "plain", tmp_path / "tuned"
    nc.quantize_checkpoint(llama, plain, format, layout=layout)
    nc.quantize_checkpoint(llama, tuned, format, layout=layout, calibrate=text, **SMALL)
    assert {k: len(v) for k, v in file_bytes(tuned).items()} == {k: len(v) for k, v in file_bytes(plain).items()}
    assert nc.check_checkpoint(tuned)["ok"]
    assert kl(llama, tuned, text) < 0.7 * kl(llama, plain, text)


@pytest.mark.parametrize("kind", KINDS)
def test_other_architectures_calibrate_and_score_as_transformers_runs_them(kind, text, tmp_path):
    source = save_model(tmp_path / "source", kind, **KINDS[kind])
    nc.quantize_checkpoint(source, tmp_path / "plain", "mxfp4")
    report = nc.quantize_checkpoint(source, tmp_path / "tuned", "mxfp4", calibrate=text, **SMALL)
    assert not any("gradients" in warning for warning in report["warnings"])
    scores = nc.evaluate_checkpoint(source, tmp_path / "tuned", text=text, length=64)
    with torch.no_grad():
        expected = math.exp(load(source)(IDS, labels=IDS).loss)
    assert scores["source_perplexity"]["value"] == pytest.approx(expected, rel=1e-4)
    assert 0 < scores["kl"]["value"] < kl(source, tmp_path / "plain", text)


def test_eval_matches_the_whole_models_run_by_transformers(llama, text, tmp_path):
    nc.quantize_checkpoint(llama, tmp_path / "q", "mxfp4")
    nc.dequantize_checkpoint(tmp_path / "q", tmp_path / "dense", dtype="float32")
    with torch.no_grad():
        expected, actual = (load(path)(IDS).logits.log_softmax(-1) for path in (llama, tmp_path / "dense"))
    by_window = (expected.exp() * (expected - actual)).sum(-1).mean(-1)
    scores = nc.evaluate_checkpoint(llama, tmp_path / "q", text=text, length=64)
    assert scores["warnings"] == []
    assert scores["kl"]["value"] == pytest.approx(float(by_window.mean()), rel=1e-3)
    assert scores["kl"]["standard_error"] == pytest.approx(float(by_window.std()) / math.sqrt(8), rel=1e-2)
    same = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
    assert scores["top1_agreement"]["value"] == pytest.approx(float(same), abs=0.003)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"layout": "mlx"}),
        ("nvfp4", {"layout": "mlx"}),
        ("affine3", {"layout": "mlx", "block_size": 128}),
        ("int4", {"zero_point": True}),
        ("int4", {"zero_point": True, "block_size": 32, "layout": "awq"}),
        ("int4-channel", {"zero_point": True}),
        ("int8", {"zero_point": True}),
    ],
)
def test_asymmetric_grids_are_calibrated_like_the_rest(format, options, llama, text, tmp_path):
    nc.quantize_checkpoint(llama, tmp_path / "plain", format, **options)
    report = nc.quantize_checkpoint(llama, tmp_path / "tuned", format, calibrate=text, **options, **SMALL)
    assert report["calibration"]["unreached"] == [] and nc.check_checkpoint(tmp_path / "tuned")["ok"]
    assert kl(llama, tmp_path / "tuned", text) < 0.8 * kl(llama, tmp_path / "plain", text)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_is_calibrated_too(is_tied, text, tmp_path):
    source = save_model(tmp_path / "source", "llama", tie_word_embeddings=is_tied)
    options = {"layout": "mlx", "skip": ["layers", *([] if is_tied else ["embed_tokens"])]}
    nc.quantize_checkpoint(source, tmp_path / "plain", "int4", **options)
    nc.quantize_checkpoint(source, tmp_path / "tuned", "int4", calibrate=text, **options, **SMALL)
    assert kl(source, tmp_path / "tuned", text) < kl(source, tmp_path / "plain", text)


def test_only_the_running_block_has_weights(llama):
    source = open_source(llama)
    model, held = StreamedModel(source, load_config(source, False), torch.float32), []
    for block in model.blocks:
        block.mlp.register_forward_hook(
            lambda *_: held.append([not b.mlp.up_proj.weight.is_meta for b in model.blocks])
        )
    model.load_ends(head=False)
    model.run_blocks(IDS)
    assert held == [[True, False], [False, True]]
    assert all(parameter.is_meta for parameter in model.blocks.parameters())


@pytest.mark.parametrize("level", ["search", "feedback"])
def test_static_and_cache_scales_follow_the_maxima_that_transformers_sees(level, llama, text, tmp_path):
    model, seen = load(llama), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(float(x[0].abs().max())))
    with torch.no_grad():
        cache = model(IDS).past_key_values.layers[1]
    options = {"activations": "static", "kv_cache": "fp8", "calibrate": text, "calibration_level": level, **SMALL}
    options["smoothing"] = "off"
    nc.quantize_checkpoint(llama, tmp_path / "fp8", "fp8", **options)
    nc.quantize_checkpoint(llama, tmp_path / "fp4", "nvfp4", layout="modelopt", **options)
    fp8, fp4 = stored(tmp_path / "fp8"), stored(tmp_path / "fp4")
    for tensors, name, expected in (
        (fp8, "mlp.down_proj.input_scale", seen[0] / 448),
        (fp4, "mlp.down_proj.input_scale", seen[0] / 2688),
        (fp8, "self_attn.k_scale", float(cache.keys.abs().max()) / 448),
        (fp4, "self_attn.v_proj.v_scale", float(cache.values.abs().max()) / 448),
    ):
        share = float(tensors[f"model.layers.1.{name}"].item()) / expected
        # A fitted scale of floats clips nothing, and leaves room of up to twice the quantized model's largest input.
        assert 0.97 < share < (2.2 if level == "feedback" and "input" in name else 1.03), name
    assert nc.check_checkpoint(tmp_path / "fp8")["ok"] and nc.check_checkpoint(tmp_path / "fp4")["ok"]


def test_saved_statistics_serve_another_format(llama, text, tmp_path):
    stats, quick = tmp_path / "stats.safetensors", {"calibrate": text, "calibration_level": "search", **SMALL}
    nc.quantize_checkpoint(llama, tmp_path / "first", "int8", save_stats=stats, **quick)
    shared = {"activations": "static", "kv_cache": "fp8"}
    nc.quantize_checkpoint(llama, tmp_path / "direct", "nvfp4", **shared, **quick)
    nc.quantize_checkpoint(llama, tmp_path / "reused", "nvfp4", **shared, activation_stats=stats)
    assert file_bytes(tmp_path / "reused") == file_bytes(tmp_path / "direct")


def test_recording_the_users_own_passes(tmp_path):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.tensor([[1.0, -7, 0, 2], [3, 1, 0, 2]])
    with nc.record_activations(model, path := tmp_path / "stats.safetensors"):
        model(inputs[:1]), model(inputs[1:])
    assert {name: values.tolist() for name, values in load_file(path).items()} == {
        "0.input_absmax": 7,
        "0.input_mean_square": [5, 25, 0, 4],
    }
    assert not model[0]._forward_pre_hooks
    with pytest.raises(nc.NarrowcastError, match="exists"), nc.record_activations(model, path):
        pass
    with pytest.raises(nc.NarrowcastError, match="No linear layer"), nc.record_activations(model, path, overwrite=True):
        pass


@needs_shared
def test_the_qwen3_moe_fixture_calibrates_from_token_ids(text, tmp_path):
    source = FIXTURES / "qwen3-moe/source"
    nc.quantize_checkpoint(source, tmp_path / "plain", "nvfp4")
    report = nc.quantize_checkpoint(source, tmp_path / "q", "nvfp4", activations="static", calibrate=text, **SMALL)
    assert report["calibration"]["unreached"] == []
    assert kl(source, tmp_path / "q", text) < kl(source, tmp_path / "plain", text)


def test_experts_that_no_token_reached_fall_back_and_are_reported(tmp_path):
    source = save_model(tmp_path / "source", "mixtral", num_local_experts=8, num_experts_per_tok=1, num_hidden_layers=1)
    (text := tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [5, 9]}))
    options = {"calibrate": text, "calibration_windows": 1, "calibration_length": 2}
    report = nc.quantize_checkpoint(source, tmp_path / "q", "fp8", activations="static", **options)
    unreached, tensors = report["calibration"]["unreached"], stored(tmp_path / "q")
    assert len(unreached) >= 18 and any(unreached[0] in warning for warning in report["warnings"])
    widest = max(value.item() for name, value in tensors.items() if name.endswith("w1.input_scale"))
    assert tensors[f"{unreached[0]}.input_scale"].item() == widest > 0
    plain = nc.quantize(stored(source)[f"{unreached[0]}.weight"], "fp8", scale_type="bfloat16")
    assert np.array_equal(decoded(tmp_path / "q")[f"{unreached[0]}.weight"], plain.dequantize())


@pytest.mark.parametrize("calibrated", [False, True])
def test_target_bits_is_met_and_its_recipe_makes_the_same_choice(calibrated, llama, text, tmp_path):
    data = {"calibrate": text, **SMALL} if calibrated else {}
    planned = nc.quantize_checkpoint(llama, tmp_path / "q", target_bits=6, dry_run=True, **data)
    report = nc.quantize_checkpoint(llama, tmp_path / "q", target_bits=6, **data)
    assert planned["target_bits"] == report["target_bits"]
    tensors = {name: tensor for name, tensor in stored(tmp_path / "q").items() if "_proj" in name}
    count = sum(tensor.size for name, tensor in stored(llama).items() if "_proj" in name)
    assert 5.7 < 8 * sum(tensor.nbytes for tensor in tensors.values()) / count <= 6
    nc.quantize_checkpoint(llama, tmp_path / "again", recipe=tmp_path / "q/narrowcast-recipe.json", **data)
    assert file_bytes(tmp_path / "again").items() < file_bytes(tmp_path / "q").items()
    nc.quantize_checkpoint(tmp_path / "q", tmp_path / "requantized", "fp8")
    assert not (tmp_path / "requantized/narrowcast-recipe.json").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (b" \n\n", "It is empty"),
        (b"plain words " * 999, "no tokenizer"),
        (b"\xff\xfe\x00\x01", "not UTF-8"),
        (b'{"input_ids": [1, 2, 3]}', "3 tokens, too few for 8 x 64"),
        (b'{ "input_ids": [1, 2] }', "2 tokens, too few"),
        (b'{"input_ids": [1]}\n{"input_ids": [1.5]}', "line 2: It has no text"),
        (b'{"input_ids": [1]}\n{"input', "line 2: It is not valid JSON"),
        (json.dumps({"input_ids": [64] * 512}).encode(), "token id 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_while_planning(content, message, llama, tmp_path):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(nc.NarrowcastError, match=f"{path}.*{message}"):
        nc.quantize_checkpoint(llama, tmp_path / "q", "nvfp4", calibrate=path, dry_run=True, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bits": 4}, "too few: nvfp4 throughout takes 4.50"),
        ({"target_bits": math.nan}, "positive number"),
        ({"target_bits": 17}, "already fits"),
        ({"target_bits": 6, "layout": "gptq"}, "cannot mix"),
        ({"format": "fp8", "kv_cache": "fp8"}, "need --calibrate"),
        ({"format": "int4", "layout": "gptq", "kv_cache": "fp8"}, "holds no KV-cache"),
        ({"target_bits": 6, "layout": "hf-fp8"}, "cannot mix"),
        ({"format": "fp8", "calibration_windows": 4}, "--calibration-windows needs text"),
        ({"format": "fp8", "calibrate": ["some", "words"]}, "Write it to a file"),
        ({"format": "fp8", "save_stats": "stats.safetensors"}, "Pass --calibrate"),
    ],
)
def test_options_that_cannot_be_met(options, message, llama, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(llama, tmp_path / "q", **options)
    assert not (tmp_path / "q").exists()


def test_models_that_cannot_be_run_are_refused_and_their_code_is_not_run(text, tmp_path):
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    for number, (config, message) in enumerate(
        [
            (llama_config(**remote), "--trust-remote-code"),
            (llama_config(layers=2), "cannot be run block by block.*layers.1"),
            (llama_config(model_type="t5"), "cannot be run block by block"),
            (None, "no transformers language model"),
        ]
    ):
        source = save(tmp_path / str(number), llama_tensors(), config=config)
        (source / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.quantize_checkpoint(source, tmp_path / "q", "fp8", calibrate=text, dry_run=True, **SMALL)
    assert not (tmp_path / "ran").exists()


def test_a_nan_weight_is_named(text, tmp_path):
    tensors = llama_tensors()
    tensors[f"{LAYER}mlp.up_proj.weight"][3, 5] = np.nan
    source = save(tmp_path / "source", tensors, config=llama_config())
    with pytest.raises(nc.NarrowcastError, match=r"up_proj.weight: The value at \[3, 5\] is NaN"):
        nc.quantize_checkpoint(source, tmp_path / "q", "mxfp4", calibrate=text, **SMALL)


def test_a_models_own_code_runs_when_asked_for(text, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    source = save(tmp_path / "source", llama_tensors(), config=llama_config(model_type="novel", auto_map=classes))
    (source / "novel.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'novel'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    report = nc.quantize_checkpoint(source, tmp_path / "q", "nvfp4", calibrate=text, trust_remote_code=True, **SMALL)
    assert report["calibration"]["unreached"] == []


def test_eval_refuses_another_model_and_an_encoder(llama, text, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"other.*layers\.1"):
        kl(llama, save(tmp_path / "other", llama_tensors(), config=llama_config()), text)
    with pytest.raises(nc.NarrowcastError, match=r"It has model.layers.1.*other lacks"):
        kl(tmp_path / "other", llama, text)
    encoder = save(tmp_path / "bert", llama_tensors(), config={"model_type": "bert", "architectures": ["BertModel"]})
    with pytest.raises(nc.NarrowcastError, match="does not predict the next token"):
        kl(encoder, encoder, text)


@needs_shared
def test_a_diffusion_model_gets_its_maxima_from_recorded_passes(tmp_path):
    source, stats = FIXTURES / "wan/source", tmp_path / "stats.safetensors"
    model = pytest.importorskip("diffusers").WanTransformer3DModel.from_pretrained(source, torch_dtype=torch.float32)
    latents, prompt = torch.randn(1, model.config.in_channels, 1, 8, 8), torch.randn(1, 4, model.config.text_dim)
    with nc.record_activations(model, stats):
        model(latents, torch.tensor([500]), prompt)
    nc.quantize_checkpoint(source, tmp_path / "q", "nvfp4", layout="lightx2v", activation_stats=stats)
    maximum = load_file(stats)["blocks.0.attn1.to_q.input_absmax"]
    assert stored(tmp_path / "q")["blocks.0.self_attn.q.input_global_scale"].item() == pytest.approx(2688 / maximum)


def test_eval_names_settings_in_which_the_configs_differ(llama, text, tmp_path):
    other = save(tmp_path, llama_tensors(layers=2), config=llama_config(layers=2, hidden_act="relu", dtype="float16"))
    [warning] = nc.evaluate_checkpoint(llama, other, text=text, length=64)["warnings"]
    assert "differ in hidden_act." in warning


def test_a_model_that_also_takes_images_is_calibrated_and_scored_on_text(text, tmp_path):
    torch.manual_seed(0)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=COMMON | {"model_type": "llama"}, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(source := tmp_path / "source")
    nc.quantize_checkpoint(source, tmp_path / "plain", "mxfp4")
    nc.quantize_checkpoint(source, tmp_path / "tuned", "mxfp4", calibrate=text, **SMALL)
    scores = nc.evaluate_checkpoint(source, tmp_path / "tuned", text=text, length=64)
    with torch.no_grad():
        assert scores["source_perplexity"]["value"] == pytest.approx(math.exp(model(IDS, labels=IDS).loss), rel=1e-4)
    assert 0 < scores["kl"]["value"] < kl(source, tmp_path / "plain", text)


def test_text_or_statistics_that_would_change_nothing_are_reported(llama, text, tmp_path):
    quick = {"calibrate": text, "calibration_level": "search", "dry_run": True, **SMALL}
    for options, warns in [({}, True), ({"scale_rule": "search"}, False), ({"activations": "static"}, False)]:
        report = nc.quantize_checkpoint(llama, tmp_path / "q", "fp8", **quick, **options)
        assert any("changes nothing" in warning for warning in report["warnings"]) == warns

    other = torch.nn.Sequential(torch.nn.Linear(4, 2))
    with nc.record_activations(other, stats := tmp_path / "stats.safetensors"):
        other(torch.ones(4))
    with pytest.raises(nc.NarrowcastError, match="none that is to be quantized"):
        nc.quantize_checkpoint(llama, tmp_path / "q", "mxfp4", activation_stats=stats, dry_run=True)


def test_target_bits_beats_fp8_for_random_groups_of_no_smaller_size(llama, text, tmp_path):
    def size(folder):
        return sum(tensor.nbytes for tensor in stored(folder).values())

    nc.quantize_checkpoint(
        llama, tmp_path / "chosen", target_bits=6, calibrate=text, calibration_level="search", **SMALL
    )
    groups = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]
    groups = [[f"model.layers.{number}.*.{name}" for name in group] for number in range(2) for group in groups]
    scores = []
    for seed in range(3):
        rules, out = [], tmp_path / str(seed)
        for group in random.Random(seed).sample(groups, len(groups)):
            rules += [{"match": name, "method": "fp8", "activations": "none"} for name in group]
            nc.quantize_checkpoint(llama, out, {"method": "nvfp4", "rules": rules}, overwrite=True)
            if size(out) >= size(tmp_path / "chosen"):
                break
        scores.append(kl(llama, out, text))
    assert kl(llama, tmp_path / "chosen", text) < np.mean(scores)
