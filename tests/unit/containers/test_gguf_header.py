"""A damaged GGUF file gets one clear error, whatever the damage."""

import contextlib
import random
import struct

import gguf
import numpy as np
import pytest

import narrowcast as nc

from support import DATA, decoded

SAMPLE = (DATA / "producers/gguf-q4_0/model.gguf").read_bytes()


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"a", shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(tensors=(), keys=(), data=32, version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


DAMAGED = {
    "empty": (b"", "is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "page": (b"<!DOCTYPE html>", "HTML page"),
    "safetensors": (text(b'{"a":{}}'), "is a safetensors file"),
    "version 1": (file([tensor()], version=1), "version 1"),
    "big-endian": (file([tensor()], version=3 << 24), "big-endian"),
    "cut in the header": (SAMPLE[:200], "truncated"),
    "cut in the data": (SAMPLE[:-40], "truncated"),
    "trailing bytes": (file([tensor()], data=96), "belong to no tensor"),
    "overlap": (file([tensor(), tensor(b"b")], data=64), "overlaps"),
    "gap": (file([tensor(), tensor(b"b", offset=64)], data=96), "leaves a gap"),
    "misaligned": (file([tensor(shape=(1,)), tensor(b"b", offset=4)], data=64), "misaligned"),
    "duplicate tensor": (file([tensor(), tensor(offset=32)], data=64), "duplicate entry for 'a'"),
    "duplicate key": (file([tensor()], [key(b"k", 0, b"1")] * 2), "duplicate entry for 'k'"),
    "huge tensor count": (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "length in the header"),
    "huge key count": (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "length in the header"),
    "huge string": (file([tensor()], [key(b"k", 8, struct.pack("<Q", 2**62))]), "length in the header"),
    "huge array": (file([tensor()], [key(b"k", 9, struct.pack("<IQ", 8, 2**40))]), "length in the header"),
    "nested array": (file([tensor()], [key(b"k", 9, struct.pack("<IQ", 9, 1) * 100)]), "nested more than"),
    "huge shape": (file([tensor(shape=(2**40, 2**40))]), "impossible shape"),
    "many axes": (file([tensor(shape=(1,) * 17)]), "17 axes"),
    "partial block": (file([tensor(shape=(33, 1), kind=8)]), "not whole Q8_0 blocks"),
    "unknown type": (file([tensor(kind=999)]), "type 999"),
    "undecodable type": (file([tensor(shape=(256, 1), kind=15)], data=292), "Q8_K"),
    "alignment": (file([tensor()], [key(b"general.alignment", 4, bytes(4))]), "power of two"),
    "name": (file([tensor(b"\xff")]), "header is damaged"),
    "no sizes": (file([tensor(b"output_norm.weight")], [key(b"general.architecture", 8, text(b"llama"))]), "not valid"),
}


@pytest.mark.parametrize(("contents", "message"), DAMAGED.values(), ids=DAMAGED)
def test_damage_is_named(contents, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(contents)
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.open_checkpoint(tmp_path / "a.gguf")


def test_a_split_model_needs_all_its_files(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "wan", split_max_tensors=1)
    for name in "xy":
        writer.add_tensor(name, np.full(3, ord(name), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert {name: values[0] for name, values in decoded(tmp_path).items()} == {"x": 120, "y": 121}
    first, second = sorted(tmp_path.iterdir())
    assert list(nc.open_checkpoint(first)) == ["x", "y"]
    with pytest.raises(nc.NarrowcastError, match="split into 2 files, and 1"):
        nc.open_checkpoint(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(nc.NarrowcastError, match=r"00002-of-00002.gguf: This shard is missing"):
        nc.open_checkpoint(first)


def test_only_our_errors_come_of_random_damage(tmp_path):
    path, rng, survived = tmp_path / "a.gguf", random.Random(0), 0
    header = SAMPLE.index(b"attn_k") + 48
    for _ in range(1500):
        data = bytearray(SAMPLE)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(header)] = rng.choice([*range(13), 30, 39, 40, 128, 255, rng.randrange(256)])
        path.write_bytes(data)
        with contextlib.suppress(nc.NarrowcastError):
            nc.inspect_checkpoint(path)
            survived += bool(decoded(path))
    assert 0 < survived < 1000
