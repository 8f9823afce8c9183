"""Checkpoints with the shapes of real models, for timing."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

Tensors = dict[str, tuple[str, tuple[int, ...]]]
_ITEM_BYTES = {"BF16": 2, "F8_E4M3": 1, "U8": 1, "F32": 4}
_PIECE, _DIFFERENT_PIECES = 1 << 24, 11


def gaussian(shape: int | tuple[int, ...], seed: int = 0) -> np.ndarray:
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(ml_dtypes.bfloat16)


def write_checkpoint(
    folder: Path, shards: list[Tensors], config: dict, piece: Callable[[int], np.ndarray] | None = None
) -> None:
    """`piece` gives the data by number; without it the files are holes that take no disk space."""
    folder.mkdir()
    weight_map, pieces = {}, 0
    for number, tensors in enumerate(shards, 1):
        header, end = {}, 0
        for name, (dtype, shape) in tensors.items():
            span = [end, end := end + _ITEM_BYTES[dtype] * math.prod(shape)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        with open(path, "wb") as file:
            size = file.write(len(text).to_bytes(8, "little") + text) + end
            while piece and file.tell() < size:
                file.write(piece(pieces := pieces + 1).view(np.uint8))
            file.truncate(size)
        weight_map |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def llama_shaped(folder: Path, words: int = 4096, layers: int = 6) -> None:
    """Layers of Llama-3-8B, a shard for each. With the default sizes that is 2.7 GB."""
    width, inner = 4096, 14336
    shapes = {f"self_attn.{name}_proj": (width // (4 if name in "kv" else 1), width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shards = [{f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()} for layer in range(layers)]
    shards[0] |= {"model.embed_tokens": (words, width), "lm_head": (words, width), "model.norm": (width,)}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": words}
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    tensors = [{f"{name}.weight": ("BF16", shape) for name, shape in shard.items()} for shard in shards]
    piece = functools.cache(lambda number: gaussian(_PIECE, number))
    write_checkpoint(folder, tensors, config, lambda number: piece(number % _DIFFERENT_PIECES))


def matrices(folder: Path, shapes: list[tuple[int, int]]) -> None:
    """A shard for each matrix, all repeating the same values."""
    piece = gaussian(_PIECE)
    shards = [{f"model.layers.{number}.fc.weight": ("BF16", shape)} for number, shape in enumerate(shapes)]
    write_checkpoint(folder, shards, {}, lambda _: piece)


def deepseek_shaped(folder: Path, layers: int) -> int:
    """Empty block-FP8 layers of 256 experts each, 163 shards to 58 layers. Returns the number of tensors."""

    def tensors() -> Iterator[tuple[str, tuple[str, tuple[int, ...]]]]:
        for layer in range(layers):
            for expert in range(256):
                for name, (rows, cols) in {"gate": (2048, 7168), "up": (2048, 7168), "down": (7168, 2048)}.items():
                    weight = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
                    yield weight, ("F8_E4M3", (rows, cols))
                    yield f"{weight}_scale_inv", ("F32", (rows // 128, cols // 128))

    items, count = list(tensors()), 163 * layers // 58
    shards = [dict(items[n * len(items) // count : (n + 1) * len(items) // count]) for n in range(count)]
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_checkpoint(folder, shards, {"quantization_config": quantization})
    return len(items)


def half_dense(folder: Path, layers: int, quantization: dict, entry: Callable[[str], str]) -> tuple[int, list[str]]:
    """Empty layers of 256 experts, in MXFP8 and BF16 by turns. The config skips each dense matrix by its own `entry`.

    Returns the number of tensors, and the skip list.
    """
    shards, skipped = [], []
    for layer in range(layers):
        tensors: Tensors = {}
        for expert, projection in itertools.product(range(256), ("gate", "up", "down")):
            name = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
            if layer % 2:
                tensors[f"{name}.weight"] = ("BF16", (2048, 2048))
                skipped.append(entry(name))
            else:
                tensors[f"{name}.weight"] = ("F8_E4M3", (2048, 2048))
                tensors[f"{name}.weight_scale"] = ("U8", (2048, 64))
        shards.append(tensors)
    write_checkpoint(folder, shards, {"quantization_config": quantization | {"ignore": skipped}})
    return sum(map(len, shards)), skipped
