"""ComfyUI as a library, on the CPU and in float32. Import this before anything of ComfyUI's."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch
import transformers

os.environ["HF_HUB_OFFLINE"] = "1"
assert transformers.CLIPTokenizer and transformers.T5TokenizerFast  # it looks for torchvision as these are imported
for package, modules in {
    "torchvision": ("transforms", "transforms.functional", "ops", "models"),
    "torchaudio": ("functional", "transforms"),
}.items():
    try:
        importlib.import_module(package)
    except (ImportError, RuntimeError, OSError):  # neither runs beside a CPU build of torch, and loading uses neither
        for name in (package, *(f"{package}.{module}" for module in modules)):
            sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))

sys.path.append(os.environ["NARROWCAST_COMFYUI"])
arguments = importlib.import_module("comfy.cli_args").args
arguments.cpu = arguments.fp32_unet = arguments.fp32_text_enc = arguments.disable_api_nodes = True
sd, detection, management = (
    importlib.import_module(f"comfy.{name}") for name in ("sd", "model_detection", "model_management")
)
VERSION = importlib.import_module("comfyui_version").__version__


def gguf_node(module):
    """Without its `__init__`, which registers nodes with a running server."""
    package = sys.modules.setdefault("comfyui_gguf", types.ModuleType("comfyui_gguf"))
    package.__path__ = [os.environ["NARROWCAST_COMFYUI_GGUF"]]
    return importlib.import_module(f"comfyui_gguf.{module}")


@contextlib.contextmanager
def as_on_a_gpu():
    """It then rounds inputs as the file asks. A CPU has no product for swizzled scales, so those inputs are decoded."""
    tensor_type = importlib.import_module("comfy.quant_ops").QuantizedTensor
    quantize = tensor_type.from_float

    def rounded(values, layout, **options):
        tensor = quantize(values, layout, **options)
        return tensor.dequantize() if "NVFP4" in layout or "MXFP8" in layout else tensor

    supports = {f"supports_{kind}_compute": lambda *_: True for kind in ("fp8", "nvfp4", "mxfp8")}
    with mock.patch.multiple(management, **supports), mock.patch.object(tensor_type, "from_float", rounded):
        yield


def decoding_in_float32(path):
    """An option of the GGUF node, which lets outputs be compared closely."""
    if path.suffix != ".gguf":
        return contextlib.nullcontext()
    return mock.patch.object(gguf_node("ops").GGMLLayer, "dequant_dtype", torch.float32)


def build(tiny):
    """A family's model, with weights that are not initialised."""
    config = detection.model_config_from_unet_config(tiny.config | tiny.as_if)
    config.unet_config.update(tiny.config | tiny.forced)
    config.set_inference_dtype(torch.float32, None)
    return config.get_model(dict(tiny.extras), "").diffusion_model


def load(path, tiny):
    """The denoiser in a file, and what ComfyUI detected it to be."""
    detected, real = {}, detection.model_config_from_unet_config

    def with_tiny_sizes(found, *others, **options):
        detected.update(found)
        config = real(found | tiny.as_if, *others, **options)
        config.unet_config.update({key: tiny.config[key] for key in tiny.as_if if key in tiny.config} | tiny.forced)
        return config

    with mock.patch.object(detection, "model_config_from_unet_config", with_tiny_sizes):
        if path.suffix == ".gguf":
            tensors = gguf_node("loader").gguf_sd_loader(str(path))
            patcher = sd.load_diffusion_model_state_dict(tensors, {"custom_operations": gguf_node("ops").GGMLOps()})
            assert patcher is not None, "it does not recognize the model"
        elif tiny.extras:
            patcher = sd.load_checkpoint_guess_config(str(path), output_vae=False, output_clip=False)[0]
        else:
            patcher = sd.load_diffusion_model(str(path))
    return patcher.model.diffusion_model, detected


def weights_of(model):
    """Each parameter as the model would use it."""
    weights = {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if hasattr(owner, "get_weight"):
            parameter = owner.get_weight(parameter, torch.float32)
        elif hasattr(parameter, "layout_cls"):
            parameter = parameter.dequantize()
        if not name.endswith(".input_scale"):
            weights[name] = torch.Tensor(parameter.detach().float())
    return weights
