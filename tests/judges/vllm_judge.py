"""vLLM builds its own class for a checkpoint and runs its own `load_weights`. docs/models.md has the method."""

# isort: off
from judges import vllm_pretence

# isort: on
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import vllm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype

from judges.tracing import marked_copy, places_of
from judges.vllm_decoding import needed_parameters, values_of

NAME, VERSION = "vLLM", vllm.__version__
# What every architecture is tried in. The popular ones are tried in all.
USUAL = r"compressed-tensors ((fp8-channel|fp8-block|int8-channel(?! with z)|int4)(?! act)|nvfp4)"
USUAL += r"|hf-fp8 fp8-block|gpt-oss|modelopt nvfp4|(gptq|awq|auto-round) int4(?! with z)"
POPULAR = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"}
MARK = 0xFF  # NaN in every float type that is used, so an unwritten byte shows
warm_up = vllm_pretence.set_up

# Has every layer quantized that can be. Not FP8, which a few layers take only to widen it as they load.
_EVERYTHING = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
            "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
        }
    },
}


def knows(model_class):
    return model_class in ModelRegistry.get_supported_archs()


def is_spoilt_by_auto_round(source):
    return False


class Reads(TorchDispatchMode):
    """Notes the storage of every tensor whose values are used."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.seen.update(t.untyped_storage().data_ptr() for t in tree_leaves(args) if isinstance(t, torch.Tensor))
        return function(*args, **(kwargs or {}))


def as_bytes(tensor):
    return tensor.data.reshape(-1).view(torch.uint8)


def load(folder, *, gpu=90, tp=1, dtype="auto", mark=MARK, is_empty=False):
    """vLLM's model with the checkpoint loaded, as the last of `tp` ranks, and the tensors that it never read."""
    vllm_pretence.pretend(gpu)
    settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, dtype=dtype, max_model_len=64)
    config = VllmConfig(model_config=settings, load_config=LoadConfig(use_tqdm_on_load=False))
    loader, given = DefaultModelLoader(config.load_config), {}

    def tensors(model):
        for name, tensor in loader.get_all_weights(settings, model):
            given[name] = tensor.clone()
            yield name, given[name]

    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(settings.dtype),
        mock.patch.multiple(distributed.get_tp_group(), world_size=tp, rank_in_group=tp - 1),
        mock.patch.object(config.parallel_config, "tensor_parallel_size", tp),
    ):
        model = loader.create_model(config, settings)
        if is_empty:
            return model, []
        for _, parameter in needed_parameters(model):
            if parameter.is_contiguous():
                as_bytes(parameter).fill_(MARK if parameter.is_floating_point() else mark)
        with Reads() as reads:
            model.load_weights(tensors(model))
    return model, [name for name, tensor in given.items() if tensor.untyped_storage().data_ptr() not in reads.seen]


def facts(source):
    """Where each stored matrix lands, and whether vLLM would ever quantize that module."""
    with tempfile.TemporaryDirectory() as folder:
        marks = marked_copy(source, folder)
        model = load(folder)[0]
        config = json.loads(Path(folder, "config.json").read_text())
        Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": _EVERYTHING}))
        quantized = dict(load(folder, is_empty=True)[0].named_modules())

    def describe(path, module):
        if not isinstance(module, LinearBase | RoutedExperts | torch.nn.Linear):
            return "other", path
        named = quantized.get(path, module)  # some have another name once there is a config to ask
        name = getattr(named, "layer_name", None) or getattr(named, "prefix", None) or path
        has_scales = path in quantized and any("scale" in name for name in quantized[path]._parameters)
        if not has_scales:
            return "dense", name
        return ("experts" if isinstance(module, RoutedExperts) else "linear"), name

    return {"layers": places_of(model, marks, describe)}


def differences(found, wanted, tolerance):
    for name in sorted(found.keys() ^ wanted.keys()):
        yield f"{name} is in only one of the models"
    for name in sorted(found.keys() & wanted.keys()):
        one, other = found[name].float(), wanted[name].float()
        if one.ndim == other.ndim:  # some kernels pad
            one = one[tuple(map(slice, other.shape))]
        if one.shape != other.shape:
            yield f"{name} is {list(one.shape)}, not {list(other.shape)}"
            continue
        written = ~other.isnan()
        error = (one - other)[written].norm() / other[written].norm().clamp(min=1e-30)
        if not error <= tolerance:
            yield f"{name} is off by {error:.3g} of its norm"


def unfilled(folder, model, **options):
    """Parameters that the checkpoint did not wholly write: floats are still NaN, and integers follow the mark."""
    again = dict(needed_parameters(load(folder, mark=0, **options)[0]))
    return {name for name, p in needed_parameters(model) if not torch.equal(p.double(), again[name].double())}


@functools.lru_cache(maxsize=1)
def dense_reference(folder, **options):
    model, unread = load(folder, **options)
    return values_of(model), unread, unfilled(folder, model, **options)


def reference(source, **options):
    """What vLLM drops or leaves unwritten in the unquantized model too is no fault of a checkpoint."""
    return dense_reference(str(source), **options)


def problems(quantized, dequantized, source, **options):
    """`options` are those of `load`."""
    original, dropped, gaps = reference(source, **options)
    model, unread = load(quantized, **options)
    found = [f"{name} is never read" for name in unread if name not in dropped and "g_idx" not in name]
    found += [f"{name} is not filled" for name in sorted(unfilled(quantized, model, **options) - gaps)]
    if found:
        return found
    values = values_of(model)
    # vLLM holds the dense weights in 16 bits, and some scales too.
    found += differences(values, values_of(load(dequantized, **options)[0]), 2**-8)
    return found + [f"against the source, {text}" for text in differences(values, original, 0.2)]
