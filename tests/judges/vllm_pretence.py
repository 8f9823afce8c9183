"""vLLM on a CPU with nothing compiled. Only the code that chooses schemes and kernels is told that there is a GPU.

Import this before anything of vLLM: it switches off usage statistics and the hub, and keeps vLLM on loopback.
"""

# ruff: noqa: E402
import contextlib
import functools
import importlib
import os
import pkgutil
import sys
import tempfile
from unittest import mock

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
    TQDM_DISABLE="1",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_CACHE_ROOT", tempfile.mkdtemp())

import torch

# PyPI's torchvision is built for CUDA. Its Python side imports once two missing operators have names.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

# Some activations look their kernel up as they are built.
for operator in ("gelu_new", "gelu_fast", "gelu_quick"):
    torch.library.define(f"_C::{operator}", "(Tensor out, Tensor input) -> ()")

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

CHOOSERS = ("kernels.linear", "layers.quantization", "layers.fused_moe.oracle", "layers.fused_moe.experts")


class PretendGpu(Platform):
    _enum, device_name, device_type, dispatch_key = PlatformEnum.CUDA, "cuda", "cpu", "CPU"
    capability = 90

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*divmod(cls.capability, 10))

    @classmethod
    def get_device_name(cls, device_id=0):
        return f"sm{cls.capability}"

    @classmethod
    def supports_fp8(cls):
        return cls.capability >= 89

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 128


@functools.cache
def set_up():
    for package in (importlib.import_module(f"vllm.model_executor.{name}") for name in CHOOSERS):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda _: None):
            with contextlib.suppress(Exception):  # some need a GPU's libraries, and so are never chosen
                importlib.import_module(found.name)
    # Nothing is served, so neither the CPU worker's needs nor a process for each model class matter.
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    registry._run_in_subprocess = lambda function: function()
    stand_in_for_attention()


@functools.cache
def join_a_group_of_one():
    """Apart from `set_up`, since its threads do not survive a fork."""
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)


def stand_in_for_attention():
    """Attention never runs, so the CPU's MLA backend may pass for a sparse one, and GPU streams need not exist."""
    choose = type(current_platform).get_attn_backend_cls

    def backend(selected, attn_selector_config, **_):
        AttentionBackendEnum.CPU_MLA.get_class().get_impl_cls().is_sparse = attn_selector_config.use_sparse
        return choose(AttentionBackendEnum.CPU_MLA, attn_selector_config._replace(use_sparse=False))

    type(current_platform).get_attn_backend_cls = staticmethod(backend)
    sys.modules["vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar"] = mock.MagicMock()
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock


def pretend(gpu):
    set_up()
    join_a_group_of_one()
    selector._cached_get_attn_backend.cache_clear()
    PretendGpu.capability = gpu
    answers = {  # all but the first are asked of the compiled library
        "current_platform": PretendGpu(),
        "CUTLASS_FP8_SUPPORTED": gpu >= 89,
        "CUTLASS_BLOCK_FP8_SUPPORTED": gpu >= 90,
        "cutlass_scaled_mm_supports_fp8": lambda *_: gpu >= 89,
        "cutlass_scaled_mm_supports_block_fp8": lambda *_: gpu >= 90,
        "cutlass_scaled_mm_supports_fp4": lambda *_: gpu >= 100,
        "cutlass_group_gemm_supported": lambda *_: 90 <= gpu < 110,
    }
    prefixes = ("vllm._custom_ops", *(f"vllm.model_executor.{name}" for name in (*CHOOSERS, "layers.fused_moe.config")))
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            vars(module).update({key: answer for key, answer in answers.items() if key in vars(module)})
