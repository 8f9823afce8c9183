"""A sound file is never called damaged, and a name that we do not know is never guessed at."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors import safe_open

import narrowcast as nc

from support import LAYER, llama_config, llama_tensors, save, save_llama, stored


def header_and_data(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), data[start:]


@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [("F4", [4, 32], 64), ("F4", [2, 3], 3), ("F6_E2M3", [4, 32], 96), ("F6_E3M2", [4, 1], 3), ("F64", [4, 32], 1024)],
)
def test_types_that_we_do_not_decode_pass_through(tmp_path, dtype, shape, size):
    path, name = save_llama(tmp_path / "src") / "model.safetensors", f"{LAYER}extra.weight"
    header, data = header_and_data(path)
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + size]}
    text, payload = json.dumps(header).encode(), bytes(range(1, 65)) * 16
    path.write_bytes(struct.pack("<Q", len(text)) + text + data + payload[:size])
    assert safe_open(path, "pt").get_slice(name).get_shape() == shape

    (listed,) = (tensor for tensor in nc.inspect_checkpoint(path.parent)["tensors"] if tensor["name"] == name)
    assert (listed["shape"], listed["bytes"]) == (shape, size)
    nc.quantize_checkpoint(path.parent, tmp_path / "fp8", "fp8")
    nc.dequantize_checkpoint(tmp_path / "fp8", tmp_path / "dense", dtype="float16")
    for out in (tmp_path / "fp8", tmp_path / "dense"):
        header, data = header_and_data(out / "model.safetensors")
        assert (header[name]["dtype"], header[name]["shape"]) == (dtype, shape)
        assert data[slice(*header[name]["data_offsets"])] == payload[:size]
    assert nc.check_checkpoint(tmp_path / "fp8")["ok"] and nc.diff_checkpoints(path.parent, tmp_path / "fp8")["ok"]


def test_any_gguf_metadata_passes_through(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "src.gguf", "wan")
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_array("tokenizer.nested", [["a"], ["b", "c"]])
    writer.add_array("flags", [True, False])
    writer.add_float64("precise", 0.1)
    writer.add_int8("small", -3)
    writer.add_uint64("wide", 7)
    writer.add_string("general.name", "Mödel")
    writer.add_custom_alignment(64)
    writer.add_tensor("blocks.0.self_attn.q.weight", np.ones((64, 64), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    nc.quantize_checkpoint(tmp_path / "src.gguf", tmp_path / "out.gguf", "q8_0")
    before, after = (gguf.GGUFReader(tmp_path / name).fields for name in ("src.gguf", "out.gguf"))
    for key in ("nested", "tokenizer.nested", "flags", "precise", "small", "wide", "general.name"):
        assert [part.tobytes() for part in after[key].parts] == [part.tobytes() for part in before[key].parts]
    assert "general.alignment" not in after and nc.diff_checkpoints(tmp_path / "src.gguf", tmp_path / "out.gguf")["ok"]


@pytest.mark.parametrize("named", [1, 2])
def test_the_index_chooses_between_two_copies(tmp_path, named):
    name, tensors = f"{LAYER}mlp.up_proj.weight", llama_tensors()
    source = save(tmp_path / "src", tensors, {name: -tensors[name]}, config=llama_config())
    index = source / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"] | {name: f"model-0000{named}-of-00002.safetensors"}
    index.write_text(json.dumps({"weight_map": weight_map}))
    report = nc.dequantize_checkpoint(source, tmp_path / "out")
    assert np.array_equal(stored(tmp_path / "out")[name], tensors[name] if named == 1 else -tensors[name])
    assert report["warnings"][0].startswith(f"{name}: It is a duplicate. The index names the copy in model-0000{named}")
    checked = nc.check_checkpoint(source)
    assert checked["ok"] and [finding["code"] for finding in checked["findings"]] == ["duplicate-tensor"]


def in_group(key):
    return lambda config: config["config_groups"]["group_0"].update({key: "novel"})


@pytest.mark.parametrize(
    ("layout", "format", "edit"),
    [
        ("compressed-tensors", "fp8", in_group("format")),
        (
            "compressed-tensors",
            "int4",
            lambda c: (c.update(format="novel"), c["config_groups"]["group_0"].pop("format")),
        ),
        ("compressed-tensors", "mxfp4", lambda c: c["config_groups"]["group_0"]["weights"].update(scale_dtype="novel")),
        ("hf-fp8", "fp8-block", lambda config: config.update(fmt="novel")),
        ("hf-fp8", "fp8-block", lambda config: config.update(scale_fmt="novel")),
        ("auto-round", "int4", lambda config: config.update(packing_format="auto_round:novel_gptq")),
        ("auto-round", "mxfp4", lambda config: config.update(data_type="mx_fp_novel")),
        ("awq", "int4", lambda config: config.update(backend="novel")),
        ("gptq", "int4", lambda config: config.update(checkpoint_format="novel")),
    ],
)
def test_a_format_name_that_we_do_not_know_is_refused(tmp_path, layout, format, edit):
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", format, layout=layout)
    config = json.loads((tmp_path / "out/config.json").read_text())
    edit(config["quantization_config"])
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    with pytest.raises(nc.NarrowcastError, match=r"novel.*cannot read"):
        nc.check_checkpoint(tmp_path / "out")
