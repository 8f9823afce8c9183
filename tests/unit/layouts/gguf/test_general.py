"""A GGUF file's name, licence, sampling defaults and pooling."""

import json

import pytest
import transformers
from gguf_judges import fields, typed_fields

import narrowcast as nc

from support import save_llama

CARD = """---
license: apache-2.0
language: [en, no]
version: 1.10
base_model: some-org/Base-7B-v2
datasets:
- some-org/stories
tags: chat
pipeline_tag: text-generation
---
# A model
"""


@pytest.fixture
def write(tmp_path):
    def written(files, name="Tiny-Chat"):
        source = save_llama(tmp_path / name)
        for file, document in files.items():
            (source / file).parent.mkdir(exist_ok=True)
            (source / file).write_text(document if isinstance(document, str) else json.dumps(document))
        warnings = nc.quantize_checkpoint(source, tmp_path / "a.gguf", "q8_0")["warnings"]
        return {key.removeprefix("general."): value for key, value in fields(tmp_path / "a.gguf").items()}, warnings

    return written


@pytest.mark.parametrize("card", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")])
def test_the_card_and_the_name(write, card):
    found, _ = write({"README.md": card})
    expected = {
        "name": "Tiny Chat",
        "basename": "Tiny",
        "finetune": "Chat",
        "size_label": "181K",
        "version": "1.10",
        "license": "apache-2.0",
        "languages": ["en", "no"],
        "tags": ["chat", "text-generation"],
        "base_model.count": 1,
        "base_model.0.repo_url": "https://huggingface.co/some-org/Base-7B-v2",
        "dataset.0.name": "Stories",
    }
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "front",
    [
        "license: [unclosed",
        "- a list",
        "name: {a: b}\ntags: [[x], {y: z}]\nbase_model: [{name: [1]}, '', /]",
        "a: " + "[" * 5000,
    ],
)
def test_a_broken_card_is_no_reason_to_refuse(write, front):
    assert write({"README.md": f"---\n{front}\n---\n", "generation_config.json": "{"})[0]["name"] == "Tiny Chat"


def test_a_snapshot_is_named_for_its_repository(write):
    found, _ = write({}, "models--some-org--Tiny-Chat/snapshots/" + "c" * 40)
    assert (found["name"], found["organization"]) == ("Tiny Chat", "Some Org")


def test_sampling_defaults_have_llama_cpps_types(write, tmp_path):
    write({"generation_config.json": {"temperature": 1, "top_k": 20, "top_p": None, "repetition_penalty": 2.0}})
    assert typed_fields(tmp_path / "a.gguf", "general.sampling.") == {
        "general.sampling.top_k": bytes([5, 0, 0, 0, 20, 0, 0, 0]),
        "general.sampling.temp": bytes([6, 0, 0, 0, 0, 0, 0x80, 0x3F]),
        "general.sampling.penalty_repeat": bytes([6, 0, 0, 0, 0, 0, 0, 0x40]),
    }


def modules(*kinds):
    listed = enumerate(["Transformer", *kinds])
    return [{"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""} for n, kind in listed]


@pytest.mark.parametrize(
    ("settings", "more", "number", "warning"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, ["Normalize"], 1, None),
        ({"pooling_mode": "cls"}, [], 2, None),
        ({"pooling_mode_lasttoken": True}, ["Dense"], 3, "does not apply these sentence-transformers modules: 2_Dense"),
        ({"pooling_mode": "mean", "include_prompt": False}, [], 1, "leaves the prompt out"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], 0, "by 'cls_token and mean_tokens'"),
        ("{", [], None, "missing or damaged"),
    ],
)
def test_pooling_is_written_or_warned_of(write, settings, more, number, warning):
    found, warnings = write({"modules.json": modules("Pooling", *more), "1_Pooling/config.json": settings})
    said = [text for text in warnings if "no tokenizer" not in text and "narrowcast check" not in text]
    assert found.get("llama.pooling_type") == number
    assert [warning in text for text in said] == [True] * bool(warning)


def test_a_gguf_source_keeps_its_own_description(write, tmp_path):
    write({"README.md": CARD, "modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "cls"}})
    nc.quantize_checkpoint(tmp_path / "a.gguf", tmp_path / "b.gguf", "q4_0")
    first, second = (typed_fields(tmp_path / name, "general.", "llama.pooling") for name in ("a.gguf", "b.gguf"))
    assert {key for key in first | second if first.get(key) != second.get(key)} == {"general.file_type"}


def test_a_bert_that_does_not_say_how_it_pools_is_warned_of(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path / "src")
    assert "--pooling" in " ".join(nc.quantize_checkpoint(tmp_path / "src", tmp_path / "a.gguf", "Q8_0")["warnings"])


def test_a_type_that_is_only_read_is_called_so():
    with pytest.raises(nc.NarrowcastError, match="IQ3_M is read, but not written"):
        nc.build_quant_config("IQ3_M")
