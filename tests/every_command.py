"""Running every command on a one-block Llama that another tool quantized."""

import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.torch import load_model

from support import decoded, relative_error, stored


def assert_values(folder, expected):
    """To the last bit or two of float32, since decoders multiply several scales in different orders."""
    assert expected
    values = decoded(folder)
    for name, wanted in expected.items():
        np.testing.assert_allclose(values[name], wanted, rtol=4e-7, atol=1e-9, err_msg=name)


def assert_every_command_works(source, theirs, expected, layout, moves_to=None, is_packed=True):
    """`expected` holds the producer's own values. `convert` must move them to `moves_to`, or else refuse."""
    out = theirs.parent
    assert_values(theirs, expected)
    described = nc.inspect_checkpoint(theirs)
    assert described["layout"] == layout
    assert {tensor["name"] for tensor in described["tensors"] if tensor["quantized"]} >= expected.keys()
    assert nc.check_checkpoint(theirs)["findings"] == []
    for runtime in ("vllm", "transformers") if layout not in ("awq", "gptq") else ():
        assert [own["code"] for own in nc.check_checkpoint(theirs, runtime=runtime)["findings"]] == [
            "runtime-unverified"
        ]
    assert nc.diff_checkpoints(source, theirs, allow_tuned=True)["ok"]

    assert nc.quantize_checkpoint(theirs, out / "fp8", "fp8")["quantized_layers"] == 7
    assert all(relative_error(decoded(out / "fp8")[name], wanted) < 0.04 for name, wanted in expected.items())
    if moves_to:
        nc.convert_checkpoint(theirs, out / "moved", moves_to)
        assert_values(out / "moved", expected)
    else:
        with pytest.raises(nc.NarrowcastError, match=r"cannot hold|no place for|unequal"):
            nc.convert_checkpoint(theirs, out / "moved", "compressed-tensors")

    nc.dequantize_checkpoint(theirs, out / "dense", dtype="float32")
    assert stored(out / "dense").keys() == stored(source).keys()
    tokens, model = torch.arange(8)[None], load_model(theirs, dtype=torch.float32, quantize_activations=False)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(out / "dense", dtype=torch.float32)(tokens).logits
    assert relative_error(model(tokens).logits.detach(), wanted.detach()) < 1e-4
    assert (type(model.model.layers[0].mlp.down_proj) is not torch.nn.Linear) == is_packed
