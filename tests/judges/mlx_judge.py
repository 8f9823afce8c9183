"""mlx-lm runs a checkpoint, and must give the logits that transformers gives for the dequantized model.

Both compute in float32, so that a wrong rotary base shows even in a random model. The other way round, what mlx-lm
itself quantizes and saves must dequantize to a model with its logits.
"""

import functools
import json
import pkgutil
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from mlx import nn
from mlx_lm import utils

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.models.mlx.architectures import UNKNOWN_ARCHITECTURE, architecture_of
from narrowcast.models.mlx.settings import settings_for

import tiny_models
from judges import WrongDequantizeError

NAME, VERSION = "MLX", mlx_lm.__version__
USUAL, POPULAR = "", ()  # every architecture is tried in everything
TOKENS = np.arange(24)[None] * 7 % 150 + 10
TOLERANCE = 1e-4  # a wrong rotary base gives 2e-3 or more
ROUNDING = 0.1  # what 8 bits may cost against the source


def warm_up():
    pass


@functools.cache
def _known_classes():
    kinds = {name.partition("+")[0]: tiny_models.class_name(name) for name in reversed(tiny_models.ARCHITECTURES)}
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    modules.remove("olmo")  # it ends the process for want of its makers' package
    return {name for kind, name in kinds.items() if utils.MODEL_REMAPPING.get(kind, kind) in modules}


def knows(model_class):
    return model_class in _known_classes()


def is_spoilt_by_auto_round(source):
    return False


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def our_logits(folder):
    """Those of transformers, for a dense model."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    towers = ("vis", "audio", "project", "image")  # mlx-lm drops them
    if missing := [name for name in loading["missing_keys"] if not any(word in name for word in towers)]:
        raise WrongDequantizeError(f"after dequantize, transformers does not find {min(missing)}")
    with torch.no_grad():
        return model.eval()(input_ids=torch.from_numpy(TOKENS), use_cache=False).logits.numpy()


def their_logits(folder, **options):
    model = utils.load_model(Path(folder), **options)[0]
    model.set_dtype(mx.float32)
    look_up = nn.QuantizedEmbedding.__call__  # it gives bfloat16 wherever its scales are bytes
    with mock.patch.object(nn.QuantizedEmbedding, "__call__", lambda *given: look_up(*given).astype(mx.float32)):
        return np.array(model(mx.array(TOKENS)))


def distance(actual, expected):
    """Of the median token, so that one that goes to another expert passes."""
    return float(np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


@functools.lru_cache(maxsize=1)
def reference(source):
    """An architecture that has no row is judged only if mlx-lm agrees with transformers on the dense model."""
    expected, config = our_logits(source), config_of(source)
    if config["model_type"] == "llama4" and config["text_config"]["num_hidden_layers"] < 4:
        raise ValueError("mlx-lm takes every fourth layer for a global one, and needs one")
    if architecture_of(config_of(source)) is UNKNOWN_ARCHITECTURE:
        settings = settings_for(open_source(source).components[0].model)
        if not distance(their_logits(source, model_config=settings), expected) <= TOLERANCE:
            raise ValueError("mlx-lm and transformers differ on the dense model")
    return expected


def dequantized_logits(folder):
    with tempfile.TemporaryDirectory() as dense:
        nc.dequantize_checkpoint(folder, Path(dense, "out"), dtype="float32", threads=1)
        return our_logits(Path(dense, "out"))


def save_quantized(source, out, **options):
    """What `mlx_lm.convert` does, without a tokenizer."""
    model, config = utils.load_model(Path(source))
    model, config = utils.quantize_model(model, config, **{"group_size": None, "bits": None} | options)
    utils.save_model(out, model)
    utils.save_config(config, Path(out, "config.json"), keep_vision_config=True)
    return Path(out)


def problems(quantized, dequantized, source):
    config, expected = config_of(quantized), dequantized_logits(quantized)
    is_widest = config["quantization"]["bits"] == 8 and config["quantization"]["mode"] == "affine"
    if is_widest and (error := distance(expected, reference(source))) > ROUNDING:
        raise WrongDequantizeError(f"after dequantize, the logits are off by {error:.2f} of their norm")
    if not (error := distance(their_logits(quantized), expected)) <= TOLERANCE:
        return [f"the logits are off by {error:.3f} of their norm"]
    if is_widest and architecture_of(config) is not UNKNOWN_ARCHITECTURE:
        _require_read(quantized)
    return []


def _require_read(ours):
    """mlx-lm quantizes a dense copy of our output, whose config has the settings that it needs."""
    with tempfile.TemporaryDirectory() as folder:
        model, config = utils.load_model(Path(ours))
        del config["quantization"], config["quantization_config"]
        utils.save_model(Path(folder, "dense"), utils.dequantize_model(model))
        utils.save_config(config, Path(folder, "dense/config.json"), keep_vision_config=True)
        theirs = save_quantized(Path(folder, "dense"), Path(folder, "theirs"))
        if not (error := distance(dequantized_logits(theirs), their_logits(theirs))) <= TOLERANCE:
            raise WrongDequantizeError(f"what mlx-lm saved is read with logits off by {error:.3f} of their norm")
