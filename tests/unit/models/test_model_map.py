"""A model is known by the language model inside it."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.models.model_map import ModelMap

from support import decoded, relative_error, save, weight

EXPERTS = "language_model.model.layers.0.mlp.experts."
GPT_OSS = {"model_type": "gpt_oss"}


@pytest.mark.parametrize(
    "nest", [{"text_config": GPT_OSS}, {"llm_config": GPT_OSS}, {"thinker_config": {"text_config": GPT_OSS}}]
)
def test_wrapped_experts_keep_their_interleaving(tmp_path, nest):
    both = weight(2, 64, 256)
    tensors = {EXPERTS + "gate_up_proj": both, EXPERTS + "down_proj": weight(2, 128, 64, seed=1)}
    source = save(tmp_path / "src", tensors, config={"model_type": "wrapper", "architectures": ["Wrapper"]} | nest)
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8")
    found = decoded(tmp_path / "out")
    for name, expected in (("gate", both[1, :, 0::2]), ("up", both[1, :, 1::2])):
        assert relative_error(found[f"{EXPERTS}1.{name}_proj.weight"], np.float32(expected).T) < 0.05


def test_a_wrapper_that_has_a_family_of_its_own_keeps_it():
    model = ModelMap({"model_type": "llama4", "text_config": {"model_type": "llama"}}, [])
    assert (model.family.name, model.kinds) == ("Llama 4", ["llama4", "llama"])
