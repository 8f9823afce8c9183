"""SGLang's own model classes load what `check --runtime sglang` passes, and nothing else.

To opt in, set NARROWCAST_SGLANG to an unpacked wheel. Nothing is installed: this file, run as a script, stands in for
the GPU and for the packages that are missing. It builds each model and loads its weights, but runs no kernel.
"""

import contextlib
import importlib.abc
import importlib.machinery
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import narrowcast as nc

WHEEL = os.environ.get("NARROWCAST_SGLANG")
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 128, "head_dim": 128}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 2},
}
STATIC = {"format": "fp8-tensor", "activations": "static"}
W4A8_EXPERTS = {"recipe": Path(__file__).parents[2] / "examples/w4a8-experts.yaml"}
CASES = [
    *({"format": format} for format in ("fp8", "fp8-tensor", "nvfp4", "int8", "int4")),
    {"format": "fp8", "activations": "none"},
    {"format": "int8", "activations": "static"},
    {"format": "int4", "activations": "fp8-channel"},
    W4A8_EXPERTS,
    *({"format": "int4", "zero_point": True, "layout": name} for name in ("compressed-tensors", "gptq", "awq")),
    {"format": "fp8-block", "layout": "hf-fp8"},
    *({"format": {"method": usual, "rules": [{"match": "self_attn", "method": "fp8"}]}} for usual in ("nvfp4", "int4")),
    *({**STATIC, "layout": name, "skip": "*.layers.0.*"} for name in ("compressed-tensors", "hf-fp8", "modelopt")),
    *({"format": "int4", "layout": name, "skip": "*.layers.0.*"} for name in ("gptq", "awq", "auto-round")),
]
# Tracing is off unless asked for, and the process group below has no sockets.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SGLANG_ENABLE_JIT_DEEPGEMM": "0"}
OTHER_PLATFORMS = ("torch_npu", "torch_musa", "torchada", "habana_frameworks", "aiter", "mlx", "vllm")
UNIMPORTABLE = ("srt.entrypoints.openai.protocol", "kernels.ops.attention.fla.utils")


@pytest.mark.skipif(not WHEEL, reason="NARROWCAST_SGLANG is not set")
def test_check_agrees_with_sglangs_loader(tmp_path):
    passes = {}
    for kind, settings in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, **settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / kind)
        maxima = tmp_path / f"{kind}.json"
        maxima.write_text(json.dumps({name.removesuffix(".weight"): 3 for name in nc.open_checkpoint(tmp_path / kind)}))
        for number, case in enumerate(CASES):
            out = tmp_path / f"{kind}-{number}"
            stats = maxima if case.get("activations") == "static" else None
            nc.quantize_checkpoint(tmp_path / kind, out, activation_stats=stats, **case)
            passes[str(out)] = nc.check_checkpoint(out, runtime="sglang")["ok"]

    environment = os.environ | OFFLINE | {"HOME": str(tmp_path), "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run([sys.executable, __file__, *passes], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    faults = json.loads(done.stdout.splitlines()[-1])
    assert {out: faults[out][:2] for out in passes if passes[out] == bool(faults[out])} == {}
    assert passes[str(tmp_path / f"qwen3_moe-{CASES.index(W4A8_EXPERTS)}")]
    assert not all(passes.values())


class Anything(type):
    """A class that has every attribute, and that can be called, indexed, added to and derived from."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, anything())  # the same each time, since kernels' types are compared
        return vars(cls)[name]

    def __call__(cls, *args, **kwargs):
        return anything() if "is_stand_in" in vars(cls) else super().__call__(*args, **kwargs)

    def __iter__(cls):
        return iter(())

    def __getitem__(cls, _):
        return cls

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __getitem__


def anything():
    return Anything("StandIn", (), {"is_stand_in": True})


class StandInModule(types.ModuleType):
    __version__ = "99.0.0"
    __getattr__ = Anything.__getattr__


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds whatever SGLang itself imports in vain."""

    def __init__(self):
        self.found = set()

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if "." not in name and name not in OTHER_PLATFORMS and is_in_sglang(frame):
            self.found.add(name)
        is_found = name.partition(".")[0] in self.found
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_found else None

    def create_module(self, spec):
        return StandInModule(spec.name)

    def exec_module(self, module):
        pass


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if "cuda" in str(kwargs.get("device")) else {}))


class Reads(TorchDispatchMode):
    """Notes the memory of each tensor whose values are used."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        if not function.is_view:
            self.used.update(memory_of(leaf) for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return function(*args, **kwargs or {})


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def is_in_sglang(frame):
    return frame.f_globals.get("__name__", "").startswith("sglang")


def start_on_a_pretended_h100():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # These look for optional packages, and must not find the stand-ins.
    for name in ("compressed_tensors", "torch._dynamo", "transformers.modeling_utils", "transformers.processing_utils"):
        importlib.import_module(name)
    sys.meta_path.append(MissingPackages())
    sys.modules.update({f"sglang.{name}": StandInModule(name) for name in UNIMPORTABLE})
    sys.path.insert(0, WHEEL)

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    torch.distributed.new_group = lambda *_, **__: torch.distributed.group.WORLD
    torch.version.cuda = "13.0"
    torch.cuda.is_available = lambda: is_in_sglang(sys._getframe(1))
    torch.cuda.device_count = lambda: int(is_in_sglang(sys._getframe(1)))
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda *_, **__: (9, 0)
    torch.cuda.get_device_name = lambda *_, **__: "NVIDIA H100"
    torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9, minor=0, multi_processor_count=132)
    torch.cuda.Stream = torch.cuda.Event = anything()

    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.server_args import ServerArgs

    parallel_state._group_coordinator_device = lambda *_: torch.device("cpu")
    arguments = ServerArgs(model_path="dummy", device="cuda", attention_backend="triton")
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


def faults_of(folder):
    """The loader's error, or the tensors that it drops and the parameters that it leaves unset."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader, utils

    tensors = {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
    try:
        config = ModelConfig(folder)
        quantization = loader._get_quantization_config(config, LoadConfig())
        with utils.set_default_torch_dtype(config.dtype), OnCpu():
            model = loader._initialize_model(config, LoadConfig(), quantization)
        floats = {name: value for name, value in model.named_parameters() if value.is_floating_point()}
        for value in floats.values():
            value.data.view(-1).view(torch.uint8).fill_(0xFF)  # NaN in every type
        with Reads() as reads, OnCpu(), torch.no_grad():
            model.load_weights(iter(tensors.items()))
    except Exception as error:
        return [repr(error)]
    dropped = [name for name, tensor in tensors.items() if memory_of(tensor) not in reads.used]
    unset = [name for name, value in floats.items() if value.float().isnan().any()]
    return dropped + [name for name in unset if not re.search(r"\.[kv]_scale$|weight_shape$", name)]


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        start_on_a_pretended_h100()
        found = {folder: faults_of(folder) for folder in sys.argv[1:]}
    print(json.dumps(found))
