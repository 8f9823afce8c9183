"""llama.cpp runs the GGUF files that we write, and cuts text as the model's own tokenizer does."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
from gguf_judges import run, run_to_its_end
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.gguf.pre_tokenizers import PRE_TOKENIZERS
from narrowcast.layouts.registry import layouts_for

from support import decoded, llama_config, llama_tensors, relative_error, save, weight

pytestmark = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on PATH")

TEXT = """The ferry leaves the island twice a day, once in the morning and once before dark. In winter there are few
passengers, and the captain knows most of them by name. The teacher crosses on Mondays with a box of books. The doctor
comes when she is called, and sometimes has to stay the night because the wind has risen. Everything that the shop
sells arrives on the same deck: flour, nails, oranges, lamp oil and the newspaper, which is always a day old.

Nobody remembers who built the harbour wall. It is made of large grey stones, fitted together without mortar, and
every spring the men walk along it to see what the storms have moved. If a stone has fallen they lift it back with
ropes and a wooden crane. The work takes about a week, and when it is finished there is a dinner in the school.

Most of the young people leave when they are eighteen. Some go to study in the city, and some find work on larger ships.
They write home at first, then telephone, and after a few years they come back only for weddings and funerals. But now
and then one of them returns for good, buys an empty house, repairs the roof and plants potatoes behind it. The others
do not ask why. They lend him a ladder, tell him where the fish are this year, and expect him at the wall in the spring.

The weather is the first subject of every conversation. A clear sky in the west means that the boats can go out, while a
long, low cloud means that it is better to stay at home and mend the nets. The old women say that they can smell rain
before it comes, and they are right more often than the radio. In summer the light lasts until almost midnight, and the
children play on the beach until their parents come down to fetch them. Visitors ask how anyone can live in such a
place. The islanders find the question strange, and ask in return how anyone can sleep without the sound of the sea.
"""
AWKWARD = "It's 1234567, WE'LL pay $12.50!\n\n  camelCase\tpath/to/x naïve 日本語 🙂 " + TEXT[:300]


def perplexity(path):
    text = path.with_suffix(".txt")
    text.write_text(TEXT.replace("\n", " "))
    options = "-c", 128, "-b", 128, "-t", 1, "--no-warmup"
    result = run_to_its_end("Final estimate", "llama-perplexity", "-m", path, "-f", text, *options)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])


def token_ids(path):
    text = path.with_suffix(".txt")
    text.write_bytes(AWKWARD.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", text, "--ids", "--log-disable").stdout)


@pytest.fixture(scope="module")
def unquantized(smollm2, tmp_path_factory):
    """The perplexity of a float32 file that the gguf package names and writes, with settings given by hand."""
    folder = tmp_path_factory.mktemp("unquantized")
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    config, tokenizer = (json.loads((smollm2 / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    gguf.SpecialVocab(smollm2, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in nc.open_checkpoint(smollm2).items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield perplexity(folder / "a.gguf")
    shutil.rmtree(folder)


# Four bits cost so small a model dearly; a misread file would cost a hundred times more.
@pytest.mark.parametrize(("format", "allowed"), [("q8_0", 0.01), ("q4_0", 0.3), ("mxfp4", 0.5), ("nvfp4", 0.3)])
def test_smollm2_runs(format, allowed, smollm2, unquantized, tmp_path):
    path = tmp_path / "a.gguf"
    nc.quantize_checkpoint(smollm2, path, format)
    measured = perplexity(path)
    print(f"{format}: perplexity {measured}, unquantized {unquantized}")
    assert measured == pytest.approx(unquantized, rel=allowed)
    if format == "q8_0":
        assert token_ids(path) == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(AWKWARD).ids
    path.unlink()


def with_tokenizer(folder, tokenizer=None):
    tensors = llama_tensors() | dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), weight(1024, 128))
    save(folder, tensors, config=llama_config(vocab_size=1024))
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    nc.quantize_checkpoint(folder, folder.with_suffix(".gguf"), "q8_0")
    return folder.with_suffix(".gguf")


def byte_level(steps=("words",), ignore_merges=False):
    named = {
        "words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    tokenizer = Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    cuts = [named.get(step) or pre_tokenizers.Split(Regex(step), "isolated") for step in steps]
    # Merges that cross every kind of boundary make a wrong cut show.
    tokenizer.pre_tokenizer = named["bytes"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator([AWKWARD[start : start + 3] for start in range(len(AWKWARD))], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    return tokenizer


@pytest.mark.parametrize(("steps", "ignore_merges"), PRE_TOKENIZERS, ids=PRE_TOKENIZERS.values())
def test_byte_level_tokenizers(steps, ignore_merges, tmp_path):
    tokenizer = byte_level(steps, ignore_merges)
    if ignore_merges:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert token_ids(with_tokenizer(tmp_path / "in", tokenizer)) == tokenizer.encode(AWKWARD).ids


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_as_tokenizer_json(prefix, tmp_path):
    tokenizer = Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(TEXT.split(), tokenizers.trainers.BpeTrainer(vocab_size=500, special_tokens=reserved))
    document = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps(document | {"added_tokens": document["added_tokens"][:3]}))
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    assert token_ids(with_tokenizer(tmp_path / "in", tokenizer)) == tokenizer.encode(AWKWARD).ids


def test_sentencepiece_model(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    (tmp_path / "in").mkdir()
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_prefix=tmp_path / "in/tokenizer",
        model_type="bpe",
        vocab_size=600,
        **options,
    )
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "in/tokenizer.model")).encode(AWKWARD, add_bos=True)
    assert token_ids(with_tokenizer(tmp_path / "in")) == expected


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 64}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
}


CASES = [(model, format) for model in MODELS for format in ("q8_0", "nvfp4")] + [
    ("mistral", "q4_0"),
    ("qwen2", "mxfp4"),
    *(("qwen3", name) for name, format in FORMATS.items() if format.is_fitted and "gguf" in layouts_for(format)),
]


@pytest.mark.parametrize(("model", "format"), CASES)
def test_logits_are_those_of_transformers(model, format, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, options = MODELS[model]
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 1024, "max_position_embeddings": 256}
    sizes |= {"hidden_size": 256, "intermediate_size": 256} if FORMATS[format].is_fitted else {}
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **json.loads(json.dumps(options))))
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path / "in")
    tokenizer, prompt = byte_level(), TEXT[:100]
    tokenizer.save(str(tmp_path / "in/tokenizer.json"))
    dense_mlp = format == "nvfp4" and model in ("biases", "qwen2")  # refused otherwise
    skip = ["embed_tokens", "lm_head", *["*.mlp.*"] * dense_mlp]
    nc.quantize_checkpoint(tmp_path / "in", tmp_path / "a.gguf", {"method": format, "preset": False}, skip=skip)
    rounded = {}
    if format == "nvfp4":  # fused layers share a tensor scale, so another layout supplies the values
        nc.quantize_checkpoint(tmp_path / "in", tmp_path / "modelopt", format, layout="modelopt")
        rounded = decoded(tmp_path / "modelopt")
    for name, parameter in network.named_parameters():
        if name.endswith("proj.weight") and not (dense_mlp and ".mlp." in name):
            values = rounded[name] if rounded else nc.quantize(parameter.data, format).dequantize()
            parameter.data = torch.from_numpy(values)
    with torch.no_grad():
        expected = network.eval()(torch.tensor([tokenizer.encode(prompt).ids])).logits[0, -1].numpy()

    run(
        "llama-debug",
        "-m",
        tmp_path / "a.gguf",
        "-p",
        prompt,
        "-t",
        1,
        "--save-logits",
        "--logits-output-dir",
        tmp_path,
    )
    error = relative_error(np.fromfile(tmp_path / "llamacpp-a.bin", np.float32), expected)
    assert error < 0.02  # llama.cpp rounds activations to 8 bits


def test_check_knows_what_llama_cpp_makes_of_a_file_with_no_tokenizer(smollm2, tmp_path):
    def verdict(path):
        return [(own["code"], own["severity"]) for own in nc.check_checkpoint(path, runtime="llama.cpp")["findings"]]

    assert verdict(with_tokenizer(tmp_path / "none")) == [("missing-tokenizer", "warning")]
    nc.quantize_checkpoint(smollm2, path := tmp_path / "a.gguf", "q8_0")
    assert verdict(path) == []
    path.write_bytes(path.read_bytes().replace(b"tokenizer.ggml.model", b"tokenizer.ggml.other", 1))
    assert verdict(path) == [("missing-tokenizer", "error")]
    loading = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, text=True, check=False)
    assert loading.returncode and "key not found in model: tokenizer.ggml.model" in loading.stderr
    path.unlink()
