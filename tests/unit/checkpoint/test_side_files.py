"""Only a model's own files travel with it, and the report says why each other one does not."""

import json

import numpy as np
import pytest

import narrowcast as nc

from support import file_bytes, llama_config, llama_tensors, save, save_llama, weight

LEFT = {
    "training state": "checkpoint-500/optimizer.pt checkpoint-500/tokenizer.json global_step9/a_model_states.pt "
    "optimizer.pt scheduler.pt rng_state_0.pth trainer_state.json runs/Jan/events.out.tfevents.1",
    "checksum": "SHA256SUMS model.safetensors.sha256 checklist.chk model.sig checksums.txt md5sum.txt",
    "secrets": "hf_token.json api_key.txt .env .env.local prod.env deploy/id_rsa .DS_Store",
    "backup": "model.safetensors.1 model.safetensors_old model.safetensors.bak config.json~ model.safetensors.aria2",
    "another copy": "ema.pt backup/pytorch_model.bin backup/config.json gguf/model-q4.gguf export/model.onnx",
    "data set": "train.jsonl data/train.csv alpaca_data.json",
}
OWN = (
    "tokenizer.jsonl vae.ckpt speech_tokenizer_v1.onnx "
    "README.md LICENSE assets/logo.png colbert_linear.pt Wan2.1_VAE.pth models_t5_umt5-xxl-enc-bf16.pth token_map.txt"
)


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def test_by_name(tmp_path):
    source = save_llama(tmp_path / "src")
    write(source, [*OWN.split(), *" ".join(LEFT.values()).split(), ".git/config", ".venv/bin/python"])
    (source / "wandb").mkdir()
    (source / "wandb/latest-run").symlink_to("gone")
    left = nc.quantize_checkpoint(source, tmp_path / "out", "fp8")["left_behind"]
    assert {*file_bytes(tmp_path / "out"), "README.md"} == {*OWN.split(), "config.json", "model.safetensors"}
    assert {".git/", ".venv/"} < left.keys()
    for words, names in LEFT.items():
        assert [name for name in names.split() if words not in left[name]] == []


def test_weights_by_what_they_hold(tmp_path):
    source, tensors = save_llama(tmp_path / "src"), llama_tensors()
    save(source / "full", {name: value.astype(np.float32) for name, value in tensors.items()}, config=llama_config())
    save(source / "renamed", *({f"x{number}": value} for number, value in enumerate(tensors.values())))
    nc.quantize_checkpoint(source / "full", tmp_path / "small", "int4")
    (tmp_path / "small").rename(source / "4bit")
    save(source / "speech_tokenizer", {"codebook.weight": weight(512, 256)}, config={})
    for name in ("run7.pt", "flan-t5-tuned.pt", "headless.npy"):
        (source / name).write_bytes(bytes(200_000))
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8")
    own = {prefix + name for prefix in ("", "speech_tokenizer/") for name in ("config.json", "model.safetensors")}
    assert set(file_bytes(tmp_path / "out")) == own


def test_a_pipeline_leaves_its_single_files_and_unlisted_models(tmp_path):
    source, tensors = tmp_path / "src", {"blocks.0.attn.to_q.weight": weight(64, 64)}
    for part in ("transformer", "vae_1_0"):
        save(source / part, tensors, config={"_class_name": "Model"})
    save(tmp_path, tensors).joinpath("model.safetensors").rename(source / "flux1-dev.safetensors")
    (source / "model_index.json").write_text(json.dumps({"transformer": ["a", "b"], "scheduler": ["a", "c"]}))
    write(source, ["scheduler/scheduler_config.json", "transformer/optimizer.bin"])
    left = nc.quantize_checkpoint(source, tmp_path / "out", "int8")["left_behind"]
    assert set(left) == {
        *("flux1-dev.safetensors", "transformer/optimizer.bin", "vae_1_0/config.json", "vae_1_0/model.safetensors")
    }


def test_a_training_folder_points_to_its_checkpoints(tmp_path):
    save_llama(tmp_path / "checkpoint-500")
    with pytest.raises(nc.NarrowcastError, match="Name a folder in it that does: checkpoint-500"):
        nc.inspect_checkpoint(tmp_path)
