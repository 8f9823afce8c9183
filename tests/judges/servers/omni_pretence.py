"""vllm-omni on a CPU, with no server and no kernels. Import this before anything of vllm-omni's.

`vllm_pretence` switches off usage statistics and the hub, and keeps the group of one process on loopback.
"""

# ruff: noqa: E402
import contextlib
import importlib
import importlib.machinery
import importlib.util
import site
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from judges import vllm_pretence

# isort: split
from vllm import distributed
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

# It lies apart, so that vLLM's own judge does not find it as a plugin.
site.addsitedir(str(Path(sys.prefix, "omni")))

# Its scheduler and its cache import these, which later versions of vLLM have moved. Loading uses neither.
for module, name in (("vllm.v1.outputs", "RoutedExpertsLists"), ("vllm.v1.kv_cache_interface", "FullAttentionSpec")):
    vars(importlib.import_module(module)).setdefault(name, type(name, (), {}))
# Later versions also give this other arguments. It only chooses a kernel.
importlib.import_module("vllm.model_executor.kernels.linear").init_mxfp8_linear_kernel = mock.MagicMock()
importlib.import_module("diffusers.pipelines")  # it must not take the stand-ins for real
for name in ("av", "torchaudio", "soundfile", "torchsde"):
    if not importlib.util.find_spec(name):
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))

torch.library.define("_C::silu_and_mul", "(Tensor out, Tensor input) -> ()")  # looked up as Z-Image is built

from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.quantization import inc_config, int8_config, mxfp4_config, mxfp8_config


def _no_attention(self, *_, **__):
    torch.nn.Module.__init__(self)
    self.attn_backend = mock.MagicMock()


def _platform(kind):
    return mock.Mock(**{f"is_{own}.return_value": own == kind for own in ("cuda", "npu", "xpu", "rocm", "musa")})


vllm_pretence.pretend(100)
parallel_state._PP = distributed.get_pp_group()
Attention.__init__ = _no_attention
# It has the MX formats only for these platforms.
for module, kind in ((int8_config, "cuda"), (mxfp8_config, "npu"), (mxfp4_config, "npu"), (inc_config, "xpu")):
    module.current_omni_platform = _platform(kind)
_CONFIG = VllmConfig(device_config=DeviceConfig("cpu"))
_CONFIG.model_config = types.SimpleNamespace(dtype=torch.bfloat16, hf_text_config=types.SimpleNamespace(model_type=""))


@contextlib.contextmanager
def in_a_worker():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with set_current_vllm_config(_CONFIG), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
