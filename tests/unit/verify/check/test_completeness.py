"""`check` notices a model that is not whole, and `quantize` says the same of its output."""

import json
import shutil

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, input_maxima, llama_config, llama_tensors, save, save_llama, stored, weight

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def found(path, **options):
    findings = nc.check_checkpoint(path, **options)["findings"]
    return {(finding["severity"], finding["code"], finding["tensor"]) for finding in findings}


def assert_both_say(source, out, expected, format="fp8", **options):
    warnings = nc.quantize_checkpoint(source, out, format, **options)["warnings"]
    assert found(out) == expected
    for _, code, _ in expected:
        assert any(f"reports this as {code}" in warning for warning in warnings)


@pytest.mark.parametrize("name", llama_tensors(layers=2))
def test_any_absent_weight(tmp_path, name):
    tensors = {key: value for key, value in llama_tensors(layers=2).items() if key != name}
    source = save(tmp_path / "src", tensors, config=llama_config(layers=2))
    assert_both_say(source, tmp_path / "out", {("error", "missing-weight", name)})
    assert name in nc.quantize_checkpoint(source, tmp_path / "dry", "fp8", dry_run=True)["warnings"][0]


@pytest.mark.parametrize("config", [None, llama_config(layers=3, model_type="not_known")])
def test_a_model_that_no_inventory_knows_is_judged_by_its_other_blocks(tmp_path, config):
    name = "model.layers.1.mlp.up_proj.weight"
    tensors = {key: value for key, value in llama_tensors(layers=3).items() if key != name}
    assert found(save(tmp_path, tensors, config=config)) == {("warning", "missing-weight", name)}


def test_a_lone_diffusion_file_that_lacks_a_layer_or_a_block(tmp_path):
    layers = ("img_attn.qkv", "img_attn.proj", "img_mlp.0", "img_mlp.2")
    tensors = {f"double_blocks.{number}.{layer}.weight": weight(8, 8) for number in (0, 1, 3, 4) for layer in layers}
    del tensors["double_blocks.4.img_mlp.2.weight"]
    assert {name for *_, name in found(save(tmp_path, tensors))} == {
        "double_blocks.2",
        "double_blocks.4.img_mlp.2.weight",
    }


@pytest.mark.parametrize(
    ("change", "code", "name"),
    [
        ({"hidden_size": 256}, "wrong-size", "lm_head.weight"),
        ({"vocab_size": 32000}, "wrong-size", "lm_head.weight"),
        ({"intermediate_size": 128}, "wrong-size", f"{LAYER}mlp.down_proj.weight"),
        ({"num_key_value_heads": 1}, "wrong-size", f"{LAYER}self_attn.k_proj.weight"),
        ({"num_hidden_layers": 1}, "extra-layers", "model.layers.1"),
        ({"num_hidden_layers": 3}, "missing-weight", "model.layers.2"),
    ],
)
def test_the_config_of_another_model(tmp_path, change, code, name):
    source = save(tmp_path / "src", llama_tensors(layers=2), config=llama_config(layers=2) | change)
    assert_both_say(source, tmp_path / "out", {("error", code, name)})


@pytest.mark.parametrize("declared", [True, False])
def test_a_draft_layer_is_not_one_too_many(tmp_path, declared):
    tensors = llama_tensors(layers=2) | ({} if declared else {"model.layers.1.enorm.weight": weight(128)})
    assert found(save(tmp_path, tensors, config=llama_config(num_nextn_predict_layers=int(declared)))) == set()


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8-block", "nvfp4", "int4"])
@pytest.mark.parametrize("layout", ["compressed-tensors", "hf-fp8"])
def test_a_config_that_lost_its_quantization(tmp_path, format, layout):
    source, out = save_llama(tmp_path / "src"), tmp_path / "out"
    nc.quantize_checkpoint(source, out, format, layout=layout if format == "fp8-block" else None)
    shutil.copy(source / "config.json", out)
    assert not nc.check_checkpoint(out)["ok"]
    (out / "config.json").unlink()
    assert not nc.check_checkpoint(out)["ok"]


def test_a_diffusers_config_that_lost_its_quantization(sources, tmp_path):
    nc.quantize_checkpoint(sources["wan"], tmp_path / "out", "int8", layout="vllm-omni")
    shutil.copy(sources["wan"] / "config.json", tmp_path / "out")
    assert found(tmp_path / "out") == {("error", "missing-config", str(tmp_path / "out"))}


PIECES = b"".join(b"\n\x08\n\x01" + bytes([letter]) + b"\x15\x00\x00\x80\xbf" for letter in b"abcdef")
SIDE_FILES = {
    "tokenizer.json": b'{"model": {"vocab": {"a": 0, "b": 1}}}',
    "generation_config.json": b'\xef\xbb\xbf{"eos_token_id": 2, "top_p": NaN}',
    "chat_template.jinja": b"{% for turn in messages %}{{ turn['content'] + '{% if' }} and some more text{% endfor %}",
    "tokenizer.model": PIECES + b"\x12\x02\x18\x02",
    "merges.txt": b"a b\n" * 4000,
}


@pytest.mark.parametrize("name", SIDE_FILES)
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data[: len(data) * 2 // 3], "bad-side-file"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "bad-side-file"),
        (lambda data: bytes(len(data)), "bad-side-file"),
        (lambda data: b"Entry not found", "bad-side-file"),
        (lambda data: b"", "bad-side-file"),
        (lambda data: LFS_POINTER, "lfs-pointer"),
    ],
)
def test_a_damaged_side_file(tmp_path, name, damage, code):
    source = save_llama(tmp_path / "src")
    (source / "vocab.json").write_text(json.dumps({f"t{number}": number for number in range(4000)}))
    for other, data in SIDE_FILES.items():
        (source / other).write_bytes(data)
    assert found(source) == set()
    (source / name).write_bytes(damage(SIDE_FILES[name]))
    assert_both_say(source, tmp_path / "out", {("error", code, str(tmp_path / "out" / name))})


def test_a_picture_that_is_a_pointer_is_only_a_warning(tmp_path):
    (save_llama(tmp_path) / "logo.png").write_bytes(LFS_POINTER)
    assert found(tmp_path) == {("warning", "lfs-pointer", str(tmp_path / "logo.png"))}


@pytest.mark.parametrize("maximum", [1e-9, 1e12])
@pytest.mark.parametrize(("format", "suffix"), [("fp8-tensor", "input_scale"), ("nvfp4", "input_global_scale")])
def test_absurd_activation_scales(tmp_path, maximum, format, suffix):
    source = save_llama(tmp_path / "src")
    expected = {
        ("warning", "scale-implausible", name.replace("weight", suffix)) for name in stored(source) if "proj" in name
    }
    statistics = input_maxima(tmp_path / "maxima.json", source, maximum)
    assert_both_say(source, tmp_path / "out", expected, format, activation_stats=statistics)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"0.k": 0.02, "0.v": 1, "1.k": 0.02, "1.v": 0.02}, []),
        ({"0.k": 1e20, "0.v": 1e-20, "1.k": 1, "1.v": 1}, [("scale-implausible", "0.k"), ("scale-implausible", "0.v")]),
        ({"0.k": 0.02, "0.v": 0.02}, [("missing-kv-scale", "1.k"), ("missing-kv-scale", "1.v")]),
        ({"0.k": 0.02, "0.v": 0.02, "1.k": 0.02}, [("missing-kv-scale", "1.v")]),
    ],
)
def test_kv_cache_scales(tmp_path, scales, expected):
    def name(key):
        return f"model.layers.{key[0]}.self_attn.{key[2]}_scale"

    nc.quantize_checkpoint(save_llama(tmp_path / "src", layers=2), tmp_path / "first", "fp8")
    tensors = stored(tmp_path / "first") | {name(key): np.float32([value]) for key, value in scales.items()}
    save(tmp_path / "first", tensors)
    assert_both_say(tmp_path / "first", tmp_path / "out", {("warning", code, name(key)) for code, key in expected})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("model.embed_tokens.weight", np.nan, ("error", "value-not-finite")),
        ("model.norm.weight", np.inf, ("error", "value-not-finite")),
        (f"{LAYER}mlp.up_proj.weight", 1e6, ("warning", "scale-implausible")),
    ],
)
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4", "mxfp4"])
def test_values_that_quantize_passes_on(tmp_path, name, value, expected, format):
    tensors = llama_tensors()
    tensors[name].flat[77] = value
    source = save(tmp_path / "src", tensors, config=llama_config())
    warnings = nc.quantize_checkpoint(source, tmp_path / "out", format)["warnings"]
    assert (*expected, name) in found(tmp_path / "out")
    assert any(warning.startswith(name) and expected[1] in warning for warning in warnings)


@pytest.mark.parametrize("name", ["masked_bias", "causal_mask", "attn_bias"])
@pytest.mark.parametrize(("value", "severity"), [(-np.inf, None), (np.inf, "warning"), (np.nan, "error")])
def test_a_mask_may_hold_minus_infinity(tmp_path, name, value, severity):
    """Pythia's -1e9 became that when it was saved in float16."""
    name = f"{LAYER}self_attn.{name}"
    source = save(tmp_path / "src", llama_tensors() | {name: np.array(value, np.float16)}, config=llama_config())
    warnings = nc.quantize_checkpoint(source, tmp_path / "out", "fp8")["warnings"]
    expected = {(severity, "value-not-finite", name)} if severity else set()
    assert found(source) == found(tmp_path / "out") == expected
    assert any("value-not-finite" in warning for warning in warnings) == bool(severity)


def test_a_model_with_no_block_left(tmp_path):
    tensors = {name: value for name, value in llama_tensors().items() if "layers" not in name}
    assert found(save(tmp_path, tensors, config=llama_config())) == {("error", "missing-weight", "model.layers")}


def test_a_classifier_without_its_head(tmp_path):
    tensors = {name: value for name, value in llama_tensors().items() if "lm_head" not in name}
    config = llama_config(architectures=["LlamaForSequenceClassification"])
    assert found(save(tmp_path, tensors | {"score.weight": weight(2, 128)}, config=config)) == set()
    assert found(save(tmp_path, tensors, config=config)) == {("warning", "missing-weight", "classifier")}


def test_a_pipeline_that_lacks_a_part_or_its_config(tmp_path):
    save(tmp_path / "transformer", {"blocks.0.attn.to_q.weight": weight(8, 8)})
    parts = {"transformer": ["a", "b"], "scheduler": ["a", "c"], "safety_checker": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps(parts))
    lacking = ("scheduler", "transformer/config.json")
    assert found(tmp_path) == {("error", "missing-component", str(tmp_path / name)) for name in lacking}
