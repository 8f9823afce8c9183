"""Zeros that a cut download leaves are reported, and those that models really have are not."""

import numpy as np
import pytest

import narrowcast as nc

from support import BF16, LAYER, llama_config, llama_tensors, save, save_llama, weight

KINDS = [
    (None, None),
    ("fp8-tensor", "compressed-tensors"),
    ("nvfp4", "compressed-tensors"),
    ("mxfp4", "compressed-tensors"),
    ("int4", "compressed-tensors"),
    ("int4", "gptq"),
    ("int4", "awq"),
    ("q4_0", "gguf"),
    ("q8_0", "gguf"),
]


def blank(path, start, stop=1.0):
    data = bytearray(path.read_bytes())
    first, last = int(len(data) * start) | 1, int(len(data) * stop)
    data[first:last] = bytes(last - first)
    path.write_bytes(data)


def written(tmp_path, format, layout):
    folder = save_llama(tmp_path / "src", layers=2)
    if format:
        nc.quantize_checkpoint(folder, folder := tmp_path / "quantized", format, layout=layout)
    return next(path for path in folder.iterdir() if path.suffix in (".safetensors", ".gguf"))


def zero_findings(path):
    return [finding for finding in nc.check_checkpoint(path)["findings"] if finding["code"] == "zero-filled"]


@pytest.mark.parametrize("share", [0.4, 0.05, 0.004])
@pytest.mark.parametrize(("format", "layout"), KINDS)
def test_a_file_that_ends_in_zeros(tmp_path, format, layout, share):
    file = written(tmp_path, format, layout)
    blank(file, 1 - share)
    assert ("error", str(file)) in {(finding["severity"], finding["tensor"]) for finding in zero_findings(file.parent)}
    compared = nc.diff_checkpoints(file.parent, file.parent)
    assert (compared["ok"], compared["cut_files"]) == (False, [str(file)])
    for call in (nc.dequantize_checkpoint, lambda *paths: nc.quantize_checkpoint(*paths, "int8", overwrite=True)):
        assert f"{file}: It ends in zeros" in call(file.parent, tmp_path / "out")["warnings"][0]
    with pytest.warns(UserWarning, match="ends in zeros"):
        nc.open_checkpoint(file.parent)


@pytest.mark.parametrize(("format", "layout"), KINDS)
def test_a_hole_that_a_parallel_download_left(tmp_path, format, layout):
    file = written(tmp_path, format, layout)
    blank(file, 0.7, 0.73)
    assert zero_findings(file.parent)


@pytest.mark.parametrize(("format", "layout"), KINDS[1:])
def test_a_hole_in_the_source_is_told_by_quantize_check_and_diff(tmp_path, format, layout):
    file = written(tmp_path, None, None)
    blank(file, 0.7, 0.73)
    report = nc.quantize_checkpoint(file.parent, tmp_path / "out", format, layout=layout)
    assert zero_findings(tmp_path / "out")[0]["tensor"] in report["warnings"][-1]
    assert "Both sides have such zeros" in nc.diff_checkpoints(file.parent, tmp_path / "out")["warnings"][0]


@pytest.mark.parametrize("name", [f"{LAYER}self_attn.v_proj", f"{LAYER}input_layernorm", "model.norm", "lm_head"])
def test_a_whole_weight_that_is_never_zero(tmp_path, name):
    tensors = llama_tensors(layers=2)
    tensors[f"{name}.weight"][:] = 0
    report = nc.quantize_checkpoint(save(tmp_path / "src", tensors), tmp_path / "out", "fp8")
    assert f"{name}.weight" in {finding["tensor"] for finding in zero_findings(tmp_path / "out")}
    assert "zero-filled" in report["warnings"][-1]


def a_new_block(tensors):
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.1.{name}.weight"][:] = 0


def norms_around_zero(tensors):
    for name in tensors:
        if "norm" in name:
            tensors[name][:] = 0


def a_padded_vocabulary(tensors):
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][40:] = tensors[name][0] = 0


def a_padded_width(tensors):
    for block in ("model.layers.0.mlp", "model.layers.1.mlp"):
        tensors[f"{block}.gate_proj.weight"][160:] = tensors[f"{block}.up_proj.weight"][160:] = 0
        tensors[f"{block}.down_proj.weight"][:, 160:] = 0


def pruning(tensors):
    for number, matrix in enumerate(value for value in tensors.values() if value.ndim == 2):
        matrix[np.random.default_rng(number).random(matrix.shape) < 0.7] = 0
        matrix[number : number + 7] = 0


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4", "q4_0"])
@pytest.mark.parametrize("change", [a_new_block, norms_around_zero, a_padded_vocabulary, a_padded_width, pruning])
def test_zeros_that_language_models_have(tmp_path, change, format):
    tensors = llama_tensors(layers=2)
    change(tensors)
    # One tensor in each file, so that each is once at a file's end.
    source = save(tmp_path / "src", *({name: value} for name, value in tensors.items()), config=llama_config(layers=2))
    warnings = nc.quantize_checkpoint(source, tmp_path / "out", format)["warnings"]
    assert [warning for warning in warnings if "zero" in warning] == []
    assert zero_findings(source) == zero_findings(tmp_path / "out") == []


def test_branches_that_start_at_zero(tmp_path):
    tensors = {f"blocks.{number}.attn.to_q.weight": weight(64, 64, seed=number) for number in range(2)}
    zeros = ["zero_convs.0.0", "controlnet_blocks.0", "blocks.0.adaLN_modulation.1", "final_layer.linear", "x.lora_B"]
    tensors |= {f"{name}.weight": np.zeros((64, 64), np.float32) for name in zeros}
    tensors |= {"mask": np.tril(np.ones((256, 256), np.float32))[::-1], "fuse.weight": np.eye(64, 512, dtype="f4")}
    assert nc.check_checkpoint(save(tmp_path, *({name: value} for name, value in tensors.items())))["findings"] == []


def test_a_tail_of_layers_that_nothing_is_known_of(tmp_path):
    tensors = {"a.weight": weight(64, 64)}
    for name in ("mixer", "outlet"):
        tensors |= {f"{name}.bias": np.zeros(64, BF16), f"{name}.weight": np.zeros((64, 64), BF16)}
    assert [finding["severity"] for finding in zero_findings(save(tmp_path, tensors))] == ["error"]
