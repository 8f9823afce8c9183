"""A block's first expert stands for the others in a plan, unless a pattern might tell them apart."""

import pytest

import narrowcast as nc

from support import file_bytes, llama_config, llama_tensors, save, sparse_checkpoint, weight

UNUSED = "--skip 'nothing' matches no layer."


def save_experts(folder, inner=128, odd_one=None):
    tensors = {name: values for name, values in llama_tensors(2).items() if ".mlp." not in name}
    for seed in range(2 * 12):
        width = odd_one if odd_one and seed == 5 else inner
        for name, shape in {"gate": (width, 128), "up": (width, 128), "down": (128, width)}.items():
            layer = f"model.layers.{seed // 12}.mlp.experts.{seed % 12}.{name}_proj"
            tensors[f"{layer}.weight"] = weight(*shape, seed=seed, scale=0.01 * (1 + seed))
    save(folder, tensors, config=llama_config(2, model_type="unheard_of", architectures=["UnheardOfForCausalLM"]))
    return folder


@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "int4", "mxfp4"])
@pytest.mark.parametrize("sizes", [{}, {"inner": 40}, {"odd_one": 40}, {"inner": 64}])
def test_the_plan_and_the_bytes_are_those_of_asking_about_each(tmp_path, format, sizes):
    source, results = save_experts(tmp_path / "source", **sizes), []
    for skip in ([], ["nothing"]):
        plan = nc.quantize_checkpoint(source, tmp_path / "none", format, skip=skip, dry_run=True)
        nc.quantize_checkpoint(source, out := tmp_path / f"out-{len(skip)}", format, skip=skip)
        files = {name: data for name, data in file_bytes(out).items() if not str(name).endswith("README.md")}
        results.append((plan["tensors"], [own for own in plan["warnings"] if own != UNUSED], files))
    assert results[0] == results[1]


def test_a_plan_that_outgrows_the_memory_says_so(tmp_path):
    names = [f"model.layers.{n // 300}.mlp.experts.{n % 300}.up_proj.weight" for n in range(21_000)]
    sparse_checkpoint(tmp_path / "source", [dict.fromkeys(names, (32, 32))])
    for memory, is_said in (("150MB", True), ("165MB", True), ("512MB", False)):
        plan = nc.quantize_checkpoint(tmp_path / "source", tmp_path / "out", "mxfp4", dry_run=True, max_memory=memory)
        assert any("the plan for 21,000 weights" in warning for warning in plan["warnings"]) == is_said
