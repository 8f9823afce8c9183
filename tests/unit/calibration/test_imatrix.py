import json
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.calibration.imatrix import imatrix_bytes, read_imatrix

from support import LAYER, decoded, llama_config, llama_tensors, save

SIZES = {"hidden": 256, "inner": 512}
UP, STORED_UP = LAYER + "mlp.up_proj.weight", "blk.0.ffn_up.weight"
MEANS = np.float32(np.random.default_rng(0).lognormal(0, 3, (1, 256)))
SMALL = {"calibration_windows": 8, "calibration_length": 64}


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors(**SIZES), config=llama_config(**SIZES))


def write(path, means):
    path.write_bytes(imatrix_bytes(means, "text.txt", 2, 8))
    return path


def cost(out, source):
    return float((np.square(decoded(out)[UP] - decoded(source)[UP]) * MEANS).sum())


@pytest.mark.parametrize(("format", "name"), [("Q4_K_M", "a.gguf"), ("Q4_0", "a.gguf"), ("IQ4_XS", "a"), ("int4", "a")])
def test_importance_lowers_the_error_where_it_counts(source, tmp_path, format, name):
    imatrix = write(tmp_path / "imatrix.gguf", {STORED_UP: MEANS})
    report = nc.quantize_checkpoint(source, tmp_path / name, format, imatrix=imatrix)
    nc.quantize_checkpoint(source, tmp_path / f"plain-{name}", format)
    assert cost(tmp_path / name, source) < 0.6 * cost(tmp_path / f"plain-{name}", source)
    assert len(report["calibration"]["unreached"]) == 6 and any("lack 6 layers" in w for w in report["warnings"])


@pytest.mark.parametrize("format", ["Q4_K_M", "Q4_0"])
def test_bytes_do_not_depend_on_slabs(source, tmp_path, format):
    imatrix = write(tmp_path / "imatrix.gguf", {STORED_UP: MEANS})
    for name, options in (("a", {}), ("b", {"max_memory": "1MB", "threads": 3})):
        nc.quantize_checkpoint(source, tmp_path / name / "out.gguf", format, imatrix=imatrix, **options)
    assert (tmp_path / "a/out.gguf").read_bytes() == (tmp_path / "b/out.gguf").read_bytes()


def test_tensors_that_some_files_join_are_found_either_way(tmp_path):
    joined, apart = "blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_up_exps.weight"
    for given, wanted in ((joined, apart), (apart, joined)):
        np.testing.assert_array_equal(read_imatrix(write(tmp_path / "i.gguf", {given: MEANS}))[wanted], MEANS)


def test_the_older_form(tmp_path):
    name = STORED_UP.encode()
    data = struct.pack("<ii", 1, len(name)) + name + struct.pack("<ii", 4, 256) + (4 * MEANS).tobytes()
    (tmp_path / "imatrix.dat").write_bytes(data)
    np.testing.assert_array_equal(read_imatrix(tmp_path / "imatrix.dat")[STORED_UP], MEANS)
    (tmp_path / "imatrix.dat").write_bytes(data[:-1])
    with pytest.raises(nc.NarrowcastError, match="cut short"):
        read_imatrix(tmp_path / "imatrix.dat")


@pytest.mark.parametrize(
    ("means", "message"),
    [
        ({STORED_UP: MEANS[:, :128]}, "has 256 inputs, but the importance matrix has 128"),
        ({STORED_UP: MEANS, "blk.0.attn_q.weight": MEANS, "blk.7.ffn_up.weight": MEANS}, "the model lacks"),
        ({"v.blk.0.ffn_up.weight": MEANS}, "the model lacks"),
        ({STORED_UP: -MEANS}, "negative or not finite"),
        ({}, "holds no importance matrix"),
    ],
)
def test_another_models_matrix_is_refused(source, tmp_path, means, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "out.gguf", "Q4_K_M", imatrix=write(tmp_path / "i.gguf", means))
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "tensor", "count"),
    [
        ("llama", {}, STORED_UP, 1),
        (
            "qwen3_moe",
            {"num_experts": 3, "norm_topk_prob": True, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
            "blk.0.ffn_up_exps.weight",
            3,
        ),
        ("granitemoe", {"num_local_experts": 3}, "blk.0.ffn_down_exps.weight", 3),
        ("phi3", {"pad_token_id": 0}, "blk.0.attn_qkv.weight", 1),
    ],
)
def test_calibrating_saves_a_matrix_that_gives_the_same_search(tmp_path, kind, settings, tensor, count):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **sizes, **settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        source := tmp_path / "m"
    )
    text, saved = tmp_path / "ids.jsonl", tmp_path / "imatrix.gguf"
    text.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in torch.randint(64, (8, 64)).tolist()))

    options = {"calibrate": text, **SMALL}
    nc.quantize_checkpoint(
        source, tmp_path / "search.gguf", "Q3_K_M", calibration_level="search", save_stats=saved, **options
    )
    stored = {own.name: own.data for own in gguf.GGUFReader(saved).tensors}
    assert stored[f"{tensor}.in_sum2"].shape == (count, 256) and stored[f"{tensor}.counts"].shape == (count, 1)
    assert (
        nc.quantize_checkpoint(source, tmp_path / "again.gguf", "Q3_K_M", imatrix=saved)["calibration"]["unreached"]
        == []
    )
    assert nc.diff_checkpoints(tmp_path / "search.gguf", tmp_path / "again.gguf")["verdict"] == "identical"

    nc.quantize_checkpoint(source, tmp_path / "feedback.gguf", "Q3_K_M", **options)
    assert nc.diff_checkpoints(source, tmp_path / "feedback.gguf", allow_tuned=True)["verdict"] == "tuned"
    scores = [
        nc.evaluate_checkpoint(source, tmp_path / f"{name}.gguf", text=text, windows=8, length=64)
        for name in ("search", "feedback")
    ]
    assert scores[1]["kl"]["value"] < 0.85 * scores[0]["kl"]["value"]
