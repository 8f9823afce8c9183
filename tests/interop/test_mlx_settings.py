"""A config that mlx-lm reads otherwise than transformers is reported, and no other is."""

import json
import re

import pytest

import narrowcast as nc
from narrowcast.models.mlx.readings import lacking_settings, misread_settings, reading_of
from narrowcast.models.mlx.settings import settings_for
from narrowcast.models.model_map import ModelMap

import tiny_models
from judges import mlx_judge, mlx_settings

pytestmark = pytest.mark.filterwarnings("ignore")

LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 64, "long_factor": [8.0] * 64}
USUAL = {"hidden_act": "silu", "rope_theta": 1e6, "tie_word_embeddings": False, "max_position_embeddings": 32768}
GEMMA = {"model_type": "gemma3_text", "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": None}
QWEN = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 21, "num_hidden_layers": 28}
HARMLESS = {
    "SmolLM2": USUAL | {"model_type": "llama", "rope_interleaved": False, "rope_scaling": None},
    "Llama 3": USUAL | {"model_type": "llama", "rope_scaling": LLAMA_3},
    "Qwen2.5": USUAL | QWEN | {"model_type": "qwen2"},
    "Qwen2.5-VL": USUAL | QWEN | {"model_type": "qwen2_5_vl", "rope_scaling": {"type": "mrope"}},
    "Qwen3": USUAL | QWEN | {"model_type": "qwen3", "sliding_window": None},
    "Mistral v0.3": USUAL | {"model_type": "mistral", "sliding_window": None},
    "Gemma 3 1B": GEMMA | {"sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 10000},
    "Gemma 3 4B": {"model_type": "gemma3", "text_config": GEMMA | {"sliding_window": 1024, "rope_scaling": LINEAR}},
    "a window as long as the model": USUAL | {"model_type": "phi3", "sliding_window": 32768},
    "windows in no layer": USUAL | QWEN | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 28},
    "windows that it follows": USUAL
    | {"model_type": "mistral", "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
    "another language model inside": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": {"model_type": "ministral3", "rope_parameters": LINEAR},
    },
}
MISREAD = [
    *((kind, {"sliding_window": 4}, "sliding_window=4.*only past 4") for kind in ("mistral", "phi3", "gemma2")),
    ("mixtral", {"rope_parameters": LINEAR}, 'rope_type="linear"'),
    ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=false"),
    ("phi3", {"rope_parameters": LONG}, 'rope_type="longrope"'),
    ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
    ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob=true"),
]


def edit(folder, changes, without=()):
    config = {key: value for key, value in mlx_judge.config_of(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def tiny(kind, folder):
    return tiny_models.as_published(kind, tiny_models.save(kind, folder / "saved"), folder / "source")


def findings(folder):
    return [(own["severity"], own["code"]) for own in nc.check_checkpoint(folder, runtime="mlx")["findings"]]


def error(folder):
    return mlx_judge.distance(mlx_judge.their_logits(folder), mlx_judge.dequantized_logits(folder))


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    model = ModelMap(HARMLESS[name], ["lm_head.weight"])
    assert [*misread_settings(model), *lacking_settings(model)] == []


@pytest.mark.parametrize(("kind", "changes", "named"), MISREAD)
def test_a_misread_setting_is_named(tmp_path, kind, changes, named):
    report = nc.quantize_checkpoint(edit(tiny(kind, tmp_path), changes), tmp_path / "out", "affine8")
    assert len([warning for warning in report["warnings"] if re.search(named, warning)]) == 1
    assert findings(tmp_path / "out") == [("warning", "runtime-setting")]
    assert error(tmp_path / "out") > mlx_judge.TOLERANCE


def test_the_table_has_every_architecture_as_the_sweep_records_it(tmp_path):
    rows = {kind: reading_of(ModelMap({"model_type": kind}, [])) for kind in mlx_settings.KINDS}
    assert all(rows.values())
    assert mlx_settings.reading(tmp_path, "mistral") == rows["mistral"]


def test_a_model_type_without_a_class(tmp_path):
    report = nc.quantize_checkpoint(tiny("qwen3_5_text", tmp_path), tmp_path / "out", "affine8")
    assert any('no class for model_type="qwen3_5_text"' in warning for warning in report["warnings"])
    with pytest.raises(ValueError, match="not supported"):
        mlx_judge.their_logits(tmp_path / "out")


@pytest.mark.parametrize(("theta", "is_wrong"), [(5e5, True), (1e4, False)])
def test_a_config_that_lacks_a_key_is_an_error_where_that_matters(tmp_path, theta, is_wrong):
    source = edit(tiny("llama", tmp_path), {"rope_parameters": {"rope_type": "default", "rope_theta": theta}})
    assert nc.quantize_checkpoint(source, tmp_path / "out", "affine8")["warnings"] == findings(tmp_path / "out") == []
    edit(tmp_path / "out", {}, without=["rope_theta"])
    assert findings(tmp_path / "out") == findings(source) == [("error", "runtime-config")] * is_wrong
    assert (error(tmp_path / "out") > mlx_judge.TOLERANCE) == is_wrong


def test_of_two_rotary_bases_it_gets_the_one_that_transformers_takes(tmp_path):
    nc.quantize_checkpoint(edit(tiny("llama", tmp_path), {"rope_theta": 100.0}), tmp_path / "out", "affine8")
    assert error(tmp_path / "out") < mlx_judge.TOLERANCE


def foreign(folder, kind, layout, format, **options):
    source, out = tiny(kind, folder), folder / "out"
    report = nc.quantize_checkpoint(source, out, format, layout=layout, **options)
    assert "mlx" not in json.dumps([report["warnings"], report["components"]]).lower().replace(str(folder).lower(), "")
    return edit(out, settings_for(ModelMap(mlx_judge.config_of(out), nc.open_checkpoint(out).keys())))


@pytest.mark.parametrize(
    ("kind", "layout", "format", "options"),
    [
        ("llama", "awq", "int4", {"zero_point": True}),
        ("gpt_oss", "gpt-oss", "mxfp4", {}),
        ("deepseek_v3", "compressed-tensors", "int4", {"skip": ["kv_b_proj"]}),
        *((kind, "hf-fp8", "fp8-block", {}) for kind in ("deepseek_v3", "deepseek_v32", "minimax_m2")),
        *((kind, "hf-fp8", "fp8-block", {}) for kind in ("glm_moe_dsa", "mistral4")),
        ("mistral4", "compressed-tensors", "int4", {"skip": ["kv_b_proj"]}),
    ],
)
def test_another_layout_that_it_loads_is_no_error(tmp_path, kind, layout, format, options):
    out = foreign(tmp_path, kind, layout, format, **options)
    assert error(out) < 0.01  # it decodes some to bfloat16
    assert findings(out) == [("warning", "runtime-unverified")]


@pytest.mark.parametrize(("kind", "layout"), [("qwen3_moe", "awq"), ("llama", "gptq"), ("llama", "compressed-tensors")])
def test_one_that_it_fails_on_is(tmp_path, kind, layout):
    out = foreign(tmp_path, kind, layout, "int4")
    assert ("error", "runtime-unsupported") in findings(out)
    with pytest.raises((ValueError, KeyError)):
        mlx_judge.their_logits(out)
