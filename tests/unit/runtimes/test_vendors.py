"""vllm-ascend's rules, each with a checkpoint that it takes and one that it does not."""

import pytest

import narrowcast as nc

from support import LAYER, save, weight

DOWN_IN_MXFP4 = {"method": "mxfp8", "rules": [{"match": "down_proj", "method": "mxfp4"}]}


def mlp(parent, inner):
    shapes = {"gate_proj": (inner, 64), "up_proj": (inner, 64), "down_proj": (64, inner)}
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("shapes", "format", "fault"),
    [
        (mlp("mlp.experts.0", 128), "mxfp8", None),
        (mlp("mlp.experts.0", 96), "mxfp8", "whole pairs"),
        (mlp("mlp.experts.0", 96), "mxfp4", None),
        (mlp("mlp.experts.0", 80), "mxfp4", "whole groups"),
        (mlp("mlp", 96), "mxfp8", None),
        (mlp("mlp", 128), DOWN_IN_MXFP4, None),
        (mlp("mlp.experts.0", 128), DOWN_IN_MXFP4, "one scheme"),
        ({"self_attn.q_b_proj": (64, 64)}, "mxfp8", None),
        ({"self_attn.kv_b_proj": (64, 64)}, "mxfp8", "only dense"),
    ],
)
def test_what_vllm_ascend_takes(tmp_path, shapes, format, fault):
    tensors = {f"{LAYER}{name}.weight": weight(*shape) for name, shape in shapes.items()}
    nc.quantize_checkpoint(save(tmp_path / "src", tensors), tmp_path / "out", format, layout="ascend")
    findings = nc.check_checkpoint(tmp_path / "out", runtime="vllm-ascend")["findings"]
    details = [finding["detail"] for finding in findings if finding["code"] == "runtime-caveat"]
    assert [fault in detail for detail in details] == ([True] if fault else [])
