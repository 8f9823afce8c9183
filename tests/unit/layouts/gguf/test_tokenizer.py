"""What a tokenizer's files say of its special tokens and templates, and what llama.cpp cannot follow."""

import json

import pytest
from gguf_judges import fields, write_tokenizer

import narrowcast as nc
from narrowcast.layouts.gguf.pre_tokenizers import COARSER, PRE_TOKENIZERS

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
STEPS = {name: steps for (steps, _), name in PRE_TOKENIZERS.items()}
SPECIAL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|observation|>"]
ADDED = [{"id": number, "content": text, "special": True} for number, text in enumerate(SPECIAL, 4)]


def splitting(steps, **how):
    named = {"bytes": BYTES, "digits": {"type": "Digits", "individual_digits": True}}
    split = {"type": "Split", "behavior": "Isolated"} | how
    return {"type": "Sequence", "pretokenizers": [named.get(s) or split | {"pattern": {"Regex": s}} for s in steps]}


def template(text):
    pieces = [{"Sequence": {"id": "A"}} if part == "A" else {"SpecialToken": {"id": part}} for part in text.split()]
    return {"type": "TemplateProcessing", "single": pieces}


@pytest.fixture
def write(tmp_path):
    def written(files=(), model=(), **changes):
        vocabulary = {"vocab": {"a": 0, "b": 1, "ab": 2, "ba": 3}, "merges": ["a b", "b a"]} | dict(model)
        tokenizer = {"model": vocabulary, "pre_tokenizer": splitting(STEPS["qwen2"]), "added_tokens": ADDED} | changes
        for name, document in {"tokenizer.json": tokenizer, **dict(files)}.items():
            (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
        warnings = write_tokenizer(tmp_path, tmp_path / "a.gguf")
        found = fields(tmp_path / "a.gguf")
        return {key.removeprefix("tokenizer.ggml."): value for key, value in found.items()}, " ".join(warnings)

    return written


def test_keeping_only_matches_is_known_where_it_drops_nothing(write):
    assert write(pre_tokenizer=splitting(STEPS["dbrx"], behavior="Removed", invert=True))[0]["pre"] == "dbrx"
    with pytest.raises(nc.NarrowcastError, match="this pre-tokenizer"):
        write(pre_tokenizer=splitting(STEPS["deepseek-v3"], behavior="Removed", invert=True))


def test_line_ends_in_a_pattern_may_be_written_out(write):
    steps = [step.replace(r"\r\n", "\r\n") for step in STEPS["deepseek-v3"]]
    assert write(pre_tokenizer=splitting(steps))[0]["pre"] == "deepseek-v3"


@pytest.mark.parametrize(("row", "across"), list(zip(COARSER, ("12", "aB"), strict=True)))
def test_a_cut_that_llama_cpp_leaves_out_must_part_no_token(write, row, across):
    assert write(pre_tokenizer=splitting(row[0]))[0]["pre"] == COARSER[row][0]
    with pytest.raises(nc.NarrowcastError, match="this pre-tokenizer"):
        write(model={"vocab": {across: 0}}, pre_tokenizer=splitting(row[0]))


def test_skipping_merges_is_warned_of_only_where_it_matters(write):
    assert write(model={"ignore_merges": True})[1] == ""
    assert (
        "cuts 1 words otherwise than the tokenizer does: ba"
        in write(model={"ignore_merges": True, "merges": ["a b"]})[1]
    )


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("glm4", {"bos": 4, "eos": 4, "eot": 7}), ("glm4_moe", {"bos": 5, "eos": 4, "eot": 7, "eom": 8})],
)
def test_glm_ends_its_turn_where_the_user_begins(write, model_type, expected):
    found, _ = write({"config.json": {"model_type": model_type, "eos_token_id": [7, 4, 8]}})
    assert {role: found[f"{role}_token_id"] for role in expected} == expected


def test_an_embedding_models_last_token_leaves_the_chats_as_eot(write):
    found, _ = write({"tokenizer_config.json": {"eos_token": "<|user|>"}}, post_processor=template("A <|endoftext|>"))
    assert [found[key] for key in ("eos_token_id", "eot_token_id", "add_eos_token")] == [4, 7, True]


def test_ids_come_from_a_nested_config(write):
    assert write({"config.json": {"text_config": {"eos_token_id": [7, 8]}}})[0]["eos_token_id"] == 7


def test_what_llama_cpp_cannot_follow_is_warned_of(write):
    added = [*ADDED, {"id": 9, "content": "<turn>", "rstrip": True}, {"id": 10, "content": "<image>"}]
    files = {"config.json": {"vocab_size": 10}}
    found, warnings = write(files, added_tokens=added, post_processor=template("[gMASK] <sop> A"))
    assert (len(found["tokens"]), found["bos_token_id"], found["add_bos_token"]) == (10, 5, True)
    assert all(text in warnings for text in ("left out: <image>", "blanks beside <turn>", "write <sop> yourself"))


def test_a_token_that_is_there_twice_is_refused(write):
    with pytest.raises(nc.NarrowcastError, match="'ab' twice"):
        write(added_tokens=[{"id": 4, "content": "ab"}])


def test_which_chat_template_counts(write):
    named = [{"name": "default", "template": "config"}, {"name": "tool-use", "template": "tools"}]
    found, _ = write({"tokenizer_config.json": {"chat_template": named}})
    assert (found["tokenizer.chat_template"], found["tokenizer.chat_template.tool_use"]) == ("config", "tools")
    assert write({"chat_template.json": {"chat_template": "processor"}})[0]["tokenizer.chat_template"] == "processor"
    assert write({"chat_template.jinja": "file"})[0]["tokenizer.chat_template"] == "file"
