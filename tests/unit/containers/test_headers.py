import json

import pytest

import narrowcast as nc

from support import llama_tensors, save


def write(path, header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def tensor(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": tensor(0, 16, [4])}, "truncated"),
        ({"a": tensor(), "b": tensor(4, 8, [1])}, "'b' overlaps"),
        ({"a": tensor(4, 8, [1])}, "gap"),
        ({"a": tensor(0, 4, [1])}, "belong to no tensor"),
        ({"a": tensor(shape=[3])}, "needs 12"),
        ({"a": tensor(shape=[-1, -2])}, "impossible shape"),
        ({"a": tensor(shape=[1] * 16 + [2])}, "impossible shape"),
        ({"a": tensor(), "b": tensor(8, 8, [0, 2**61, 2**61])}, "impossible shape"),
        ({"a": tensor(dtype="F3")}, "'F3', which narrowcast does not know"),
        ({"a": tensor(), "__metadata__": {"k": 1}}, "metadata"),
        (b'{"a": %s, "a": %s}' % ((json.dumps(tensor()).encode(),) * 2), "duplicate"),
        (b'{"a":' + b"[" * 100_000, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_headers(tmp_path, header, message):
    with pytest.raises(nc.NarrowcastError, match=rf"x\.safetensors: .*{message}"):
        nc.inspect_checkpoint(write(tmp_path / "x.safetensors", header))


def test_a_huge_header_is_refused_unread(tmp_path):
    (tmp_path / "x.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{")
    with pytest.raises(nc.NarrowcastError, match="at most 100 MB"):
        nc.inspect_checkpoint(tmp_path / "x.safetensors")


@pytest.mark.parametrize("shard", ["../model.safetensors", "/elsewhere/model.safetensors", "a\\..\\..\\b"])
def test_an_index_stays_in_its_folder(tmp_path, shard):
    save(tmp_path, llama_tensors())
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(nc.NarrowcastError, match="points out of the folder"):
        nc.inspect_checkpoint(tmp_path / "inner")


def test_a_variants_index_does_not_hide_the_model(tmp_path):
    tensors = llama_tensors()
    save(tmp_path, {name: -values for name, values in tensors.items()})
    (tmp_path / "model.safetensors").rename(tmp_path / (variant := "model.fp16-00001-of-00001.safetensors"))
    index = {"weight_map": dict.fromkeys(tensors, variant)}
    (tmp_path / "model.safetensors.index.fp16.json").write_text(json.dumps(index))
    assert nc.open_checkpoint(tmp_path)["model.norm.weight"][0] == -1
    assert nc.open_checkpoint(save(tmp_path, tensors))["model.norm.weight"][0] == 1


def test_a_tensor_in_two_shards_and_no_index_to_choose(tmp_path):
    (save(tmp_path, llama_tensors(), llama_tensors()) / "model.safetensors.index.json").unlink()
    with pytest.raises(nc.NarrowcastError, match=r"duplicate.*00001-of-00002.*00002-of-00002"):
        nc.inspect_checkpoint(tmp_path)


@pytest.mark.parametrize("lone", [False, True])
def test_pickles_are_never_opened(tmp_path, lone):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02}q\x00.")
    with pytest.raises(nc.NarrowcastError, match=r"pickle.*save_pretrained"):
        nc.inspect_checkpoint(tmp_path / "pytorch_model.bin" if lone else tmp_path)


def test_a_deeply_nested_config(tmp_path):
    (save(tmp_path, llama_tensors()) / "config.json").write_text('{"a":' * 70 + "1" + "}" * 70)
    with pytest.raises(nc.NarrowcastError, match=r"config\.json.*more than 64 deep"):
        nc.inspect_checkpoint(tmp_path)
