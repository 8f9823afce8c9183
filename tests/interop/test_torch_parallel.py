"""Two processes on loopback, under the model's own transformers plan. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

import narrowcast as nc
from narrowcast.torch import QuantLinear, load_model
from narrowcast.transformers import NarrowcastConfig

TOKENS = torch.arange(1, 25).reshape(2, 12)
SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}
CASES = {
    "nvfp4": ("llama", {"attention_bias": True, "mlp_bias": True}, "nvfp4"),
    "mxfp6-inputs-rounded": ("llama", {}, {"method": "mxfp6", "activations": "mxfp8"}),
    "blocks": ("qwen3", {"head_dim": 64}, {"method": "fp8-block", "block_size": 64, "activations": "none"}),
    "fused-layers": ("phi3", {}, {"method": "int4", "block_size": 32}),
    "experts": ("qwen3_moe", EXPERTS, "mxfp4"),
    "split-experts": ("qwen3_moe", EXPERTS, "nvfp4"),
    "cut-block": ("llama", {}, "fp8-block"),
}
EXPERT_PLAN = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def outcome(model):
    with torch.no_grad():
        logits = model(TOKENS).logits
    return logits, sum(layer.codes.numel() for layer in model.modules() if isinstance(layer, QuantLinear))


def work(folder, rank):
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    results = {}
    for name in CASES:
        config = DistributedConfig(tp_size=2, tp_plan=EXPERT_PLAN if name == "split-experts" else None)
        try:
            results[name] = outcome(load_model(folder / name, dtype=torch.float32, distributed_config=config))
        except nc.NarrowcastError as error:
            results[name] = str(error)
    options = {"quantization_config": NarrowcastConfig("nvfp4"), "distributed_config": DistributedConfig(tp_size=2)}
    results["while-loading"] = outcome(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "nvfp4-source", **options)
    )
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    torch.manual_seed(0)
    for name, (kind, sizes, spec) in CASES.items():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **sizes))
        for bias in (value for key, value in model.named_parameters() if key.endswith("bias")):
            torch.nn.init.normal_(bias, std=0.1)
        model.save_pretrained(folder / f"{name}-source")
        nc.quantize_checkpoint(folder / f"{name}-source", folder / name, spec)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
    settings = os.environ | loopback | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen([sys.executable, __file__, folder, rank], env=settings | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder, [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("name", [*(name for name in CASES if name != "cut-block"), "while-loading"])
def test_two_processes_give_the_logits_of_one(ranks, name):
    folder, results = ranks
    expected, size = outcome(load_model(folder / (name if name in CASES else "nvfp4"), dtype=torch.float32))
    for logits, held in (result[name] for result in results):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)
        assert size // 2 < held < size if name == "experts" else held == size // 2


def test_a_split_through_a_block_is_refused(ranks):
    for result in ranks[1]:
        assert "_proj.weight: A share of 64 of its 128 rows cuts through a block of 128" in result["cut-block"]


if __name__ == "__main__":
    work(Path(sys.argv[1]), int(sys.argv[2]))
