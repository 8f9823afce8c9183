import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import narrowcast as nc

ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM, WORSE = {"role": "system", "content": "S"}, {"role": "assistant", "content": "No"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}]}
RESULT = {"role": "tool", "content": "2"}
CHAT = "<user>Q|<assistant>A|"
PARTS = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}]

SHAPES = {
    "text before all else": ({"text": "T", "messages": [ASKED], "instruction": "Q"}, "^T"),
    "half an emoji": ({"text": "T\ud83d"}, "^T?"),
    "only space": ({"text": " \n"}, "^ \n"),
    "code": ({"content": "T", "path": "a.py"}, "^T"),
    "classified": ({"sentence": "T", "target": 1}, "^T"),
    "transcript": ({"dialogue": "Al: Hi", "summary": "no"}, "^Al: Hi"),
    "messages": ({"text": "", "prompt": "Q", "messages": [ASKED, ANSWERED]}, CHAT),
    "ultrachat": ({"id": "0", "data": ["Q", "A"]}, CHAT),
    "crawl": ({"raw_content": "T", "target": "_blank"}, "^T"),
    "humaneval": ({"prompt": "Q", "canonical_solution": "A"}, CHAT),
    "bare chat": ([ASKED, ANSWERED], CHAT),
    "sharegpt": ({"conversations": SHAREGPT}, CHAT),
    "other role names": ({"chat": [ASKED | {"role": "Human"}, ANSWERED | {"role": "bot"}]}, CHAT),
    "named speakers": ({"dialog": [{"speaker": "Al", "text": "Q"}, {"speaker": "Bo", "text": "A"}]}, CHAT),
    "own role": ({"messages": [ASKED | {"role": "narrator"}]}, "<narrator>Q|"),
    "strings": ({"turns": ["Q", "A", "Q"]}, CHAT + "<user>Q|"),
    "exchanges": ({"conversation": [{"input": "Q", "output": "A"}, {"human": "Q", "assistant": "A"}]}, CHAT * 2),
    "lists of fields": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, CHAT),
    "serialized": ({"messages": json.dumps([ASKED, ANSWERED])}, CHAT),
    "serialized turns": ({"messages": [json.dumps(ASKED), json.dumps(ANSWERED)]}, CHAT),
    "parts": ({"messages": [ASKED | {"content": PARTS}, ANSWERED]}, CHAT),
    "many chats": ({"conversations": [{"messages": [ASKED, ANSWERED]}, SHAREGPT]}, CHAT * 2),
    "system column": ({"system": "S", "conversations": SHAREGPT}, "<system>S|" + CHAT),
    "system twice": ({"system": "S", "messages": [SYSTEM, ASKED, ANSWERED]}, "<system>S|" + CHAT),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
    "alpaca's input": ({"output": "A", "input": "I", "instruction": "Q"}, "<user>Q\n\nI|<assistant>A|"),
    "history": ({"instruction": "Q", "output": "A", "history": [["H", "B"]]}, "<user>H|<assistant>B|" + CHAT),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A"}, "<user>Q\n\nC|<assistant>A|"),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "A"}, "<system>S|" + CHAT),
    "capitals": ({"Question": "Q", "Answer": "A"}, CHAT),
    "number": ({"problem": "Q", "answer": 0}, "<user>Q|<assistant>0|"),
    "squad": ({"question": "Q", "answers": {"text": ["A", "A"], "answer_start": [3, 3]}}, CHAT),
    "prompt alone": ({"prompt": "Q"}, "<user>Q|"),
    "completion": ({"prompt": "The sky is", "completion": " blue"}, "^The sky is blue"),
    "unspaced completion": ({"prompt": "Why?", "completion": "So."}, "^Why?\nSo."),
    "chat completion": ({"prompt": [ASKED], "completion": [ANSWERED]}, CHAT),
    "chat and string": ({"prompt": [ASKED], "completion": "A"}, CHAT),
    "preferred string": ({"prompt": "Q", "chosen": "A", "rejected": "No"}, CHAT),
    "preferred turn": ({"prompt": "Q", "chosen": [ANSWERED], "rejected": [WORSE]}, CHAT),
    "preferred chat": ({"prompt": "Q", "chosen": [ASKED, ANSWERED], "rejected": [ASKED, WORSE]}, CHAT),
    "preferred ending": ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": WORSE}, CHAT),
    "preferred transcript": ({"chosen": "Human: Q", "rejected": "No"}, "^Human: Q"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_record_gives_its_words(shape, reader):
    record, expected = SHAPES[shape]
    assert reader.text("records.jsonl", json.dumps(record)) == expected


def test_tables_hold_chats_with_nulls_or_as_text(reader):
    rows = [{"text": None, "messages": [ASKED | {"name": "Al"}, ANSWERED]}, {"text": "T", "messages": None}]
    pq.write_table(pa.Table.from_pylist(rows), reader.folder / "chats.parquet")
    assert reader.text("chats.parquet") == CHAT + "^T"
    contents = pa.array([json.dumps(PARTS), '"A"'], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)}), reader.folder / "mixed.parquet")
    assert reader.text("mixed.parquet") == CHAT
    csv.writer(text := io.StringIO()).writerows([["conversations"], [json.dumps(SHAREGPT)], [repr(SHAREGPT)]])
    assert reader.text("chats.csv", text.getvalue()) == CHAT * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": 1, "tags": ["a"]}, r"It has no text under the keys \['id', 'tags'\]"),
        ({"text": None}, "It has no text"),
        ({"text": 5}, "It has no text"),
        (None, "It has no text"),
        ({"messages": []}, "It has no text"),
        ({"instruction": "", "output": " "}, "It has no text"),
        ({"system": "S"}, "It has no text"),
        ({"messages": [ASKED | {"content": PARTS[:1]}]}, "It has no text: all its turns are empty"),
        ({"messages": [ASKED, {"role": "assistant", "said": "A"}]}, r"turn 2: It has the keys \['role', 'said'\]"),
        ({"messages": [{"who": "user", "content": "Q"}]}, r"turn 1: It has the keys \['who', 'content'\]"),
        ({"messages": [ASKED, 5]}, "turn 2: It is neither text nor an object"),
        ({"messages": "[{'role': 'user'} {'role'"}, "Its turns, .*, cannot be decoded"),
        ({"prompt": "Q", "chosen": f"[{ASKED} {ANSWERED}]"}, "Its turns, .*, cannot be decoded"),
        ({"input_ids": [1, "2"]}, "It has no text, and its ids are no list of whole numbers"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "Its 'attention_mask' does not have a number for each id"),
        ({"input_ids": [1, 300]}, "It has the token id 300"),
    ],
    ids=str,
)
def test_a_record_that_cannot_be_read_is_named(record, message, reader):
    with pytest.raises(nc.NarrowcastError, match=f"line 2: {message}"):
        reader.ids("records.jsonl", '{"text": "T"}\n' + json.dumps(record))


def each_turn(body):
    return "{% for turn in messages %}" + body + "{% endfor %}"


SIDES_ONLY = each_turn("{% if turn.role in ['user', 'assistant'] %}<{{ turn.role }}>{{ turn.content }}|{% endif %}")
ALTERNATING = each_turn(
    "{% if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<{{ turn.role }}>{{ turn.content }}|"
)
ANY_ROLE = each_turn("{{ '<' + turn.role + '>' + turn.content }}|")
CALLING = each_turn(
    "<{{ turn.role }}>{{ turn.content }}{% for call in turn.tool_calls %}{{ call.function.name }}(){% endfor %}|"
)
PARTS_ONLY = each_turn("<{{ turn.role }}>{% for part in turn.content %}{{ part.text }}{% endfor %}|")
FORGETTING = each_turn("<{{ turn.role }}>{{ turn.content.split('</think>')[-1] | trim }}|")
WRITTEN_CALL = '{"name": "add", "arguments": {"x": 1}}'


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (SIDES_ONLY, SHAREGPT, CHAT),
        (SIDES_ONLY, [SYSTEM, ASKED, ANSWERED], "<user>S\n\nQ|<assistant>A|"),
        (SIDES_ONLY, [ASKED, CALL, RESULT], f"<user>Q|<assistant>{WRITTEN_CALL}|<user>2|"),
        (ALTERNATING, [SYSTEM, ASKED, ANSWERED, WORSE], "<user>S\n\nQ|<assistant>A\n\nNo|"),
        (ANY_ROLE, [SYSTEM, ASKED, CALL, RESULT], f"<system>S|<user>Q|<assistant>{WRITTEN_CALL}|<tool>2|"),
        (CALLING, [ASKED, CALL, RESULT], "<user>Q|<assistant>add()|<tool>2|"),
        (ALTERNATING, [ANSWERED, ASKED], "<user>|<assistant>A|<user>Q|"),
        (PARTS_ONLY, [ASKED, ANSWERED], CHAT),
        (FORGETTING, [ASKED, ANSWERED | {"content": "<think>Hm</think> A "}], CHAT),
        (None, [SYSTEM, ASKED, CALL], f"^S\n\nQ\n\n{WRITTEN_CALL}"),
    ],
    ids=["roles", "system", "tools", "alternating", "written", "calls", "split", "parts", "reasoning", "none"],
)
def test_no_template_loses_a_turn(template, turns, expected, reader_with):
    assert reader_with(template).text("chat.jsonl", json.dumps({"messages": turns})) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [(SIDES_ONLY, "drops a turn of the role 'narrator'"), (ALTERNATING, r"fails on it \(Roles must alternate\)")],
    ids=["silent", "raising"],
)
def test_a_role_that_the_template_does_not_know_is_refused(template, message, reader_with):
    record = {"messages": [ASKED, {"role": "narrator", "content": "Q"}]}
    with pytest.raises(nc.NarrowcastError, match=f"line 1: The chat template {message}"):
        reader_with(template).ids("chat.jsonl", json.dumps(record))


START, END, PAD, OTHER_END = 256, 257, 258, 299
PADDED = {
    "right": ({"input_ids": [5, 6, 7, 7], "attention_mask": [1, 1, 0, 0]}, [5, 6]),
    "left": ({"input_ids": [-1, 5, 6], "attention_mask": [False, True, True]}, [5, 6]),
    "packed": ({"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 2, 0]}, [5, 6, 7]),
    "the mask decides": ({"input_ids": [5, END, END, END], "attention_mask": [1, 1, 1, 0]}, [5, END, END]),
    "batch": ({"input_ids": [[5, 6], [7, 9], [9, 9]], "attention_mask": [[1, 1], [1, 0], [0, 0]]}, [5, 6, 7]),
    "cells": ({"input_ids": "[5, 6, 7]", "attention_mask": "[1, 1, 0]"}, [5, 6]),
    "the tokenizer's pad": ({"input_ids": [5, END, PAD, PAD]}, [5, END]),
    "pad on the left": ({"input_ids": [PAD, PAD, START, 5]}, [START, 5]),
    "one end stays": ({"input_ids": [5, END, END, END]}, [5, END]),
    "the config's end": ({"input_ids": [5, OTHER_END, OTHER_END]}, [5, OTHER_END]),
    "ends on the left": ({"input_ids": [END, END, 5]}, [5]),
    "zeros": ({"input_ids": [[5, 0, 0], [0, 0, 0]]}, [5]),
    "an unknown pad": ({"input_ids": [5] + [77] * 16}, [5]),
    "rows that were joined": ({"input_ids": [5] + [PAD] * 16 + [6]}, [5, 6]),
    "labels": ({"input_ids": [4, 4, 5, 7, 7, 7], "labels": [-100, -100, 5, 7, -100, -100]}, [4, 4, 5, 7]),
    "a class for labels": ({"input_ids": [5, 6], "labels": 1}, [5, 6]),
    "repeats in text": ({"input_ids": [0, *[7] * 20, END, END, 6, 6]}, [0, *[7] * 20, END, END, 6, 6]),
    "bare ids": ([5, 6, PAD, PAD], [5, 6]),
}


@pytest.mark.parametrize("form", PADDED)
def test_padding_is_left_out(form, reader):
    record, expected = PADDED[form]
    assert reader.ids("ids.jsonl", json.dumps(record)) == expected


def test_windows_are_cut_from_the_joined_rows(reader):
    rows = [{"input_ids": [n, n + 1, n + 2, PAD], "attention_mask": [1, 1, 1, 0]} for n in (1, 4, 7)]
    windows = reader.tokens("ids.json", json.dumps(rows)).windows(3, 4, 1, ("", ""))
    assert windows.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
