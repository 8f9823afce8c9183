"""A GGUF file is known by its content, and one whose types we cannot decode can still be inspected."""

import gguf
import pytest

import narrowcast as nc

from support import decoded, save_llama


@pytest.fixture
def file(tmp_path):
    nc.quantize_checkpoint(save_llama(tmp_path / "source"), tmp_path / "model.gguf", "Q8_0")
    (tmp_path / "folder").mkdir()
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", ["sha256-6a0746a1ec1a", "ggml-model-q8_0.bin", "model.safetensors"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_under_any_name(file, name, as_folder):
    expected = decoded(file)
    moved = file.rename(file.parent / "folder" / name)
    source = moved.parent if as_folder else moved
    assert nc.inspect_checkpoint(source)["layout"] == "gguf" and nc.check_checkpoint(source, runtime="llama.cpp")["ok"]
    nc.convert_checkpoint(source, file, "gguf")
    assert all((decoded(file)[name] == values).all() for name, values in expected.items())


@pytest.mark.parametrize("tensor", ["blk.0.ffn_up.weight", "the last"])
def test_a_forks_type(file, tensor):
    reader = gguf.GGUFReader(file, "r+")
    found = next((own for own in reader.tensors if own.name == tensor), reader.tensors[-1])
    before = nc.inspect_checkpoint(file)
    found.field.parts[4][0] = 139
    reader.data.flush()
    described = nc.inspect_checkpoint(file)
    (odd,) = [own for own in described["tensors"] if own["format"] == "gguf-type-139"]
    assert odd["bytes"] == found.n_bytes and described["parameters"] == before["parameters"]
    assert "type 139" in described["warnings"][0]
    for command in (nc.check_checkpoint, lambda source: nc.dequantize_checkpoint(source, file.with_name("out"))):
        with pytest.raises(nc.NarrowcastError, match=r"GGUF type 139, which narrowcast cannot read\. Start from"):
            command(file)


def test_the_first_piece_of_a_file_that_was_cut_up(file):
    piece = file.with_name("model.gguf.part1of2")
    piece.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(nc.NarrowcastError, match=r"Join them: cat model.gguf.part\* > model.gguf"):
        nc.inspect_checkpoint(piece)
