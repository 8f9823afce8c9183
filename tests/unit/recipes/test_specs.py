import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast import build_quant_config as build
from narrowcast import resolve_quant_config_from_disk as resolve
from narrowcast.formats.registry import FORMATS
from narrowcast.recipes.files import load_recipe

from support import (
    FIXTURES,
    LAYER,
    ROOT,
    llama_tensors,
    needs_shared,
    quantization_config,
    save,
    save_llama,
    weight,
)

Q = "blocks.7.attn1.to_q"


def name_of(config, layer=Q):
    found = config.for_layer(layer)
    return found and found.format.name


def test_nothing_and_a_config():
    config = build("fp8")
    assert build(None) is build("none") is build("NONE") is None and build(config) is config


@pytest.mark.parametrize(
    ("spec", "format", "serialized"),
    [
        ("fp8", "fp8-channel", False),
        ("int8", "int8-channel", False),
        ("MXFP8", "mxfp8", False),
        ("mxfp4_dualscale", "mxfp4-dualscale", False),
        ({"method": "gguf", "gguf_model": "repo:Q8_0"}, "q8_0", False),
        ({"method": "gguf", "format": "q4_0"}, "q4_0", False),
        ({"method": "fp8", "weight_block_size": [64, 64]}, "fp8-block", False),
        ({"quant_method": "int8"}, "int8-channel", True),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8-tensor", True),
        ({"quant_method": "mxfp8", "is_checkpoint_mxfp8_serialized": True}, "mxfp8", True),
        *(
            ({"method": name, "bits": 4, "iters": 200, "autoround_version": "1"}, "int4", True)
            for name in ("inc", "auto-round", "auto_round")
        ),
        ({"method": "inc", "weight_bits": 8, "group_size": 32, "data_type": "mx_fp"}, "mxfp8", True),
        ("gptq", "int4", True),
        ({"method": "awq", "zero_point": True}, "int4", True),
        ({"method": "compressed-tensors", "format": "nvfp4"}, "nvfp4", False),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8-tensor", True),
        ({"quant_method": "modelopt_fp4"}, "nvfp4", True),
        ({"producer": {"name": "modelopt"}, "quant_algo": "fp8_per_channel_per_token"}, "fp8-channel", True),
        ({"producer": {"name": "ModelOpt"}, "quantization": {"quant_algo": "NVFP4"}}, "nvfp4", True),
    ],
    ids=str,
)
def test_specs(spec, format, serialized):
    before = copy.deepcopy(spec)
    config = build(spec)
    assert (name_of(config), config.serialized) == (format, serialized)
    assert spec == before and build(config.to_dict()) == config
    assert name_of(resolve(None, spec)) == format


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fp9", r"recipe\.method: Unknown quantization method 'fp9'. Did you mean 'fp8'"),
        ("bitsandbytes", "vLLM has the method 'bitsandbytes', but narrowcast does not"),
        ({"activation_scheme": "static"}, "no 'method'"),
        ({"methd": "fp8"}, "no 'method'"),
        ({}, "no 'method'"),
        ({"method": "fp8", "activation_scheme": "static"}, "serialized"),
        ({"method": "inc", "bits": 4, "weight_bits": 8}, "weight_bits"),
        ({"method": "inc", "ignored_layer": ["a"]}, "Did you mean 'ignored_layers'"),
        (
            {"vae": {"method": "fp8", "ignored_layer": []}},
            r"recipe\.vae\.ignored_layer: .*Did you mean 'ignored_layers'",
        ),
        ({"method": "fp8", "rules": [{"match": "a", "method": "int9"}]}, r"recipe\.rules\[0\]\.method: .*'int8'"),
        ({"method": "fp8", "rules": [{"method": "int8"}]}, "needs 'match'"),
        ({"method": "fp8", "ignore": ["re:("]}, "no regular expression"),
        ({"method": "fp8", "quant_method": "int8"}, "only one"),
        ({"method": "fp8", "version": 2}, "version 1, not 2"),
        ({"method": "mxfp4", "num_bf16_fallback_layers": "5"}, r"recipe\.num_bf16_fallback_layers: Expected `int"),
        ({"method": "W8A8_MXFP8", "round_mode": "round"}, "only the rounding mode 'rint'"),
        ({"method": "W4A8_MXFP", "rounding": "floor"}, "only the rounding mode 'rint'"),
        ({"weight_quant_type": "fp8", "act_quant_type": "fp4"}, "no scheme"),
        ({"method": "W4A4_MXFP4", "act_quant_type": "fp8"}, "W4A8_MXFP"),
        ({"weight_quant_type": "fp4", "per_token_scale_type": "float32"}, "per_token_scale_type"),
        (7, "name or a mapping"),
        ({"architectures": ["LlamaForCausalLM"]}, "no 'method'"),
        ({"transformer": "fp8", "transformer.": "int8"}, "given twice"),
        ({"method": "gptq", "version": 2}, "version 1, not 2"),
        ({"method": "fp8", "fmt": "e5m2"}, r"recipe\.fmt: .*cannot be asked for"),
        ({"method": "fp8", "kv_cache_scheme": {"num_bits": 8}}, "--kv-cache"),
        ({"rules": {"a": "fp8"}, "scale_rule": "search"}, r"recipe\.scale_rule: .*Put it in a rule"),
        ({"method": "fp8", "rules": [{"match": "a"}]}, "needs 'match' and 'method'"),
        ({"method": "fp8", "rules": {"a": "bitsandbytes"}}, "vLLM has the method"),
        ({"method": "W4A4_MXFP4", "activations": "mxfp8", "round_mode": "round"}, "hardware for W4A8_MXFP"),
    ],
    ids=str,
)
def test_errors_say_where_and_what(spec, message):
    with pytest.raises(ValueError, match=message) as caught:
        build(spec)
    assert isinstance(caught.value, nc.NarrowcastError)


def test_every_listed_method_builds():
    assert {"inc", "gguf", "W4A8_MXFP", "compressed-tensors"} <= set(nc.supported_methods())
    for method in set(nc.supported_methods()) - {"none"}:
        assert isinstance(build(method), nc.QuantConfig)


def test_schemes_by_name_and_by_type():
    typed = build(
        {"weight_quant_type": torch.float4_e2m1fn_x2, "act_quant_type": "float8_e4m3fn"},
        scale_type=torch.float8_e8m0fnu,
        per_token_scale_type="e8m0",
        round_mode="rint",
    )
    assert typed == build("w4a8_mxfp") and (name_of(typed), typed.for_layer(Q).activations) == ("mxfp4", "mxfp8")


def test_down_projections_fall_back_layer_by_layer():
    rules = {"layers.0.mlp.down_proj": "W8A8_MXFP8", "re:.*layers\\.1\\..*down": "W4A8_MXFP", "*.2.*.down_proj": None}
    config = build("W4A4_MXFP4", round_mode="round", rules=rules | {"down_proj": "W4A4_MXFP4"})
    found = [config.for_layer(f"model.layers.{n}.mlp.down_proj") for n in range(4)]
    assert [layer and (layer.format.name, layer.activations, layer.rounding) for layer in found] == [
        ("mxfp8", "mxfp8", "rint"),
        ("mxfp4", "mxfp8", "rint"),
        None,
        ("mxfp4", "mxfp4", "round"),
    ]


def test_components_match_on_dots_and_the_longest_wins():
    config = build({"transformer": "fp8", "transformer.blocks.1": {"method": "mxfp4"}, "vae": None, "default": "int8"})
    layers = ["transformer.blocks.10.x", "transformer.blocks.1.x", "transformer_2.blocks.1.x", "vae.x"]
    assert [name_of(config, layer) for layer in layers] == ["fp8-channel", "mxfp4", "int8-channel", None]
    assert name_of(config.for_component("transformer"), "blocks.1.x") == "mxfp4"
    assert name_of(build({"transformer": "fp8"}), "unknown.x") is None


@pytest.mark.parametrize("key", ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"])
def test_skip_lists(key):
    config = build("fp8", **{key: ["model.layers.0.mlp.gate", "model.language_model.layers.1.mlp.up_proj"]})
    assert len(config.ignored_layers) == 2
    layers = [LAYER + "mlp.gate", LAYER + "mlp.gate_proj", "model.layers.1.mlp.up_proj"]
    assert [name_of(config, layer) for layer in layers] == [None, "fp8-channel", None]


def test_leading_blocks():
    def first(config):
        return next(n for n in range(9) if config.for_layer(f"transformer.blocks.{n}.ffn.net.2"))

    assert first(build("mxfp4_dualscale")) == 5
    assert first(build("mxfp8", num_bf16_fallback_layers=2)) == 2
    assert first(build("mxfp4_dualscale", is_checkpoint_serialized=True, num_bf16_fallback_layers=5)) == 0


@pytest.mark.parametrize("method", ["gptq", "awq", "inc"])
def test_our_options_hold_beside_a_producers_name(tmp_path, method):
    source, out = save_llama(tmp_path / "src", layers=2), tmp_path / "out"
    nc.quantize_checkpoint(source, out, {"method": method, "num_bf16_fallback_layers": 1}, block_size=32)
    quantized = [tensor for tensor in nc.inspect_checkpoint(out)["tensors"] if tensor["quantized"]]
    assert [(tensor["name"].split(".")[2], tensor["block"]) for tensor in quantized] == [("1", [1, 32])] * 7
    plan = nc.quantize_checkpoint(source, tmp_path / "b", {"method": method, "skip": ["nowhere"]}, dry_run=True)
    assert any("'nowhere' matches no layer" in warning for warning in plan["warnings"])


def disk(method, ignored=None, **keys):
    flag = "is_checkpoint_serialized" if "dual" in method else f"is_checkpoint_{method}_serialized"
    return {"quant_method": method, flag: True, **keys} | ({} if ignored is None else {"ignored_layers": ignored})


@pytest.mark.parametrize(
    ("active", "on_disk", "expected"),
    [
        (None, None, "same"),
        ("fp8", None, "same"),
        (None, disk("mxfp8", ["a"]), "rebuilt"),
        (None, disk("mxfp4_dualscale", ["a"]), "rebuilt"),
        ("fp8", disk("fp8"), "rebuilt"),
        ("fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "rebuilt"),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "FP8"}, "rebuilt"),
        ("mxfp8", disk("mxfp8", ["a"]), "rebuilt"),
        (disk("mxfp8", ["a"]), disk("mxfp8", ["b"]), "rebuilt"),
        (disk("mxfp8", ["a"]), disk("mxfp8"), "rebuilt"),
        (disk("mxfp8", ["a", "b"]), disk("mxfp8", ["b", "a"]), "same"),
        ("mxfp4", {"quant_method": "mxfp4"}, "same"),
        ("mxfp4", "mxfp4", "same"),
        ("inc", "auto-round", "same"),
        ("inc", {"quant_method": "auto-round", "bits": 4, "group_size": 128}, "same"),
        ("inc", {"quant_method": "auto-round", "bits": 8, "data_type": "mx_fp"}, "rebuilt"),
        (
            "compressed-tensors",
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": {}}}},
            "rebuilt",
        ),
        ("fp8", disk("mxfp8"), "error"),
        ("fp8", {"method": "int8"}, "error"),
        ("fp8-block", {"quant_method": "modelopt", "quant_algo": "FP8"}, "error"),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "error"),
        ("mxfp4", "mxfp4_dualscale", "error"),
        ("mxfp4", {"quant_method": "mxfp4", "data_type": "mx_fp"}, "rebuilt"),
        ({"method": "inc", "bits": 8}, {"quant_method": "inc", "bits": 8, "data_type": "mx_fp"}, "rebuilt"),
        (
            {"method": "inc", "bits": 8, "data_type": "mx_fp"},
            {"quant_method": "inc", "bits": 4, "data_type": "mx_fp"},
            "error",
        ),
    ],
    ids=str,
)
def test_reconciling(active, on_disk, expected):
    active = build(active)
    if expected == "error":
        with pytest.raises(ValueError, match="quant_method"):
            resolve(active, on_disk)
    elif expected == "same":
        assert resolve(active, on_disk) is active
    else:
        found = resolve(active, on_disk)
        assert (
            found.serialized and found == build(on_disk) and found.ignored_layers == on_disk.get("ignored_layers", [])
        )


@needs_shared
@pytest.mark.parametrize(
    "path", [p for p in sorted(FIXTURES.glob("*/*/*config.json")) if '"quant_' in p.read_text()], ids=str
)
def test_every_fixture_config_is_a_spec_that_describes_it(path):
    config = build(load_recipe(path))
    assert config.serialized and build(config.to_dict()) == config
    for tensor in nc.inspect_checkpoint(path.parent)["tensors"]:
        if tensor["quantized"]:
            assert name_of(config, tensor["name"]) == tensor["format"]
    assert config.for_layer("lm_head") is None or config.layout == "gptq"


CELLS = {(format["name"], cell["name"]) for format in nc.list_formats() for cell in format["layouts"]}
# The first four layouts have no config that lists dense layers, and the other two cells need more than a dense Llama.
CELLS = {cell for cell in CELLS if cell[1] not in ("gguf", "comfyui", "lightx2v", "mlx", "gpt-oss")} - {
    ("fp8-tensor", "modelopt")
}


@pytest.mark.parametrize(("format", "layout"), sorted(CELLS))
def test_the_config_that_we_write_makes_the_same_checkpoint_again(tmp_path, format, layout):
    source = save_llama(tmp_path / "src")
    nc.quantize_checkpoint(source, tmp_path / "a", format, layout=layout, skip="o_proj")
    document = "quant_model_description.json" if layout == "ascend" else "config.json"
    nc.quantize_checkpoint(source, tmp_path / "b", recipe=tmp_path / "a" / document)
    assert nc.inspect_checkpoint(tmp_path / "b")["tensors"] == nc.inspect_checkpoint(tmp_path / "a")["tensors"]


@pytest.mark.parametrize("layout", ["compressed-tensors", "vllm-omni", "ascend"])
def test_a_stored_skip_list_does_not_reach_namesakes_in_the_blocks(tmp_path, layout):
    layers = ["proj_out", "single_transformer_blocks.0.proj_out"]
    tensors = {f"{layer}.weight": weight(64, 64) for layer in layers}
    source = save(tmp_path / "src", tensors, config={"_class_name": "FluxTransformer2DModel"})
    nc.quantize_checkpoint(source, tmp_path / "out", "mxfp8", layout=layout)
    document = "quant_model_description.json" if layout == "ascend" else "config.json"
    config = build(load_recipe(tmp_path / "out" / document))
    assert [name_of(config, layer) for layer in layers] == [None, "mxfp8"]


patterns = st.sampled_from(["down_proj", "*.q_proj", "re:.*\\.0\\.", "blocks.1"])


@st.composite
def layer_specs(draw):
    method = draw(st.sampled_from([*FORMATS, "fp8", "int8", "mxfp6", "W4A4_MXFP4", "W4A8_MXFP"]))
    only_nearest = method == "W4A8_MXFP" or (method in FORMATS and FORMATS[method].is_fitted)
    options = {
        "scale_rule": st.sampled_from(["max", "search", *(["even"] if "mx" in method else [])]),
        "rounding": st.sampled_from(["rint"] if only_nearest else ["rint", "round", "floor"]),
        "activations": st.sampled_from(["none", "dynamic"]),
    }
    if method in ("fp8-block", "int4"):
        options |= {"block_size": st.sampled_from([32, "16x64"]), "scale_type": st.sampled_from(["float16", "ue8m0"])}
    return draw(st.fixed_dictionaries({"method": st.just(method)}, optional=options))


rules = st.builds(lambda match, layer: {"match": match} | layer, patterns, layer_specs() | st.just({"method": None}))
model_options = {
    "rules": st.lists(rules, max_size=3),
    "ignore": st.lists(patterns, max_size=2),
    "num_bf16_fallback_layers": st.integers(0, 3),
    "serialized": st.booleans(),
    "preset": st.booleans(),
    "layout": st.sampled_from(["modelopt", "Ascend"]),
}
models = st.builds(dict.__or__, layer_specs(), st.fixed_dictionaries({}, optional=model_options))


@settings(max_examples=300)
@given(models | st.dictionaries(st.sampled_from(["transformer", "vae", "default"]), models | st.none(), min_size=1))
def test_to_dict_builds_the_same_config(spec):
    config = build(spec)
    assert build(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".yaml", "Method: MXFP4\r\nRULES:\r\n\t- Match: '*.DOWN_PROJ'\r\n\t  method:\tMxFp8\r\n"),
        (".yaml", "method: mxfp4\nrules:\n\t- match: down_proj\n\t\tmethod: mxfp8\n"),
        (".yaml", "method: mxfp4\nrules:\n      - match: down_proj\n\tmethod: mxfp8\n"),
        (".yaml", "method:\u00a0mxfp4\nrules: {down_proj:\u00a0mxfp8}\n"),
        (".json", '{"text_config": {"quantization_config": {"method": "mxfp4", "rules": {"down_proj": "mxfp8"}}}}'),
        (".json", '{\r\n\t"METHOD": "MXFP4",\r\n\t"Rules": [{"match": "*.down_proj", "Quant-Method": "MXFP8"}]\r\n}'),
    ],
)
def test_untidy_files(tmp_path, suffix, text, encoding):
    (tmp_path / f"recipe{suffix}").write_bytes(text.encode(encoding))
    config = build(load_recipe(tmp_path / f"recipe{suffix}"))
    assert [name_of(config, LAYER + name) for name in ("mlp.down_proj", "mlp.up_proj")] == ["mxfp8", "mxfp4"]


@pytest.mark.parametrize("name", ["recipe", "recipe.txt", "recipe.yaml"])
def test_json_that_yaml_lacks_opens_under_any_name(tmp_path, name):
    spec = {"method": "fp8", "rules": {"a" * 1100: "int8", "\U0001f600": "none"}}
    (tmp_path / name).write_text(json.dumps(spec, separators=(",", "\n:")))
    assert load_recipe(tmp_path / name) == spec


def test_an_untidy_config_on_disk(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "fp8")
    clean, path = nc.inspect_checkpoint(tmp_path / "out"), tmp_path / "out/config.json"
    text = path.read_text().replace("compressed-tensors", "Compressed_Tensors").replace('"channel"', '"CHANNEL"')
    path.write_text(text.replace("  ", "\t").replace('"float"', '"Float"'), "utf-8-sig", newline="\r\n")
    assert nc.inspect_checkpoint(tmp_path / "out") == clean


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("method: fp8\nmethod: int8", "duplicate entry for 'method'"),
        ("a:\n  b:\n\tc: 1", "how wide a tab is"),
        ("method: fp8\nignore: [*.proj]", "needs quotes"),
        (BOMB, "aliases expand"),
        ("a: &a [*a]", "nested too deeply"),
        ("method: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=["empty", "twice", "tabs", "star", "bomb", "cycle", "tag"],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(nc.NarrowcastError, match=rf"r\.yaml.*{message}"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("name", "layout", "formats"),
    [
        ("mxfp4-with-mxfp8-down.yaml", "compressed-tensors", {("mxfp4", "rint"): 6, ("mxfp8", "rint"): 1}),
        ("nvfp4-mlp-fp8-attention.yaml", "modelopt", {("nvfp4", "rint"): 3, ("fp8-channel", "rint"): 4}),
        ("ascend-w4a4.json", "ascend", {("mxfp4", "round"): 6, ("mxfp8", "rint"): 1}),
    ],
)
def test_examples(tmp_path, name, layout, formats):
    report = nc.quantize_checkpoint(
        save_llama(tmp_path / "src"), tmp_path / "out", recipe=str(ROOT / "examples" / name)
    )
    planned = {(row["format"], row["rounding"]): row["count"] for row in report["components"][0]["quantized"]}
    assert (report["layout"], planned, report["warnings"]) == (layout, formats, [])
    (found,) = nc.inspect_checkpoint(tmp_path / "out")["components"]
    assert {row["format"]: row["count"] for row in found["formats"] if row["quantized"]} == {
        f: n for (f, _), n in formats.items()
    }


def test_a_mix_has_disjoint_targets(tmp_path):
    nc.quantize_checkpoint(
        save_llama(tmp_path / "src"), tmp_path / "out", recipe=ROOT / "examples/mxfp4-with-mxfp8-down.yaml"
    )
    targets = [
        target
        for group in quantization_config(tmp_path / "out")["config_groups"].values()
        for target in group["targets"]
    ]
    assert len(targets) == len(set(targets)) == 7 + 2 and "Linear" not in targets  # the two fused modules too


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"rules": {"k_proj": "mxfp8"}}, r"k_proj is mxfp8.*one fused module"),
        ({"ignored_layers": ["up_proj"]}, r"up_proj is dense.*one fused module"),
        ({"rules": {"experts.*.down_proj": "mxfp8"}}, "one fused module"),
        ({"rules": {"self_attn": "mxfp8"}, "layout": "vllm-omni"}, "one scheme for the whole model"),
        ({"rules": {"self_attn": "nvfp4"}, "layout": "ascend"}, "cannot hold nvfp4"),
    ],
)
def test_recipes_that_cannot_be_loaded_are_refused(tmp_path, recipe, message):
    experts = {
        LAYER + f"mlp.experts.{name}": weight(2, rows, 64) for name, rows in (("gate_up_proj", 128), ("down_proj", 64))
    }
    source = save(tmp_path / "src", llama_tensors() | experts)
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_checkpoint(source, tmp_path / "out", {"method": "mxfp4"} | recipe)
    assert not (tmp_path / "out").exists()


def test_ascend_lets_expert_down_projections_differ_and_dead_patterns_are_reported(tmp_path):
    experts = {
        LAYER + f"mlp.experts.{name}": weight(2, rows, 64) for name, rows in (("gate_up_proj", 128), ("down_proj", 64))
    }
    recipe = {"method": "W4A4_MXFP4", "rules": {"experts.*.down_proj": "W8A8_MXFP8", "nowhere": None}}
    report = nc.quantize_checkpoint(save(tmp_path / "src", experts), tmp_path / "out", recipe, layout="ascend")
    assert [(row["format"], row["count"]) for row in report["components"][0]["quantized"]] == [
        ("mxfp8", 2),
        ("mxfp4", 4),
    ]
    of_vllm_ascend, of_the_recipe = report["warnings"]
    assert of_vllm_ascend.startswith("vllm-ascend needs one scheme") and "'nowhere' matches no layer" in of_the_recipe
