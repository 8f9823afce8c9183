"""Hub ids, against a stand-in for the hub on loopback."""

import json
import socket
from pathlib import Path

import pytest
from gguf_judges import fields

import narrowcast as nc

from support import assert_same_tensors, decoded, file_bytes, llama_config, narrowcast, save_llama


def test_only_what_is_needed_is_fetched(hub, tmp_path):
    hub.files |= {"checkpoint-5/model.safetensors": b"old", "optimizer.pt": b"state", ".env": b"secret"}
    assert nc.inspect_checkpoint("org/model")["components"][0]["model_type"] == "llama"
    nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8", dry_run=True)
    assert hub.sent["model.safetensors"] < 5000 and hub.downloaded() == []

    report = nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8")
    assert set(hub.sent) == {"config.json", "model.safetensors", "tokenizer.json"} and len(report["left_behind"]) == 4
    nc.quantize_checkpoint(tmp_path / "model", tmp_path / "local", "fp8")
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local") | {"tokenizer.json": b"{}"}


@pytest.mark.parametrize("kind", ["listing", "range", "HEAD", "GET"])
def test_a_busy_hub_is_waited_for(hub, tmp_path, kind):
    hub.busy[kind] = [429, 503, 500]
    assert nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8")["warnings"] == []
    assert not hub.busy[kind] and min(hub.waits) >= 7


def test_a_hub_that_stays_down(hub):
    hub.busy["listing"] = [503] * 20
    with pytest.raises(nc.NarrowcastError, match="keeps answering 503"):
        nc.inspect_checkpoint("org/model")


@pytest.mark.parametrize(
    "name", ["org/model", "org/model@v1", "org/model@refs/pr/1", "org/model@a/b", "org/model@ccccccc"]
)
def test_what_was_fetched_opens_offline_although_the_hub_moved_on(hub, tmp_path, name):
    nc.quantize_checkpoint(name, tmp_path / "online", "fp8")
    hub.commit = "d" * 40
    nc.inspect_checkpoint("org/model")
    hub.go_offline()
    for number, same in enumerate((name, "org/model@" + "c" * 40)):
        report = nc.quantize_checkpoint(same, tmp_path / str(number), "fp8")
        assert file_bytes(tmp_path / str(number)) == file_bytes(tmp_path / "online")
        assert "from the cache" in report["warnings"][0]


def test_offline_with_only_a_part_in_the_cache(hub, tmp_path):
    seen = nc.inspect_checkpoint("org/model@v1")
    hub.busy["listing"] = [503] * 20
    assert nc.inspect_checkpoint("org/model@v1")["tensors"] == seen["tensors"]
    with pytest.raises(nc.NarrowcastError, match=r"model\.safetensors is not in the hub's cache"):
        nc.check_checkpoint("org/model@v1")
    hub.busy.clear()
    nc.open_checkpoint("org/model@v1")
    hub.go_offline()
    report = nc.quantize_checkpoint("org/model@v1", tmp_path / "out", "fp8")
    assert "which lacks tokenizer.json" in report["warnings"][0] and "tokenizer.json" in report["left_behind"]


def several_models(hub):
    hub.files = {f"v{number}.safetensors": hub.files["model.safetensors"] for number in range(3)}


def another_method(hub):
    hub.files["config.json"] = json.dumps(llama_config(quantization_config={"quant_method": "novel"})).encode()


def a_cut_shard(hub):
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-1]


@pytest.mark.parametrize("damage", [several_models, another_method, a_cut_shard])
def test_no_command_downloads_what_it_refuses(hub, tmp_path, damage):
    from narrowcast.torch import load_model

    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": list(range(64))}))
    damage(hub)
    for call in (
        lambda name: nc.quantize_checkpoint(name, tmp_path / "out", "fp8"),
        lambda name: nc.diff_checkpoints(tmp_path / "model", name),
        lambda name: nc.evaluate_checkpoint(tmp_path / "model", name, text=tmp_path / "ids.jsonl", length=8),
        nc.open_checkpoint,
        load_model,
    ):
        with pytest.raises(nc.NarrowcastError):
            call("org/model")
    assert damage is another_method or not nc.check_checkpoint("org/model")["ok"]
    assert hub.downloaded() == []


def test_a_sound_model_is_not_downloaded_for_a_command_that_must_fail(hub, tmp_path):
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": list(range(64))}))
    for call in (
        lambda: nc.diff_checkpoints("org/model", tmp_path / "absent"),
        lambda: nc.diff_checkpoints("org/model", tmp_path / "model", html=tmp_path),
        lambda: nc.evaluate_checkpoint(
            "org/model", save_llama(tmp_path / "narrow"), text=tmp_path / "ids.jsonl", length=8
        ),
        lambda: nc.quantize_checkpoint("org/model", tmp_path / "out", "fp8", scheduler="tcp://"),
    ):
        with pytest.raises(nc.NarrowcastError):
            call()
    assert hub.downloaded() == [] and not list(tmp_path.glob(".out*"))


@pytest.mark.parametrize(
    "name",
    [
        "org/model/small",
        "org/model/small@v1",
        "org/model@v1/small",
        "org/model@refs/pr/1/small/",
        "org/model/small/model.safetensors",
        "https://huggingface.co/org/model/tree/main/small",
        "https://huggingface.co/org/model/blob/v1/small/config.json",
        "huggingface.co/org/model/resolve/refs%2Fpr%2F1/small/model.safetensors?download=true",
        "hf://org/model@v1/small",
    ],
)
def test_a_folder_or_a_file_in_a_repository(hub, tmp_path, name):
    small = save_llama(tmp_path / "small")
    hub.files |= {f"small/{file}": data for file, data in file_bytes(small).items()}
    for _ in range(2):
        assert nc.diff_checkpoints(small, name)["verdict"] == "identical"
        assert nc.inspect_checkpoint(name)["components"][0]["model_type"] == "llama"
        hub.go_offline()
    assert all(file.startswith("small/") for file in hub.sent)


def test_one_gguf_type_of_a_repository(hub, tmp_path):
    hub.files = {"mmproj-Q8_0.gguf": b"not the model"}
    for format, name in (("q8_0", "Tiny-Q8_0.gguf"), ("q4_0", "tiny.q4_0.gguf"), ("mxfp4", "big/Tiny-MXFP4.gguf")):
        nc.quantize_checkpoint(tmp_path / "model", tmp_path / f"{format}.gguf", format)
        hub.files[name] = (tmp_path / f"{format}.gguf").read_bytes()
    with pytest.raises(nc.NarrowcastError, match=r"several models.*Tiny-Q8_0.gguf, tiny.q4_0.gguf.*org/model:Q4_K_M"):
        nc.open_checkpoint("org/model")
    with pytest.raises(nc.NarrowcastError, match=r"No GGUF file has that type.*Tiny-Q8_0"):
        nc.open_checkpoint("org/model:Q4")
    assert hub.downloaded() == []
    for name, format in (("org/model:q8_0", "q8_0"), ("hf.co/org/model:Q4_0", "q4_0"), ("org/model:MXFP4@v1", "mxfp4")):
        assert nc.diff_checkpoints(tmp_path / f"{format}.gguf", name)["verdict"] == "identical"
    assert "mmproj-Q8_0.gguf" not in hub.sent


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("org/gated", "org/gated is gated. Accept its terms"),
        ("org/missing", "org/missing is neither.*Check the spelling"),
        ("org/model@v9", "no such revision"),
        ("org/model/typo", "There is no 'typo'.*model.safetensors"),
        ("https://huggingface.co/datasets/org/model", "is a dataset, not a model"),
        ("https://example.invalid/org/model", "no address on the Hugging Face hub"),
    ],
)
def test_names_that_cannot_be_read(hub, name, advice):
    with pytest.raises(nc.NarrowcastError, match=advice):
        nc.inspect_checkpoint(name)


def test_no_network(tmp_path):
    with socket.socket() as held:  # bound, so that nothing else can be there, and not listening
        held.bind(("127.0.0.1", 0))
        places = {"HF_ENDPOINT": f"http://127.0.0.1:{held.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        done = narrowcast("inspect", "org/model", **places, HF_HUB_OFFLINE="0", HF_TOKEN="", NO_PROXY="127.0.0.1")
    assert done.returncode == 2 and "Check the network" in done.stderr


def test_a_whole_commit_is_preferred_offline_to_a_part_of_a_later_one(hub, tmp_path):
    model = file_bytes(tmp_path / "model")
    hub.files = {f"{part}/{name}": data for part in ("transformer", "vae") for name, data in model.items()}
    hub.files["model_index.json"] = json.dumps({"transformer": ["a", "b"], "vae": ["a", "b"]}).encode()
    nc.quantize_checkpoint("org/model", tmp_path / "online", "fp8")
    hub.commit = "d" * 40
    nc.check_checkpoint("org/model/vae")
    hub.go_offline()
    nc.quantize_checkpoint("org/model", tmp_path / "offline", "fp8")
    assert file_bytes(tmp_path / "offline") == file_bytes(tmp_path / "online")


def test_a_trial_load_downloads_no_weights(hub, tmp_path):
    source = save_llama(tmp_path / "wide", inner=2048)
    nc.quantize_checkpoint(source, tmp_path / "int4", "int4")
    hub.files = file_bytes(tmp_path / "int4")
    document = nc.check_checkpoint("org/model", load=True)
    assert [finding["code"] for finding in document["findings"]] == ["unread"]
    assert document["load"]["classes"] == {"": "LlamaForCausalLM"} and hub.downloaded() == []
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 10

    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"mlp_bias": True}).encode()
    hub.commit = "d" * 40
    assert "load-missing" in {finding["code"] for finding in nc.check_checkpoint("org/model", load=True)["findings"]}


def test_a_gguf_file_is_named_for_its_repository_and_read_from_any_part(hub, tmp_path):
    del hub.files["tokenizer.json"]
    hub.files["README.md"] = b"---\nlicense: mit\n---\n"
    planned = nc.quantize_checkpoint("org/model", tmp_path / "parts/a.gguf", "q8_0", shard_size="400kB", dry_run=True)
    report = nc.quantize_checkpoint("org/model", tmp_path / "parts/a.gguf", "q8_0", shard_size="400kB")
    found = fields(Path(report["model_file"]))
    assert [found[f"general.{key}"] for key in ("name", "organization", "license")] == ["Model", "Org", "mit"]
    assert planned["output_bytes"] == report["output_bytes"]

    hub.files, hub.commit = {f"Q8_0/{name}": data for name, data in file_bytes(tmp_path / "parts").items()}, "d" * 40
    assert_same_tensors(decoded(f"org/model/Q8_0/{report['files'][1]}"), decoded(report["model_file"]))
