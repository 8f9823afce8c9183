"""Which weights are quantized with no flags, and how the rest is declared."""

import re

import numpy as np
import pytest

import narrowcast as nc

from support import (
    BF16,
    FIXTURES,
    LAYER,
    assert_same_tensors,
    decoded,
    llama_config,
    llama_tensors,
    needs_shared,
    quantization_config,
    quantized_names,
    relative_error,
    save,
    save_llama,
    stored,
    weight,
)


def run(tmp_path, *shards, format="nvfp4", config=None, **options):
    report = nc.quantize_checkpoint(save(tmp_path / "src", *shards, config=config), tmp_path / "out", format, **options)
    return report, tmp_path / "out"


def is_ignored(folder, layer):
    entries = quantization_config(folder)["ignore"]
    return any(re.match(entry[3:], layer) if entry.startswith("re:") else entry == layer for entry in entries)


@pytest.mark.parametrize(
    "names",
    [
        ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("mlp.gate_proj", "mlp.up_proj"),
        ("block_sparse_moe.experts.3.w1", "block_sparse_moe.experts.3.w3"),
    ],
)
@pytest.mark.parametrize(("format", "scale"), [("nvfp4", "weight_global_scale"), ("fp8-tensor", "weight_scale")])
def test_fused_layers_share_a_scale_across_shards(tmp_path, names, format, scale):
    shards = [{f"{LAYER}{name}.weight": np.full((16, 32), 2**i, np.float32)} for i, name in enumerate(names)]
    _, out = run(tmp_path, *shards, format=format, shard_size=1, layout="compressed-tensors")
    largest = 2 ** (len(names) - 1)
    expected = np.float32(2688 / largest if format == "nvfp4" else largest / 448)
    assert [stored(out)[f"{LAYER}{name}.{scale}"].item() for name in names] == [expected] * len(names)


def test_cross_attention_and_different_experts_stay_separate(tmp_path):
    names = ["attn2.to_q", "attn2.to_k", "attn2.to_v", "mlp.experts.0.gate_proj", "mlp.experts.1.gate_proj"]
    tensors = {f"{LAYER}{name}.weight": np.full((16, 32), 2**i, BF16) for i, name in enumerate(names)}
    _, out = run(tmp_path, tensors, layout="compressed-tensors")
    assert len({stored(out)[f"{LAYER}{name}.weight_global_scale"].item() for name in names}) == 5


def test_the_global_scale_is_computed_in_float32(tmp_path):
    _, out = run(
        tmp_path, {"a.weight": np.full((16, 16), 0.03, np.float16), "b.weight": np.zeros((16, 16), np.float16)}
    )
    assert stored(out)["a.weight_global_scale"].item() == pytest.approx(89604, rel=1e-4)
    assert stored(out)["b.weight_global_scale"].item() == 1


@pytest.mark.parametrize("magnitude", [1e-4, 1e-7])
@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.03), ("fp8-block", 0.03), ("int8", 0.012), ("nvfp4", 0.1)])
def test_tiny_float16_models(tmp_path, format, bound, magnitude):
    values = weight(64, 256, scale=magnitude, dtype=np.float16)
    _, out = run(tmp_path, {"a.weight": values}, format=format)
    assert relative_error(decoded(out)["a.weight"], values) < bound


@pytest.mark.parametrize(
    ("layout", "keys"), [("compressed-tensors", ["ignore"]), ("hf-fp8", ["modules_to_not_convert", "ignored_layers"])]
)
def test_routers_stay_dense_and_are_declared(tmp_path, layout, keys):
    routers = {f"model.layers.{n}.mlp.gate.weight": weight(8, 128, seed=n) for n in range(12)}
    gates = {f"model.layers.{n}.mlp.gate_proj.weight": weight(128, 128) for n in range(12)}
    _, out = run(tmp_path, routers | gates, format="fp8-block", layout=layout)
    assert quantized_names(out) == set(gates)
    assert_same_tensors({name: stored(out)[name] for name in routers}, routers)
    for key in keys:
        assert quantization_config(out)[key] == [name.removesuffix(".weight") for name in routers]


def test_a_tied_head_is_declared_but_not_added(tmp_path):
    tensors = {name: value for name, value in llama_tensors().items() if name != "lm_head.weight"}
    _, out = run(tmp_path, tensors, config=llama_config(tie_word_embeddings=True))
    assert set(nc.open_checkpoint(out)) == set(tensors)
    assert stored(out)["model.embed_tokens.weight"].tobytes() == tensors["model.embed_tokens.weight"].tobytes()
    assert quantization_config(out)["ignore"] == ["model.embed_tokens", "lm_head"]


def test_what_else_stays_dense(tmp_path):
    layers = [
        *(f"{tower}.blocks.0.mlp.fc1" for tower in ("visual", "model.visual", "vision_tower")),
        "mtp.fc",
        "mtp.layers.0.mlp.up_proj",
        "model.layers.1.mlp.up_proj",
        LAYER + "mlp.shared_expert_gate",
        LAYER + "self_attn.q_norm",
        LAYER + "self_attn.relative_attention_bias",
    ]
    extra = {f"{layer}.weight": weight(32, 32) for layer in layers}
    extra |= {LAYER + "conv1d.weight": weight(32, 32, 16), LAYER + "A_log": weight(32, 32)}
    extra |= {"position_ids": np.arange(32)[None], "step": np.float32(1), "nothing": np.zeros((0, 4), BF16)}
    report, out = run(tmp_path, llama_tensors() | extra, config=llama_config())
    assert report["quantized_layers"] == 7
    assert_same_tensors({name: stored(out)[name] for name in extra}, extra)
    assert all(is_ignored(out, layer) for layer in [*layers, "model.vision_tower.encoder.layers.0.qkv"])
    assert not any(is_ignored(out, name.removesuffix(".weight")) for name in quantized_names(out))


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_stacked_experts_are_quantized_one_by_one(tmp_path, suffix):
    stack = weight(2, 256, 128) * np.array([1, 8], BF16)[:, None, None]
    report, out = run(tmp_path, {f"{LAYER}mlp.experts.gate_up_proj{suffix}": stack})
    assert (report["quantized_layers"], report["quantized_share"]) == (4, 1)
    for expert in range(2):
        ours = [decoded(out)[f"{LAYER}mlp.experts.{expert}.{name}_proj.weight"] for name in ("gate", "up")]
        assert relative_error(np.vstack(ours), stack[expert]) < 0.1


def test_unknown_stacks_are_refused_by_name(tmp_path):
    tensors = llama_tensors() | {LAYER + "block_sparse_moe.mixing_linear.weight": weight(2, 64, 64)}
    with pytest.raises(nc.NarrowcastError, match=r"mixing_linear\.weight.*--skip 'mixing_linear'"):
        run(tmp_path, tensors)
    assert run(tmp_path, tensors, skip="mixing_linear")[0]["quantized_layers"] == 7


@needs_shared
def test_gpt_oss_experts_are_quantized_along_their_input(tmp_path):
    source = FIXTURES / "gpt-oss/source"
    report = nc.quantize_checkpoint(source, tmp_path / "out", "mxfp4", layout="compressed-tensors")
    assert report["components"][0]["runtimes"] == [] and any("one by one" in text for text in report["warnings"])
    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    original, dense = stored(source), stored(tmp_path / "dense")
    assert dense.keys() == original.keys()
    for name in (LAYER + "mlp.experts.gate_up_proj", LAYER + "mlp.experts.down_proj"):
        expected = nc.quantize(original[name].swapaxes(1, 2), "mxfp4").dequantize("bfloat16").swapaxes(1, 2)
        np.testing.assert_array_equal(dense[name], expected)


def test_a_bad_value_in_a_stack_is_named_where_it_is_stored(tmp_path):
    stack = weight(2, 64, 32)
    stack[1, 40, 3] = np.nan
    with pytest.raises(nc.NarrowcastError, match=r"experts\.gate_up_proj: .*\[1, 40, 3\] is NaN"):
        run(tmp_path, {LAYER + "mlp.experts.gate_up_proj": stack})


def test_skip_respects_dots_and_reports_dead_patterns(tmp_path):
    tensors = llama_tensors() | {"model.visual.blocks.0.fc.weight": weight(32, 32)}
    report, out = run(tmp_path, tensors, skip=["mlp.gate", "re:visual.*", "*.o_proj", "down_proj.weight"])
    assert {name.split(".")[-2] for name in quantized_names(out)} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "gate_proj",
        "up_proj",
    }
    assert report["warnings"] == ["--skip 'mlp.gate' matches no layer.", "--skip 're:visual.*' matches no layer."]


def test_a_skip_takes_fused_partners_and_sibling_experts_along(tmp_path):
    experts = {f"{LAYER}mlp.experts.{e}.down_proj.weight": weight(32, 32) for e in range(2)}
    report, out = run(tmp_path, llama_tensors() | experts, skip=["k_proj", "experts.1"])
    assert {name.split(".", 3)[3] for name in quantized_names(out)} == {
        f"{name}_proj.weight" for name in ("self_attn.o", "mlp.gate", "mlp.up", "mlp.down")
    }
    assert "3 more layers stay dense" in report["warnings"][0]


def test_a_width_that_the_block_does_not_divide(tmp_path):
    source = save_llama(tmp_path / "src", hidden=192)
    report = nc.quantize_checkpoint(source, tmp_path / "int4", "int4", block_size=128)
    assert quantized_names(tmp_path / "int4") == {LAYER + "mlp.down_proj.weight"}
    assert "width 192 is not a multiple of 128" in report["warnings"][0]

    report = nc.quantize_checkpoint(source, tmp_path / "block", "fp8-block")
    (component,) = report["components"]
    assert (report["quantized_layers"], component["quantized"][0]["activations"]) == (4, "none")
    assert component["runtimes"] == ["transformers", "vLLM"] and "end inside a fused layer" in report["warnings"][0]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8", {"skip": "layers"}, "Nothing is left to quantize"),
        ("fp8", {"skip": "re:("}, "no regular expression"),
        ("fp8", {"activations": "static"}, "measured"),
        ("nvfp4", {"activations": "nvfp4"}, "measured"),
        ("nvfp4", {"activations": "dynamic"}, "measured"),
        ("nvfp4", {"layout": "hf-fp8"}, "cannot hold nvfp4.*--layout compressed-tensors"),
        ("fp8-block", {"layout": "hf-fp8", "activations": "none"}, "one of: dynamic"),
        ("fp8", {"shard_size": "big"}, "--shard-size"),
    ],
)
def test_refusals_come_before_any_writing(tmp_path, format, options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        run(tmp_path, llama_tensors(), format=format, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["src"]


def test_scales_that_a_loader_narrows_are_warned_of(tmp_path):
    report, out = run(tmp_path, llama_tensors(), format="fp8", scale_type="float32")
    assert stored(out)[LAYER + "mlp.up_proj.weight_scale"].dtype == np.float32
    assert "round these float32 scales to bfloat16" in report["warnings"][0]


def test_a_registered_format_goes_where_its_structure_fits(tmp_path):
    nc.register_format("int8-g32", element="int8", block=(1, 32))
    _, out = run(tmp_path, llama_tensors(), format="int8-g32")
    assert quantization_config(out)["config_groups"]["group_0"]["weights"]["group_size"] == 32
    nc.register_format("odd", element="e3m2", block=(1, 8))
    with pytest.raises(nc.NarrowcastError, match="No layout holds it"):
        nc.quantize_checkpoint(tmp_path / "src", tmp_path / "other", "odd")


@pytest.mark.parametrize("match", ["lm_head", "embed_tokens", "re:.*(q_proj|k_proj|v_proj|lm_head)$", "*embed*"])
@pytest.mark.parametrize(("format", "layout"), [("int4", "compressed-tensors"), ("mxfp4", "gguf")])
def test_a_rule_that_names_the_head_or_the_embedding_quantizes_it(tmp_path, match, format, layout):
    recipe = {"method": format, "rules": {match: format}}
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", recipe=recipe, layout=layout)
    outside = [name for name in quantized_names(tmp_path / "out") if "layers" not in name]
    assert outside == ["lm_head.weight" if "lm_head" in match else "model.embed_tokens.weight"]
    if layout != "gguf":  # vLLM's head and embedding are no "Linear"
        groups = quantization_config(tmp_path / "out")["config_groups"].values()
        assert outside[0].removesuffix(".weight") in [name for group in groups for name in group["targets"]]


def test_an_embedding_is_refused_in_a_format_that_no_loader_takes(tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"embed_tokens: .* only in int4 or int8"):
        nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", recipe={"rules": {"*embed*": "fp8"}})


def test_a_tied_embedding_stays_dense_outside_gguf(tmp_path):
    source = save(tmp_path / "src", llama_tensors(), config=llama_config(tie_word_embeddings=True))
    report = nc.quantize_checkpoint(source, tmp_path / "out", recipe={"method": "int4", "rules": {"*embed*": "int4"}})
    assert any("embed_tokens" in warning and "tied" in warning for warning in report["warnings"])
    assert len(quantized_names(tmp_path / "out")) == 7


@pytest.mark.parametrize("match", ["lm_head", "embed_tokens", "re:.*(q_proj|k_proj|v_proj|lm_head)$", "*embed*"])
@pytest.mark.parametrize(("format", "layout"), [("fp8-block", "hf-fp8")])
def test_a_rule_for_a_layer_that_stays_dense_is_warned_of(tmp_path, match, format, layout):
    recipe = {"method": format, "rules": {match: format}}
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", recipe=recipe, layout=layout)
    (warning,) = [warning for warning in report["warnings"] if match in warning]
    assert ("lm_head" in warning and "output head" in warning) or "embed_tokens" in warning


@pytest.mark.parametrize("match", ["*", "re:.*", "model"])
def test_a_wide_rule_is_not_meant_for_the_head(tmp_path, match):
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", recipe={"rules": {match: "fp8"}})
    assert report["warnings"] == [] and len(quantized_names(tmp_path / "out")) == 7
