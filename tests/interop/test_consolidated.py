"""Mistral's own form: consolidated files and a params.json. NARROWCAST_VLLM_PYTHON has vLLM's loader judge it."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.runtimes.rules import consolidated
from narrowcast.torch import QuantLinear, load_model

from support import BF16, FP8, ROOT, decoded, input_maxima, relative_error, save, save_llama, stored, to_numpy, weight

PYTHON = os.environ.get("NARROWCAST_VLLM_PYTHON")
PARAMS = {"dim": 256, "n_layers": 1, "head_dim": 64, "hidden_dim": 256, "n_heads": 4, "n_kv_heads": 2}
PARAMS |= {"norm_eps": 1e-5, "vocab_size": 64, "rope_theta": 1e6, "max_position_embeddings": 128}
QUERY = "layers.0.attention.wq"
TENSOR = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
BLOCKS = TENSOR | {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK", "block_size_out": 128, "block_size_in": 128}
CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"targets": ["Linear"], "weights": CHANNEL}},
}


def dense_tensors():
    shapes = {f"layers.0.attention.w{name}": (128 if name in "kv" else 256, 256) for name in "qkvo"}
    shapes |= {f"layers.0.feed_forward.w{name}": (256, 256) for name in "123"}
    shapes |= {"tok_embeddings": (64, 256), "output": (64, 256)}
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        # Rows of unlike sizes show a scale that lands on another row.
        sizes = np.random.default_rng(seed).uniform(0.5, 4, (shape[0], 1))
        tensors[f"{name}.weight"] = (weight(*shape, seed=seed, dtype=np.float32) * sizes).astype(BF16)
    norms = ("norm", "layers.0.attention_norm", "layers.0.ffn_norm")
    return tensors | {f"{name}.weight": np.ones(256, BF16) for name in norms}


def mistral(folder, tensors=None, **keys):
    save(folder, tensors or dense_tensors())
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS | keys))
    return folder


def published(folder, quantization=TENSOR, grid=lambda rows: (), **more):
    """With FP8 layers under Mistral's names, and the values that they mean."""
    tensors, values = dense_tensors(), {}
    for name in [name for name in tensors if re.search(r"\.w.\.", name)]:
        layer, shape = name.removesuffix(".weight"), tensors[name].shape
        scales = 2.0 ** np.random.default_rng(0).integers(-12, -9, grid(shape[0]))
        tensors[name] = weight(*shape, dtype=FP8, scale=20)
        tensors[f"{layer}.qscale_weight"] = np.asarray(scales, BF16)
        if quantization is TENSOR:
            tensors[f"{layer}.qscale_act"] = BF16(0.1)
        scales = np.atleast_2d(scales)
        spread = scales.repeat(shape[0] // len(scales), 0).repeat(shape[1] // scales.shape[1], 1)
        values[name] = tensors[name].astype(np.float32) * spread
    return mistral(folder, tensors | more, quantization=quantization), values


def params_of(folder):
    return json.loads((folder / "params.json").read_text())


def codes_of(folder, **options):
    return [finding["code"] for finding in nc.check_checkpoint(folder, **options)["findings"]]


@pytest.mark.parametrize(
    ("quantization", "grid"),
    [(TENSOR, lambda rows: ()), (BLOCKS, lambda rows: (rows // 128, 2)), (COMPRESSED, lambda rows: (rows, 1))],
)
def test_mistrals_fp8(tmp_path, quantization, grid):
    tower = {"vision_encoder.transformer.layers.0.attention.wq.weight": weight(128, 128)}
    if quantization is COMPRESSED:
        quantization = quantization | {"ignore": ["lm_head"]}
    source, values = published(tmp_path / "source", quantization, grid, **tower)
    assert codes_of(source) == []
    nc.convert_checkpoint(source, tmp_path / "moved", "compressed-tensors")
    nc.dequantize_checkpoint(source, tmp_path / "dense", dtype="float32")
    for path in (source, source / "consolidated.safetensors", tmp_path / "moved", tmp_path / "dense"):
        found = decoded(path)
        for name, wanted in values.items():
            np.testing.assert_array_equal(found[name], wanted)
    assert params_of(tmp_path / "dense") == PARAMS
    assert sorted(path.name for path in (tmp_path / "dense").iterdir()) == [
        "README.md",
        "consolidated.safetensors",
        "params.json",
    ]


def test_its_kv_scales_are_kept_as_such(tmp_path):
    scales = {f"layers.0.attention.{kind}_fake_quantizer.qscale_act": BF16(0.5) for kind in "kv"}
    nc.convert_checkpoint(published(tmp_path / "source", **scales)[0], tmp_path / "out", "compressed-tensors")
    assert stored(tmp_path / "out")["layers.0.attention.k_scale"] == 0.5


def test_another_format_is_unsupported(tmp_path):
    with pytest.raises(nc.NarrowcastError, match="Mistral's weight format 'int3', which narrowcast cannot read"):
        nc.check_checkpoint(mistral(tmp_path, quantization={"qformat_weight": "int3"}))


def test_quantizing_keeps_the_form(tmp_path):
    source, out = mistral(tmp_path / "source"), tmp_path / "out"
    (source / "config.json").write_text(json.dumps({"model_type": "mistral", "quantization_config": None}))
    nc.quantize_checkpoint(source, out, "int8", shard_size="200kB")
    report = nc.quantize_checkpoint(source, out, "fp8", overwrite=True)
    assert report["components"][0]["runtimes"] == ["vLLM"]
    assert sorted(path.name for path in out.iterdir()) == [
        "README.md",
        "config.json",
        "consolidated.safetensors",
        "params.json",
    ]
    assert params_of(out)["quantization_config"]["quant_method"] == "compressed-tensors"
    assert stored(out)[f"{QUERY}.qscale_weight"].shape == (256, 1)
    assert codes_of(out) == codes_of(out, runtime="vllm") == []
    assert codes_of(out, runtime="transformers") == ["runtime-unsupported"]
    assert nc.diff_checkpoints(source, out)["ok"]
    nc.quantize_checkpoint(source, tmp_path / "lone.safetensors", "fp8")
    assert nc.diff_checkpoints(out, tmp_path / "lone.safetensors", exact=True)["ok"]


@pytest.mark.parametrize(("format", "keys"), [("int4", {}), ("mxfp8", {}), ("fp8", {"moe": {"num_experts": 2}})])
def test_what_was_not_shown_is_not_promised(tmp_path, format, keys):
    report = nc.quantize_checkpoint(mistral(tmp_path / "source", **keys), tmp_path / "out", format)
    assert report["components"][0]["runtimes"] == []
    assert any("misorders the rows" in warning for warning in report["warnings"]) == (not keys)


def test_the_params_of_the_other_copy_stay_behind(tmp_path):
    source = save_llama(tmp_path / "source")
    (source / "params.json").write_text(json.dumps(PARAMS | {"quantization": TENSOR}))
    assert "params.json" in nc.quantize_checkpoint(source, tmp_path / "out", "int8")["left_behind"]


def test_load_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, initializer_range=0.1))
    block, tensors = model.model.layers[0], {}
    modules = {f"layers.0.attention.w{name}": getattr(block.self_attn, f"{name}_proj") for name in "qkvo"}
    for number, name in enumerate(("gate", "down", "up"), 1):
        modules[f"layers.0.feed_forward.w{number}"] = getattr(block.mlp, f"{name}_proj")
    modules |= {"layers.0.attention_norm": block.input_layernorm, "layers.0.ffn_norm": block.post_attention_layernorm}
    modules |= {"tok_embeddings": model.model.embed_tokens, "norm": model.model.norm, "output": model.lm_head}
    for name, module in modules.items():
        values = to_numpy(module.weight)
        if name.endswith(("wq", "wk")):
            values = values.reshape(-1, 2, 32, 256).swapaxes(1, 2).reshape(-1, 256)
        tensors[f"{name}.weight"] = values
    source, tokens = mistral(tmp_path / "source", tensors), torch.arange(32)[None]
    nc.quantize_checkpoint(source, tmp_path / "out", "int8", activations="none")
    quantized = load_model(tmp_path / "out")
    assert isinstance(quantized.model.layers[0].self_attn.q_proj, QuantLinear)
    with torch.no_grad():
        assert torch.equal(load_model(source)(tokens).logits, model(tokens).logits)
        assert relative_error(quantized(tokens).logits, model(tokens).logits) < 0.05
    with pytest.raises(nc.NarrowcastError, match="cannot translate the 'yarn'"):
        load_model(mistral(tmp_path / "other", yarn={"factor": 16}))


SCRIPT = """
import json, sys
from judges import vllm_judge
vllm_judge.warm_up()
for case in json.load(sys.stdin):
    try:
        problems = vllm_judge.problems(*case)
    except Exception as error:
        problems = [repr(error)]
    print("verdict", json.dumps([vllm_judge.VERSION, problems]))
"""


@pytest.mark.skipif(not PYTHON, reason="NARROWCAST_VLLM_PYTHON is not set")
def test_vllm_loads_just_what_it_is_promised(tmp_path):
    source, cases, promised = mistral(tmp_path / "source"), [], []
    recipes = [(layout, *kind, None) for layout, kinds in consolidated.PASSED.items() for kind in sorted(kinds)]
    recipes += [(layout, "fp8-tensor", "dynamic", skip) for layout in consolidated.PASSED for skip in ("wq", "w2")]
    recipes += [("compressed-tensors", format, "none", None) for format in ("int4", "int8-channel", "nvfp4")]
    for number, (layout, format, mode, skip) in enumerate(recipes):
        out, dense = tmp_path / f"out{number}", tmp_path / f"dense{number}"
        stats = input_maxima(tmp_path / "maxima.json", source) if mode == "static" else None
        options = {"layout": layout, "activations": mode, "activation_stats": stats, "skip": skip or ()}
        promised.append("vLLM" in nc.quantize_checkpoint(source, out, format, **options)["components"][0]["runtimes"])
        nc.dequantize_checkpoint(out, dense)
        cases.append([str(out), str(dense), str(source)])
    # Our reading of Mistral's own FP8 is vLLM's.
    own = published(tmp_path / "published")[0]
    nc.dequantize_checkpoint(own, tmp_path / "decoded")
    cases.append([str(own), *[str(tmp_path / "decoded")] * 2])
    promised.append(codes_of(own, runtime="vllm") == [])

    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [PYTHON, "-c", SCRIPT], input=json.dumps(cases), capture_output=True, text=True, env=environment
    )
    verdicts = [json.loads(line) for line in re.findall(r"^verdict (.*)", done.stdout, re.MULTILINE)]
    assert len(verdicts) == len(cases), done.stderr
    assert [not problems for _, problems in verdicts] == promised, list(zip(recipes, verdicts, strict=False))
    assert promised.count(False) == 3
