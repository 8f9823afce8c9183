"""`check --load` against the real `from_pretrained`, on checkpoints that each test damages itself."""

import json
import logging
import os
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants

import narrowcast as nc
from narrowcast import cli

from support import BF16, llama_config, llama_tensors, save, save_llama, sparse_checkpoint, weight

UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w2"
TOKENS = torch.arange(16)[None]

pytestmark = pytest.mark.filterwarnings("ignore")


def found(folder):
    """The trial's findings, as {code: tensors}; warnings have a mark."""
    document, codes = nc.check_checkpoint(folder, load=True, threads=1), {}
    for finding in document["findings"]:
        if finding["code"].startswith("load-"):
            assert finding["detail"] and finding["remedy"]
            assert finding["severity"] == "warning" or not document["ok"]
            mark = "?" if finding["severity"] == "warning" else ""
            codes.setdefault(finding["code"].removeprefix("load-") + mark, []).append(finding["tensor"])
    return codes


def really(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)


def computes_the_same(folder):
    """As the dense model that narrowcast decodes it to."""
    dense = folder.with_name(f"{folder.name}-dense")
    nc.dequantize_checkpoint(folder, dense, threads=1)
    with torch.no_grad():
        actual, expected = (really(path)[0](TOKENS).logits.float() for path in (folder, dense))
    return bool((actual - expected).norm() < 0.02 * expected.norm())


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def quantized(source, format, **options):
    options = options if "layout" in options else options | {"activations": "none"}
    nc.quantize_checkpoint(source, source.with_name("out"), format, threads=1, **options)
    return source.with_name("out")


def mixtral_tensors():
    """transformers renames these experts, and merges them into two stacks."""
    tensors = {name: tensor for name, tensor in llama_tensors().items() if ".mlp." not in name}
    block = "model.layers.0.block_sparse_moe"
    tensors[f"{block}.gate.weight"] = weight(2, 128)
    for number in range(2):
        for seed, (name, shape) in enumerate({"w1": (256, 128), "w2": (128, 256), "w3": (256, 128)}.items()):
            tensors[f"{block}.experts.{number}.{name}.weight"] = weight(*shape, seed=3 * number + seed)
    return tensors


MIXTRAL = llama_config(architectures=["MixtralForCausalLM"], model_type="mixtral", num_local_experts=2)


@pytest.mark.parametrize(
    ("format", "options"), [("fp8", {}), ("int4", {}), ("int8", {}), ("mxfp4", {}), ("fp8-block", {"layout": "hf-fp8"})]
)
def test_merged_experts_that_load_pass(tmp_path, format, options):
    folder = quantized(save(tmp_path / "in", mixtral_tensors(), config=MIXTRAL), format, **options)
    assert found(folder) == {}
    assert computes_the_same(folder)


def test_the_experts_dropped_tensor_scale_is_found(tmp_path):
    folder = quantized(save(tmp_path / "in", mixtral_tensors(), config=MIXTRAL), "nvfp4", layout="compressed-tensors")
    codes = found(folder)
    if computes_the_same(folder):  # a later transformers may keep it
        assert codes == {}
    else:
        assert not really(folder)[1]["missing_keys"]
        assert len(codes["dropped"]) == 6 and f"{EXPERT}.weight_global_scale" in codes["dropped"]


def test_values_that_are_misread_are_found(tmp_path):
    """Two scales across 192 columns are for blocks of 128 and 64. On a CPU, transformers takes them for 96 and 96."""
    tensors = llama_tensors(inner=192)
    tensors[UP.replace("up_", "down_") + ".weight"][:, 128:] *= BF16(64)
    folder = quantized(save(tmp_path / "in", tensors, config=llama_config(inner=192)), "fp8-block", layout="hf-fp8")
    assert set(found(folder)) == (set() if computes_the_same(folder) else {"misread"})


def test_shards_and_tied_weights(tmp_path):
    tensors, config = llama_tensors(), llama_config(tie_word_embeddings=True)
    both = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    assert found(save(tmp_path / "both", both, config=config)) == {}
    del tensors["lm_head.weight"]
    norm = {"model.norm.weight": tensors.pop("model.norm.weight")}
    folder = save(tmp_path / "tied", tensors, norm, config=config)
    assert found(folder) == {}

    edit_config(folder, lambda config: config.update(tie_word_embeddings=False))
    assert found(folder) == {"missing": ["lm_head.weight"]}
    assert really(folder)[1]["missing_keys"] == {"lm_head.weight"}

    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, min(folder.glob("model-*")).name)})
    )
    assert set(found(folder)["missing"]) == really(folder)[1]["missing_keys"] == {"lm_head.weight", *norm}


def test_a_renamed_tensor_is_missing_and_unused(tmp_path):
    tensors = llama_tensors()
    tensors[f"{UP}2.weight"] = tensors.pop(f"{UP}.weight")
    folder = save(tmp_path, tensors, config=llama_config())
    report = really(folder)[1]
    assert found(folder) == {"missing": [*report["missing_keys"]], "unused": [*report["unexpected_keys"]]}


def test_only_unused_tensors_that_change_the_model_are_errors(tmp_path):
    harmless = {"value_head.weight": weight(1, 128), "model.layers.1.eh_proj.weight": weight(128, 256)}
    ignored = {"model.layers.0.self_attn.rotary_emb.inv_freq": weight(32)}
    folder = save(tmp_path, llama_tensors() | harmless | ignored | {f"{UP}.bias": weight(256)}, config=llama_config())
    assert found(folder) == {"unused": [f"{UP}.bias"], "unused?": sorted(harmless)}


def test_a_lost_skip_entry(tmp_path):
    folder = quantized(save_llama(tmp_path / "in"), "fp8")
    edit_config(folder, lambda config: config["quantization_config"].update(ignore=[]))
    assert found(folder) == {"missing": ["lm_head.weight_scale"]}
    assert really(folder)[1]["missing_keys"] == {"lm_head.weight_scale"}


def test_a_skip_entry_over_codes_drops_their_scale(tmp_path):
    folder = quantized(save_llama(tmp_path / "in"), "fp8")
    edit_config(folder, lambda config: config["quantization_config"]["ignore"].append(UP))
    assert found(folder) == {"dropped": [f"{UP}.weight_scale"]}
    assert really(folder)[1]["unexpected_keys"] == {f"{UP}.weight_scale"}


def test_wrong_shapes_and_experts_that_cannot_be_merged(tmp_path):
    folder = save(tmp_path / "a", llama_tensors() | {f"{UP}.weight": weight(128, 256)}, config=llama_config())
    assert found(folder) == {"wrong-shape": [f"{UP}.weight"]}
    uneven = save(tmp_path / "b", mixtral_tensors() | {f"{EXPERT}.weight": weight(128, 128)}, config=MIXTRAL)
    assert found(uneven) == {"fails": ["model.layers.0.mlp.experts.down_proj"]}
    for damaged in (folder, uneven):
        with pytest.raises(RuntimeError):
            really(damaged)


def test_quantized_layers_of_the_wrong_shape(tmp_path):
    folder = quantized(save_llama(tmp_path / "in"), "fp8")
    edit_config(folder, lambda config: config.update(intermediate_size=128))
    codes = found(folder)
    assert set(codes) == {"wrong-shape"} and f"{UP}.weight" in codes["wrong-shape"]


def test_a_loader_that_raises_names_the_layer(tmp_path):
    folder = quantized(save_llama(tmp_path / "in"), "nvfp4")

    def fail_on_packed(self, module):
        return module.weight if isinstance(module, torch.nn.Linear) else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", fail_on_packed, raising=False)
        assert found(folder) == {"fails": ["model.layers.0.self_attn.q_proj"]}
    assert found(folder) == {}


def test_a_weight_that_is_initialised_after_loading(tmp_path, monkeypatch):
    def careless(self, module):
        if isinstance(module, transformers.LlamaForCausalLM):
            module.lm_head.weight.data.normal_()

    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", careless, raising=False)
    folder = save_llama(tmp_path)
    assert found(folder) == {"overwritten": ["lm_head.weight"]}
    model, report = really(folder)
    assert not report["missing_keys"] and model.lm_head.weight.std() > 0.5


def test_a_layout_without_a_loader(tmp_path):
    folder = quantized(save_llama(tmp_path / "in"), "fp8", layout="modelopt")
    assert found(folder) == {"no-loader": [str(folder)]}


def test_weights_under_a_name_that_transformers_does_not_look_for(tmp_path):
    (save_llama(tmp_path) / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert found(tmp_path) == {"fails": [str(tmp_path)]}
    with pytest.raises(OSError):
        really(tmp_path)


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_the_auto_classes_stand_in_for_one_that_is_not_named(tmp_path, architectures):
    folder = save(tmp_path, llama_tensors(), config=llama_config(architectures=architectures))
    document = nc.check_checkpoint(folder, load=True)
    assert document["ok"] and document["load"]["classes"] == {"": "LlamaForCausalLM"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "tomorrow"}, "does not have the model type 'tomorrow'. Run 'pip install --upgrade"),
        ({"model_type": "tomorrow", "auto_map": {"AutoConfig": "own.Config"}}, "never runs a checkpoint's own code"),
        ({"architectures": ["LlamaForTomorrow"], "hidden_size": 64}, "does not have the class LlamaForTomorrow"),
        ({"model_type": None}, "no model_type"),
    ],
)
def test_a_model_that_transformers_lacks_is_not_judged(tmp_path, changes, reason):
    with pytest.raises(nc.NarrowcastError, match=f"cannot judge it.*{reason}"):
        found(save(tmp_path, llama_tensors(), config=llama_config(**changes)))


def test_code_that_the_config_names_is_never_run(tmp_path):
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    folder = save(tmp_path, llama_tensors(), config=llama_config(attn_implementation="org/kernel", **own))
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert found(folder) == {"not-judged?": [str(folder)]}
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("error", [RuntimeError("No GPU found."), ImportError("It needs a package.")])
def test_a_loader_that_needs_another_machine_is_not_judged(tmp_path, monkeypatch, error):
    def validate_environment(*_, **__):
        assert constants.HF_HUB_OFFLINE and os.environ["USE_HUB_KERNELS"] == "NO"
        raise error

    folder = quantized(save_llama(tmp_path / "in"), "fp8-block", layout="hf-fp8")
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", validate_environment)
    with pytest.raises(nc.NarrowcastError, match=f"cannot judge it.*{str(error)[:-1]}"):
        found(folder)


def test_a_loader_that_asks_for_values_is_not_judged(tmp_path, monkeypatch):
    def curious(self, module):
        return isinstance(module, transformers.LlamaForCausalLM) and module.lm_head.weight.max().item()

    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", curious, raising=False)
    with pytest.raises(nc.NarrowcastError, match="decides by the weights' values"):
        found(save_llama(tmp_path))


def test_gguf_a_lone_file_and_a_cut_one(tmp_path):
    folder = save_llama(tmp_path / "in")
    nc.quantize_checkpoint(folder, tmp_path / "model.gguf", "q8_0")
    with pytest.raises(nc.NarrowcastError, match=r"It is GGUF.*--runtime llama\.cpp"):
        found(tmp_path / "model.gguf")
    with pytest.raises(nc.NarrowcastError, match=r"no config\.json"):
        found(save(tmp_path / "bare", llama_tensors()))
    os.truncate(folder / "model.safetensors", 5000)
    assert found(folder) == {"not-judged?": [str(folder)]} and not nc.check_checkpoint(folder, load=True)["ok"]


def test_of_a_pipeline_the_text_encoder_is_tried(tmp_path):
    tensors = llama_tensors()
    del tensors["model.norm.weight"]
    save(tmp_path / "text_encoder", tensors, config=llama_config())
    save(tmp_path / "vae", {"conv.weight": weight(4, 4)}, config={"_class_name": "AutoencoderKL"})
    parts = {"text_encoder": ["transformers", "LlamaForCausalLM"], "vae": ["diffusers", "AutoencoderKL"]}
    (tmp_path / "model_index.json").write_text(json.dumps(parts))
    assert found(tmp_path) == {"missing": ["text_encoder.model.norm.weight"], "not-judged?": [f"{tmp_path}/vae"]}


def test_a_model_larger_than_any_memory(tmp_path):
    """Of 10 TB, and with one layer absent, for which the real loader would make room."""
    from narrowcast.checkpoint.source import open_source
    from narrowcast.torch.integrations.trial_load import try_loading

    wide = {128: 1 << 19, 256: 1 << 20, 64: 64}
    shapes = {name: [wide[size] for size in tensor.shape] for name, tensor in llama_tensors().items()}
    del shapes[f"{UP}.weight"]
    folder = sparse_checkpoint(tmp_path / "huge", [shapes])
    next(folder.iterdir()).rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(llama_config(hidden=1 << 19, inner=1 << 20)))
    outcome = try_loading(open_source(folder).components[0], False)
    assert outcome.missing == {f"{UP}.weight"} and outcome.used == set(shapes)


def test_the_command_and_what_it_leaves_behind(tmp_path, capsys, monkeypatch):
    folder = quantized(save_llama(tmp_path / "in"), "int4")

    def state():
        return dict(os.environ), constants.HF_HUB_OFFLINE, logging.root.manager.disable, torch.get_default_dtype()

    assert cli.run(["check", str(folder), "--load"]) == 0
    assert f"tried in transformers {transformers.__version__} as LlamaForCausalLM" in capsys.readouterr().out
    edit_config(folder, lambda config: config.update(attention_bias=True))
    before, random = state(), torch.get_rng_state()
    assert cli.run(["check", str(folder), "--load", "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["load"]["library"] == "transformers" and printed.err == ""
    assert state() == before and np.array_equal(random, torch.get_rng_state())
    assert nc.check_checkpoint(folder)["load"] is None

    monkeypatch.setitem(sys.modules, "torch", None)
    assert cli.run(["check", str(folder), "--load"]) == 2
    assert "pip install 'narrowcast[torch]'" in capsys.readouterr().err
