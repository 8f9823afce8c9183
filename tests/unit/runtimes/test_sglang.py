"""SGLang's rules, on checkpoints that it loads and on their nearest neighbours that it does not.

Lists in a config are set here, so that no test depends on which names narrowcast happens to write.
"""

import json

import pytest

import narrowcast as nc
from narrowcast.runtimes.sglang.rules import SGLANG

from support import LAYER, input_maxima, save, weight

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
EXPERTS = [f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")]
SHARED = [f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")]
MIXTRAL = [f"block_sparse_moe.experts.0.w{number}" for number in "123"]
OTHER = "model.layers.1.self_attn.o_proj"
MISREAD = "looks up a module"
COMPRESSED = "compressed-tensors"
SKIP_LISTS = {
    COMPRESSED: lambda entries: {"ignore": entries},
    "hf-fp8": lambda entries: {"ignored_layers": entries, "modules_to_not_convert": entries},
    "modelopt": lambda entries: {"ignore": entries},
    "gptq": lambda entries: {"dynamic": {f"-:{entry}": {} for entry in entries}},
    "awq": lambda entries: {"modules_to_not_convert": entries},
    "auto-round": lambda entries: {"extra_config": {entry: {"bits": 16} for entry in entries}},
}
FORMATS = {
    COMPRESSED: {"format": "fp8"},
    "hf-fp8": {"format": "fp8-tensor"},
    "modelopt": {"format": "fp8-tensor", "activations": "static"},
}


def named(layers, prefix=LAYER):
    return [prefix + layer for layer in layers]


def quantize(tmp_path, kind, layers, format, *, settings=None, shapes=None, **options):
    """The model gets its type only afterwards, so that planning knows of no loader and avoids no fault."""
    tensors = {f"{name}.weight": weight(*(shapes or {}).get(name.rpartition(".")[2], (128, 128))) for name in layers}
    source = save(tmp_path / "src", tensors, config={"model_type": "invented"})
    if "static" in str((format, options)):
        options["activation_stats"] = input_maxima(tmp_path / "maxima.json", source)
    nc.quantize_checkpoint(source, tmp_path / "out", format, threads=1, **{"layout": COMPRESSED} | options)
    path = tmp_path / "out/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": kind} | (settings or {})))
    return tmp_path / "out"


def edit(out, change):
    """Leaves config.json as the only place for the settings."""
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] |= change(config["quantization_config"])
    for path in out.glob("*quant*.json"):
        path.unlink()
    (out / "config.json").write_text(json.dumps(config))


def assert_fault(out, fault):
    findings = nc.check_checkpoint(out, runtime="SGLang")["findings"]
    texts = tuple(f"SGLang {rule.text}" for rule in SGLANG.rules)
    details = [finding["detail"] for finding in findings if finding["detail"].startswith(texts)]
    assert any(fault in detail for detail in details) if fault else details == [], details


@pytest.mark.parametrize(
    ("layout", "kind", "dense", "entries", "loads"),
    [
        (COMPRESSED, "llama", ATTENTION, named(ATTENTION), True),
        (COMPRESSED, "llama", ATTENTION, named(ATTENTION[1:]), False),
        (COMPRESSED, "qwen3_moe", EXPERTS, named(EXPERTS), True),
        (COMPRESSED, "qwen3_moe", EXPERTS, named(["mlp.experts"]), False),
        (COMPRESSED, "minimax_m2", MIXTRAL, named(MIXTRAL), False),
        (COMPRESSED, "minimax_m2", MIXTRAL, [r"re:.*0\.block_sparse_moe\.experts\."], True),
        (COMPRESSED, "qwen2_5_vl", ATTENTION, named(ATTENTION), False),
        (COMPRESSED, "qwen2_5_vl", ATTENTION, named(ATTENTION, "layers.0."), True),
        ("hf-fp8", "qwen3_moe", ATTENTION + EXPERTS, named(ATTENTION + EXPERTS), True),
        ("hf-fp8", "gemma4_text", ["experts.0.down_proj"], named(["experts.0.down_proj"]), False),
        ("hf-fp8", "gemma4_text", ["experts.0.down_proj"], named(["moe.experts"]), True),
        ("modelopt", "llama", ATTENTION, named(ATTENTION), True),
        ("modelopt", "qwen3_moe", EXPERTS, named(EXPERTS), False),
        ("modelopt", "qwen3_moe", EXPERTS, named(["mlp.experts*"]), True),
        ("modelopt", "mixtral", MIXTRAL, named(MIXTRAL), True),
        ("gptq", "llama", ATTENTION, [], True),
        ("gptq", "qwen3_moe", EXPERTS, named(["mlp.experts"]), False),
        ("awq", "llama", ATTENTION, named(ATTENTION), True),
        ("awq", "qwen3_moe", EXPERTS, named(EXPERTS), False),
        ("awq", "qwen3_moe", EXPERTS, named(["mlp.experts"]), True),
        ("auto-round", "llama", ATTENTION, named(ATTENTION), False),
        ("auto-round", "llama", ATTENTION, named([*ATTENTION, "self_attn.qkv_proj"]), True),
        ("auto-round", "qwen3_moe", ATTENTION + EXPERTS, named(ATTENTION + EXPERTS), True),
    ],
)
def test_how_skip_lists_are_matched(tmp_path, layout, kind, dense, entries, loads):
    options = FORMATS.get(layout, {"format": "int4"})
    out = quantize(tmp_path, kind, [*named(dense), OTHER], layout=layout, skip="*.layers.0.*", **options)
    edit(out, lambda _: SKIP_LISTS[layout](entries))
    assert_fault(out, None if loads else MISREAD)


def test_one_blocks_latent_layer_is_skipped_in_all_by_modelopt(tmp_path):
    layers = [f"model.layers.{block}.self_attn.q_b_proj" for block in "01"]
    out = quantize(tmp_path, "deepseek_v3", layers, layout="modelopt", skip="*.layers.0.*", **FORMATS["modelopt"])
    assert_fault(out, MISREAD)


@pytest.mark.parametrize(
    ("kind", "targets", "loads"),
    [
        ("llama", named(ATTENTION), False),
        ("llama", named([*ATTENTION, "self_attn.qkv_proj"]), True),
        ("llama", [r"re:.*0\.self_attn"], True),
        ("qwen2", named(ATTENTION), True),
    ],
)
def test_only_some_classes_take_a_fused_target_apart(tmp_path, kind, targets, loads):
    mix = {"method": "int4", "rules": [{"match": "*.layers.0.*", "method": "fp8"}]}
    out = quantize(tmp_path, kind, [*named(ATTENTION), OTHER], mix)

    def retarget(config):
        for group in config["config_groups"].values():
            group["targets"] = targets if group["weights"]["type"] == "float" else [OTHER]
        return {}

    edit(out, retarget)
    assert_fault(out, None if loads else MISREAD)


@pytest.mark.parametrize(
    ("kind", "layers", "format", "options", "fault"),
    [
        ("llama", MLP, "fp8-block", {"layout": "hf-fp8"}, "drops this layout's block scales"),
        ("qwen3", MLP, "fp8-block", {"layout": "hf-fp8"}, None),
        ("qwen3", MLP, "fp8-block", {"block_size": 64}, None),
        ("qwen3", MLP, "fp8-block", {"activations": "none"}, "no linear method"),
        ("qwen3", MLP, "int4", {"activations": "fp8-channel"}, "no linear method"),
        ("qwen3", MLP, "int8", {"activations": "static"}, "one static INT8 input scale"),
        ("qwen3", MLP, "int8", {}, None),
        ("qwen3", MLP, "int4", {"block_size": 16}, "groups of 32, 64 or 128"),
        ("qwen3", MLP, "int4", {"shapes": {"down_proj": (64, 192)}, "block_size": 64}, "no integer kernel"),
        ("qwen3", MLP, "int4", {"shapes": {"down_proj": (96, 192)}, "block_size": 64}, None),
        ("qwen3", MLP, "int4", {"shapes": {"down_proj": (96, 128)}, "layout": "gptq"}, "no integer kernel"),
        ("qwen3", MLP, "fp8-block", {"shapes": {"down_proj": (128, 192)}}, "partial blocks"),
        ("qwen3", MLP, "fp8-block", {"shapes": {"gate_proj": (192, 128), "up_proj": (192, 128)}}, "partial blocks"),
        (
            "deepseek_v3",
            ["self_attn.kv_a_proj_with_mqa"],
            "fp8-block",
            {"shapes": {"kv_a_proj_with_mqa": (576, 128)}},
            None,
        ),
        ("qwen3_moe", EXPERTS, "fp8", {}, None),
        ("qwen3_moe", EXPERTS, "nvfp4", {}, None),
        ("qwen3_moe", EXPERTS, "int4", {"activations": "fp8-channel"}, None),
        ("qwen3_moe", EXPERTS, "fp8", {"activations": "none"}, "no method for experts"),
        ("qwen3_moe", EXPERTS, "fp8", {"activations": "static"}, "no method for experts"),
        ("qwen3_moe", EXPERTS, "int8", {}, "no method for experts"),
        (
            "qwen3_moe",
            ATTENTION + EXPERTS,
            {"method": "int4", "rules": [{"match": "self_attn", "method": "fp8"}]},
            {},
            "only if all is so packed",
        ),
        ("gpt_oss", ATTENTION, "fp8", {}, "always builds"),
        ("deepseek_v3", ["self_attn.kv_b_proj"], "nvfp4", {}, "cannot decode"),
        ("deepseek_v3", ["self_attn.kv_b_proj"], "int4", {"layout": "gptq"}, "cannot decode"),
        ("deepseek_v3", ["self_attn.kv_b_proj"], "int4", {"layout": "awq"}, None),
        ("glm_moe_dsa", ["self_attn.indexer.wk"], "fp8", {"settings": {"indexer_rope_interleave": True}}, "indexer"),
        ("deepseek_v32", ["self_attn.indexer.wk"], "fp8", {}, None),
        ("gemma4_text", ["experts.0.down_proj"], "int4", {"layout": "awq"}, "GELU"),
        ("nemotron_h", ["mixer.experts.0.down_proj"], "int4", {}, "only with a gate"),
        ("glm4_moe", EXPERTS + SHARED, "fp8", {"settings": {"n_shared_experts": 1}}, None),
        ("glm4_moe", EXPERTS + SHARED, "fp8", {"settings": {"n_shared_experts": 1}, "skip": "*shared*"}, "fusion"),
        ("deepseek_v2", EXPERTS + SHARED, "fp8", {"settings": {"n_shared_experts": 1}, "skip": "*shared*"}, None),
    ],
)
def test_schemes_shapes_and_models(tmp_path, kind, layers, format, options, fault):
    assert_fault(quantize(tmp_path, kind, named(layers), format, **options), fault)


@pytest.mark.parametrize(("strategy", "fault"), [("tensor", None), ("token", "no method for experts")])
def test_experts_with_one_scale_need_one_for_their_inputs(tmp_path, strategy, fault):
    out = quantize(tmp_path, "qwen3_moe", named(EXPERTS), "fp8-tensor")

    def restate(config):
        config["config_groups"]["group_0"]["input_activations"]["strategy"] = strategy
        return {}

    edit(out, restate)
    assert_fault(out, fault)


@pytest.mark.parametrize(
    ("format", "fault"), [("fp8", "reorders"), ("int4", "reorders"), ("fp8-tensor", None), ("fp8-block", None)]
)
def test_llama4_keeps_only_scales_that_span_whole_heads(tmp_path, format, fault):
    assert_fault(quantize(tmp_path, "llama4", named(ATTENTION, f"language_model.{LAYER}"), format), fault)


def test_it_names_the_source_that_was_read():
    assert SGLANG.version and "llama4" in SGLANG.read_for and "llama4_text" not in SGLANG.read_for
