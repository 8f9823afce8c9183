"""mlx-lm runs what we write, and we read what it writes."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast.models.mlx.architectures import ARCHITECTURES
from narrowcast.runtimes.verdicts import verdicts_of
from narrowcast.torch import QuantLinear, load_model

import tiny_models
from judges import mlx_judge, trials
from support import LAYER, decoded, save, save_llama, stored, to_numpy, to_torch, weight

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN = f"{LAYER}mlp.down_proj"
MODES = [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
MODES += [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
# One for each way in which mlx-lm departs from transformers.
FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma3", "granitemoehybrid"]
FAMILIES.append("llama4+deep")


def their_values(parts, mode, bits, group, **options):
    floats = [part.astype(mx.float32) if mode == "affine" else part for part in parts[1:]]
    return np.array(
        mx.dequantize(parts[0], *floats, group_size=group, bits=bits, mode=mode, dtype=mx.float32, **options)
    )


def save_layer(folder, layer, parts, settings):
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), {f"{layer}.{name}": part for name, part in parts.items()})
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "quantization": settings}))
    return folder


def tiny(kind, folder, **changes):
    source = tiny_models.as_published(kind, tiny_models.save(kind, folder / "saved"), folder / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | changes))
    return source


@pytest.mark.parametrize(("mode", "bits", "group"), MODES)
def test_their_layers_decode_to_their_values(tmp_path, mode, bits, group):
    values = mx.array(weight(48, 256, dtype=np.float32)).astype(mx.bfloat16)
    parts = mx.quantize(values, group, bits, mode=mode)
    named = dict(zip(("weight", "scales", "biases"), parts, strict=False))
    folder = save_layer(tmp_path / "theirs", DOWN, named, {"group_size": group, "bits": bits, "mode": mode})
    expected = their_values(parts, mode, bits, group)
    np.testing.assert_array_equal(decoded(folder)[f"{DOWN}.weight"], expected)
    layer = QuantLinear(nc.open_checkpoint(folder)[f"{DOWN}.weight"])
    for inputs in (torch.eye(256), torch.eye(256)[:1]):  # few tokens take another kernel
        torch.testing.assert_close(layer(inputs), torch.from_numpy(expected).T[: len(inputs)])
    source = save(
        tmp_path / "source", {f"{DOWN}.weight": to_numpy(to_torch(weight(48, 256, dtype=np.float32)).bfloat16())}
    )
    assert nc.diff_checkpoints(source, folder, allow_tuned=True)["ok"]


def test_unsigned_bytes_in_each_instruction_set(tmp_path, each_kernels):
    test_their_layers_decode_to_their_values(tmp_path, "affine", 8, 64)


def test_experts_with_a_tensor_scale_each(tmp_path):
    values = mx.array(weight(3, 32, 64, dtype=np.float32) * np.float32([1, 4, 9])[:, None, None])
    largest = mx.abs(values).max(axis=(1, 2))
    each = [mx.quantize(values[n], 16, 4, mode="nvfp4", global_scale=largest[n]) for n in range(3)]
    parts = {"weight": mx.stack([own[0] for own in each]), "scales": mx.stack([own[1] for own in each])}
    settings = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    folder = save_layer(
        tmp_path / "theirs", f"{LAYER}mlp.switch_mlp.up_proj", parts | {"global_scale": largest}, settings
    )
    for number, own in enumerate(each):
        expected = their_values(own, "nvfp4", 4, 16, global_scale=largest[number])
        np.testing.assert_allclose(decoded(folder)[f"{LAYER}mlp.experts.{number}.up_proj.weight"], expected, rtol=1e-6)


@pytest.mark.parametrize(("mode", "bits", "group"), MODES)
def test_our_layers_decode_there_and_lose_no_more(tmp_path, mode, bits, group):
    source, options = save_llama(tmp_path / "source"), {"block_size": group} if mode == "affine" else {}
    format = f"affine{bits}" if mode == "affine" else mode
    nc.quantize_checkpoint(source, tmp_path / "out", format, layout="mlx", scale_rule="search", **options)
    written, values = mx.load(str(tmp_path / "out/model.safetensors")), mx.load(str(source / "model.safetensors"))
    parts = [written[name] for part in ("weight", "scales", "biases") if (name := f"{DOWN}.{part}") in written]
    ours, exact = their_values(parts, mode, bits, group), decoded(source)[f"{DOWN}.weight"]
    np.testing.assert_array_equal(ours, decoded(tmp_path / "out")[f"{DOWN}.weight"])
    theirs = their_values(mx.quantize(values[f"{DOWN}.weight"], group, bits, mode=mode), mode, bits, group)
    assert np.square(ours - exact).sum() <= np.square(theirs - exact).sum()


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_both_ways(tmp_path, kind):
    source = tiny(kind, tmp_path)
    assert trials.run(mlx_judge, source, {"method": "affine8"}, layout="mlx") == ("right", "", True)
    nc.quantize_checkpoint(source, tmp_path / "out", "int4", layout="mlx")
    assert nc.check_checkpoint(tmp_path / "out", runtime="mlx")["findings"] == []
    assert nc.diff_checkpoints(source, tmp_path / "out")["ok"]
    model = load_model(tmp_path / "out", dtype="float32")
    with torch.no_grad():
        logits = model(input_ids=torch.from_numpy(mlx_judge.TOKENS)).logits.numpy()
    assert mlx_judge.distance(logits, mlx_judge.their_logits(tmp_path / "out")) < mlx_judge.TOLERANCE


def test_every_row_has_passed_the_sweep():
    for kind in (kind for row in ARCHITECTURES for kind in row.kinds):
        verdicts = verdicts_of(kind, "MLX")
        assert "mlx affine8" in verdicts.passed and not verdicts.failed, kind


@pytest.mark.parametrize("kind", ["llama", "glm4_moe"])
@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 8.0}])
def test_the_rotary_settings_of_transformers_5_reach_it(tmp_path, kind, scaling):
    """mlx-lm's Llama reads only the older keys, and would take a base of 10,000."""
    rope = {"rope_type": "default", "rope_theta": 5e5} | (
        {"partial_rotary_factor": 0.5} if kind != "llama" else scaling
    )
    source = tiny(kind, tmp_path, rope_parameters=rope)
    assert trials.run(mlx_judge, source, {"method": "affine8"}, layout="mlx")[0] == "right"
    nc.quantize_checkpoint(source, tmp_path / "out", "int8", layout="mlx")
    without = mlx_judge.their_logits(tmp_path / "out", model_config={"rope_theta": 1e4})
    assert mlx_judge.distance(without, mlx_judge.dequantized_logits(tmp_path / "out")) > 2 * mlx_judge.TOLERANCE


def test_a_dense_granite_has_its_joined_layers_cut(tmp_path):
    tiny_models.build("granitemoehybrid", {"num_local_experts": 0}).save_pretrained(tmp_path / "source")
    assert trials.run(mlx_judge, tmp_path / "source", {"method": "affine8"}, layout="mlx")[0] == "right"


def test_a_mix_that_mlx_lm_saved_goes_back_unchanged(tmp_path):
    nc.quantize_checkpoint(tiny("qwen3_moe", tmp_path), tmp_path / "ours", "int8", layout="mlx")
    nc.dequantize_checkpoint(tmp_path / "ours", tmp_path / "dense")
    assert "quantization" not in mlx_judge.config_of(tmp_path / "dense")
    theirs = mlx_judge.save_quantized(tmp_path / "dense", tmp_path / "theirs", bits=3, group_size=32)
    assert {own["format"] for own in nc.inspect_checkpoint(theirs)["tensors"]} == {"affine3", "affine8", "bfloat16"}
    assert nc.check_checkpoint(theirs, runtime="mlx")["findings"] == []
    nc.convert_checkpoint(theirs, tmp_path / "again", "mlx")
    assert {k: v.tobytes() for k, v in stored(tmp_path / "again").items()} == {
        k: v.tobytes() for k, v in stored(theirs).items()
    }
    assert "vLLM" in nc.quantize_checkpoint(theirs, tmp_path / "fp8", "fp8")["components"][0]["runtimes"]


def test_an_unknown_architecture_keeps_its_tensors_and_is_not_promised(tmp_path):
    source = tiny("falcon_h1", tmp_path)
    assert nc.quantize_checkpoint(source, tmp_path / "out", "int4", layout="mlx")["components"][0]["runtimes"] == []
    convolution = f"{LAYER}mamba.conv1d.weight"
    assert stored(tmp_path / "out")[convolution].shape == stored(source)[convolution].shape
    assert "only mlx-lm expects" in nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")["warnings"][0]


def test_a_format_that_only_mlx_holds_needs_no_layout(tmp_path):
    assert nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "out", "affine4")["layout"] == "mlx"


def test_a_mode_that_we_lack_is_named(tmp_path):
    parts = {"weight": mx.zeros((8, 4), mx.uint32), "scales": mx.ones((8, 1)), "biases": mx.ones((8, 1))}
    with pytest.raises(nc.NarrowcastError, match="MLX's 1-bit affine mode"):
        nc.inspect_checkpoint(save_layer(tmp_path / "theirs", DOWN, parts, {"group_size": 128, "bits": 1}))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "mxfp8", "nvfp4"])
def test_smollm2_answers(smollm2, tmp_path, format):
    report = nc.quantize_checkpoint(smollm2, tmp_path / "out", format, layout="mlx")
    assert report["components"][0]["runtimes"] == ["MLX"] and len(report["warnings"]) == (format == "nvfp4")
    model, tokenizer = mlx_lm.load(str(tmp_path / "out"))
    model.set_dtype(mx.float32)  # which this processor multiplies far faster
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    assert "Paris" in mlx_lm.generate(model, tokenizer, prompt, max_tokens=10)


def test_null_stands_for_the_default_of_the_mode(tmp_path):
    """`mlx_lm.convert --quant-predicate` writes it."""
    values = mx.array(weight(48, 256, dtype=np.float32))
    for number, (mode, bits) in enumerate([("affine", 6), ("affine", None), (None, None), ("nvfp4", None)]):
        parts = mx.quantize(values, None, bits, mode=mode or "affine")
        settings = {"group_size": 32, "bits": 8, DOWN: {"group_size": None, "bits": bits, "mode": mode}}
        named = dict(zip(("weight", "scales", "biases"), parts, strict=False))
        folder = save_layer(tmp_path / str(number), DOWN, named, settings)
        expected = their_values(parts, mode or "affine", bits, None)
        np.testing.assert_array_equal(decoded(folder)[f"{DOWN}.weight"], expected)
