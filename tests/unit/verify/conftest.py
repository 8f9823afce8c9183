import pytest

from support import llama_config, llama_tensors, save, save_llama, wan_transformer, weight


def moe_tensors(**shapes):
    tensors = {name: value for name, value in llama_tensors().items() if ".mlp." not in name}
    for seed, (name, shape) in enumerate(shapes.items(), 100):
        tensors[f"model.layers.0.mlp.{name}"] = weight(*shape, seed=seed)
    return tensors


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Small dense models, which no test may change."""
    folder = tmp_path_factory.mktemp("sources")
    oss = {"experts.gate_up_proj": (2, 128, 256), "experts.down_proj": (2, 128, 128), "router.weight": (2, 128)}
    stacked = {"experts.gate_up_proj": (2, 512, 128), "experts.down_proj": (2, 128, 256), "gate.weight": (2, 128)}
    oss |= {"experts.gate_up_proj_bias": (2, 256), "experts.down_proj_bias": (2, 128), "router.bias": (2,)}
    attention = {f"{letter}_proj.bias": weight(128) for letter in "qkvo"} | {"sinks": weight(2)}
    norms = {f"{letter}_norm.weight": weight(64) for letter in "qk"}
    attention, norms = ({f"model.layers.0.self_attn.{k}": v for k, v in own.items()} for own in (attention, norms))
    wan_transformer().save_pretrained(folder / "wan")
    return {
        "llama": save_llama(folder / "llama"),
        "wan": folder / "wan",
        "oss": save(
            folder / "oss", moe_tensors(**oss) | attention, config=llama_config(inner=128, model_type="gpt_oss")
        ),
        "moe": save(folder / "moe", moe_tensors(**stacked) | norms, config=llama_config(model_type="qwen3_moe")),
    }
