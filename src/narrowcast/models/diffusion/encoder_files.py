"""What a text encoder's weights may come without: a config, and the file of its tokenizer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.containers.model_files import ModelFiles
from narrowcast.io.file import MAX_JSON_BYTES, SourceFile
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.models import roles
from narrowcast.models.diffusion import encoders
from narrowcast.weights.weight import ArrayWeight, Weight

_FILE_NAMES = {encoders.SENTENCEPIECE: ("spiece.model", "tokenizer.model"), encoders.TEKKEN: ("tekken.json",)}
TOKENIZERS = tuple(_FILE_NAMES)


def implied_config(weights: Mapping[str, Weight]) -> dict[str, Any]:
    """From a T5's shapes, or from the published model that has these sizes. Empty if neither tells it."""
    if encoders.is_t5(weights):
        return _t5_config(weights)
    found = encoders.recognize(weights)
    if found is None or not found.encoder.comfy_gguf:
        return {}
    depth, width, inner, vocabulary = found.encoder.sizes
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    return {**found.encoder.settings, **sizes, "tie_word_embeddings": f"{roles.OUTPUT_HEAD}.weight" not in weights}


def _t5_config(weights: Mapping[str, Weight]) -> dict[str, Any]:
    sizes, first = encoders.sizes_of(weights, encoders.T5), f"{encoders.T5.blocks}0."
    positions, queries = weights.get(first + encoders.T5_POSITIONS), weights.get(first + encoders.T5_QUERIES)
    if not (sizes and positions and queries) or len(positions.shape) != 2 or not positions.size:
        return {}
    buckets, heads = positions.shape
    return {
        "model_type": "umt5" if f"{encoders.T5.blocks}1.{encoders.T5_POSITIONS}" in weights else "t5",
        "num_layers": sizes.depth,
        "d_model": sizes.width,
        "d_ff": sizes.inner,
        "vocab_size": sizes.vocabulary,
        "num_heads": heads,
        "d_kv": queries.matrix_shape[0] // heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if first + encoders.T5_GATE in weights else "relu",
    }


def for_comfyui(
    found: encoders.Recognized, weights: Mapping[str, Weight], source: ModelFiles
) -> tuple[dict[str, Weight], list[Weight]]:
    """The weights that ComfyUI knows by other names, and the tokenizer that it looks for among them."""
    renamed = {name: replace(own, name=new) for name, own in weights.items() if (new := found.in_comfyui(name)) != name}
    tensor = found.encoder.tokenizer
    if tensor and tensor not in weights and (tokenizer := tokenizer_bytes(source, tensor)):
        return renamed, [ArrayWeight.of(tensor, np.frombuffer(tokenizer[1], np.uint8))]
    return renamed, []


def named_like(weights: Mapping[str, Weight], other: Mapping[str, Weight]) -> dict[str, Weight]:
    """Undoes `for_comfyui`, for comparing. Empty unless both are known encoders."""
    ours, theirs = encoders.recognize(weights), encoders.recognize(other)
    if ours is None or theirs is None:
        return {}
    names = {theirs.in_comfyui(name): name for name in other}
    kept = [name for name in weights if name not in TOKENIZERS or name in other]
    return {names.get(ours.in_comfyui(name), name): weights[name] for name in kept}


def tokenizer_bytes(source: ModelFiles, tensor: str) -> tuple[str, bytes] | None:
    """Where it is, and its contents: in that tensor, beside the weights, or in the pipeline that they are part of."""
    if entry := source.tensors.get(tensor):
        return f"{source.label} ({tensor})", np.asarray(entry.read()).tobytes()
    for name in _FILE_NAMES[tensor]:
        if file := source.by_name.get(name) or _in_the_pipeline(source, name):
            if file.size > MAX_JSON_BYTES:
                raise file.fault("bad-tokenizer", "It is far too large for a tokenizer.", "Download it again.")
            return str(file), file.read(0, file.size)
    return None


def _in_the_pipeline(source: ModelFiles, name: str) -> SourceFile | None:
    """The tokenizer of `text_encoder_2` is in `tokenizer_2`."""
    weights = source.by_name.get(next(iter(source.weight_files), ""))
    if weights is None or weights.is_remote:
        return None
    folder = Path(weights.location).parent
    path = folder.parent / re.sub("^text_encoder", "tokenizer", folder.name) / name
    is_part = folder.name.startswith("text_encoder") and (folder.parent / PIPELINE_INDEX).is_file()
    return SourceFile.local(path) if is_part and path.is_file() else None
