"""llama.cpp gives each kind of tokenizer's own ids, from keys that are those of its converter."""

import json
import shutil
from pathlib import Path

import pytest
from gguf_judges import HARD_TEXT, SOURCE, convert, fields, needs_converter, needs_llama_cpp, token_ids, write_tokenizer
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from narrowcast.layouts.gguf.pre_tokenizers import COARSER, PRE_TOKENIZERS

pytestmark = needs_llama_cpp

# llama.cpp departs from every tokenizer on some text, whatever the file says. The docs list where.
WITHOUT_MARKS = HARD_TEXT.replace("हिन्दी", "").replace("한국어", "")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def saved(folder, tokenizer, **config):
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same_ids(folder, text):
    path = folder.with_suffix(".gguf")
    assert write_tokenizer(folder, path) == []
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    assert token_ids(path, text) == tokenizer.encode(text).ids
    return fields(path)


def cuts(steps):
    named = {
        "words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    return pre_tokenizers.Sequence([named.get(step) or pre_tokenizers.Split(Regex(step), "isolated") for step in steps])


def steps_of(name):
    rows = PRE_TOKENIZERS | {row: own for row, (own, _) in COARSER.items()}
    return [steps for (steps, _), own in rows.items() if own == name][-1]


def trained(steps):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cuts(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([HARD_TEXT], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer


@pytest.mark.parametrize(
    ("name", "model_type", "written"),
    [
        ("gpt-2", "olmoe", "olmo"),
        ("smollm", "granitemoe", "refact"),
        ("smollm", "cohere2", "command-r"),
        ("tiny_aya", "cohere2", "tiny_aya"),
        ("deepseek-llm", "deepseek_v2", "deepseek-llm"),
        ("gpt-4o", "llama4_text", "llama4"),
        ("gpt-4o", "minimax_m2", "minimax-m2"),
        ("llama-bpe", "lfm2", "lfm2"),
    ],
)
def test_each_other_name_cuts_text_the_same(name, model_type, written, tmp_path):
    folder = saved(tmp_path / "in", trained(steps_of(name)), model_type=model_type)
    document = json.loads((folder / "tokenizer.json").read_text())
    document["model"]["ignore_merges"] = model_type in ("lfm2", "llama4_text")
    (folder / "tokenizer.json").write_text(json.dumps(document))
    assert assert_same_ids(folder, WITHOUT_MARKS)["tokenizer.ggml.pre"] == written


def with_byte_fallback(first, added):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(HARD_TEXT.split()[:14], trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    vocabulary = {text: number for number, text in enumerate([*first, *BYTES, *learnt["vocab"], "\n"])}
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    tokenizer.add_special_tokens(added)
    tokenizer.post_processor = processors.TemplateProcessing(f"{first[1]} $A", special_tokens=[(first[1], 1)])
    return tokenizer


@pytest.mark.parametrize(("model_type", "algorithm"), [("gemma3_text", "llama"), ("gemma4", "gemma4")])
def test_gemma(model_type, algorithm, tmp_path):
    special = ["<unk>", "<bos>", "<eos>", "<|tool_call>"]
    tokenizer = with_byte_fallback(special, special)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    written = assert_same_ids(saved(tmp_path / "in", tokenizer, model_type=model_type), HARD_TEXT + "<|tool_call>pay")
    assert written["tokenizer.ggml.model"] == algorithm
    assert written["tokenizer.ggml.token_type"][3] == (4 if algorithm == "gemma4" else 3)


def test_phi3_drops_the_blanks_after_its_markers_under_any_name(tmp_path):
    plain = [AddedToken(text, normalized=False) for text in ("<unk>", "<s>", "<|endoftext|>")]
    stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>", "<|end|>")]
    tokenizer = with_byte_fallback(["<unk>", "<s>", "</s>"], plain + stripping)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    written = assert_same_ids(saved(tmp_path / "tuned", tokenizer, model_type="phi3"), "<|user|>\npay<|end|>\n  It's")
    assert written["general.name"] == "tuned (Phi-3)"


def test_a_model_that_is_only_named_after_phi3_loads(tmp_path):
    assert_same_ids(saved(tmp_path / "phi3-distilled", trained(["words"])), HARD_TEXT)


def from_the_hub(name, folder):
    try:
        found = snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "vocab.txt", "*.bpe.model"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return Path(shutil.copytree(found, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx")))


def test_wordpiece_from_either_file(tmp_path):
    folder = from_the_hub("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "in")
    written = assert_same_ids(folder, WITHOUT_MARKS + " [MASK]")
    (folder / "tokenizer.json").unlink()
    write_tokenizer(folder, tmp_path / "listed.gguf")
    assert fields(tmp_path / "listed.gguf") == written


def test_unigram(tmp_path):
    written = assert_same_ids(from_the_hub("FacebookAI/xlm-roberta-base", tmp_path / "in"), HARD_TEXT + "a<mask>")
    assert written["tokenizer.ggml.add_sep_token"] is True


def rebuilt(name, folder, steps, model_type):
    """A tokenizer.json with the vocabulary of one of llama.cpp's own files, and that file's metadata."""
    theirs = fields(Path(SOURCE, f"models/ggml-vocab-{name}.gguf"))
    tokens, kinds = theirs["tokenizer.ggml.tokens"], theirs["tokenizer.ggml.token_type"]
    merges = [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in theirs["tokenizer.ggml.merges"]]
    vocabulary = {text: number for number, text in enumerate(tokens) if kinds[number] != 5}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=not steps))
    if steps:
        tokenizer.pre_tokenizer = cuts(steps_of(steps))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    pairs = zip(tokens, kinds, strict=True)
    tokenizer.add_tokens([AddedToken(text, special=kind == 3 or not steps) for text, kind in pairs if kind in (3, 4)])
    return saved(folder, tokenizer, model_type=model_type, vocab_size=len(tokens)), theirs


@needs_converter
@pytest.mark.parametrize(
    ("name", "steps", "model_type"),
    [("gemma-4", None, "gemma4"), ("refact", "smollm", "granite"), ("qwen35", "qwen35", "qwen3_5")],
)
def test_the_tables_are_those_of_llama_cpps_own_files(name, steps, model_type, tmp_path):
    folder, theirs = rebuilt(name, tmp_path / "in", steps, model_type)
    write_tokenizer(folder, tmp_path / "a.gguf")
    ours = fields(tmp_path / "a.gguf")
    for key in ("model", "pre", "tokens", "token_type", "scores", "merges"):
        assert ours.get(f"tokenizer.ggml.{key}") == theirs.get(f"tokenizer.ggml.{key}"), key


@needs_converter
def test_the_keys_are_those_of_the_converter(smollm2, tmp_path):
    folders = {"bpe": smollm2, "wordpiece": from_the_hub("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "in")}
    convert(*((folder, tmp_path / f"{name}.theirs", "tokenizer") for name, folder in folders.items()))
    differing = {}
    for name, folder in folders.items():
        write_tokenizer(folder, tmp_path / f"{name}.gguf")
        ours, theirs = fields(tmp_path / f"{name}.gguf"), fields(tmp_path / f"{name}.theirs")
        keys = [key for key in ours | theirs if key.startswith("tokenizer.") and ours.get(key) != theirs.get(key)]
        differing[name] = {key.rpartition(".")[2]: (ours.get(key), theirs.get(key)) for key in keys}
    # llama.cpp reads neither key for that kind of tokenizer, and False is its default.
    assert differing == {
        "bpe": {"add_eos_token": (False, None), "add_space_prefix": (None, False)},
        "wordpiece": {"pre": ("default", "jina-v2-en")},
    }
