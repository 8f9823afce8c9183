"""`diff_checkpoints`: pairing tensors across layouts and namings, damage on disk, and the page."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, llama_config, llama_tensors, save, stored, weight

DOWN, GATE, UP = (f"{LAYER}mlp.{name}_proj" for name in ("down", "gate", "up"))


def made(source, out, format="nvfp4", **options):
    nc.quantize_checkpoint(source, out, format, **options)
    return out


def change(folder, edit):
    tensors = {name: value.copy() for name, value in stored(folder).items()}
    edit(tensors)
    for file in folder.glob("*.safetensors"):
        file.unlink()
    return save(folder, tensors)


def failures(a, b, **options):
    found = nc.diff_checkpoints(a, b, **options)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    failed = {t["name"]: t["cause"] or t["verdict"] for t in found["tensors"] if not t["ok"]}
    assert (found["ok"], found["num_failed"]) == (not failed, len(failed))
    return failed


def test_sharding_and_layout_do_not_matter(sources, tmp_path):
    whole = made(sources["llama"], tmp_path / "whole")
    assert (
        nc.diff_checkpoints(whole, made(sources["llama"], tmp_path / "cut", shard_size=20_000))["verdict"]
        == "identical"
    )
    for layout, name in (("modelopt", "opt"), ("comfyui", "comfy.safetensors"), ("gguf", "model.gguf")):
        nc.convert_checkpoint(whole, tmp_path / name, layout=layout)
        assert nc.diff_checkpoints(whole, tmp_path / name, exact=True)["verdict"] == "same-values"
    assert len(failures(sources["llama"], whole, exact=True)) == 7


def test_missing_extra_and_reshaped_tensors_fail(tmp_path):
    tensors = llama_tensors()
    source = save(tmp_path / "a", tensors | {"mtp.fc.weight": weight(8, 8)})
    changed = {"bonus": weight(2), "model.norm.weight": tensors["model.norm.weight"][None]}
    other = save(tmp_path / "b", tensors | changed | {f"{DOWN}.weight": tensors[f"{DOWN}.weight"].T})
    assert failures(source, other, allow_tuned=True) == {
        "mtp.fc.weight": "missing",
        "bonus": "extra",
        "model.norm.weight": "reshaped",
        f"{DOWN}.weight": "transposed",
    }


@pytest.mark.parametrize("name", list(nc.list_formats()), ids=lambda format: format["name"])
def test_gate_and_up_exchanged_and_a_stale_layer(name, sources, tmp_path):
    tensors, layout = llama_tensors(), name["layouts"][0]["name"]
    tensors[f"{GATE}.weight"], tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"], tensors[f"{GATE}.weight"]
    tensors[f"{DOWN}.weight"] = weight(128, 256, seed=99)
    out = made(save(tmp_path / "wrong", tensors, config=llama_config()), tmp_path / "out", name["name"], layout=layout)
    assert failures(sources["llama"], out, allow_tuned=True) == {
        f"{GATE}.weight": "gate-up-exchanged",
        f"{UP}.weight": "gate-up-exchanged",
        f"{DOWN}.weight": "unrelated",
    }


@pytest.mark.parametrize(
    ("format", "layout", "suffix"),
    [
        ("nvfp4", "modelopt", "weight"),
        ("nvfp4", "comfyui", "weight"),
        ("mxfp4", "compressed-tensors", "weight_packed"),
        ("int4", "compressed-tensors", "weight_packed"),
        ("int4", "gptq", "qweight"),
        ("int4", "awq", "qweight"),
    ],
)
def test_nibbles_swapped_on_disk(format, layout, suffix, sources, tmp_path):
    def swap(tensors):
        raw = tensors[f"{DOWN}.{suffix}"].view(np.uint8)
        raw[:] = raw << 4 | raw >> 4

    out = change(made(sources["llama"], tmp_path / "out", format, layout=layout), swap)
    assert failures(sources["llama"], out) == {f"{DOWN}.weight": "nibbles-swapped"}
    assert nc.check_checkpoint(out)["ok"]  # only a second checkpoint can tell


@pytest.mark.parametrize(("format", "scale_bytes", "block"), [("q4_0", 2, 18), ("mxfp4", 1, 17), ("nvfp4", 4, 36)])
def test_nibbles_swapped_in_gguf(format, scale_bytes, block, sources, tmp_path):
    import gguf

    out = made(sources["llama"], tmp_path / "out.gguf", format)
    tensor = next(t for t in gguf.GGUFReader(out, "r+").tensors if t.name == "blk.0.ffn_down.weight")
    codes = tensor.data.reshape(-1, block)[:, scale_bytes:]
    codes[:] = codes << 4 | codes >> 4
    assert failures(sources["llama"], out) == {f"{DOWN}.weight": "nibbles-swapped"}


@pytest.mark.parametrize(
    ("format", "layout", "suffix", "edit", "cause"),
    [
        ("nvfp4", "compressed-tensors", "weight_global_scale", np.reciprocal, "scale-inverted"),
        ("nvfp4", "modelopt", "weight_scale_2", np.reciprocal, "scale-inverted"),
        ("nvfp4", "modelopt", "weight_scale_2", np.ones_like, "scale-not-applied"),
        ("fp8-block", "hf-fp8", "weight_scale_inv", np.reciprocal, "scale-inverted"),
        ("fp8-block", "hf-fp8", "weight_scale_inv", lambda scales: scales * 2, "fnuz"),
        ("int4", "awq", "scales", lambda scales: scales * 1.05, "constant-factor"),
        ("mxfp4", "compressed-tensors", "weight_scale", nc.swizzle, "scales-swizzled"),
        ("mxfp8", "comfyui", "weight_scale", lambda scales: nc.unswizzle(scales, 128, 8), "scales-not-swizzled"),
    ],
)
def test_scales_mistaken_on_disk(format, layout, suffix, edit, cause, sources, tmp_path):
    def spoil(tensors):
        scales = tensors[f"{DOWN}.{suffix}"]
        scales[...] = np.reshape(edit(scales), scales.shape)

    out = change(made(sources["llama"], tmp_path / "out", format, layout=layout), spoil)
    assert failures(sources["llama"], out, allow_tuned=True) == {f"{DOWN}.weight": cause}


def test_stacked_experts_meet_single_ones(sources, tmp_path):
    out = made(sources["moe"], tmp_path / "out", "fp8-block")
    assert f"{LAYER}mlp.experts.1.up_proj.weight" in nc.open_checkpoint(out)
    assert failures(sources["moe"], out) == failures(out, sources["moe"]) == {}

    def exchange(tensors):
        stack = tensors[f"{LAYER}mlp.experts.gate_up_proj"]
        stack[1] = np.roll(stack[1], 256, axis=0)

    wrong = change(shutil.copytree(sources["moe"], tmp_path / "wrong"), exchange)
    assert failures(wrong, out) == {
        f"{LAYER}mlp.experts.1.{p}_proj.weight": "gate-up-exchanged" for p in ("gate", "up")
    }
    assert failures(wrong, sources["moe"]) == {f"{LAYER}mlp.experts.gate_up_proj": "gate-up-exchanged"}


def test_gpt_oss_experts_interleaved_or_transposed(sources, tmp_path):
    def spoil(tensors):
        gate_up, down = (tensors[f"{LAYER}mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
        gate_up[:], down[:] = gate_up[..., np.arange(256) ^ 1], down.swapaxes(1, 2).copy()

    wrong = change(shutil.copytree(sources["oss"], tmp_path / "wrong"), spoil)
    found = failures(sources["oss"], made(wrong, tmp_path / "out", "mxfp4", layout="gpt-oss"))
    assert list(found.values()) == ["transposed", "gate-up-exchanged"]


def test_native_names_meet_those_of_diffusers(sources, tmp_path):
    out = made(sources["wan"], tmp_path / "wan.safetensors", layout="comfyui")
    assert any("self_attn.q.weight" in name for name in nc.open_checkpoint(out))
    assert failures(sources["wan"], out) == failures(out, sources["wan"]) == {}
    pipeline = tmp_path / "pipeline"
    shutil.copytree(sources["wan"], pipeline / "transformer")
    save(pipeline / "vae", {"conv.weight": weight(4, 4, 3, 3)}, config={})
    (pipeline / "model_index.json").write_text(json.dumps({"transformer": ["a", "b"], "vae": ["a", "b"]}))
    found = nc.diff_checkpoints(pipeline, out)
    assert found["ok"] and "Only 'transformer'" in found["warnings"][0]
    shutil.copytree(pipeline, tmp_path / "partial", ignore=shutil.ignore_patterns("vae"))
    assert failures(pipeline, tmp_path / "partial") == {"vae.conv.weight": "missing"}


def test_a_changed_activation_scale_is_not_passed_over(sources, tmp_path):
    (tmp_path / "inputs.json").write_text(json.dumps(dict.fromkeys(llama_tensors(), 3.0)))
    out = made(sources["llama"], tmp_path / "a", "fp8", activations="static", activation_stats=tmp_path / "inputs.json")
    other = change(shutil.copytree(out, tmp_path / "b"), lambda tensors: tensors[f"{DOWN}.input_scale"].fill(2))
    assert nc.diff_checkpoints(out, out)["warnings"] == []
    found = nc.diff_checkpoints(out, other)
    assert found["verdict"] == "same-values" and DOWN in found["warnings"][0]


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_head_may_be_stored_on_one_side_only(tied, tmp_path):
    tensors, config = llama_tensors(), llama_config(tie_word_embeddings=tied)
    own_head = save(tmp_path / "own", tensors, config=config)
    copied = save(
        tmp_path / "copied", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, config=config
    )
    del tensors["lm_head.weight"]
    headless = save(tmp_path / "headless", tensors, config=config)
    assert failures(copied, headless) == ({} if tied else {"lm_head.weight": "missing"})
    assert failures(headless, own_head) == {"lm_head.weight": "unrelated" if tied else "extra"}
    assert len(nc.diff_checkpoints(copied, headless)["warnings"]) == tied


def test_right_codes_under_absurd_scales_get_a_warning(sources, tmp_path):
    def coarsen(tensors):
        values = llama_tensors()[f"{DOWN}.weight"].astype(np.float32)
        tensors[f"{DOWN}.weight_scale"][:] = np.abs(values).max(axis=1, keepdims=True)
        tensors[f"{DOWN}.weight"][:] = np.rint(values / tensors[f"{DOWN}.weight_scale"].astype(np.float32))

    found = nc.diff_checkpoints(sources["llama"], change(made(sources["llama"], tmp_path / "out", "int8"), coarsen))
    assert found["ok"] and found["worst"][0] == f"{DOWN}.weight" and DOWN in found["warnings"][0]


def test_what_cannot_be_compared_is_refused(sources, tmp_path):
    empty = save(tmp_path, {})
    with pytest.raises(nc.NarrowcastError, match="no tensors"):
        nc.diff_checkpoints(empty, empty)
    with pytest.raises(nc.NarrowcastError, match="Did you mean 'modelopt'"):
        nc.diff_checkpoints(sources["llama"], sources["llama"], from_layout="modelop")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = 'layers.0."><img src=x onerror=alert(1)></script><script>alert(2)</script>&amp;\u202e.weight'
    a, b = (save(tmp_path / f"<b>{seed}", {name: weight(8, 8, seed=seed)}) for seed in (0, 1))
    nc.diff_checkpoints(a, b, html=tmp_path / "diff.html")
    page = Page(tmp_path / "diff.html")
    assert page.tags.count("script") == 1 and page.tags.count("table") == 2 and "img" not in page.tags
    assert page.tags.index("h1") < page.tags.index("table") and "Fail: 1 of 1 tensor" in page.text
    assert name.replace("\u202e", "\\u202e") in page.text and str(a) in page.text
    assert page.attributes.isdisjoint({"src", "href", "onerror"})


def test_the_page_never_replaces_a_checkpoint(sources, tmp_path):
    for target in (sources["llama"] / "config.json", tmp_path / "x.safetensors", tmp_path, tmp_path / "no" / "x.html"):
        with pytest.raises(nc.NarrowcastError, match="--html"):
            nc.diff_checkpoints(sources["llama"], sources["llama"], html=target)
