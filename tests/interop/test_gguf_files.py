"""llama.cpp runs our split files and projectors, which hold what its converter's do, and we read its split files."""

import json
import shutil

import gguf
import numpy as np
import pytest
from gguf_judges import convert, needs_converter, needs_llama_cpp, run, run_to_its_end, typed_fields
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers

import narrowcast as nc

import tiny_models
from support import assert_same_tensors, decoded, llama_config, llama_tensors, save, stored, weight

TOWERS = ("gemma3", "idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BRIEFLY = "-t", 1, "--temp", 0, "--no-warmup"
CARD = """---
license: other
license_name: own
language: [en]
base_model: [some-org/Base-7B-v2]
datasets: some-org/stories
---
"""


def add_tokenizer(folder):
    # llama.cpp puts the last three around SmolVLM's pictures. They take the places of rare bytes.
    more = ["ab", "\u010a\u010a", "<fake_token_around_image>", "<global-img>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[: -len(more)]
    vocabulary = {text: number for number, text in enumerate([*alphabet, *more])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))


@needs_llama_cpp
def test_llama_cpp_runs_our_parts_and_we_read_its_own(tmp_path):
    tensors = llama_tensors() | {name: weight(256, 128) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    add_tokenizer(source := save(tmp_path / "in", tensors, config=llama_config(vocab_size=256)))
    states = set()
    for number, size in enumerate((None, "80kB", "1kB")):  # the last leaves the first part no tensor
        path = nc.quantize_checkpoint(source, tmp_path / f"{number}.gguf", "q8_0", shard_size=size)["model_file"]
        # It may exit before its text is printed, so the tokens and the cache that it saves are compared.
        saved = "--prompt-cache", tmp_path / f"state-{number}", "--prompt-cache-all"
        run("llama-completion", "-m", path, "-p", "abc", "-n", 8, "--ignore-eos", "-no-cnv", *saved, *BRIEFLY)
        states.add(saved[1].read_bytes())
    assert len(states) == 1 and len(states.pop()) > 1000

    run("llama-gguf-split", "--split-max-tensors", 5, tmp_path / "0.gguf", tmp_path / "theirs")
    for number in (1, 2, 3):
        assert_same_tensors(decoded(tmp_path / f"theirs-{number:05}-of-00003.gguf"), decoded(tmp_path / "0.gguf"))
    nc.convert_checkpoint(tmp_path / "theirs-00002-of-00003.gguf", tmp_path / "joined.gguf", "gguf")
    assert typed_fields(tmp_path / "joined.gguf", "") == typed_fields(tmp_path / "0.gguf", "")


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """A folder with a tiny model of each kind, named for it."""
    root = tmp_path_factory.mktemp("towers")
    for kind in TOWERS:
        tiny_models.save(kind, root / "saved")
        tiny_models.as_published(kind, root / "saved", root / kind)
        shutil.rmtree(root / "saved")
        config = json.loads((root / kind / "config.json").read_text()) | {"mm_tokens_per_image": 49}
        tensors, vision = stored(root / kind), config["vision_config"]
        if kind == "gemma3":  # as in the published models, which is all that llama.cpp follows
            config["text_config"]["query_pre_attn_scalar"] = config["text_config"]["head_dim"]
        elif kind == "idefics3":  # its patches are merged in twos
            tensors["model.vision_model.embeddings.position_embedding.weight"] = weight(64, vision["hidden_size"])
            vision["image_size"] = 8 * vision["patch_size"]
        elif "depth" in vision:  # the converter knows no `mm.2` in a tower of two blocks
            second = [name for name in tensors if "visual.blocks.1." in name]
            tensors |= {name.replace(".1.", ".2."): -tensors[name] for name in second}
            vision["depth"] = 3
        save(root / kind, tensors, config=config)
        images = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3], "image_seq_length": 49}
        (root / kind / "preprocessor_config.json").write_text(json.dumps(images | {"size": {"longest_edge": 256}}))
        (root / kind / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 20}))
        (root / kind / "README.md").write_text(CARD)
        add_tokenizer(root / kind)
    return root


def draw(path, side):
    """A red disc on white."""
    rows, columns = np.mgrid[:side, :side] - side // 2
    pixels = np.full((side, side, 3), 255, np.uint8)
    pixels[np.hypot(rows, columns) < side / 3] = 220, 0, 0
    path.write_bytes(f"P6 {side} {side} 255\n".encode() + pixels.tobytes())
    return path


def look(report, image, *more, until=""):
    files = "-m", report["model_file"], "--mmproj", report["projector_file"], "--image", image
    return run_to_its_end(until, "llama-mtmd-cli", *files, "-p", "What is in this picture?", *BRIEFLY, *more)


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOWERS)
def test_llama_cpp_looks_through_each_projector(kind, towers, tmp_path):
    report = nc.quantize_checkpoint(towers / kind, tmp_path / "a.gguf", "Q8_0", shard_size="1MB")
    assert report["projector_file"] == str(tmp_path / "mmproj-a.gguf")
    assert [text for text in report["warnings"] if not text.startswith("llama.cpp ")] == []  # on the language model
    options = "-n", 1, "--chat-template", "chatml", "-c", 1024, "-v"
    result = look(report, draw(tmp_path / "disc.ppm", 112), *options, until="image decoded")
    assert "image decoded" in result.stdout + result.stderr


@needs_converter
def test_projectors_are_those_of_the_converter(towers, tmp_path):
    convert(*((towers / kind, tmp_path / f"{kind}.theirs", "projector") for kind in TOWERS))
    for kind in TOWERS:
        nc.quantize_checkpoint(towers / kind, tmp_path / f"{kind}.gguf", "Q4_K_M")
        paths = tmp_path / f"mmproj-{kind}.gguf", tmp_path / f"{kind}.theirs"
        assert typed_fields(paths[0], "") == typed_fields(paths[1], ""), kind
        ours, theirs = (
            {one.name: (one.tensor_type, list(one.shape), one.data.tobytes()) for one in gguf.GGUFReader(path).tensors}
            for path in paths
        )
        assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == [], kind


def test_a_projector_is_replaced_with_its_model_and_not_counted_in_it(towers, tmp_path):
    for out, projector in (("a.gguf", "mmproj-a.gguf"), ("folder", "mmproj-model.gguf")):
        first = nc.quantize_checkpoint(towers / "qwen2_vl", tmp_path / out, "Q8_0", shard_size="1MB")
        parts = [gguf.GGUFReader(part) for part in tmp_path.rglob(f"{projector[7:-5]}-0*.gguf")]
        names = [tensor.name for part in parts for tensor in part.tensors]
        assert parts[0].fields["split.tensors.count"].contents() == len(names)
        assert not any(name.startswith(("v.", "mm.")) for name in names)
        second = nc.quantize_checkpoint(towers / "qwen2_vl", tmp_path / out, "Q4_0", overwrite=True)
        assert projector in second["replaced"] and {*second["replaced"]} == {*first["files"]} and not second["kept"]
    (tmp_path / "a.gguf").unlink()
    with pytest.raises(nc.NarrowcastError, match=r"mmproj-a\.gguf already exists"):
        nc.quantize_checkpoint(towers / "qwen2_vl", tmp_path / "a.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_size": 56}, "window_size 56"),
        ({"hidden_act": "relu"}, "the activation relu"),
        ({"fullatt_block_indexes": [0]}, "not evenly spaced"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_otherwise_is_refused(changes, message, towers, tmp_path):
    source = shutil.copytree(towers / "qwen2_5_vl", tmp_path / "in")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"vision_config": config["vision_config"] | changes}))
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q8_0")


def test_a_missing_preprocessor_and_a_spoilt_tower_are_warned_of(towers, tmp_path):
    source = shutil.copytree(towers / "idefics3", tmp_path / "in")
    (source / "preprocessor_config.json").unlink()
    name = "model.vision_model.post_layernorm.weight"
    save(source, stored(source) | {name: stored(source)[name] * np.nan})
    warnings = " ".join(nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q8_0")["warnings"])
    assert "No preprocessor_config.json" in warnings and "v.post_ln.weight" in warnings


@needs_llama_cpp
@needs_converter  # only so that it is not run every time: it takes minutes on one core
def test_smolvlm_describes_a_picture(tmp_path):
    try:
        source = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOLVLM} cannot be downloaded: {error}")
    source = shutil.copytree(source, tmp_path / "in")
    images = json.loads((source / "preprocessor_config.json").read_text())
    # One tile instead of sixteen.
    (source / "preprocessor_config.json").write_text(json.dumps(images | {"size": {"longest_edge": 512}}))
    report = nc.quantize_checkpoint(source, tmp_path / "a.gguf", "Q8_0")
    answer = look(report, draw(tmp_path / "disc.ppm", 512), "-n", 24).stdout
    print(answer)
    assert "red" in answer and "circle" in answer
