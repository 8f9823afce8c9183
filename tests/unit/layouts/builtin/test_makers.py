"""The traits of models as their makers publish them, rebuilt at a tiny size."""

import json

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

from support import BF16, FP8, decoded, save, stored, weight

E8M0 = ml_dtypes.float8_e8m0fnu
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DOWN = "model.layers.0.mlp.down_proj"
rng = np.random.default_rng(0)


def spread(scales, rows, cols):
    return np.asarray(scales, np.float32).repeat(rows, -2).repeat(cols, -1)


def fp8(layer, suffix, shape=(128, 256), block=(128, 128), scale_type=E8M0):
    """A layer's tensors, and the values that they mean."""
    codes = rng.normal(scale=80, size=shape).clip(-448, 448).astype(FP8)
    scales = 2.0 ** rng.integers(-13, -9, (-(-shape[0] // block[0]), shape[1] // block[1]))
    values = codes.astype(np.float32) * spread(scales, *block)[: shape[0]]
    return {f"{layer}.weight": codes, f"{layer}.{suffix}": scales.astype(scale_type)}, values


def fp4_codes():
    codes = rng.integers(0, 16, (128, 128), np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, FP4[codes]


def mxfp4(layer, suffix="scale", dtype=np.int8):
    (packed, values), scales = fp4_codes(), 2.0 ** rng.integers(-8, -5, (128, 4))
    tensors = {f"{layer}.weight": packed.view(dtype), f"{layer}.{suffix}": scales.astype(E8M0)}
    return tensors, values * spread(scales, 1, 32)


def nvfp4(layer, divides=False):
    (packed, values), scales = fp4_codes(), rng.uniform(32, 448, (128, 8)).astype(FP8)
    parts = {"weight": packed, "weight_scale_2": np.float32(2**-14), "input_scale": np.float32(2**-8)}
    if divides:
        parts = {"weight_packed": packed, "weight_global_scale": np.float32([2**14])}
        parts["input_global_scale"] = np.float32([2**8])
    tensors = {f"{layer}.{name}": part for name, part in (parts | {"weight_scale": scales}).items()}
    return tensors, values * spread(scales, 1, 16) * 2.0**-14


def deepseek_v4(folder, expert=mxfp4, suffix="scale", block=(128, 128), kind="deepseek_v4", **keys):
    layers = {f"layers.0.attn.{name}": None for name in ("wq_a", "wq_b", "wkv", "wo_a", "wo_b")}
    layers = {layer: fp8(layer, suffix, block=block) for layer in layers}
    for layer in (f"layers.0.ffn.experts.{number}.w{part}" for number in "01" for part in "123"):
        layers[layer] = expert(layer)
    tensors = {name: part for own, _ in layers.values() for name, part in own.items()}
    for name in ("compressor.wkv", "compressor.wgate", "indexer.weights_proj", "indexer.compressor.wkv"):
        tensors[f"layers.0.attn.{name}.weight"] = weight(128, 256)
    tensors |= {"embed.weight": weight(128, 256), "head.weight": weight(128, 256)}
    scheme = BLOCKS | {"scale_fmt": "ue8m0", "weight_block_size": block} | keys
    config = {"model_type": kind, "expert_dtype": "fp4", "quantization_config": scheme}
    return save(folder, tensors, config=config), {f"{layer}.weight": values for layer, (_, values) in layers.items()}


def assert_values(folder, expected):
    found = decoded(folder)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)


def errors(folder, **options):
    findings = nc.check_checkpoint(folder, **options)["findings"]
    return [(found["code"], found["tensor"]) for found in findings if found["severity"] == "error"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


NVIDIA = {
    "producer": {"name": "modelopt"},
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}},
    "ignore": ["*.attn.*", "head"],
}


@pytest.mark.parametrize("suffix", ["scale", "weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("experts", ["int8", "uint8", "modelopt", "packed"])
def test_fp4_experts_beside_fp8_blocks(tmp_path, suffix, experts):
    expert, keys = {
        "int8": (lambda layer: mxfp4(layer, suffix), {}),
        "uint8": (lambda layer: mxfp4(layer, suffix, np.uint8), {}),
        "modelopt": (nvfp4, NVIDIA),
        "packed": (lambda layer: nvfp4(layer, divides=True), {"moe_quant_algo": "NVFP4"}),
    }[experts]
    source, values = deepseek_v4(tmp_path / "source", expert, suffix, **keys)
    assert_values(source, values)
    for runtime in (None, "vllm", "transformers"):
        assert errors(source, runtime=runtime) == []
    nc.convert_checkpoint(source, tmp_path / "out", "compressed-tensors")
    assert_values(tmp_path / "out", values)
    assert config_of(tmp_path / "out")["expert_dtype"] == "fp4"


def test_nvfp4_experts_that_the_config_does_not_declare(tmp_path):
    assert errors(deepseek_v4(tmp_path, nvfp4)[0])


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "fp8-block", "layout": "hf-fp8"}, "fp8"),
        ({"format": "fp8-block", "layout": "hf-fp8", "skip": "experts"}, "fp8"),
        ({"format": "mxfp4"}, "fp4"),
        ({"format": "int8"}, None),
        (None, None),
    ],
)
def test_expert_dtype_follows_the_experts(tmp_path, is_stated, options, expected):
    source, _ = deepseek_v4(tmp_path / "source")
    if not is_stated:
        config = config_of(source)
        del config["expert_dtype"]
        (source / "config.json").write_text(json.dumps(config))
    if options:
        options = dict(options)
        nc.quantize_checkpoint(source, tmp_path / "out", options.pop("format"), **options)
    else:
        nc.dequantize_checkpoint(source, tmp_path / "out")
    assert config_of(tmp_path / "out").get("expert_dtype") == expected


def test_other_keys_that_describe_the_weights(tmp_path):
    layers = (DOWN, "model.layers.0.self_attn.0.o_proj", "model.layers.0.mlps.0.down_proj", "mtp.0.mlp.down_proj")
    keys = {"mtp_quant_algo": "FP8", "disable_quant_module": ["self_attn", "mlps"]}
    config = {"model_type": "example", "text_config": {"ple_embedding_dtype": "nvfp4"}} | keys
    source = save(tmp_path / "source", {f"{layer}.weight": weight(128, 128) for layer in layers}, config=config)
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8", skip="mlps")
    written = config_of(tmp_path / "out")
    assert (written["mtp_quant_algo"], written["disable_quant_module"]) == ("BF16", ["mlps"])
    assert written["text_config"] == {}


@pytest.mark.parametrize("rows", [448, 100, 256])
def test_fp8_blocks_that_restart_for_each_rank(tmp_path, rows):
    """With 100 rows to a rank, one grid for all of them would have the same shape."""
    layer = "model.layers.0.self_attn.qkv_proj"
    pieces = [fp8(layer, "weight_scale_inv", (rows, 256), scale_type=np.float32) for _ in range(2)]
    tensors = {name: np.concatenate([own[name] for own, _ in pieces]) for name in pieces[0][0]}
    config = {"model_type": "mimo_v2", "num_key_value_heads": 2, "quantization_config": BLOCKS}
    source = save(tmp_path / "source", tensors, config=config)
    assert_values(source, {f"{layer}.weight": np.concatenate([values for _, values in pieces])})
    assert errors(source) == []
    warnings = nc.quantize_checkpoint(source, tmp_path / "out", "fp8")["warnings"]
    assert any("rank by rank" in warning for warning in warnings)
    assert nc.diff_checkpoints(source, tmp_path / "out", allow_tuned=True)["ok"]
    if rows == 100:
        with pytest.raises(nc.NarrowcastError, match="start again every 100 rows"):
            nc.quantize_checkpoint(source, tmp_path / "blocks", "fp8-block", layout="hf-fp8")
    else:
        nc.quantize_checkpoint(source, tmp_path / "blocks", "fp8-block", layout="hf-fp8")
        assert nc.diff_checkpoints(source, tmp_path / "blocks", allow_tuned=True)["ok"]


def test_only_mimo_restarts_its_blocks(tmp_path):
    tensors, _ = fp8("model.layers.0.self_attn.qkv_proj", "weight_scale_inv", (896, 128))
    tensors["model.layers.0.self_attn.qkv_proj.weight_scale_inv"] = np.ones((8, 1), np.float32)
    config = {"model_type": "phi3", "num_key_value_heads": 2, "quantization_config": BLOCKS}
    assert errors(save(tmp_path, tensors, config=config))[0][0] == "bad-shape"


def test_an_embedding_with_scales_for_each_row(tmp_path):
    tensors, values = fp8("layers.0.engram.embed", "scale", (100, 64), (1, 32))
    config = {"model_type": "deepseek_v41", "quantization_config": BLOCKS | {"weight_block_size": [32, 32]}}
    assert_values(save(tmp_path, tensors, config=config), {"layers.0.engram.embed.weight": values})


def test_the_shards_of_a_table_share_its_scale(tmp_path):
    table = "model.layers.0.ple.ngram_embedding"
    shards = {f"{table}.shard_{number}.weight": weight(10, 64, seed=number, dtype=FP8, scale=30) for number in range(2)}
    tensors = shards | {f"{table}.weight_scale": np.array([2**-10], BF16)}
    source = save(tmp_path, tensors, config={"model_type": "example", "quantization_config": BLOCKS})
    assert_values(source, {name: codes.astype(np.float32) / 1024 for name, codes in shards.items()})


def mixed(**algorithms):
    layers = {layer: {"quant_algo": algorithm} for layer, algorithm in algorithms.items()}
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return {"model_type": "example", "quantization_config": scheme}


def test_unused_input_scales_are_left_out_with_a_warning(tmp_path):
    """The rule names the experts' module, and another layer has the same tensors with static activations."""
    expert = "model.layers.1.mlp.experts.0.down_proj"
    (first, _), (second, values) = nvfp4(DOWN), nvfp4(expert)
    config = mixed(**{DOWN: "NVFP4", "model.layers.1.mlp.experts": "W4A16_NVFP4"})
    source = save(tmp_path / "source", first | second, config=config)
    report = nc.convert_checkpoint(source, tmp_path / "out", "compressed-tensors")
    assert any("input scales that the config does not use" in warning for warning in report["warnings"])
    assert [name for name in stored(tmp_path / "out") if "input" in name] == [f"{DOWN}.input_global_scale"]
    assert_values(tmp_path / "out", {f"{expert}.weight": values})


@pytest.mark.parametrize("suffix", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize(("algorithm", "block"), [("MXFP8", (1, 32)), ("FP8_BLOCK_SCALES", (128, 128))])
def test_modelopt_keeps_the_names_of_its_sources_scales(tmp_path, suffix, algorithm, block):
    tensors, values = fp8(DOWN, suffix, block=block)
    assert_values(save(tmp_path, tensors, config=mixed(**{DOWN: algorithm})), {f"{DOWN}.weight": values})


def test_weight_only_nvfp4_under_its_older_label(tmp_path):
    tensors, _ = nvfp4(DOWN)
    del tensors[f"{DOWN}.input_scale"]
    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": {"group_0": {"weights": {}}}}
    assert errors(save(tmp_path, tensors, config={"model_type": "example", "quantization_config": scheme})) == []


def test_a_skip_list_in_the_loaders_names(tmp_path):
    """Ministral 3's `model.vision_tower` covers the tensors that are stored as `vision_tower.*`."""
    parts = {"weight": weight(128, 128, dtype=FP8, scale=30), "weight_scale_inv": BF16(2**-10)}
    parts["activation_scale"] = BF16(0.1)
    tensors = {f"language_model.{DOWN}.{name}": part for name, part in parts.items()}
    tensors["vision_tower.transformer.layers.0.attention.q_proj.weight"] = weight(128, 128)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    scheme["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    assert errors(save(tmp_path, tensors, config=config | {"quantization_config": scheme})) == []


def test_mistrals_nvfp4_experts(tmp_path):
    """Its skip list has both its own names and vLLM's."""
    tensors, values = nvfp4("layers.0.experts.0.w2", divides=True)
    dense = ("layers.0.attention.wq_a", "layers.0.attention.wo", "layers.0.gate", "output", "tok_embeddings")
    dense += ("vision_encoder.transformer.layers.0.attention.wq", "vision_language_adapter.w_in")
    save(tmp_path, tensors | {f"{layer}.weight": weight(128, 128) for layer in dense})
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    numbers = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    group = {"targets": ["Linear"], "weights": numbers, "input_activations": numbers | {"dynamic": "local"}}
    ignored = ["model.embed_tokens", "re:vision_.*", "re:.*q_a_proj$", "re:.*gate$", "re:.*self_attn.*", "lm_head"]
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"all": group}, "ignore": ignored}
    (tmp_path / "params.json").write_text(json.dumps({"qk_nope_head_dim": 64, "quantization_config": scheme}))
    assert_values(tmp_path, {"layers.0.experts.0.w2.weight": values})
    assert nc.check_checkpoint(tmp_path)["findings"] == []
    assert errors(tmp_path, runtime="vllm") == []
