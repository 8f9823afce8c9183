"""LightX2V's model classes load a denoiser on the CPU. NARROWCAST_LIGHTX2V names the folder of its source."""

import importlib
import importlib.machinery
import json
import os
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.utils import from_blocked

import narrowcast as nc

from judges.comparing import distance, four_bit_floats
from judges.servers.denoisers import DENOISERS, random_values

os.environ.update(HF_HUB_OFFLINE="1", SKIP_PLATFORM_CHECK="1", LOGURU_LEVEL="ERROR", TORCHDYNAMO_DISABLE="1")
ROOT = Path(os.environ["NARROWCAST_LIGHTX2V"])
VERSION, SKIPS = "f8aee98", False  # it has no releases, and no skip list
# For GPU kernels and for media, which loading does not use.
_STAND_INS = (
    *("triton", "triton.language", "triton.language.extra", "triton.tools.tensor_descriptor"),
    *("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "torchaudio"),
    *("imageio", "imageio_ffmpeg", "av"),
)


def _import_without_pipelines():
    """The package's `__init__` imports every pipeline, and with them all that a server needs."""
    sys.path.append(str(ROOT))
    # These must not take the stand-ins for real.
    for name in ("torch._dynamo", "torchao.quantization", "diffusers.loaders.single_file_model"):
        importlib.import_module(name)
    for name in _STAND_INS:
        try:
            importlib.import_module(name)
        except (ImportError, RuntimeError, OSError):
            sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
    if isinstance(sys.modules["triton"], mock.MagicMock):  # it sorts through tuning settings as it is imported
        sys.modules["triton"].Config = lambda sizes, **options: types.SimpleNamespace(kwargs=sizes, **options)
    sys.modules["lightx2v"] = package = types.ModuleType("lightx2v")
    package.__path__ = [str(ROOT / "lightx2v")]
    importlib.import_module("lightx2v_platform.base.nvidia").CudaDevice.get_device = staticmethod(lambda: "cpu")
    importlib.import_module("lightx2v_platform.set_ai_device")
    importlib.import_module("lightx2v.common.ops")
    return importlib.import_module("lightx2v.common.ops.mm.mm_weight")


def _unpinned(make):
    return lambda *sizes, pin_memory=False, **options: make(*sizes, **options)


products = _import_without_pipelines()
torch.empty, torch.Tensor.pin_memory = _unpinned(torch.empty), lambda self: self  # pinning needs a GPU

_ATTENTION = ("attn_type", "self_attn_1_type", "cross_attn_1_type", "cross_attn_2_type")
SETTINGS = dict.fromkeys(_ATTENTION, "torch_sdpa") | {
    "task": "t2v",
    "model_cls": "wan2.1",
    "seq_parallel": False,
    "cpu_offload": False,
    "is_sr_running": False,
    "rms_norm_type": "torch",
    "layer_norm_type": "torch",
    "feature_caching": "NoCaching",
    "patch_size": (1, 2, 2),
    "num_layers": 2,
    "num_single_layers": 2,
    "mm_double_blocks_depth": 2,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "dim": 256,
    "in_dim": 16,
    "in_channels": 64,
    "num_heads": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "vace_layers": [0, 1],
}
# By family and variant: its module, its class, and what its config has besides.
CLASSES = {
    ("Wan", ""): ("wan.model", "WanModel", {}),
    ("Wan", "i2v"): ("wan.model", "WanModel", {"task": "i2v"}),
    ("Wan", "vace"): ("wan.vace_model", "WanVaceModel", {"task": "vace"}),
    ("Qwen-Image", ""): ("qwen_image.model", "QwenImageTransformerModel", {}),
    ("Z-Image", ""): ("z_image.model", "ZImageTransformerModel", {}),
    ("Flux 2", ""): ("flux2.model", "Flux2DevTransformerModel", {}),
    ("Flux 2", "klein"): ("flux2.model", "Flux2KleinTransformerModel", {}),
    ("HunyuanVideo 1.5", ""): ("hunyuan_video.model", "HunyuanVideo15Model", {}),
    ("LTX-2", ""): ("ltx2.model", "LTX2Model", {}),
    ("LTX-2", "gated"): ("ltx2.model", "LTX2Model", {"apply_gated_attention": True}),
}
KERNELS = {"int8": "int8-torchao", "fp8": "fp8-torchao"}


def build(tiny, settings, **replaced):
    """Its own constructor reads the files, and hands each layer its tensors. Only inference is not set up."""
    module, name, own = CLASSES[tiny.family, tiny.variant]
    kind = getattr(importlib.import_module(f"lightx2v.models.networks.{module}"), name)
    with mock.patch.multiple(kind, _init_infer_class=mock.DEFAULT, _init_infer=mock.DEFAULT, **replaced):
        model = kind(model_path="", config=SETTINGS | own | settings, device=torch.device("cpu"))
    return [vars(model)[part] for part in ("pre_weight", "transformer_weights", "post_weight") if part in vars(model)]


def leaves(modules):
    for module in modules:
        if hasattr(module, "_modules"):
            yield from leaves([*module._modules.values(), *module._parameters.values()])
        else:
            yield module


class Native(NamedTuple):
    """A model that diffusers has only under other names. Its tensors are those that LightX2V asks for."""

    family: str
    variant: str = ""

    def save(self, folder):
        torch.manual_seed(0)
        tensors = {}
        empty = build(self, {"dummy_model": True}, _load_dummy_ckpt=lambda *_: {}, _apply_weights=mock.DEFAULT)
        for layer in leaves(empty):
            shape = (128, 128) if isinstance(layer, products.MMWeightTemplate) else (128,)
            for key, own in (("weight_name", shape), ("bias_name", (128,)), ("tensor_name", (128,))):
                if name := getattr(layer, key, None):
                    tensors[name] = random_values(name, own)
        if self.family == "LTX-2":  # which its text encoder reads from the same file
            for stream in ("video", "audio"):
                name = f"model.diffusion_model.{stream}_embeddings_connector.transformer_1d_blocks.0.ff.net.2.weight"
                tensors[name] = random_values(name, (128, 128))
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")


_NATIVE = [Native("HunyuanVideo 1.5"), Native("LTX-2"), Native("LTX-2", "gated")]
_RENAMED = ("Wan", "Qwen-Image", "Z-Image", "Flux 2")
MODELS = [tiny for tiny in DENOISERS if tiny.family in _RENAMED] + _NATIVE


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def decoded(layer, scheme):
    """From what its kernel would be given. It has rounded both of NVFP4's tensor scales to bfloat16."""
    codes, scales = layer.pin_weight, layer.pin_weight_scale
    if scheme in KERNELS:
        return codes.T.float() * scales.float().reshape(-1, 1)
    values = codes.view(torch.float8_e4m3fn).float() if scheme == "mxfp8" else four_bit_floats(codes)
    (height, width), block = values.shape, 16 if scheme == "nvfp4" else 32
    values *= from_blocked(scales.float().flatten(), height, width // block).repeat_interleave(block, 1)
    return values * layer.pin_alpha.float() * layer.pin_input_global_scale.float() if scheme == "nvfp4" else values


def judge(tiny, out, dense, source):
    file = next(out.glob("*.safetensors"))
    with file.open("rb") as header:
        metadata = json.loads(header.read(int.from_bytes(header.read(8), "little")))["__metadata__"]
    (scheme,) = (value for key, value in metadata.items() if key.endswith("dit_quant_scheme"))
    settings = {"dit_quantized": True, "dit_quant_scheme": KERNELS.get(scheme, scheme), "dit_quantized_ckpt": str(out)}
    # `dense` has the names of its config, which need not be LightX2V's.
    weights, tensors = nc.open_checkpoint(out), stored(out)
    unread = {name for name in tensors if name.endswith(".weight_scale")}
    for layer in leaves(build(tiny, settings)):
        if not isinstance(layer, products.MMWeightTemplate):
            continue
        name = layer.weight_name
        if not isinstance(layer, products.MMWeightQuantTemplate):
            assert f"{name}_scale" not in tensors, f"it takes the codes of {name} for dense weights"
            continue
        assert layer.pin_weight_scale is not None, f"it builds {name} quantized, and has no scale for it"
        unread.remove(f"{name}_scale")
        if scheme == "mxfp6-mxfp8":  # no library here unpacks its codes
            continue
        expected = torch.from_numpy(weights[name].dequantize("float32"))
        off = distance(decoded(layer, scheme), expected)
        assert off < (8e-3 if scheme == "nvfp4" else 1e-6), f"{name} is off by {off:.2g}"
        if scheme == "int8":
            inputs = torch.randn(32, expected.shape[1]).bfloat16()
            layer.to_cuda()
            bias = tensors[layer.bias_name] if layer.bias is not None else 0
            off = distance(layer.apply(inputs), inputs.float() @ expected.T + bias)
            assert off < 0.015, f"the product with {name} is off by {off:.2g}"
    assert not unread, f"it does not read {min(unread)}"
