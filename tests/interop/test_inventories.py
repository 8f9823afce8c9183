"""`check` on models as their own classes save them, at other sizes than the inventories were recorded at.

NARROWCAST_SWEEP=1 tries every language architecture of transformers.
"""

import os

import pytest
import transformers

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.verify.check.completeness import check_completeness

import tiny_models
from support import wan_transformer

POPULAR = ["llama", "qwen2", "qwen3_moe", "qwen3_next", "gemma3", "gpt2", "gpt_oss", "deepseek_v3", "qwen2_5_vl"]
OTHERS = sorted({*tiny_models.CLASSES, *tiny_models.SPECIAL} - {*POPULAR}) if os.environ.get("NARROWCAST_SWEEP") else []


def unnoticed(folder):
    """The tensors that could be absent without a finding."""
    (component,) = open_source(folder).components
    weights, names = component.weights, []
    for name in weights:
        component.weights = {other: weight for other, weight in weights.items() if other != name}
        if not list(check_completeness(component)):
            names.append(name)
    return names, len(weights)


@pytest.mark.parametrize("architecture", POPULAR + OTHERS)
def test_a_fresh_model_is_whole_and_any_absent_tensor_is_noticed(architecture, tmp_path, record_property):
    try:
        tiny_models.build(architecture).save_pretrained(tmp_path)
    except Exception as error:
        assert architecture not in POPULAR
        pytest.skip(f"it does not shrink: {type(error).__name__}")
    findings = nc.check_checkpoint(tmp_path, threads=1)["findings"]
    # Some classes leave parameters uninitialised.
    assert [finding for finding in findings if finding["code"] != "value-not-finite"] == []
    names, count = unnoticed(tmp_path)
    record_property("unnoticed", " ".join(names))
    record_property("tensors", count)
    assert names == [] or architecture in OTHERS


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "T5EncoderModel", "T5ForConditionalGeneration"])
def test_other_classes_of_one_architecture(kind, tmp_path):
    model_class = getattr(transformers, kind)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model_class(model_class.config_class(**sizes, intermediate_size=48, d_ff=48)).save_pretrained(tmp_path)
    assert nc.check_checkpoint(tmp_path)["findings"] == []
    assert [name for name in unnoticed(tmp_path)[0] if "pooler" not in name] == []


def test_a_diffusers_model(tmp_path):
    wan_transformer(num_layers=2).save_pretrained(tmp_path)
    assert nc.check_checkpoint(tmp_path)["findings"] == [] and unnoticed(tmp_path)[0] == []
