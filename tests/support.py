"""Small checkpoints for tests, written and read back by the official safetensors library."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.io.card_file import CARD, unstamped

ROOT = Path(__file__).parents[1]
DATA = Path(__file__).parent / "data"
SHARED = Path(__file__).parents[2] / "shared"
FIXTURES = SHARED / "fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
LAYER = "model.layers.0."

needs_shared = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the reference material in ../shared is absent")


def weight(*shape, seed=0, dtype=BF16, scale=0.02):
    return (np.random.default_rng(seed).standard_t(6, shape) * scale).astype(dtype)


def llama_tensors(layers=1, hidden=128, inner=256, dtype=BF16):
    shapes = {"model.embed_tokens": (64, hidden), "lm_head": (64, hidden), "model.norm": (hidden,)}
    for number in range(layers):
        block = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        block |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
        block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in block.items()}
    return {
        f"{name}.weight": weight(*shape, seed=seed, dtype=dtype, scale=0.02 * (1 + seed % 3))
        if len(shape) > 1
        else np.ones(shape, dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def llama_config(layers=1, hidden=128, inner=256, **changes):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 64,
        "tie_word_embeddings": False,
    } | changes


def to_torch(array):
    array = np.asarray(array)
    if array.size == 0:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    raw = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def to_numpy(tensor):
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.uint8([])
    return raw.view(np.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def save(folder, *shards, config=None, metadata=None):
    """One dict of tensors gives model.safetensors; several give shards and an index."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({key: to_torch(value) for key, value in tensors.items()}, folder / name, metadata or {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_llama(folder, **sizes):
    return save(folder, llama_tensors(**sizes), config=llama_config(**sizes))


def stored(path):
    """Every tensor of a checkpoint, as it lies on disk."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: to_numpy(tensor) for file in files for name, tensor in load_file(file).items()}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def decoded(path, **options):
    """Every logical weight in float32, by our reader."""
    weights = nc.open_checkpoint(path, **options)
    return {
        name: value.dequantize() if isinstance(value, nc.QuantizedTensor) else value.astype(np.float32)
        for name, value in weights.items()
    }


def quantized_names(path):
    return {tensor["name"] for tensor in nc.inspect_checkpoint(path)["tensors"] if tensor["quantized"]}


def file_bytes(folder):
    """Without a card of ours, which says how the folder was made."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    return {name: data for name, data in files.items() if not (name.endswith(CARD) and unstamped(data))}


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert actual[name].tobytes() == tensor.tobytes(), name


def sparse_checkpoint(folder, shards):
    """BF16 zeros of the given shapes, in files that take no disk space."""
    folder.mkdir(parents=True)
    for number, shapes in enumerate(shards, 1):
        header, end = {}, 0
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        text = json.dumps(header).encode()
        with open(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    return folder


def narrowcast(*arguments, **environment):
    command = [sys.executable, "-m", "narrowcast", *map(str, arguments)]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("NARROWCAST")}
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment)


def wan_transformer(seed=0, **changes):
    from diffusers import WanTransformer3DModel

    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 256, "num_layers": 1, "text_dim": 32}
    sizes |= {"in_channels": 4, "out_channels": 4, "freq_dim": 32, "rope_max_seq_len": 32}
    return WanTransformer3DModel(**sizes | changes).to(torch.bfloat16)


def input_maxima(path, source, value=3.0):
    """A file that gives every layer of a source the same measured input maximum."""
    path.write_text(json.dumps({name.removesuffix(".weight"): value for name in nc.open_checkpoint(source)}))
    return path


def whole_blocks(format, cols):
    """The next width that a format holds. Only those with fitted grids or a rotation have no partial blocks."""
    format = FORMATS[format]
    unit = format.rotation or format.super_block or format.block[1]
    return -(-cols // unit) * unit if format.is_fitted or format.rotation else cols
