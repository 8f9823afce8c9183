"""How presets meet rules, skips and odd widths. `tests/interop/test_llama_quantize.py` has llama.cpp's own choices."""

import gguf
import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, llama_config, llama_tensors, save

SIZES = {"hidden": 256, "inner": 512}


def types(path):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture
def run(tmp_path):
    def run(format=None, tied=False, sizes=SIZES, **options):
        tensors = llama_tensors(**sizes)
        if tied:
            del tensors["lm_head.weight"]
        source = save(tmp_path / "source", tensors, config=llama_config(**sizes, tie_word_embeddings=tied))
        report = nc.quantize_checkpoint(source, tmp_path / "out.gguf", format, **options)
        return types(tmp_path / "out.gguf"), report

    return run


@pytest.mark.parametrize("name", ["Q4_K_M", "q4_k_m", "q4-k-m", "Q4_K"])
def test_a_preset_by_any_spelling(run, tmp_path, name):
    found, _ = run(name)
    assert [found[name] for name in ("token_embd", "blk.0.attn_q", "blk.0.attn_v", "output", "output_norm")] == [
        *("Q4_K", "Q4_K", "Q6_K", "Q6_K", "F32")
    ]
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["general.file_type"].contents() == 15
    assert nc.diff_checkpoints(tmp_path / "source", tmp_path / "out.gguf")["verdict"] == "within-rounding"
    findings = nc.check_checkpoint(tmp_path / "out.gguf", runtime="llama.cpp")["findings"]
    assert [finding["code"] for finding in findings] == ["missing-tokenizer"]  # as the source has none


@pytest.mark.parametrize("name", ["F16", "BF16", "F32"])
def test_dense_presets(run, name):
    found, _ = run(name)
    assert (found["blk.0.ffn_up"], found["token_embd"], found["blk.0.ffn_norm"]) == (name, name, "F32")


@pytest.mark.parametrize("skip", ["embed_tokens", "token_embd", "lm_head", "output"])
def test_a_tied_embedding_is_skipped_under_any_of_its_names(run, skip):
    found, report = run("Q4_K_M", tied=True, skip=skip)
    assert (found["token_embd"], found["blk.0.attn_output"]) == ("BF16", "Q4_K")
    assert not any("--skip" in warning for warning in report["warnings"])


def test_rules_go_before_the_preset_and_take_either_name(run):
    rules = {"embed_tokens": "q8_0", "attn_q": "iq4_xs", "*.down_proj": None, "v_proj": "q4_k"}
    found, _ = run(recipe={"method": "Q3_K_L", "rules": rules})
    wanted = {"token_embd": "Q8_0", "blk.0.attn_q": "IQ4_XS", "blk.0.ffn_down": "BF16", "blk.0.attn_v": "Q4_K"}
    assert found.items() >= (wanted | {"blk.0.attn_output": "Q5_K", "blk.0.attn_k": "Q3_K"}).items()


def test_without_its_preset_a_format_is_for_linear_layers_alone(run):
    found, _ = run(recipe={"method": "q4_k", "preset": False})
    assert (found["token_embd"], found["output"], found["blk.0.attn_v"]) == ("BF16", "BF16", "Q4_K")


def test_odd_widths_fall_back_with_a_word(run):
    found, report = run("Q4_K_M", sizes={"hidden": 128, "inner": 200})
    assert (found["blk.0.attn_q"], found["output"], found["blk.0.ffn_down"]) == ("Q5_0", "Q8_0", "F16")
    assert any("q5_0 and not q4_k" in warning for warning in report["warnings"])


def test_a_rounding_mode_is_for_the_formats_that_have_it(run):
    assert run("q4_0", rounding="floor")[0]["output"] == "Q6_K"


def test_a_preset_is_kept_in_a_recipe():
    for spec in ("Q4_K_S", "F16", "q8_0", {"method": "q8_0", "preset": False}):
        config = nc.build_quant_config(spec)
        assert nc.build_quant_config(config.to_dict()) == config
    assert nc.build_quant_config("Q4_K_S") != nc.build_quant_config("Q4_K_M")


def test_the_same_type_keeps_its_bytes_and_a_bad_value_names_the_source(run, tmp_path):
    run("Q5_K_M")
    report = nc.quantize_checkpoint(tmp_path / "out.gguf", tmp_path / "again.gguf", "Q5_K_M")
    assert nc.diff_checkpoints(tmp_path / "out.gguf", tmp_path / "again.gguf")["verdict"] == "identical"
    assert not any("twice" in warning for warning in report["warnings"])
    tensors = llama_tensors(**SIZES)
    tensors[LAYER + "self_attn.q_proj.weight"][3, 5] = np.nan
    with pytest.raises(nc.NarrowcastError, match=r"q_proj.weight: The value at \[3, 5\] is NaN"):
        nc.quantize_checkpoint(
            save(tmp_path / "bad", tensors, config=llama_config(**SIZES)), tmp_path / "b.gguf", "Q4_K"
        )


@pytest.mark.parametrize(("name", "offset"), [("Q4_K_S", 0), ("Q4_K_S", 2), ("Q5_1", 2), ("IQ4_NL", 0)])
def test_check_finds_a_scale_that_is_not_finite(run, tmp_path, name, offset):
    run(name)
    start = next(t.data_offset for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors if "ffn_up" in t.name)
    with open(tmp_path / "out.gguf", "r+b") as stream:
        stream.seek(start + offset)
        stream.write(np.float16("nan").tobytes())
    assert [found["code"] for found in nc.check_checkpoint(tmp_path / "out.gguf")["findings"]] == ["scale-not-finite"]
