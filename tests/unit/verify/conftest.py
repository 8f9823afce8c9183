import pytest

from support import llama_config, llama_tensors, save, save_llama, weight


def wan_tensors():
    shapes = {"patch_embedding.weight": (128, 4, 1, 2, 2), "proj_out.weight": (16, 128)}
    shapes |= {"condition_embedder.time_proj.weight": (768, 128), "scale_shift_table": (1, 2, 128)}
    block = {"ffn.net.0.proj.weight": (256, 128), "ffn.net.2.weight": (128, 256), "ffn.net.2.bias": (128,)}
    block |= {"norm2.weight": (128,), "scale_shift_table": (1, 6, 128)}
    block |= {f"attn{n}.to_{name}.weight": (128, 128) for n in (1, 2) for name in ("q", "k", "v", "out.0")}
    shapes |= {f"blocks.0.{name}": shape for name, shape in block.items()}
    return {name: weight(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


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
    return {
        "llama": save_llama(folder / "llama"),
        "wan": save(folder / "wan", wan_tensors(), config={"_class_name": "WanTransformer3DModel"}),
        "oss": save(folder / "oss", moe_tensors(**oss), config=llama_config(model_type="gpt_oss")),
        "moe": save(folder / "moe", moe_tensors(**stacked), config=llama_config(model_type="qwen3_moe")),
    }
