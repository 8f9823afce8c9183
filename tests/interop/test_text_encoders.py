"""Text encoders get the layout, names and tokenizer that ComfyUI needs, and no promise that a loader has not kept."""

import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from tiny_encoders import BY_NAME, PROMPT, SIZES, TOKENIZERS, sentencepiece_model, shapes_of, shrunk, tekken_model

import narrowcast as nc
from narrowcast.models.diffusion.encoders import ENCODERS, SENTENCEPIECE, TEKKEN
from narrowcast.runtimes.diffusion.evidence import family_verdicts

from support import ROOT, llama_tensors, quantized_names, save, sparse_checkpoint, stored, weight

QWEN_3 = {"model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
QWEN_3 |= {"vocab_size": 384, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
CLIP = {f"text_model.encoder.layers.0.mlp.{name}.weight": weight(128, 128) for name in ("fc1", "fc2")}
FLUX = {f"model.diffusion_model.double_blocks.0.img_attn.{name}.weight": weight(384, 128) for name in ("qkv", "proj")}
COMFY = {".safetensors": ("fp8-tensor", "ComfyUI"), ".gguf": ("Q4_K_M", "ComfyUI-GGUF")}
EACH_SUFFIX = pytest.mark.parametrize("suffix", COMFY)


def tensors_of(name, **options):
    return {own: weight(*shape, seed=seed) for seed, (own, shape) in enumerate(shapes_of(name, **options).items())}


def tokenizer_of(name):
    tensor = BY_NAME[name].tokenizer
    return {tensor: np.frombuffer(TOKENIZERS[tensor][1](), np.uint8).copy()} if tensor else {}


def lone(tmp_path, tensors):
    return save(tmp_path / "in", tensors) / "model.safetensors"


def promised(report):
    return set(report["components"][0]["runtimes"])


def causes(path, runtime):
    return " ".join(finding["detail"] for finding in nc.check_checkpoint(path, runtime=runtime)["findings"])


def test_every_encoder_has_been_run():
    for runtime in ("ComfyUI", "ComfyUI-GGUF"):
        run = {row.kind for row in family_verdicts(runtime) if row.passed and not row.failed}
        assert {encoder.key for encoder in ENCODERS if encoder.comfy_gguf or runtime == "ComfyUI"} <= run


@EACH_SUFFIX
@pytest.mark.parametrize("name", ["T5-XXL", "UMT5-XXL", "Qwen3 0.6B", "Mistral Small 24B"])
def test_a_lone_encoder_is_written_for_comfyui(name, suffix, tmp_path):
    source, out = lone(tmp_path, tensors_of(name) | tokenizer_of(name)), tmp_path / f"out{suffix}"
    format, runtime = COMFY[suffix]
    with shrunk(name):
        assert promised(nc.quantize_checkpoint(source, out, format)) - {"llama.cpp"} == {runtime}
        assert not causes(out, runtime)
        assert nc.diff_checkpoints(source, out)["ok"]


@pytest.mark.parametrize("name", ["T5-XXL", "Qwen3 4B"])
def test_an_encoder_is_known_at_its_real_size_and_no_other(name, tmp_path):
    real = BY_NAME[name].sizes
    for sizes, expected in ((real, {"ComfyUI"}), (real._replace(vocabulary=1024), set())):
        folder = tmp_path / str(sizes.vocabulary)
        sparse_checkpoint(folder, [shapes_of(name, sizes)])
        (source,) = folder.glob("*.safetensors")
        assert promised(nc.quantize_checkpoint(source, tmp_path / "o.safetensors", "fp8", dry_run=True)) == expected


def test_an_unknown_lone_file_is_promised_to_nobody(tmp_path):
    source = lone(tmp_path, llama_tensors())
    for layout in (None, "comfyui"):
        assert not promised(nc.quantize_checkpoint(source, tmp_path / f"{layout}.safetensors", "fp8", layout=layout))


def test_a_small_t5_is_said_to_compute_noise(tmp_path):
    report = nc.quantize_checkpoint(lone(tmp_path, tensors_of("T5-XXL")), tmp_path / "out.safetensors", "fp8")
    assert not promised(report)
    assert "computes noise" in " ".join(report["warnings"])


def test_a_folder_gets_comfyuis_names_only_when_it_becomes_one_file(tmp_path):
    source, out = save(tmp_path / "in", tensors_of("Qwen3 0.6B", prefix=""), config=QWEN_3), tmp_path / "o.safetensors"
    with shrunk("Qwen3 0.6B"):
        assert nc.quantize_checkpoint(source, tmp_path / "folder", "fp8")["layout"] == "compressed-tensors"
        assert "layers.0.mlp.up_proj.weight" in stored(tmp_path / "folder")
        assert promised(nc.quantize_checkpoint(source, out, "fp8")) == {"ComfyUI"}
        assert "model.layers.0.mlp.up_proj.comfy_quant" in stored(out)
        assert nc.diff_checkpoints(source, out)["ok"]


@EACH_SUFFIX
def test_the_same_sizes_with_other_positions_are_another_model(suffix, tmp_path):
    config = QWEN_3 | {"rope_theta": 5e6, "tie_word_embeddings": True}
    source, (format, runtime) = save(tmp_path / "in", tensors_of("Qwen3 0.6B"), config=config), COMFY[suffix]
    with shrunk("Qwen3 0.6B"):
        assert runtime not in promised(nc.quantize_checkpoint(source, tmp_path / f"out{suffix}", format))


@EACH_SUFFIX
def test_the_tokenizer_is_asked_for_and_then_found_in_the_pipeline(suffix, tmp_path):
    source = save(tmp_path / "text_encoder_2", tensors_of("UMT5-XXL")) / "model.safetensors"
    out, (format, runtime) = tmp_path / f"out{suffix}", COMFY[suffix]
    with shrunk("UMT5-XXL"):
        report = nc.quantize_checkpoint(source, out, format)
        assert runtime not in promised(report)
        assert "spiece.model" in " ".join(report["warnings"]) and "spiece.model" in causes(out, runtime)

        (tmp_path / "model_index.json").write_text("{}")
        (tmp_path / "tokenizer_2").mkdir()
        (tmp_path / "tokenizer_2" / "spiece.model").write_bytes(sentencepiece_model())
        assert runtime in promised(nc.quantize_checkpoint(source, out, format, overwrite=True))
    if suffix == ".safetensors":
        assert stored(out)[SENTENCEPIECE].tobytes() == sentencepiece_model()


def test_a_gguf_that_is_quantized_again_keeps_its_tokenizer(tmp_path):
    source = lone(tmp_path, tensors_of("UMT5-XXL") | tokenizer_of("UMT5-XXL"))
    with shrunk("UMT5-XXL"):
        nc.quantize_checkpoint(source, tmp_path / "a.gguf", "BF16")
        assert "ComfyUI-GGUF" in promised(nc.quantize_checkpoint(tmp_path / "a.gguf", tmp_path / "b.gguf", "Q4_K_M"))
    first, second = (gguf.GGUFReader(tmp_path / f"{name}.gguf").fields["tokenizer.ggml.tokens"] for name in "ab")
    assert first.contents() == second.contents() and "\u2581fox" in first.contents()


@pytest.mark.parametrize(("name", "tensor"), [("UMT5-XXL", SENTENCEPIECE), ("Mistral Small 24B", TEKKEN)])
def test_a_damaged_tokenizer_is_named(name, tensor, tmp_path):
    source = lone(tmp_path, tensors_of(name) | {tensor: tokenizer_of(name)[tensor][:100].copy()})
    with shrunk(name), pytest.raises(nc.NarrowcastError, match=tensor):
        nc.quantize_checkpoint(source, tmp_path / "out.gguf", "Q8_0")


def test_mistrals_tower_is_left_out_and_llama_cpp_merges_its_pieces(tmp_path):
    name, out = "Mistral Small 24B", tmp_path / "out.gguf"
    source = lone(tmp_path, tensors_of(name) | tokenizer_of(name) | {"vision_tower.ln_pre.weight": weight(64)})
    with shrunk(name):
        assert "vision_tower.ln_pre" in " ".join(nc.quantize_checkpoint(source, out, "Q8_0")["warnings"])
        assert nc.diff_checkpoints(source, out)["ok"]
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", out, "-p", "a bred\n", "--ids", "--log-disable"]
        first = len(json.loads(tekken_model())["special_tokens"])
        ids = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        assert ids == [1, *(first + rank for rank in (*b"a b", 257, *b"\n"))]


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on PATH")
def test_llama_cpp_splits_text_as_sentencepiece_does(tmp_path):
    import sentencepiece

    text, out = PROMPT.partition(",")[0], tmp_path / "out.gguf"
    nc.quantize_checkpoint(lone(tmp_path, tensors_of("UMT5-XXL") | tokenizer_of("UMT5-XXL")), out, "Q8_0")
    said = subprocess.run(["llama-tokenize", "-m", out, "-p", text, "--ids", "--log-disable"], capture_output=True)
    expected = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode(text)
    assert json.loads(said.stdout)[: len(expected)] == expected


def test_the_head_stays_dense_since_comfyui_would_lose_its_scales(tmp_path):
    source = lone(tmp_path, tensors_of("Qwen3 8B") | {"lm_head.weight": weight(SIZES.vocabulary, SIZES.width)})
    recipe = {"method": "fp8-tensor", "rules": [{"match": "lm_head", "method": "fp8-tensor"}]}
    with shrunk("Qwen3 8B"):
        report = nc.quantize_checkpoint(source, tmp_path / "out.safetensors", recipe=recipe)
    assert promised(report) == {"ComfyUI"} and "stays dense: output head" in report["warnings"][0]
    assert "lm_head.weight" not in quantized_names(tmp_path / "out.safetensors")


@EACH_SUFFIX
def test_a_lone_clip_is_refused_with_the_reason(suffix, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"ComfyUI\S* (applies no scales in|loads no) CLIP"):
        nc.quantize_checkpoint(lone(tmp_path, CLIP), tmp_path / f"out{suffix}", COMFY[suffix][0])


def test_in_an_all_in_one_file_a_rule_reaches_t5_and_not_clip(tmp_path):
    tensors, out = dict(FLUX), tmp_path / "out.safetensors"
    for holder, own in {"clip_l": CLIP, "t5xxl": tensors_of("T5-XXL")}.items():
        tensors |= {f"text_encoders.{holder}.transformer.{name}": values for name, values in own.items()}
    source, rules = lone(tmp_path, tensors), [{"match": "re:text_encoders", "method": "fp8-tensor"}]
    recipe = {"method": "fp8-tensor", "rules": rules}
    with shrunk("T5-XXL"):
        report = nc.quantize_checkpoint(source, out, recipe=recipe, skip=["re:double_blocks"])
        assert promised(report) == {"ComfyUI"}
    assert {name.split(".")[1] for name in quantized_names(out)} == {"t5xxl"}
    assert "t5xxl of these sizes" in causes(out, "ComfyUI")


@pytest.mark.skipif("NARROWCAST_COMFYUI" not in os.environ, reason="NARROWCAST_COMFYUI names no ComfyUI")
def test_comfyui_keeps_the_tables_promises():
    """In a process of its own, since ComfyUI changes torch's settings."""
    command = [sys.executable, "-m", "judges.comfyui.encoders", "T5-XXL", "Qwen3 4B", "--formats", "nvfp4", "q4_k"]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0 and "T5-XXL in ComfyUI:" in done.stdout, done.stderr[-3000:]
